"""What a solve or a reading needs when other processes have the rest of its problem's rows."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ._problem import Settings

# A term's exponent is kept within this of its shift. A column that gets less catches up in later rounds.
REACH = 680.0


class Shards(NamedTuple):
    """How a problem's rows join those of other processes, which have the same columns."""

    rows: int  # of all of them
    total: Callable[[Tensor], Tensor]  # These two may overwrite their argument.
    greatest: Callable[[Tensor], Tensor]
    greatest_number: Callable[[float], float]
    is_alone: bool = False

    @staticmethod
    def alone(rows: int) -> "Shards":
        """Return those of a process that has all the rows."""
        return Shards(rows, lambda part: part, lambda part: part, lambda number: number, True)


def needs_new_shifts(at: int, settings: Settings) -> bool:
    """Whether round ``at`` has to find the shifts about which the ranks sum the columns' exponentials.

    A shift must be near the sum's result. In a balanced round no column gets more than all the mass, so −g
    will do, once a schedule has ended. Otherwise it is the greatest of the ranks' own.
    """
    return at < len(settings.epsilons) or settings.relax is not None
