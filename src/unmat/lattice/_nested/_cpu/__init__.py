"""Nested-lattice codes on a CPU. The functions are those of ``reference.py``, for contiguous tensors."""

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...._runtime.cpu import run_in_threads
from ..code import LARGEST, Code
from ..pairing import Pairing
from . import dots, loops

_SEARCH_WORK = 20  # for a nearest point, in simple array operations
_RETRIES = 4096  # by which any scale has overflowed


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@functools.lru_cache(maxsize=64)
def _factors(code: Code) -> NDArray[np.float64]:
    """Return NaN, and then the unit of the codebook's integers after each count of retries."""
    doublings, steps = np.divmod(np.arange(_RETRIES, dtype=np.int32), 3)
    with np.errstate(over="ignore"):
        return np.append(np.nan, np.ldexp(np.array(code.units)[steps] / code.denominator, doublings))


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
    flat = codes.numpy().reshape(-1, code.levels + 1)
    blocks = np.zeros((len(flat), code.dimension), np.float64 if dtype is torch.float64 else np.float32)
    settings = codebook.numpy(), _factors(code), code.q
    task = functools.partial(loops.decode, flat, *settings, blocks, (0,) * code.dimension)
    run_in_threads(task, len(flat), code.levels)
    return torch.from_numpy(blocks.reshape(*codes.shape[:-2], -1)).to(dtype)


def dot(queries: Tensor, codes: Tensor, codebook: Tensor, code: Code, pairing: Pairing) -> Tensor:
    if not queries.is_floating_point():
        queries = decode(queries, codebook, code, torch.float32)
    left, blocks = _widened(queries).numpy().reshape(-1), codes.shape[-2]
    results = np.empty(pairing.shape, left.dtype)
    operands = left, codes.numpy().reshape(-1), codebook.numpy(), _factors(code), code.q
    layout = np.array(pairing.axes), blocks, results.reshape(-1), (0,) * code.dimension, (0,) * code.levels
    run_in_threads(functools.partial(dots.dot, *operands, *layout), results.size, blocks * code.levels)
    return torch.from_numpy(results).to(queries.dtype)
