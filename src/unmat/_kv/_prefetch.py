"""Brings offloaded keys and values to the GPU while it works on something else."""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime import current_stream

_copy_stream = functools.cache(torch.cuda.Stream)


class Prefetch:
    """Copies of the first ``length`` tokens of arrays [B, Hkv, capacity, D], with ``room`` for more."""

    def __init__(self, arrays: Sequence[Tensor], length: int, room: int) -> None:
        (batch, heads, _, dimensions), device = arrays[0].shape, arrays[0].device
        self.extent, self._join = (length, room), None
        self._copies = [array.new_empty(batch, heads, length + room, dimensions) for array in arrays]
        if device.type != "cuda":
            self._copy(arrays, length)
            return
        current, aside = current_stream(device), _copy_stream(device)
        aside.wait_stream(current)
        # Even if nobody takes the copies, their memory must not be reused until they are written.
        self._join = weakref.finalize(self, current.wait_stream, aside)
        self._join.atexit = False
        with torch.cuda.stream(aside):
            self._copy(arrays, length)

    def _copy(self, arrays: Sequence[Tensor], length: int) -> None:
        """A head is contiguous, so a copy engine takes it. A strided copy would be a kernel."""
        for copy, array in zip(self._copies, arrays, strict=True):
            for target, source in zip(copy.flatten(0, 1), array.flatten(0, 1), strict=True):
                target[:length] = source[:length]

    def take(self) -> Sequence[Tensor]:
        """Return the copies, for work on the stream that was current when they were begun."""
        if self._join is not None:
            self._join()
        return self._copies
