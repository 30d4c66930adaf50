"""Nested-lattice codes on a CPU. The functions are those of ``reference.py``, for contiguous tensors."""

import functools

import numpy as np
import torch
from torch import Tensor

from ...._runtime.cpu import run_in_threads
from ..code import LARGEST, Code
from ..pairing import Pairing
from . import loops

_SEARCH_WORK = 20  # for a nearest point, in simple array operations


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _codebook_units(code: Code) -> tuple[float, ...]:
    return tuple(unit / code.denominator for unit in code.units)


def nearest_points(x: Tensor) -> Tensor:
    x = _widened(x)
    points = torch.empty_like(x)
    task = functools.partial(loops.nearest_points, x.numpy(), points.numpy(), (0,) * x.shape[1])
    run_in_threads(task, len(x), _SEARCH_WORK)
    return points


def encode(x: Tensor, code: Code) -> Tensor:
    codes = x.new_zeros(len(x), code.levels + 1, dtype=code.index_dtype)
    settings = code.q, code.units, code.reach, LARGEST, (0,) * code.dimension
    task = functools.partial(loops.encode, _widened(x).numpy(), codes.numpy(), *settings)
    run_in_threads(task, len(x), _SEARCH_WORK * (code.levels + 1))
    return codes


def decode(codes: Tensor, codebook: Tensor, code: Code, dtype: torch.dtype) -> Tensor:
    shape = *codes.shape[:-2], codes.shape[-2] * code.dimension
    x = codes.new_zeros(shape, dtype=torch.promote_types(dtype, torch.float32))
    flat, blocks = codes.view(-1, code.levels + 1).numpy(), x.view(-1, code.dimension).numpy()
    settings = codebook.numpy(), code.q, _codebook_units(code)
    task = functools.partial(loops.decode, flat, *settings, blocks, (0,) * code.dimension)
    run_in_threads(task, len(flat), code.levels)
    return x.to(dtype)


def dot(queries: Tensor, codes: Tensor, codebook: Tensor, code: Code, pairing: Pairing) -> Tensor:
    if not queries.is_floating_point():
        queries = decode(queries, codebook, code, torch.float32)
    left, blocks = _widened(queries).view(-1, code.dimension), codes.shape[-2]
    results = left.new_empty(pairing.shape)
    operands = left.numpy(), codes.view(-1, code.levels + 1).numpy(), codebook.numpy()
    layout = np.array(pairing.axes), blocks, results.view(-1).numpy(), (0,) * code.dimension
    task = functools.partial(loops.dot, *operands, code.q, _codebook_units(code), *layout)
    run_in_threads(task, results.numel(), blocks * code.levels)
    return results.to(queries.dtype)
