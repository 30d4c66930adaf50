"""The family's CUDA kernels, and mirrors of the structs that they take.

A kernel is compiled for a codec, a head size, a group size and dtypes.
Token counts and budgets are run-time arguments.
"""

import functools
from typing import NamedTuple

import torch

from .._runtime.launch import FLOAT_TYPES, Kernel
from ._codec import Codec

PICKER_BYTES = 8592


class Vectors(NamedTuple):
    """How keys or values are read."""

    dtype: torch.dtype
    dimensions: int
    piece: int  # elements to a load

    def defines(self) -> dict[str, str]:
        return {
            "ELEMENT": FLOAT_TYPES[self.dtype],
            "DIMENSIONS": str(self.dimensions),
            "PIECE_SIZE": str(self.piece),
        }


class KeysTask(NamedTuple):
    keys: int
    batch_stride: int
    head_stride: int
    token_stride: int
    column_stride: int
    batch: int
    kv_heads: int
    tokens: int
    centroids: int
    phi: int


class AppendTask(NamedTuple):
    blocks: int
    together: int
    codes: int
    code_rows: int
    positions: int
    capacity: int
    counters: int
    mask: int
    real_so_far: int


class CodebookTask(NamedTuple):
    coding_blocks: int
    copying_blocks: int
    old_book: int
    old_tokens: int
    new_book: int
    codes: int
    code_rows: int
    offset: int
    weights: int
    weight_bytes: int


class IndexTask(NamedTuple):
    centroids: int
    codes: int
    code_rows: int
    positions: int
    capacity: int
    counters: int
    kv_heads: int


class BudgetTask(NamedTuple):
    sink: int
    window: int
    first: int
    shift: int


class VectorsTask(NamedTuple):
    vectors: int
    batch_stride: int
    head_stride: int
    token_stride: int
    column_stride: int


class SurveyTask(NamedTuple):
    query: int
    splits: int
    maxima: int
    maxima_stride: int
    tables: int


class ScoresTask(NamedTuple):
    query: int
    splits: int
    scores: int
    length: int
    tables: int


class SelectTask(NamedTuple):
    true_tokens: int
    query: int
    top_k: int
    candidates: int
    slack: int
    maxima: int
    maxima_stride: int
    list_size: int
    spill: int
    spill_bytes: int
    indices: int
    lengths: int
    budget_size: int
    copies: int
    marks: int
    mark_bytes: int
    mark: int


class AttendTask(NamedTuple):
    tokens: int
    query: int
    query_batch_stride: int
    query_head_stride: int
    query_column_stride: int
    weights: int
    weights_batch_stride: int
    weights_head_stride: int
    weights_token_stride: int
    indices: int
    lengths: int
    list_size: int
    heads: int
    group: int
    splits: int
    scale: float
    parts: int
    output: int


class MergeTask(NamedTuple):
    parts: int
    splits: int
    output: int


def _kernel(
    file: str, name: str, argument: tuple[type, ...], codec: Codec, centroid: torch.dtype, **more: str | int
) -> Kernel:
    numbers: dict[str, str | int] = {
        "SUBVECTORS": codec.subvectors,
        "BITS": codec.bits,
        "SUBVECTOR_SIZE": codec.size,
        "AUGMENTED": codec.augmented,
        "PER_BYTE": codec.per_byte,
        "WIDTH": codec.width,
        "CENTROID": FLOAT_TYPES[centroid],
        **more,
    }
    defines = {key: value if isinstance(value, str) else str(int(value)) for key, value in numbers.items()}
    return Kernel(f"attention/kernels/{file}.cu", name, argument, **defines)


@functools.cache
def append(codec: Codec, key: torch.dtype, packs: bool = True) -> Kernel:
    """Unless it ``packs``, each code has a byte."""
    layout = {} if packs else {"PER_BYTE": 1, "WIDTH": codec.subvectors}
    return _kernel(
        "append", "append_keys", (KeysTask, AppendTask), codec, torch.float32, KEY=FLOAT_TYPES[key], **layout
    )


@functools.cache
def extend_codebook(codec: Codec, centroid: torch.dtype, key: torch.dtype) -> Kernel:
    return _kernel(
        "codebook", "extend_codebook", (KeysTask, CodebookTask), codec, centroid, KEY=FLOAT_TYPES[key]
    )


class Scoring(NamedTuple):
    """What a table is compiled for."""

    codec: Codec
    centroid: torch.dtype
    query: torch.dtype
    group: int

    def kernel(self, file: str, name: str, argument: tuple[type, ...], **more: str | int) -> Kernel:
        defines = {"QUERY": FLOAT_TYPES[self.query], "GROUP": self.group, **more}
        return _kernel(file, name, (IndexTask, *argument), self.codec, self.centroid, **defines)


@functools.cache
def scores(scoring: Scoring, threads: int, table_spills: bool) -> Kernel:
    return scoring.kernel("scores", "score_keys", (ScoresTask,), THREADS=threads, TABLE_SPILLS=table_spills)


@functools.cache
def survey(scoring: Scoring, threads: int, heads: int, table_spills: bool) -> Kernel:
    options = {"THREADS": threads, "SURVEY_HEADS": heads, "TABLE_SPILLS": table_spills}
    return scoring.kernel("survey", "survey_keys", (BudgetTask, SurveyTask), **options)


@functools.cache
def select(
    scoring: Scoring, threads: int, true_keys: Vectors | None, table_spills: bool, lists_spill: bool
) -> Kernel:
    options = {"THREADS": threads, "TABLE_SPILLS": table_spills, "LISTS_SPILL": lists_spill}
    vectors = (true_keys or Vectors(torch.float32, 1, 1)).defines()
    argument = BudgetTask, VectorsTask, SelectTask
    return scoring.kernel(
        "select", "select_tokens", argument, RERANKS=true_keys is not None, **options, **vectors
    )


@functools.cache
def attend(vectors: Vectors, weight: torch.dtype | None) -> tuple[Kernel, Kernel]:
    """Return the kernel, and the one that merges its parts."""
    defines = vectors.defines() | {
        "WEIGHT": FLOAT_TYPES[weight or torch.float32],
        "WEIGHTED": str(int(weight is not None)),
    }
    path = "attention/kernels/attend.cu"
    return (
        Kernel(path, "attend_to_tokens", (VectorsTask, VectorsTask, AttendTask), **defines),
        Kernel(path, "merge_parts", (MergeTask,), **defines),
    )
