"""How a solver's operator is run at a larger size, with masked points, for ``graphs.bucketed``."""

import abc
from collections.abc import Hashable
from typing import Any

from torch import Tensor

Arguments = tuple[Any, ...]


class Padding(abc.ABC):
    """The buffers of one graph, for N × M problems like those of the given call."""

    arguments: Arguments  # the operator's, at the padded size

    @abc.abstractmethod
    def __init__(self, arguments: Arguments, n: int, m: int) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def sides(arguments: Arguments) -> tuple[int, int]:
        """Return a call's N and M."""

    @staticmethod
    @abc.abstractmethod
    def variant(arguments: Arguments, n: int, m: int) -> Hashable | None:
        """Return what else a graph of this size depends on, or None if the call cannot be captured."""

    @abc.abstractmethod
    def fill(self, arguments: Arguments) -> None:
        """Copy a call's tensors in, and mask the rest."""

    @abc.abstractmethod
    def cut(self, result: Tensor, n: int, m: int) -> Tensor:
        """Return a copy of the operator's result without the padding."""


PADDINGS: dict[str, type[Padding]] = {}  # by the operator's name


def fill_corner(buffer: Tensor, tensor: Tensor) -> None:
    """Copy ``tensor`` to the start of each of ``buffer``'s dimensions."""
    buffer.as_strided(tensor.shape, buffer.stride()).copy_(tensor)
