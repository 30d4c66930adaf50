"""What the ways of keeping a layer's keys and values share."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._runtime import Backend
from ..attention import Selection
from ..attention._internal import Logits
from ._host_memory import empty_on_host
from ._prefetch import Prefetch


class Tokens(abc.ABC):
    """Its first two ``arrays`` are [B, Hkv, capacity, ...], and are those that ``offload`` keeps on the host.

    It does not count its tokens. ``counters`` are those of the layer's index.
    """

    is_exact: ClassVar[bool]
    spare_share: ClassVar[float]  # of its length, by which it grows at least
    arrays: list[Tensor]
    _prefetched: Prefetch | None = None  # Cropping or moving rows drops it, as it would be stale.

    def __init__(self, like: Tensor, offload: bool, backend: Backend | None) -> None:
        with torch.inference_mode(False):
            self.like = like.new_empty(*like.shape[:2], 0, like.shape[3])
        self.offload, self.backend = offload, backend

    def __getstate__(self) -> dict[str, Any]:
        """A plain copy of an offloaded array would be in the GPU's memory."""
        arrays = [array.cpu() if self.offload and at < 2 else array for at, array in enumerate(self.arrays)]
        return vars(self) | {"arrays": arrays, "_prefetched": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for at, array in enumerate(self.arrays[: 2 * self.offload]):
            self.arrays[at] = self._empty(at, array.shape, array.dtype).copy_(array)

    @property
    def capacity(self) -> int:
        """The tokens that it has room for."""
        return self.arrays[0].shape[2]

    @property
    def nbytes(self) -> int:
        """Those that are not offloaded."""
        return sum(array.nbytes for array in self.arrays[2 * self.offload :])

    def _empty(self, number: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with torch.inference_mode(False):  # or it could not be updated outside that mode
            if self.offload and number < 2:
                return empty_on_host(shape, dtype, self.like.device)
            return self.like.new_empty(shape, dtype=dtype)

    def _held(self, number: int, array: Tensor, length: int) -> Tensor:
        """Return the part of an array that so many tokens use."""
        return array[:, :, :length] if number < 2 else array

    def _replace(self, layout: Sequence[tuple[Sequence[int], torch.dtype]], length: int, rows: Any) -> None:
        """All are allocated first, so that nothing is lost if memory runs out."""
        arrays = [self._empty(number, *one) for number, one in enumerate(layout)]
        for number, (old, new) in enumerate(zip(self.arrays, arrays, strict=False)):
            self._held(number, new, length).copy_(self._held(number, old, length)[rows])
        self.arrays = arrays

    def reserve(self, capacity: int, length: int) -> None:
        """Move its ``length`` tokens to arrays of that capacity."""
        self._replace(self._layout(len(self.like), capacity), length, slice(None))

    def take_rows(self, rows: Tensor, length: int) -> None:
        """Make row i what row ``rows[i]`` was; in place if their number stays."""
        self._prefetched = None
        if len(rows) == len(self.like):
            for number, array in enumerate(self.arrays):
                (held := self._held(number, array, length)).copy_(held[rows])
            return
        self._replace(self._layout(len(rows), self.capacity), length, rows)
        with torch.inference_mode(False):
            self.like = self.like.new_empty(len(rows), *self.like.shape[1:])

    def prefetch(self, length: int, room: int) -> None:  # noqa: B027
        """Begin that ``read``, if it can go on beside the device's other work."""

    @abc.abstractmethod
    def _layout(self, batch: int, capacity: int) -> list[tuple[Sequence[int], torch.dtype]]:
        """Return the shape and type of each array."""

    @abc.abstractmethod
    def write(
        self, keys: Tensor, values: Tensor, real: Tensor | None, start: int, counters: Tensor | None
    ) -> None:
        """Add tokens [B, Hkv, n, D] that the counters do not have yet. ``real`` [B, n] marks no padding."""

    @abc.abstractmethod
    def read(self, length: int, room: int = 0) -> Sequence[Tensor]:
        """Return all its keys and values in the device's own memory, followed by ``room`` for more."""

    @abc.abstractmethod
    def append(self, key: Tensor, value: Tensor, real: Tensor | None, counters: Tensor) -> None:
        """Add one token, as ``write`` does, with no sync."""

    @abc.abstractmethod
    def attend(self, query: Tensor, selection: Selection, logits: Logits, counters: Tensor) -> Tensor:
        """Return attention [B, H, D] over the listed tokens, with no sync."""

    @abc.abstractmethod
    def crop(self, length: int, kept: int) -> None:
        """Go from ``length`` tokens to the first ``kept``."""
