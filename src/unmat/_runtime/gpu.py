"""What a GPU offers, and the driver's context for it."""

import contextlib
import functools
import importlib.util
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .nvrtc import checked, cuda_binding
from .torch_compat import current_raw_stream

TURING, AMPERE, HOPPER = 75, 80, 90


class Limits(NamedTuple):
    """What launch shapes depend on."""

    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one block can have
    memory_bytes: int = 0


@functools.cache
def limits(device: torch.device) -> Limits:
    """Describe a GPU, or refuse one that the kernels do not run on."""
    card: Any = torch.cuda.get_device_properties(device)
    capability = 10 * card.major + card.minor
    if torch.version.hip or capability < TURING:
        raise ValueError(
            f"unmat's kernels need an NVIDIA GPU of compute capability 7.5 or later; {device} is "
            f"{card.name}. Move the tensors to the CPU, or pass backend='reference'."
        )
    return Limits(
        capability, card.multi_processor_count, card.shared_memory_per_block_optin, card.total_memory
    )


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Say whether a device is a Hopper GPU. Unlike ``limits``, this refuses none."""
    is_nvidia = device.type == "cuda" and not torch.version.hip
    return is_nvidia and torch.cuda.get_device_capability(device) == divmod(HOPPER, 10)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def runs_triton(device: torch.device) -> bool:
    """Say whether the Triton kernels can run. Where they cannot, PyTorch does their work in tiles."""
    return limits(device).capability >= AMPERE and _has_triton()


@functools.cache
def primary_context(device: torch.device) -> Any:
    """Return the context that PyTorch uses."""
    driver = cuda_binding("driver")
    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device.index))))


@contextlib.contextmanager
def in_context(device: torch.device) -> Iterator[None]:
    """Send driver calls to ``device``, though another is current or this thread has not touched CUDA."""
    driver = cuda_binding("driver")
    checked(driver.cuCtxPushCurrent(primary_context(device)))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


def clear_words(device: torch.device, address: int, count: int) -> None:
    """Queue the zeroing of ``count`` 32-bit words, in a third of the time that a tensor's ``zero_`` takes."""
    driver = cuda_binding("driver")
    if driver.cuCtxGetCurrent()[1] == primary_context(device):
        checked(driver.cuMemsetD32Async(address, 0, count, current_raw_stream(device.index)))
    else:
        with in_context(device):
            clear_words(device, address, count)
