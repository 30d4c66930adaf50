"""Waiting for a GPU at little cost, and keeping the work on a stateful object in order."""

import contextlib
import ctypes
import functools
import gc
import threading
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .torch_compat import current_raw_stream

_GLANCES = 1000  # some tens of microseconds, during which other threads lack the GIL
_CAPTURING = threading.RLock()


@functools.lru_cache(maxsize=256)
def _stream(index: int, handle: int) -> torch.cuda.Stream:
    return torch.cuda.current_stream(index)


def current_stream(device: torch.device) -> torch.cuda.Stream:
    """Return what ``torch.cuda.current_stream`` does, which takes microseconds to build its answer."""
    return _stream(device.index, current_raw_stream(device.index))


def is_capturing(device: torch.device) -> bool:
    """Say whether work for ``device`` would now go into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def undisturbed_capture() -> Iterator[None]:
    """Hold off our other captures and the garbage collector: freeing an old graph would ruin the new one."""
    with _CAPTURING:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if was_collecting:
                gc.enable()


def switch_stream(last: torch.cuda.Stream, current: torch.cuda.Stream, tensors: Iterable[Tensor]) -> None:
    """Make ``current`` wait for ``last``, and keep the memory of ``tensors`` until it is done with them."""
    current.wait_stream(last)
    for tensor in tensors:
        tensor.record_stream(current)


class _Reply(threading.local):
    """A word of the host's memory for a kernel to write. Copying one back takes as long as a small kernel."""

    def __init__(self) -> None:
        self._memory = torch.zeros(1, dtype=torch.int64, device="cpu", pin_memory=True)
        self._address = self._memory.data_ptr()
        self._word = ctypes.c_int64.from_address(self._address)
        self._writer: torch.device | None = None

    def expect(self, device: torch.device) -> int:
        """Set the word to 0, and return its address."""
        if self._writer is not None:  # The last wait was interrupted, and its kernel may yet write.
            torch.cuda.synchronize(self._writer)
        self._word.value, self._writer = 0, device
        return self._address

    def wait(self) -> int:
        """Return the word, once the current stream has finished."""
        assert self._writer is not None
        current_stream(self._writer).synchronize()
        self._writer = None
        return self._word.value

    def watch(self) -> int:
        """Return the word as soon as its one write arrives, which may be long before its kernel ends."""
        word = self._word
        for _ in range(_GLANCES):
            if word.value:
                self._writer = None
                return word.value
        return self.wait()


reply = functools.cache(_Reply)
