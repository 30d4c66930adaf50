"""How a batch of stored costs is laid out on a GPU: the kernel, its team, and what stays on chip."""

from typing import NamedTuple

import torch

from .._runtime.launch import Kernel, Limits
from . import _cuda_tasks as tasks

MAX_PIECES = 128  # one thread merges a line's pieces
SOLO_COSTS = 1 << 15  # A team's barriers cost more than one block's pass over this many.
COSTS_PER_MEMBER = 1 << 12


class Plan(NamedTuple):
    """One launch, apart from its addresses."""

    kernel: Kernel
    blocks: int
    team: int
    threads: int
    shared_bytes: int
    words: int  # of workspace for each problem
    layout: tuple[float, ...]  # the fields of StoredTask from arrays_at on, and of the kernel's own struct


def power_of_two_above(count: int) -> int:
    """Return the least power of two that is at least ``count``."""
    return 1 << max(count - 1, 0).bit_length()


def _team(batch: int, costs: int, limits: Limits) -> int:
    if costs <= SOLO_COSTS:
        return 1
    return max(1, min(limits.multiprocessors // batch, costs // COSTS_PER_MEMBER, tasks.MAX_TEAM))


def _cut(lines: int, length: int, contiguous: bool, threads: int, on_chip: bool) -> tuple[int, int]:
    """Return how many lanes share a line and how many pieces it has, so that all ``threads`` have work."""
    spare = min(32, power_of_two_above(threads // lines + 1) // 2, power_of_two_above(length // 8))
    # In global memory, a warp should read neighbours: along its line, or across several lines.
    coalesced = (
        min(32, power_of_two_above(length // 8)) if contiguous else 32 // min(32, power_of_two_above(lines))
    )
    lanes = max(1, spare if on_chip else coalesced)
    warps = -(-lines * lanes // 32)
    return lanes, max(1, min(threads // 32 // warps, length // (8 * lanes), MAX_PIECES))


class _Shared:
    """Hands out shared memory while it lasts. Offset 0 stands for no room."""

    def __init__(self, used: int, limit: int) -> None:
        self.used, self.limit = used, limit

    def take(self, size: int, wanted: bool = True) -> int:
        start, stop = self.used, self.used + size + -size % 16
        if not wanted or stop > self.limit:
            return 0
        self.used = stop
        return start


def _sweep_groups(m: int, numbers: tasks.Numbers, limits: Limits) -> tuple[int, int] | None:
    """Return the columns of a thread and the threads of a row, if a row fits in a block."""
    for width in tasks.WIDTHS[numbers[0]]:
        lanes = power_of_two_above(-(-m // width))
        biases = 2 * lanes * width * numbers[1].itemsize
        if lanes <= tasks.MAX_THREADS and tasks.BIASES_AT + biases <= limits.shared_bytes:
            return width, lanes
    return None


def plan_in_registers(shape: tuple[int, int, int], dtype: torch.dtype) -> Plan | None:
    """Plan balanced Sinkhorn at one ε, if a block's registers can hold a problem."""
    batch, n, m = shape
    for tile in tasks.TILES if dtype != torch.float64 else ():
        height, width = (power_of_two_above(-(-side // tile)) for side in (n, m))
        size = height * width
        # Within a warp, small tiles are quicker to start. Beyond it, large ones need fewer exchanges.
        if width <= 32 and size <= (tasks.MAX_GRID if tile == tasks.TILES[-1] else 32):
            threads = max(32, size)
            shared_bytes = tile * (24 * threads + (size // 2 * width if size > 32 else 0))
            layout = (0,) * 7 + tasks.GridTask(batch, height, width, 1 / n, 1 / m)
            return Plan(
                tasks.IN_REGISTERS[dtype, tile],
                -(-batch * size // threads),
                1,
                threads,
                shared_bytes,
                0,
                layout,
            )
    return None


def plan_for(
    shape: tuple[int, int, int],
    numbers: tasks.Numbers,
    contiguous_side: int | None,
    quadratic: bool,
    one_launch: bool,
    limits: Limits,
) -> Plan:
    """Plan a solve. ``contiguous_side`` is the side whose lines are contiguous, if either's are."""
    batch, n, m = shape
    team = _team(batch, n * m, limits)
    groups = None if quadratic else _sweep_groups(m, numbers, limits)
    if groups is not None:
        plan = _lay_out(shape, numbers, contiguous_side, False, one_launch, limits, team, groups)
        if contiguous_side == 0 or plan.layout[1]:
            return plan
    return _lay_out(shape, numbers, contiguous_side, quadratic, one_launch, limits, team, None)


def block_threads(
    batch: int, n: int, m: int, team: int, groups: tuple[int, int] | None, limits: Limits
) -> int:
    """Give a thread about 16 costs, or 64 when other problems keep the multiprocessor busy."""
    crowded = batch > limits.multiprocessors
    if groups is None:
        return max(32, min(tasks.MAX_THREADS, power_of_two_above(n * m // team // (64 if crowded else 16))))
    lanes = groups[1]
    wanted = power_of_two_above(n * lanes // team // (4 if crowded else 1))
    return max(32, lanes, min(tasks.MAX_THREADS, wanted))


def _lay_out(
    shape: tuple[int, int, int],
    numbers: tasks.Numbers,
    contiguous_side: int | None,
    quadratic: bool,
    one_launch: bool,
    limits: Limits,
    team: int,
    groups: tuple[int, int] | None,
) -> Plan:
    batch, n, m = shape
    threads, real = block_threads(batch, n, m, team, groups, limits), numbers[1].itemsize
    if groups is None:
        # An odd count of words puts the threads of different rows in different banks.
        shared, pitch = _Shared(tasks.GROUP_BYTES, limits.shared_bytes), m | 1
    else:
        width, lanes = groups
        shared, pitch = _Shared(tasks.BIASES_AT + 2 * lanes * width * real, limits.shared_bytes), m + -m % 4
        sums_at = shared.take(threads * width * real, wanted=threads > lanes)
    costs_at = shared.take(n * pitch * numbers[0].itemsize, wanted=team == 1)
    row_cut = _cut(n, m, contiguous_side == 0, team * threads, bool(costs_at))
    col_cut = _cut(m, n, contiguous_side == 1, team * threads, bool(costs_at))
    partials = tasks.VALUES[quadratic] * max(n * row_cut[1], m * col_cut[1])
    array_words = tasks.ARRAYS[quadratic] * (n + m) + partials
    arrays_at = shared.take(8 * array_words, wanted=team == 1 and one_launch)
    words = 0 if arrays_at else tasks.PROGRESS_WORDS + array_words + array_words % 2
    layout: tuple[int, ...] = (arrays_at, costs_at, pitch, *row_cut, *col_cut)
    if groups is None:
        return Plan(
            tasks.BY_PASSES[*numbers, quadratic], batch * team, team, threads, shared.used, words, layout
        )
    block_sums = 0 if team == 1 and sums_at else team * lanes * width * real // 8
    layout += tasks.GroupsTask(lanes, sums_at, words)
    return Plan(
        tasks.BY_SWEEPS[*numbers, width], batch * team, team, threads, shared.used, words + block_sums, layout
    )
