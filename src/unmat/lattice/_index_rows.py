"""An index's rows: how they are coded about a centre, and the columns that hold them."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._core import progress
from .._runtime import Backend, cdiv, slices
from . import _encoding, _ops, reference
from ._backend import backend_for
from ._format import BLOCK, Rotation
from ._index_ids import IdTable
from ._scoring import Rows, about_centre, stirred, units

_PIECE_VALUES = 2**22
_MOST_CENTRE_ROWS, _OUTLYING = 4096, 8


class Columns(NamedTuple):
    """A line of each for every row."""

    codes: Tensor
    scales: Tensor
    terms: Tensor  # float64: the lengths of ``Rows`` for "sqeuclidean", and otherwise its heights
    ids: Tensor

    @classmethod
    def empty(cls, rows: int, rotation: Rotation, bits: int, device: torch.device) -> "Columns":
        """Return room for so many rows."""
        codes = torch.empty(rows, rotation.width // BLOCK, bits, dtype=torch.uint8, device=device)
        return cls(
            codes, *(codes.new_empty(rows, dtype=kind) for kind in (torch.float, torch.double, torch.long))
        )

    def taken(self, rows: slice | Tensor) -> "Columns":
        """Return those rows."""
        return Columns(*(column[rows] for column in self))

    def with_room(self, used: int, needed: int) -> "Columns":
        """Return these, or larger ones that start with the same ``used`` rows."""
        if needed <= len(self.ids):
            return self
        size = max(needed, used + cdiv(used, 4))
        larger = Columns(*(column.new_empty(size, *column.shape[1:]) for column in self))
        for column, old in zip(larger, self, strict=True):
            column[:used] = old[:used]
        return larger


class Contents(NamedTuple):
    """A change makes new ones and then takes them in one step, so that a failure leaves the old."""

    room: Columns
    used: Columns  # its first rows
    live: Tensor | None  # for each row of the room. None says that no row is removed.
    removed: int
    table: IdTable
    centre: Tensor
    first_rows: Tensor  # float64: all the rows, while they are too few to fix the centre

    @classmethod
    def of(cls, columns: Columns, centre: Tensor, first_rows: Tensor) -> "Contents":
        """Return those of exactly these rows."""
        return cls(columns, columns, None, 0, IdTable().extended(columns.ids, 0, None), centre, first_rows)

    def live_rows(self) -> Tensor | slice:
        """Return their places."""
        return slice(None) if self.live is None else self.live[: len(self.used.ids)].nonzero()[:, 0]

    def places_of(self, ids: Tensor) -> Tensor:
        """Return that of each id's live row, or −1."""
        return self.table.places_of(ids, self.used.ids, self.live)

    def rows(self, metric: str, allowed: Tensor | None) -> Rows:
        """Return what a search among those ids takes. No row is copied."""
        (codes, scales, terms, ids), mask = self.used, self.live
        if allowed is not None:
            mask = ids.new_zeros(len(ids) + 1, dtype=torch.bool)
            mask = mask.index_fill_(0, self.places_of(allowed) + 1, True)[1:]
        if metric == "sqeuclidean":
            return Rows(codes, scales, terms, None, self.centre, mask, ids)
        return Rows(codes, scales, None, terms, self.centre, mask, ids)


def centre_of(batches: list[Tensor], metric: str) -> Tensor:
    """Return their mean, or its direction. Rows far from the rest, which would drag it, are left out."""
    sample = torch.cat([rows[:: 1 + len(rows) // _MOST_CENTRE_ROWS].double() for rows in batches])
    sample = units(sample) if metric == "cosine" else sample
    distances = (sample - sample.sort(0).values[len(sample) // 2]).norm(dim=1)
    mean = sample[distances <= _OUTLYING * distances.sort().values[len(sample) // 2]].mean(0)
    return mean if metric == "sqeuclidean" else units(mean)


def code_into(target: Columns, vectors: Tensor, centre: Tensor, metric: str, rotation: Rotation) -> None:
    """Write all but the ids.

    A scale keeps its row's product with itself, so estimates are unbiased. Least squares would shrink them.
    """
    lattice, height = backend_for(None, vectors.device), max(1, _PIECE_VALUES // rotation.width)
    bits = target.codes.shape[2]
    with progress.showing_progress("adding", "rows"):
        for own in slices(len(vectors), height):
            x, heights = about_centre(vectors[own], centre, metric)
            lengths, (dealt, following) = x.norm(dim=1), stirred(units(x).float(), rotation, lattice.rotate)
            codes, fits = _encoding.encode_rows(dealt, bits, following, [], lattice)
            products = fits * lattice.decode(codes, None, torch.float32).square_().sum(1)
            target.codes[own], target.scales[own] = codes, (lengths / products).masked_fill_(products == 0, 0)
            target.terms[own] = lengths if metric == "sqeuclidean" else heights
            progress.report(own.stop, len(vectors))


def varying_scores(
    queries: Tensor, best: Columns, centre: Tensor, metric: str, rotation: Rotation, backend: Backend | None
) -> Tensor:
    """Return each query's scores with its own share of the ``best`` rows, for ``with_derivative_of``."""
    x, weights = about_centre(queries[None].flatten(0, -2), centre, metric)
    shape, (x, following) = (len(x), len(best.ids) // max(1, len(x))), stirred(x, rotation, reference.rotate)
    rows = _ops.dequantize(best.codes, best.scales, *following, x.dtype, backend)
    products = torch.linalg.vecdot(x[:, None], rows.view(*shape, rotation.width))
    if metric == "sqeuclidean":
        return x.square().sum(1, keepdim=True) - 2 * products
    merits = products + weights[:, None] * best.terms.view(shape)
    return merits if metric == "dot" else -merits
