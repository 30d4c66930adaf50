"""Tensors that a GPU takes for its own, though they lie in pinned host memory and are read across the bus."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._runtime import gpu
from .._runtime.nvrtc import checked, cuda_binding

_RESERVE = 2**30  # Pinned memory cannot be swapped out, so the last of it would stall or kill the process.


def _available_bytes() -> int:
    import psutil

    available: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # A container may have less than its machine.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_bytes())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available - _RESERVE


def _refusal(size: int, reason: str) -> MemoryError:
    return MemoryError(
        f"offload=True needs another {size / 2**30:.2f} GiB of pinned host memory, but {reason}. "
        "Use kv_bits, or a smaller batch or context."
    )


def _release(pages: Tensor, device: torch.device) -> None:
    driver = cuda_binding("driver")
    with gpu.in_context(device):
        driver.cuCtxSynchronize()  # Queued kernels may still use it.
        driver.cuMemHostUnregister(pages.data_ptr())


def _fresh_pages(size: int) -> Tensor:
    """Return host memory that all threads have faulted in. The driver's own takes six times as long."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    for advice in ("MADV_DONTFORK", "MADV_HUGEPAGE"):  # A fork would copy pinned pages at once.
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(getattr(mmap, advice))
    return torch.frombuffer(pages, dtype=torch.uint8).zero_()


class _Pinned:
    """PyTorch's own allocator would round the size up to a power of two, and never give it back."""

    def __init__(self, size: int, device: torch.device) -> None:
        driver, pages = cuda_binding("driver"), _fresh_pages(size)
        with gpu.in_context(device):
            outcome = driver.cuMemHostRegister(pages.data_ptr(), size, driver.CU_MEMHOSTREGISTER_DEVICEMAP)
            if outcome[0] == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise _refusal(size, "the driver could not pin it")
            checked(outcome)
            weakref.finalize(self, _release, pages, device).atexit = False
            mapped = int(checked(driver.cuMemHostGetDevicePointer(pages.data_ptr(), 0)))
        self.__cuda_array_interface__: dict[str, Any] = {
            "shape": (size,), "typestr": "|u1", "data": (mapped, False), "version": 2,
        }  # fmt: skip


def empty_on_host(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised tensor of that device. For any other than a GPU, it is an ordinary one."""
    if (size := math.prod(shape) * dtype.itemsize) > (available := _available_bytes()):
        raise _refusal(size, f"only {max(available, 0) / 2**30:.2f} GiB are free")
    if device.type != "cuda" or not size:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.as_tensor(_Pinned(size, device), device=device).view(dtype).view(*shape)
