"""The CUDA kernels, and the structs that they take."""

from typing import NamedTuple

import torch

from .._runtime.launch import FLOAT_TYPES, Kernel
from ._problem import Stage

# These mirror constants in the kernels.
GROUP_BYTES, MAILBOX_WORDS, MAX_TEAM = 1024, 2 + 2 * 255, 255
PROGRESS_WORDS, ADVANCE_THREADS = 6, 256
BIASES_AT, MAX_THREADS = GROUP_BYTES + 512, 512
HOPPER_COLUMNS = 128
ONE_STEP_DEPTHS = (16, 32, 64, 128)  # Deeper points, and float64 ones, are read in steps.
TILES, MAX_GRID = (4, 8), 256
ARRAYS = {False: 5, True: 6}  # for each line, by whether the method is dual ascent
VALUES = {False: 2, True: 3}  # in a partial total


class SolveTask(NamedTuple):
    """Mirrors the struct in ``kernels/state.cuh``."""

    result: int
    a: int
    b: int
    start: int
    workspace: int
    mailboxes: int
    words: int
    rows: int
    cols: int
    team: int
    last_round: int
    inverse_relax: float
    tolerance: float


class StoredTask(NamedTuple):
    """Mirrors the struct in ``kernels/lines.cuh``."""

    costs: int
    batch_stride: int
    row_stride: int
    col_stride: int
    aligned: int
    arrays_at: int
    costs_at: int
    pitch: int
    row_lanes: int
    row_pieces: int
    col_lanes: int
    col_pieces: int


class GroupsTask(NamedTuple):
    """Mirrors the struct in ``kernels/sweeps.cu``."""

    lanes: int
    sums_at: int
    block_sums_at: int


class GridTask(NamedTuple):
    """Mirrors the struct in ``kernels/small.cu``."""

    problems: int
    height: int
    width: int
    row_weight: float
    col_weight: float


class PlanesTask(NamedTuple):
    """Mirrors the struct in ``kernels/planes.cu``."""

    q: int
    k: int
    a: int
    b: int
    planes: int
    offsets: int
    scales: int
    workspace: int
    mailboxes: int
    rows: int
    cols: int
    depth: int
    padded_rows: int
    padded_cols: int
    padded_depth: int
    team: int
    metric: int
    format: int
    in_tiles: int
    factor: float


class FlashTask(NamedTuple):
    """Mirrors the struct in ``kernels/exchange.cuh``."""

    offsets: int
    scales: int
    partials: int
    vectors: int
    bias_planes: int
    factors: int
    modes: int
    partial_words: int
    padded_rows: int
    padded_cols: int
    row_pieces: int
    col_pieces: int
    coarse_rounds: int
    refinable: int


class HopperTask(NamedTuple):
    """Mirrors the struct in ``kernels/hopper.cu``."""

    points: int
    vectors: int
    bias_planes: int
    factors: int
    modes: int
    partials: int
    partial_words: int
    own_at: int
    other_at: int
    padded: int
    lines: int
    length: int
    pieces: int


class StageTask(NamedTuple):
    """Mirrors the struct in ``kernels/advance.cu``."""

    stage: int


class JoinTask(NamedTuple):
    """Mirrors the struct in ``kernels/shard.cu``."""

    shifts: int
    terms: int
    reach: float
    step: int


class RouteTask(NamedTuple):
    """Mirrors the struct in ``kernels/route.cu``."""

    scores: int
    mask: int
    chosen: int
    workspace: int
    mailboxes: int
    words: int
    tokens: int
    experts: int
    top_k: int
    team: int
    lanes: int
    max_lanes: int
    capacity_factor: float


class WeighTask(NamedTuple):
    """Mirrors the struct in ``kernels/weigh.cu``."""

    costs: int
    own: int
    biases: int
    row_terms: int
    col_terms: int
    scales: int
    matrix: int
    sums: int
    batch_stride: int
    row_stride: int
    col_stride: int
    problems: int
    rows: int
    cols: int
    lanes: int
    wide: int
    quadratic: int
    of_plan: int
    cost_factor: float
    epsilon: float


class TransformTask(NamedTuple):
    """Mirrors the struct in ``kernels/c_transform.cu``."""

    chosen: int
    chosen_batch_stride: int
    chosen_line_stride: int
    own: int
    batch_stride: int
    line_stride: int
    entry_stride: int
    others: int
    potentials: int
    weights: int
    terms: int
    own_factors: int
    other_factors: int
    dense: int
    minima: int
    means: int
    problems: int
    lines: int
    length: int
    depth: int
    rank: int
    metric: int
    quadratic: int
    sign: float
    cost_factor: float
    epsilon: float


class FarLinesTask(NamedTuple):
    """Mirrors the struct in ``kernels/far_lines.cu``."""

    tile: int
    line_stride: int
    entry_stride: int
    own: int
    others: int
    points_stride: int
    far: int
    sums: int
    sums_stride: int
    problems: int
    lines: int
    length: int
    depth: int


# The dtypes of the costs and of Sinkhorn's exponentials. Points give float64 costs at any precision.
Numbers = tuple[torch.dtype, torch.dtype]
_NUMBERS = [*((dtype, torch.float32) for dtype in FLOAT_TYPES), (torch.float64, torch.float64)]
_METHODS = {False: "Sinkhorn", True: "Ascent"}
# The columns that a thread can hold in a sweep
WIDTHS = {dtype: (8,) if dtype == torch.float64 else (16, 32) for dtype in FLOAT_TYPES}

BY_SWEEPS = {
    (dtype, real, width): Kernel(
        "transport/kernels/sweeps.cu",
        "transport_by_sweeps",
        (SolveTask, StoredTask, GroupsTask, Stage),
        COST=FLOAT_TYPES[dtype],
        REAL=FLOAT_TYPES[real],
        WIDTH=str(width),
    )
    for dtype, real in _NUMBERS
    for width in WIDTHS[dtype]
}
IN_REGISTERS = {
    (dtype, tile): Kernel(
        "transport/kernels/small.cu",
        "sinkhorn_in_registers",
        (SolveTask, StoredTask, GridTask, Stage),
        COST=cost,
        TILE=str(tile),
    )
    for dtype, cost in FLOAT_TYPES.items()
    for tile in TILES
    if dtype != torch.float64
}
BY_PASSES = {
    (dtype, real, quadratic): Kernel(
        "transport/kernels/passes.cu",
        "transport_by_passes",
        (SolveTask, StoredTask, Stage),
        COST=FLOAT_TYPES[dtype],
        REAL=FLOAT_TYPES[real],
        METHOD=method,
    )
    for dtype, real in _NUMBERS
    for quadratic, method in _METHODS.items()
}
LAY_OUT = {
    dtype: Kernel("transport/kernels/planes.cu", "lay_out_planes", (PlanesTask,), COORDINATE=name)
    for dtype, name in FLOAT_TYPES.items()
}
ON_HOPPER = {
    (split, depth): Kernel(
        "transport/kernels/hopper.cu",
        "total_lines_on_hopper",
        (HopperTask,),
        DEPTH=str(depth),
        PLANES=str(1 + split),
        # The deepest points need more of each thread's registers, and more shared memory for a stage.
        LINES="128" if split and depth > 64 else "256",
        STAGES="3" if split and depth > 64 else "4",
    )
    for split in (False, True)
    for depth in ONE_STEP_DEPTHS
}
ADVANCE = {
    (dtype, quadratic): Kernel(
        "transport/kernels/advance.cu",
        "advance_transport",
        (SolveTask, FlashTask, Stage, StageTask),
        REAL=FLOAT_TYPES[dtype],
        METHOD=method,
    )
    for dtype in (torch.float32, torch.float64)
    for quadratic, method in _METHODS.items()
}
ADVANCE_SHARD = {
    dtype: Kernel(
        "transport/kernels/shard.cu",
        "advance_transport_shard",
        (SolveTask, FlashTask, Stage, JoinTask),
        REAL=FLOAT_TYPES[dtype],
        METHOD="Sinkhorn",
    )
    for dtype in (torch.float32, torch.float64)
}
WEIGH_ROWS = {
    dtype: Kernel("transport/kernels/weigh.cu", "weigh_rows", (WeighTask,), COST=cost)
    for dtype, cost in FLOAT_TYPES.items()
}
TRANSFORM_LINES = {
    dtype: Kernel("transport/kernels/c_transform.cu", "transform_lines", (TransformTask,), COST=cost)
    for dtype, cost in FLOAT_TYPES.items()
}
SUM_FAR_LINES = Kernel("transport/kernels/far_lines.cu", "sum_far_lines", (FarLinesTask,))
ROUTE = Kernel("transport/kernels/route.cu", "route_tokens", (RouteTask,))
