"""The vector work between two passes over implicit costs."""

import torch

from ..._runtime import Constants, Kernel, kernel_variants
from .state import METHODS

THREADS = Constants("transport/_cuda/update_potentials.cu").THREADS


@kernel_variants([(real, quadratic) for real in (torch.float32, torch.float64) for quadratic in METHODS])
def kernel(real: torch.dtype, quadratic: bool) -> Kernel:
    return Kernel(__file__, "update_potentials", REAL=real, METHOD=METHODS[quadratic])
