"""The cards that kernels are checked for, and the switch that runs the GPU tests as one of them."""

import functools
import os

from unmat._runtime import gpu, launch, nvrtc
from unmat._runtime.gpu import Limits

CARDS = {
    80: Limits(80, 108, 166_912),  # A100
    86: Limits(86, 82, 101_376),  # RTX 3090
    90: Limits(90, 132, 232_448),  # H100
    100: Limits(100, 148, 232_448),  # B200
    120: Limits(120, 170, 101_376),  # RTX 5090
}


def emulate_if_asked():
    """Take the paths of the older card in ``UNMAT_TEST_AS``. Its PTX is loaded, for the driver to compile."""
    if not (asked := os.environ.get("UNMAT_TEST_AS")):
        return
    limits = CARDS[int(asked)]

    @functools.cache
    def load_ptx(source, device):
        ptx, _ = nvrtc.compile_source(source, limits.capability, output="PTX")
        return nvrtc.checked(nvrtc.cuda_binding("driver").cuModuleLoadData(ptx))

    gpu.limits = lambda device: limits
    gpu.is_hopper = lambda device: device.type == "cuda" and limits.capability == gpu.HOPPER
    launch._load_module = load_ptx
