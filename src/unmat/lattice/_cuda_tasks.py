"""The lattice matrix's CUDA kernels, and mirrors of the structs that they take."""

import functools
from typing import NamedTuple

import torch

from .._runtime.launch import FLOAT_TYPES, Kernel
from ._beam import centred_codewords
from ._format import digits_from_zero

WIDE_PIECE = 4  # adjacent blocks of a row that a lane of the wide product takes at once


class RotationTask(NamedTuple):
    """Mirrors the struct in ``kernels/rotation.cuh``."""

    features: int
    width: int
    seed: int
    mixes: int


class RotateTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/rotate.cu``."""

    source: int
    target: int
    divisors: int
    vectors: int
    source_stride: int


class DecodeTask(NamedTuple):
    """Mirrors the struct in ``kernels/decode.cu``."""

    codes: int
    scales: int
    tile: int
    rows: int
    blocks: int
    row_bytes: int


class RescaleTask(NamedTuple):
    """Mirrors the struct in ``kernels/rescale.cu``."""

    y: int
    divisors: int
    scales: int
    bias: int
    outputs: int
    parts: int


class EncodeTask(NamedTuple):
    """Mirrors the struct in ``kernels/encode.cu``."""

    targets: int
    codes: int
    blocks: int
    bits: int
    warps: int


class VectorsTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/digits.cuh``."""

    x: int
    vectors: int
    x_stride: int


class PrepareTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/prepare.cu``."""

    digits: int
    summaries: int
    stage: int
    columns: int
    batch_pairs: int


class OperandsTask(NamedTuple):
    """Mirrors the addresses of the struct in ``kernels/multiply.cu``."""

    codes: int
    scales: int
    bias: int
    y: int
    digits: int
    summaries: int


class PartsTask(NamedTuple):
    """Mirrors the sizes that follow them."""

    rows: int
    span: int
    batches: int
    columns: int
    batch_pairs: int
    lead: int


class ArrangeTask(NamedTuple):
    """Mirrors the struct's own fields in ``kernels/arrange.cu``."""

    x: int
    x_stride: int
    tiles: int
    units: int
    turns: int
    column_tiles: int


class WideTask(NamedTuple):
    """Mirrors the struct in ``kernels/multiply_wide.cu``."""

    tiles: int
    units: int
    codes: int
    scales: int
    bias: int
    y: int
    vectors: int
    rows: int
    pieces: int
    row_blocks: int


class WideShape(NamedTuple):
    """How ``kernels/multiply_wide.cu`` is built."""

    threads: int
    splits: int  # parts of a row, each of which has two threads
    column_tiles: int  # of 64 vectors
    stages: int
    depth: int  # pieces that a lane reads ahead

    @property
    def rows(self) -> int:
        """The rows of a block."""
        return self.threads // self.splits // 2


class Shape(NamedTuple):
    """How ``kernels/multiply.cu`` is built and started."""

    threads: int
    row_tiles: int
    depth: int  # items that a warp reads ahead
    staggered: int
    lead: int  # KiB that a block prefetches


class CosinesTask(NamedTuple):
    """Mirrors the struct in ``kernels/distances.cu``."""

    cosines: int
    distances: int
    rotated: int
    query_lengths: int
    codes: int
    scales: int
    row_lengths: int
    queries: int
    rows: int
    blocks: int
    is_cosine: int
    cancellation: float


def _kernel(file: str, name: str, *argument: type, **defines: object) -> Kernel:
    texts = {key: str(value) for key, value in defines.items()}
    return Kernel(f"lattice/kernels/{file}.cu", name, argument, **texts)


def _of_code(bits: int) -> dict[str, object]:
    digits, offsets = digits_from_zero(bits)
    words = [
        sum(digit << 8 * (k % 4) + 4 * (k // 4) for k, digit in enumerate(row)) for row in digits.tolist()
    ]
    return {"BITS": bits, "NIBBLES": ",".join(map(hex, words)), "OFFSETS": ",".join(map(str, offsets))}


def piece_blocks(bits: int) -> int:
    """Return how many adjacent blocks of a row a lane takes at once."""
    return 4 if bits == 4 else 8


def _of_digits(dtype: torch.dtype, bits: int) -> dict[str, object]:
    return {"ELEMENT": FLOAT_TYPES[dtype], "PIECE": piece_blocks(bits), **_of_code(bits)}


@functools.cache
def rotate(source: torch.dtype, target: torch.dtype, back: bool) -> Kernel:
    """Return the rotation between two types, which are both float64 or neither."""
    types = {"SOURCE": FLOAT_TYPES[source], "TARGET": FLOAT_TYPES[target]}
    return _kernel("rotate", "rotate_vectors", RotationTask, RotateTask, **types, BACK=int(back))


@functools.cache
def decode(dtype: torch.dtype, bits: int) -> Kernel:
    """Return the kernel that writes out a tile."""
    return _kernel("decode", "decode_tile", DecodeTask, ELEMENT=FLOAT_TYPES[dtype], **_of_code(bits))


@functools.cache
def encode() -> Kernel:
    """Return the beam search."""
    numbers = ",".join(map(str, centred_codewords().long().flatten().tolist()))
    return _kernel("encode", "encode_blocks", EncodeTask, CENTRED=numbers)


@functools.cache
def prepare(dtype: torch.dtype, bits: int, cluster: int, threads: int) -> Kernel:
    """Return the kernel that writes vectors' digits, with a cluster of blocks for each."""
    defines = {"CLUSTER": cluster, "THREADS": threads, **_of_digits(dtype, bits)}
    return _kernel("prepare", "prepare_vectors", RotationTask, VectorsTask, PrepareTask, **defines)


@functools.cache
def multiply(dtype: torch.dtype, bits: int, column_tiles: int, shape: Shape) -> Kernel:
    """Return the product for so many tiles of 8 digits. With 0, it has one and makes the digits itself."""
    defines = {name.upper(): value for name, value in shape._asdict().items() if name != "lead"}
    defines |= {"COLUMN_TILES": column_tiles or 1, "OWN_DIGITS": int(not column_tiles)}
    argument = RotationTask, VectorsTask, OperandsTask, PartsTask
    return _kernel("multiply", "multiply_codes", *argument, **defines, **_of_digits(dtype, bits))


@functools.cache
def arrange(dtype: torch.dtype) -> Kernel:
    """Return the kernel that lays vectors out for the wide product."""
    return _kernel("arrange", "arrange_vectors", RotationTask, ArrangeTask, ELEMENT=FLOAT_TYPES[dtype])


@functools.cache
def multiply_wide(dtype: torch.dtype, bits: int, shape: WideShape) -> Kernel:
    """Return Hopper's product for many vectors."""
    defines = {name.upper(): value for name, value in shape._asdict().items()} | _of_code(bits)
    return _kernel(
        "multiply_wide", "multiply_wide", WideTask, ELEMENT=FLOAT_TYPES[dtype], PIECE=WIDE_PIECE, **defines
    )


@functools.cache
def rescale(dtype: torch.dtype) -> Kernel:
    """Return the kernel that finishes a product from tiles."""
    return _kernel("rescale", "rescale_product", RescaleTask, ELEMENT=FLOAT_TYPES[dtype])


@functools.cache
def distances(bits: int) -> Kernel:
    """Return the kernel that turns a search's cosines into distances."""
    return _kernel("distances", "distances_from_cosines", CosinesTask, **_of_code(bits))
