"""``LatticeIndex`` and its file.

Version 1 has the settings ``dim``, ``metric``, ``seed`` and ``next_id``. Its tensors are the live rows'
``Columns``, the ``centre``, and ``first_rows``, which are the true vectors until the centre is fixed.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor

from .._core import saving
from .._core.checks import (
    Device,
    check_floats,
    check_same_device,
    checked_count,
    checked_device,
    checked_seed,
)
from .._core.rng import signed
from .._runtime import Backend, is_unrecorded, needs_derivative, uncompiled, without_autocast
from ._encoding import check_range
from ._format import BLOCK, Rotation
from ._functions import checked_bits
from ._index_ids import Ids, check_distinct, checked_ids, refuse_any
from ._index_rows import Columns, Contents, centre_of, code_into, varying_scores
from ._reranking import Rerank, check_rerank, reranked
from ._scoring import check_metric
from ._search import best_rows, find_best_rows, with_derivative_of

_FILE = saving.Format("unmat.lattice.LatticeIndex", 1)
_CENTRE_ROWS = 32  # The mean of so many costs the codes 0.1 dB, and that of one would cost 3.
_LARGEST_ID, _MOST_RESULTS = 2**63 - 1, 2**24


class LatticeIndex:
    """A vector index for nearest-neighbour search at 1 to 4 bits a number, with nothing to train.

    ``metric`` is ``"dot"``, ``"sqeuclidean"`` or ``"cosine"`` (1 − cos). Rows may come and go at any time.

    >>> vectors, index = torch.randn(1000, 64), LatticeIndex(64, metric="cosine")
    >>> index.add(vectors)
    >>> index.remove([7])
    >>> index.search(vectors[8], 3, allowed=[7, 8])[1]
    tensor([ 8, -1, -1])
    """

    def __init__(
        self, dim: int, *, bits: int = 4, metric: str = "dot", seed: int = 0, device: Device = None
    ) -> None:
        dim, bits = checked_count("dim", dim, "an integer from 1 to 2²⁴", 1, 2**24), checked_bits(bits)
        check_metric(metric)
        self._rotation, self._metric = Rotation(dim, signed(checked_seed(seed)), True), metric
        self._next_id, self._lock = 0, threading.RLock()
        with torch.inference_mode(False):
            columns = Columns.empty(0, self._rotation, bits, checked_device(device))
            self._contents = Contents.of(
                columns, columns.terms.new_zeros(dim), columns.terms.new_empty(0, dim)
            )

    @property
    def dim(self) -> int:
        """The length of a vector."""
        return self._rotation.features

    @property
    def bits(self) -> int:
        """Those of each number."""
        return self._contents.room.codes.shape[2]

    @property
    def metric(self) -> str:
        """What ``search`` ranks by."""
        return self._metric

    @property
    def device(self) -> torch.device:
        """Where the rows are."""
        return self._contents.centre.device

    @property
    def nbytes(self) -> int:
        """All that it holds: the codes, 20 bytes or more for each row, and any room to grow."""
        room, _, live, _, table, centre, first_rows = self._contents
        return sum(part.nbytes for part in (*room, live, table, centre, first_rows) if part is not None)

    def __len__(self) -> int:
        contents = self._contents
        return len(contents.used.ids) - contents.removed

    def __repr__(self) -> str:
        return (
            f"LatticeIndex({len(self)} rows, dim={self.dim}, bits={self.bits}, metric={self._metric!r}, "
            f"device='{self.device}')"
        )

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        # What was made in inference mode could not be written to outside it.
        with self._lock, torch.inference_mode(False), torch.no_grad(), without_autocast(self.device):
            yield

    def _check_vectors(self, name: str, vectors: Tensor, shape: str, most_dims: float) -> None:
        check_floats(name, vectors)
        if not 0 < vectors.dim() <= most_dims or vectors.shape[-1] != self._rotation.features:
            raise ValueError(f"{name} must be [{shape}, {self.dim}]; got shape {tuple(vectors.shape)}.")
        check_same_device(name, vectors, "the index", self.device)

    def _new_ids(self, ids: Ids | None, count: int) -> Tensor:
        if ids is None:
            if self._next_id + count > _LARGEST_ID + 1:
                raise ValueError("The ids cannot count up past int64's largest. Pass ids.")
            return torch.arange(count, device=self.device) + min(self._next_id, _LARGEST_ID)
        ids = checked_ids("ids", ids, self.device)
        if len(ids) != count:
            raise ValueError(f"ids must have one id for each of the {count} vectors; got {len(ids)}.")
        check_distinct(ids)
        refuse_any(
            ids, self._contents.places_of(ids) >= 0, "ids holds {}, which the index has. Remove it first."
        )
        return ids

    @uncompiled
    def add(self, vectors: Tensor, ids: Ids | None = None) -> None:
        """Store vectors [N, dim], or one. Ids are distinct, and by default count up from the largest yet.

        If it raises, the index is as it was. It waits for the device.
        """
        self._check_vectors("vectors", vectors, "N", 2)
        with self._changing():
            vectors = torch.atleast_2d(vectors.detach())
            ids = self._new_ids(ids, len(vectors))
            if not len(vectors):
                return
            check_range(vectors, "vectors")
            is_centred = len(self) > len(self._contents.first_rows)
            contents = self._appended(vectors, ids) if is_centred else self._centred_anew(vectors, ids)
            self._contents, self._next_id = contents, max(self._next_id, int(ids.max()) + 1)

    def _centred_anew(self, vectors: Tensor, ids: Tensor) -> Contents:
        old, few = self._contents, len(self._contents.first_rows)
        centre = centre_of([old.first_rows, vectors], self._metric)
        columns = Columns.empty(few + len(ids), self._rotation, self.bits, self.device)
        for own, rows in ((slice(few), old.first_rows), (slice(few, None), vectors)):
            code_into(columns.taken(own), rows, centre, self._metric, self._rotation)
        columns.ids[:few], columns.ids[few:] = old.used.ids, ids
        is_fixed = len(columns.ids) >= _CENTRE_ROWS
        return Contents.of(
            columns,
            centre,
            centre.new_empty(0, self.dim) if is_fixed else torch.cat([old.first_rows, vectors]),
        )

    def _appended(self, vectors: Tensor, ids: Tensor) -> Contents:
        old, start = self._contents, len(self._contents.used.ids)
        room, live = old.room.with_room(start, start + len(ids)), old.live
        target = room.taken(slice(start, start + len(ids)))
        code_into(target, vectors, old.centre, self._metric, self._rotation)
        target.ids.copy_(ids)
        if live is not None and room is not old.room:
            live = torch.cat([live, live.new_ones(len(room.ids) - len(live))])
        used, table = room.taken(slice(start + len(ids))), old.table.extended(ids, start, live)
        return old._replace(room=room, used=used, live=live, table=table)

    @uncompiled
    def remove(self, ids: Ids) -> None:
        """Forget these ids' rows. If one is unknown or repeated, it raises and removes none."""
        with self._changing():
            old, ids = self._contents, checked_ids("ids", ids, self.device)
            check_distinct(ids)
            places, removed = old.places_of(ids), old.removed + len(ids)
            refuse_any(ids, places < 0, "ids holds {}, which the index does not have.")
            if not len(ids):
                return
            live = torch.ones_like(old.room.ids, dtype=torch.bool) if old.live is None else old.live
            if 4 * removed <= len(old.used.ids) and not len(old.first_rows):
                self._contents = old._replace(live=live.index_fill_(0, places, False), removed=removed)
            else:
                kept = old._replace(live=live.index_fill(0, places, False)).live_rows()
                first_rows = old.first_rows[kept] if len(old.first_rows) else old.first_rows
                self._contents = Contents.of(old.used.taken(kept), old.centre, first_rows)

    def search(
        self, queries: Tensor, k: int, *, allowed: Ids | None = None, rerank: Rerank | None = None,
        backend: Backend | None = None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """Return the estimated scores and the ids [..., k] of the best rows for queries [..., dim], in order.

        Only ids in ``allowed`` are returned. Where fewer than ``k`` can be, the rest are −1, with an infinite
        score. ``rerank`` is a tensor of the true vectors by id, or a function from a vector of ids to theirs.
        The best few candidates are then ordered by their true scores, which waits for the device.
        """
        self._check_vectors("queries", queries, "...", torch.inf)
        k, contents = checked_count("k", k, "an integer from 0 to 2²⁴", 0, _MOST_RESULTS), self._contents
        rotation, metric = self._rotation, self._metric
        rows = contents.rows(
            metric, None if allowed is None else checked_ids("allowed", allowed, self.device)
        )

        def estimate(x: Tensor, count: int) -> tuple[Tensor, Tensor]:
            return best_rows(x.detach(), *rows, *rotation[1:], count, metric, backend)

        if rerank is not None:
            check_rerank(rerank, self.dim)
            return reranked(queries, estimate, k, self.bits, metric, rerank)
        if is_unrecorded(queries):  # An operator's call would take a tenth as long as a million rows do.
            return find_best_rows(queries, rows, rotation, k, metric, backend)
        scores, ids = estimate(queries, k)
        if len(rows.codes) and needs_derivative(queries):
            best = contents.used.taken(contents.places_of(ids.flatten()))
            varying = varying_scores(queries, best, contents.centre, metric, rotation, backend)
            scores = with_derivative_of(varying.view(ids.shape).masked_fill(ids < 0, 0), scores)
        return scores, ids

    def to(self, device: torch.device | str | int) -> Self:
        """Move it to ``device``, as a module moves, and return it."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a device; got {device!r}.")
        with self._changing():
            if (target := checked_device(device)) != self.device:
                self._take(self._tensors(), target)
        return self

    def _tensors(self) -> dict[str, Tensor]:
        contents = self._contents
        columns = contents.used.taken(contents.live_rows())
        return dict(columns._asdict(), centre=contents.centre, first_rows=contents.first_rows)

    def _take(self, tensors: dict[str, Tensor], device: torch.device) -> None:
        own = {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}
        columns = Columns(*(own[name] for name in Columns._fields))
        self._contents = Contents.of(columns, own["centre"], own["first_rows"])

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        with self._lock:
            return dict(
                dim=self.dim, metric=self._metric, seed=self._rotation.seed, next_id=self._next_id
            ), self._tensors()

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, Tensor]], device: Device = None) -> None:
        settings, tensors = state
        codes = tensors["codes"]
        if codes.dim() != 3:
            raise ValueError("its tensors do not agree")
        options = dict(bits=codes.shape[2], metric=settings["metric"], seed=settings["seed"])
        LatticeIndex.__init__(
            self, settings["dim"], **options, device=codes.device if device is None else device
        )
        self._next_id = checked_count("next_id", settings["next_id"], "an id", 0, _LARGEST_ID + 1)
        rows, few = len(codes), len(codes) if tensors["first_rows"].numel() else 0
        shapes = (
            (rows, self._rotation.width // BLOCK, self.bits),
            (rows,),
            (rows,),
            (rows,),
            (self.dim,),
            (few, self.dim),
        )
        for (name, own), shape in zip(self._tensors().items(), shapes, strict=True):
            if (tensors[name].dtype, tensors[name].shape) != (own.dtype, shape):
                raise ValueError("its tensors do not agree")
        with self._changing():
            self._take(tensors, self.device)

    def save(self, path: saving.FilePath) -> None:
        """Write a safetensors file. Whatever was at ``path`` stays whole until the new one is."""
        saving.save(path, _FILE, *self.__getstate__())

    @classmethod
    def load(cls, path: saving.FilePath, device: Device = None) -> Self:
        """Read a saved index onto ``device``, or PyTorch's default one."""
        state, index, target = saving.load(path, _FILE), cls.__new__(cls), checked_device(device)
        with saving.blaming(path):
            index.__setstate__(state, target)
        return index


def first_id(index: LatticeIndex) -> int:
    """Return the id of its oldest row, or −1. Two indexes whose ids count up by default have the same."""
    contents = index._contents
    if not len(index):
        return -1
    return int(contents.used.ids[0 if contents.live is None else contents.live.view(torch.uint8).argmax()])
