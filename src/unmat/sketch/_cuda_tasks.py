"""The family's CUDA kernels, and mirrors of the structs that they take. Sizes are run-time arguments."""

import functools
from typing import NamedTuple

import torch

from .._runtime.launch import FLOAT_TYPES, Kernel
from ._layout import GAUSSIAN, normal_quantiles


class MatrixTask(NamedTuple):
    """Mirrors the struct in ``kernels/product.cuh``."""

    seed: int
    sketch_dim: int
    offset: int
    width: int
    bands: int
    scale: float


class VectorsTask(NamedTuple):
    """Mirrors the struct in ``kernels/product.cuh``."""

    source: int
    target: int
    vectors: int
    source_stride: int


class PiecesTask(NamedTuple):
    """Mirrors the struct in ``kernels/pieces.cuh``."""

    partials: int
    arrivals: int
    pieces: int
    span: int


class DenseTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/dense.cu``."""

    blocks: int


class HadamardTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/srht.cu``."""

    shuffled_bits: int
    tabled: int
    blocks: int
    busy_warps: int


class SparseTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/sparse.cu``."""

    slots: int
    blocks: int


class EntriesTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/entries.cu``."""

    tile: int
    top: int
    rows: int


def _of_kind(kind: int) -> dict[str, str]:
    defines = {"KIND": ("GAUSSIAN", "RADEMACHER", "SRHT", "SPARSE_SIGN")[kind]}
    if kind == GAUSSIAN:
        words = normal_quantiles(torch.device("cpu"))[: 2**15].half().view(torch.int64)
        defines["QUANTILES"] = ",".join(map(hex, words.tolist()))
    return defines


def _product(file: str, name: str, own: type, dtype: torch.dtype, **defines: object) -> Kernel:
    texts = {"ELEMENT": FLOAT_TYPES[dtype]} | {key: str(value) for key, value in defines.items()}
    return Kernel(f"sketch/kernels/{file}.cu", name, (MatrixTask, VectorsTask, PiecesTask, own), **texts)


def needs_tf32(kind: int, dtype: torch.dtype) -> bool:
    """Say whether no 16-bit type holds both the entries and the vectors."""
    return dtype == torch.float32 or (kind == GAUSSIAN and dtype == torch.bfloat16)


@functools.cache
def dense(kind: int, dtype: torch.dtype, lifts: bool, octets: int, on_hopper: bool) -> Kernel:
    """Return the Gaussian or Rademacher kernel whose blocks take 8 × ``octets`` vectors."""
    operand = "TensorFloat" if needs_tf32(kind, dtype) else FLOAT_TYPES[dtype]
    defines = {**_of_kind(kind), "OPERAND": operand, "LIFTS": int(lifts), "OCTETS": octets}
    return _product("dense", "multiply_dense", DenseTask, dtype, **defines, ON_HOPPER=int(on_hopper))


@functools.cache
def srht(dtype: torch.dtype, lifts: bool) -> Kernel:
    """Return the kernel for an SRHT or its transpose."""
    return _product("srht", "multiply_srht", HadamardTask, dtype, LIFTS=int(lifts))


@functools.cache
def sparse(dtype: torch.dtype, lifts: bool, together: int = 1, slot_bits: int = 9) -> Kernel:
    """Return the sparse kernel. A projecting warp takes ``together`` vectors."""
    name = "lift_sparse" if lifts else "project_sparse"
    return _product("sparse", name, SparseTask, dtype, TOGETHER=together, SLOT_BITS=slot_bits)


@functools.cache
def entries(kind: int, dtype: torch.dtype) -> Kernel:
    """Return the kernel that writes out a tile of any matrix but an SRHT."""
    defines = {"ELEMENT": FLOAT_TYPES[dtype], **_of_kind(kind)}
    return Kernel("sketch/kernels/entries.cu", "write_entries", (MatrixTask, EntriesTask), **defines)
