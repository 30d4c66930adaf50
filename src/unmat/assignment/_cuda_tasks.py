"""The kernels, and mirrors of the structs that they take."""

from typing import NamedTuple

import torch

from .._runtime.launch import Kernel


class Task(NamedTuple):
    """Mirrors the struct in ``kernels/problem.cuh``."""

    cost: int
    batch_stride: int
    row_stride: int
    col_stride: int
    row_mask: int
    col_mask: int
    result: int
    batch: int
    rows: int
    cols: int
    factor: float
    limit: float
    tolerance: float
    magnitude: float
    shared_bytes: int


class Team(NamedTuple):
    """What ``ListTask`` adds to a ``Task``."""

    workspace: int
    workspace_stride: int
    team_blocks: int
    mailboxes: int


class Pause(NamedTuple):
    """What ``ImplicitTask`` adds to those."""

    progress: int
    quote: int
    queue: int


class Screen(NamedTuple):
    """What ``ScreenTask`` adds to those."""

    x: int
    y: int
    dimensions: int
    is_distance: int
    queued: int
    slots: int
    values: int
    columns: int
    unit: int
    offset: int
    runner_up: int
    error: int
    unsure: int


GROUP_BYTES = 1024
LIST_KERNEL_BYTES = GROUP_BYTES + 256  # and the addresses of its arrays
MAX_TEAM = 255
MAILBOX_WORDS = 2 + 2 * MAX_TEAM
MAX_LIST_THREADS = 512
MAX_PATH_THREADS = 640
MAX_PATH_ROWS = 128

_ELEMENTS = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int",
    torch.int64: "i64",
}


def _kernel(file: str, name: str, argument: tuple[type, ...], dtype: torch.dtype = torch.float64) -> Kernel:
    is_integer = "false" if dtype.is_floating_point else "true"
    return Kernel(
        f"assignment/kernels/{file}", name, argument, ELEMENT=_ELEMENTS[dtype], IS_INTEGER=is_integer
    )


SOLVE_BY_PATHS = {dtype: _kernel("paths.cu", "solve_by_paths", (Task,), dtype) for dtype in _ELEMENTS}
SOLVE_BY_LISTS = {dtype: _kernel("lists.cu", "solve_by_lists", (Task, Team), dtype) for dtype in _ELEMENTS}
ADVANCE_LISTS = _kernel("implicit.cu", "advance_lists", (Task, Team, Pause))
RELIST_FROM_TILE = _kernel("implicit.cu", "relist_from_tile", (Task, Team, Pause))
RELIST_FROM_SCREEN = _kernel("implicit.cu", "relist_from_screen", (Task, Team, Pause, Screen))


def path_state_bytes(n: int, m: int, dtype: torch.dtype) -> int:
    """Return the shared memory of ``solve_by_paths``, for n ≤ m."""
    cost_bytes = 4 if dtype in (torch.float16, torch.bfloat16, torch.float32) else 8
    return GROUP_BYTES + 52 * n + 8 * m + 4 + n * (m + 1) * cost_bytes


def list_state_bytes(n: int, m: int) -> int:
    """Return room for ``Arrays`` of ``kernels/market.cuh``, with its padding, for n ≤ m."""
    return (380 * n + 44 * m + 512) // 16 * 16
