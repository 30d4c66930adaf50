"""The levels of a Walsh–Hadamard transform whose partners lie too far apart for shared memory."""

import torch
from torch import Tensor

from ..._runtime import Kernel, kernel_variants

LEVELS, _THREADS = 5, 256


@kernel_variants(usual=(), rare=[(torch.float32, torch.bfloat16)])
def kernel(source: torch.dtype, target: torch.dtype) -> Kernel:
    return Kernel(__file__, "hadamard_high_levels", SOURCE=source, TARGET=target)


def transform(source: Tensor, target: Tensor, first_level: int) -> None:
    """Take the next ``LEVELS``."""
    blocks = source.numel() // (_THREADS << LEVELS)
    launch = kernel(source.dtype, target.dtype).bind(source.device, blocks, _THREADS)
    launch(source=source.data_ptr(), target=target.data_ptr(), first_level=first_level)
