"""The decoder."""

import torch
from torch import Tensor

from ...._runtime import Kernel, cdiv, gpu, kernel_variants
from ..code import Code
from .code import FEW_THREADS, SAMPLE, THREADS, code_defines, codebook_bytes, is_worth_copying, unit_fields


@kernel_variants((), [(torch.float16, SAMPLE, True), (torch.float64, Code(4, 5, 3, 1.0), False)])
def kernel(dtype: torch.dtype, code: Code, copies: bool) -> Kernel:
    return Kernel(__file__, "decode_nested", ELEMENT=dtype, COPIES=copies, **code_defines(code))


def decode(codes: Tensor, codebook: Tensor, code: Code, dtype: torch.dtype) -> Tensor:
    x = codes.new_empty(*codes.shape[:-2], codes.shape[-2] * code.dimension, dtype=dtype)
    count, most = x.numel() // code.dimension, 4 * gpu.limits(x.device).multiprocessors
    copies = count >= most * THREADS and is_worth_copying(code, count / most)
    blocks, threads = (most, THREADS) if copies else (cdiv(count, FEW_THREADS), FEW_THREADS)
    chosen = kernel(dtype, code._replace(scale=1.0), copies)
    chosen.bind(x.device, blocks, threads, copies * codebook_bytes(code))(
        **unit_fields(code), codebook=codebook.data_ptr(), codes=codes.data_ptr(), x=x.data_ptr(),
        total=count, threads=blocks * threads,
    )  # fmt: skip
    return x
