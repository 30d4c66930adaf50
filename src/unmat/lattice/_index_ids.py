"""An index's ids: their checks, and the table from them to the places of their rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.checks import check_dense

Ids = Tensor | Sequence[int]


def checked_ids(name: str, ids: Ids, device: torch.device) -> Tensor:
    """Return them as a vector of int64 on the device."""
    try:
        found = torch.as_tensor(ids, device=device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be integers that fit in int64: {error}") from None
    check_dense(name, found)
    if found.dtype is torch.bool:
        raise TypeError(f"{name} must hold ids, not a mask. Pass ids[mask], or mask.nonzero()[:, 0].")
    if found.numel() and (found.is_floating_point() or found.is_complex()):
        raise TypeError(f"{name} must be integers; got {found.dtype}.")
    if found.dim() > 1:
        raise ValueError(f"{name} must be a vector; got shape {tuple(found.shape)}.")
    return found.long().flatten().contiguous()


def refuse_any(ids: Tensor, is_wrong: Tensor, message: str) -> None:
    """Raise with the first that is wrong."""
    if is_wrong.any():
        raise ValueError(message.format(int(ids[is_wrong][0])))


def check_distinct(ids: Tensor) -> None:
    """Refuse an id that is negative or repeated."""
    ordered = ids.sort().values
    refuse_any(ordered, ordered < 0, "ids must not be negative; got {}.")
    refuse_any(ordered[1:], ordered[1:] == ordered[:-1], "ids must differ; {} is repeated.")


class _Run(NamedTuple):
    ids: Tensor  # ascending
    places: Tensor


class IdTable(NamedTuple):
    """It never changes. Its methods take the index's column of ids, and its mask of live rows if any is not.

    The first rows, whose ids ascend, need no table. The rest are in sorted runs, each under half as long as
    the last, so that an id is sorted again only a logarithmic number of times.
    """

    ascending: int = 0
    first: int = 0  # the id of the first of those
    last: int = -1
    runs: tuple[_Run, ...] = ()

    def places_of(self, wanted: Tensor, ids: Tensor, live: Tensor | None) -> Tensor:
        """Return the place of each id's live row, or −1."""
        found = torch.full_like(wanted, -1)
        if self.ascending:
            counts_up = self.last - self.first + 1 == self.ascending
            at = wanted - self.first if counts_up else torch.searchsorted(ids[: self.ascending], wanted)
            found = self._if_live(at.clamp(0, self.ascending - 1), wanted, ids, live)
        for run in self.runs:
            at = torch.searchsorted(run.ids, wanted).clamp(max=len(run.ids) - 1)
            found = torch.maximum(found, self._if_live(run.places[at], wanted, ids, live))
        return found

    @staticmethod
    def _if_live(places: Tensor, wanted: Tensor, ids: Tensor, live: Tensor | None) -> Tensor:
        is_wrong = ids[places] != wanted
        return places.masked_fill_(is_wrong if live is None else is_wrong | ~live[places], -1)

    def extended(self, new: Tensor, start: int, live: Tensor | None) -> "IdTable":
        """Return it with these ids, at the places from ``start`` on."""
        if not len(new):
            return self
        if start == self.ascending and int(new[0]) > self.last and bool((new[1:] > new[:-1]).all()):
            return IdTable(start + len(new), self.first if start else int(new[0]), int(new[-1]))
        runs, places = list(self.runs), torch.arange(start, start + len(new), device=new.device)
        while runs and len(runs[-1].ids) <= 2 * len(new):
            older = runs.pop()
            if live is not None:  # An id that was removed may have come back.
                older = _Run(*(part[live[older.places]] for part in older))
            new, places = torch.cat([older.ids, new]), torch.cat([older.places, places])
        new, order = new.sort()
        return self._replace(runs=(*runs, _Run(new, places[order])))

    @property
    def nbytes(self) -> int:
        """Those of its runs."""
        return sum(part.nbytes for run in self.runs for part in run)
