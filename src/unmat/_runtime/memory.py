"""Memory as kernels take it: aligned, and with several buffers in one allocation.

A tensor for each buffer would take longer than a small kernel runs.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import gpu
from .torch_compat import current_device, empty_on_current_gpu


class Region(NamedTuple):
    """Some bytes of an allocation, which it keeps alive. An empty one has the address 0."""

    memory: Tensor
    offset: int
    size: int
    address: int

    def view(self, dtype: torch.dtype) -> Tensor:
        """Return it as a vector."""
        return self.memory[self.offset : self.offset + self.size].view(dtype)

    def skip(self, size: int) -> "Region":
        """Return what follows its first bytes."""
        return Region(self.memory, self.offset + size, self.size - size, self.address + size)

    def clear(self) -> None:
        """Fill it with zeros."""
        gpu.clear_words(self.memory.device, self.address, self.size // 4)


def address(tensor: Tensor | None) -> int:
    """Return where a tensor starts, or null for none."""
    return 0 if tensor is None else tensor.data_ptr()


def contiguous(tensor: Tensor | None) -> Tensor | None:
    """Return the tensor, if there is one, or its contiguous copy."""
    return None if tensor is None else tensor.contiguous()


def aligned(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy, contiguous and on a boundary of 16 bytes."""
    is_ready = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 and not tensor.is_neg()
    return tensor if is_ready else tensor.clone(memory_format=torch.contiguous_format)


def empty(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return an uninitialised tensor as quickly as ``allocator`` does, for a size that keeps changing."""
    if device.type == "cuda" and current_device() == device.index:
        return empty_on_current_gpu(shape, strides, dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """Return a maker of uninitialised tensors. It allocates as compiled graphs do, in half the time."""
    shape, index = tuple(shape), device.index
    strides = torch.empty(shape, dtype=dtype, device="meta").stride()
    usual = functools.partial(torch.empty, shape, dtype=dtype, device=device)
    if device.type != "cuda":
        return usual
    return lambda: empty_on_current_gpu(shape, strides, dtype) if current_device() == index else usual()


def allocate(device: torch.device, *sizes: int) -> list[Region]:
    """Return uninitialised regions of these sizes in bytes, each aligned to 256."""
    offsets, total = [], 0
    for size in sizes:
        offsets.append(total)
        total += size + -size % 256
    memory = torch.empty(total, dtype=torch.uint8, device=device)
    base = memory.data_ptr()
    return [Region(memory, at, size, size and base + at) for at, size in zip(offsets, sizes, strict=True)]
