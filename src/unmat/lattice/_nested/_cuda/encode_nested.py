"""The encoder."""

import torch
from torch import Tensor

from ...._runtime import Kernel, cdiv, kernel_variants
from ..code import Code
from .code import FEW_THREADS, SAMPLE, code_defines, unit_fields


@kernel_variants((), [(torch.float32, SAMPLE)])
def kernel(dtype: torch.dtype, code: Code) -> Kernel:
    return Kernel(__file__, "encode_nested", ELEMENT=dtype, **code_defines(code))


def encode(x: Tensor, code: Code) -> Tensor:
    codes, count = x.new_empty(x.shape[0], code.levels + 1, dtype=code.index_dtype), x.shape[0]
    launch = kernel(x.dtype, code._replace(scale=1.0)).bind(x.device, cdiv(count, FEW_THREADS), FEW_THREADS)
    launch(**unit_fields(code), x=x.data_ptr(), codes=codes.data_ptr(), total=count, reach=code.reach)
    return codes
