"""The CUDA kernels of nested-lattice codes, and mirrors of the structs that they take."""

import functools
from typing import NamedTuple

import torch

from ..._runtime.launch import FLOAT_TYPES, Kernel
from .code import Code
from .pairing import Axis


class NearestTask(NamedTuple):
    """Mirrors the struct in ``kernels/nearest.cu``."""

    x: int
    points: int
    total: int


class UnitsTask(NamedTuple):
    """Mirrors the struct in ``kernels/nested.cuh``."""

    first: float
    second: float
    third: float


class EncodeTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/nested_encode.cu``."""

    x: int
    codes: int
    total: int
    reach: float


class DecodeTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/nested_decode.cu``."""

    codebook: int
    codes: int
    x: int
    total: int
    threads: int


class AddressesTask(NamedTuple):
    """Mirrors the addresses of the struct in ``kernels/nested_dot.cu``."""

    codebook: int
    queries: int
    codes: int
    results: int
    partials: int
    arrivals: int


class SharesTask(NamedTuple):
    """Mirrors its last fields."""

    blocks: int
    lanes: int
    tiles: int
    parts: int


@functools.cache
def _kernel(
    file: str, name: str, argument: tuple[type, ...], dtype: torch.dtype, **defines: object
) -> Kernel:
    texts = {key: str(value) for key, value in defines.items()}
    return Kernel(f"lattice/kernels/{file}.cu", name, argument, ELEMENT=FLOAT_TYPES[dtype], **texts)


def _of_code(code: Code) -> dict[str, object]:
    return {
        "DIMENSION": code.dimension,
        "Q": code.q,
        "LEVELS": code.levels,
        "ENTRIES": code.entries,
        "INDEX": "short" if code.index_dtype == torch.int16 else "int",
        "COORDINATE": "int" if code.dimension == 1 else "signed char",
    }


def nearest(dtype: torch.dtype, dimension: int) -> Kernel:
    """Return the kernel of ``nearest_point``."""
    return _kernel("nearest", "nearest_points", (NearestTask,), dtype, DIMENSION=dimension)


@functools.lru_cache(maxsize=256)
def encode(dtype: torch.dtype, code: Code) -> Kernel:
    """Return the encoder. Like the kernels below, it is built once for all scales."""
    return _kernel("nested_encode", "encode_nested", (UnitsTask, EncodeTask), dtype, **_of_code(code))


@functools.lru_cache(maxsize=256)
def decode(dtype: torch.dtype, code: Code, copies: bool) -> Kernel:
    """Return the decoder, which ``copies`` the codebook to shared memory or not."""
    defines = {"COPIES": int(copies), **_of_code(code)}
    return _kernel("nested_decode", "decode_nested", (UnitsTask, DecodeTask), dtype, **defines)


def dot(dtype: torch.dtype, code: Code, lookup: str, rows: int) -> Kernel:
    """Return the product for queries of floats, or of integer codes."""
    is_coded, argument = not dtype.is_floating_point, (UnitsTask, AddressesTask, Axis, Axis, Axis, SharesTask)
    defines = {"CODED": int(is_coded), "LOOKUP": lookup, "ROWS": rows, **_of_code(code)}
    return _kernel("nested_dot", "dot_nested", argument, torch.float32 if is_coded else dtype, **defines)
