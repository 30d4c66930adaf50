"""The beam search for a block's codes."""

import torch
from torch import Tensor

from ..._runtime import Kernel, cdiv, gpu, kernel_variants
from .._beam import WIDTH, centred_codewords

SEARCH_BYTES = 48 * WIDTH  # of shared memory, for a warp


def search_defines() -> dict[str, str]:
    """Return the macros of ``beam.cuh``."""
    return {"CENTRED": ",".join(map(str, centred_codewords().long().flatten().tolist()))}


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "encode_blocks", **search_defines())


def encode(targets: Tensor, bits: int) -> Tensor:
    device, count, warps = targets.device, len(targets), kernel().constants.WARPS
    codes = targets.new_empty(count, bits, dtype=torch.uint8)
    blocks = min(cdiv(count, warps), 12 * gpu.limits(device).multiprocessors)
    launch = kernel().bind(device, blocks, 32 * warps, warps * SEARCH_BYTES)
    launch(targets=targets.data_ptr(), codes=codes.data_ptr(), blocks=count, bits=bits, warps=blocks * warps)
    return codes
