"""The cards that kernels are checked for, and the switch that runs the GPU tests as one of them."""

import functools
import os

import pytest
import torch

from unmat._runtime import gpu, launch, nvrtc
from unmat._runtime.gpu import Limits

from . import shim

CARDS = {
    75: Limits(75, 40, 65_536, 15 << 30),  # T4
    80: Limits(80, 108, 166_912, 40 << 30),  # A100
    86: Limits(86, 82, 101_376, 24 << 30),  # RTX 3090
    90: Limits(90, 132, 232_448, 80 << 30),  # H100
    100: Limits(100, 148, 232_448, 180 << 30),  # B200
    120: Limits(120, 170, 101_376, 32 << 30),  # RTX 5090
}
TRITON_CARDS = [capability for capability in CARDS if capability >= gpu.AMPERE]


def as_shim(capability):
    """Return a card's limits with the shim's few multiprocessors."""
    return CARDS[capability]._replace(multiprocessors=shim.LIMITS.multiprocessors, memory_bytes=0)


def require_hopper():
    """Skip unless the GPU, or the shim if it is installed, is one."""
    if not gpu.is_hopper(torch.device("cuda", 0)):
        pytest.skip("only Hopper runs it")


def require_triton():
    """Likewise, unless it runs Triton's kernels."""
    if not gpu.runs_triton(torch.device("cuda", 0)):
        pytest.skip("this card does that in tiles")


def emulate_if_asked():
    """Take the paths of the older card in ``UNMAT_TEST_AS``. Its PTX is loaded, for the driver to compile."""
    if not (asked := os.environ.get("UNMAT_TEST_AS")):
        return
    limits = CARDS[int(asked)]
    shim.LIMITS = as_shim(limits.capability)

    @functools.cache
    def load_ptx(source, device):
        ptx, _ = nvrtc.compile_source(source, limits.capability, output="PTX")
        return nvrtc.checked(nvrtc.cuda_binding("driver").cuModuleLoadData(ptx))

    gpu.limits = lambda device: limits
    gpu.is_hopper = lambda device: device.type == "cuda" and limits.capability == gpu.HOPPER
    launch._load_module = load_ptx
