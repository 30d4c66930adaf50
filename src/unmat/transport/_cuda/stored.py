"""How a batch of stored costs is laid out on a GPU: its teams, and what stays in shared memory."""

from typing import NamedTuple

import torch

from ..._core._cuda.groups import MAX_TEAM
from ..._runtime import Fields, Kernel, Launch, cdiv, gpu, next_power_of_two
from .._problem import COLUMNS, ROWS
from .state import SOURCES

MAX_THREADS = 512
_MAX_PIECES = 128  # one thread merges a line's pieces
_SOLO_COSTS = 1 << 15  # A team's barriers cost more than one block's pass over this many.
_COSTS_PER_MEMBER = 1 << 12


class SharedMemory:
    """Hands out shared memory while it lasts. Offset 0 stands for no room."""

    def __init__(self, used: int, device: torch.device) -> None:
        self.used, self.limit = used, gpu.limits(device).shared_bytes

    def take(self, size: int, wanted: bool = True) -> int:
        """Return the offset of so many bytes."""
        start, stop = self.used, self.used + size + -size % 16
        if not wanted or stop > self.limit:
            return 0
        self.used = stop
        return start


class Batch(NamedTuple):
    """What a launch depends on."""

    one_launch: bool
    shape: tuple[int, int, int]
    strides: tuple[int, int, int]
    starts_aligned: bool
    cost: torch.dtype
    real: torch.dtype
    device: torch.device

    @property
    def contiguous_side(self) -> int | None:
        """The side whose lines are contiguous, if either's are."""
        _, row_stride, col_stride = self.strides
        return ROWS if col_stride == 1 or self.shape[2] == 1 else COLUMNS if row_stride == 1 else None

    @property
    def is_crowded(self) -> bool:
        """Whether other problems will keep a block's multiprocessor busy."""
        return self.shape[0] > gpu.limits(self.device).multiprocessors

    @property
    def team(self) -> int:
        """The blocks on each problem."""
        count, n, m = self.shape
        most = min(gpu.limits(self.device).multiprocessors // count, n * m // _COSTS_PER_MEMBER, MAX_TEAM)
        return 1 if n * m <= _SOLO_COSTS else max(1, most)

    def lay_out(self, quadratic: bool, threads: int, shared: SharedMemory, pitch: int) -> Fields:
        """Place the costs and the lines' arrays, and cut the lines for a pass."""
        (_, n, m), team, source = self.shape, self.team, SOURCES[quadratic]
        costs_at = shared.take(n * pitch * self.cost.itemsize, wanted=team == 1)
        row_lanes, row_pieces = _cut(n, m, self.contiguous_side == ROWS, team * threads, bool(costs_at))
        col_lanes, col_pieces = _cut(m, n, self.contiguous_side == COLUMNS, team * threads, bool(costs_at))
        words = source.ARRAYS * (n + m) + source.PARTIAL_VALUES * max(n * row_pieces, m * col_pieces)
        arrays_at = shared.take(8 * words, wanted=team == 1 and self.one_launch)
        return dict(
            team=team, words=0 if arrays_at else source.PROGRESS_WORDS + words + words % 2,
            arrays_at=arrays_at, costs_at=costs_at, pitch=pitch,
            row_lanes=row_lanes, row_pieces=row_pieces, col_lanes=col_lanes, col_pieces=col_pieces,
        )  # fmt: skip

    def bind(self, kernel: Kernel, blocks: int, threads: int, shared_bytes: int, fields: Fields) -> Launch:
        """Add the matrix's own fields."""
        (_, n, m), (batch_stride, row_stride, col_stride), team = self.shape, self.strides, fields["team"]
        return kernel.bind(
            self.device, blocks, threads, shared_bytes, cooperative=team > 1, **fields,
            rows=n, cols=m, batch_stride=batch_stride, row_stride=row_stride, col_stride=col_stride,
            aligned=self.starts_aligned and col_stride == 1 and not (batch_stride | row_stride | m) & 3,
        )  # fmt: skip


def block_threads(wanted: int) -> int:
    """Round a count of threads to a block's."""
    return max(32, min(MAX_THREADS, next_power_of_two(wanted)))


def _cut(lines: int, length: int, contiguous: bool, threads: int, on_chip: bool) -> tuple[int, int]:
    """Return how many lanes share a line and how many pieces it has, so that all ``threads`` have work."""
    most = min(32, next_power_of_two(length // 8))
    # In global memory, a warp should read neighbours: along its line, or across several lines.
    coalesced = most if contiguous else 32 // min(32, next_power_of_two(lines))
    lanes = max(1, min(most, next_power_of_two(threads // lines + 1) // 2) if on_chip else coalesced)
    return lanes, max(1, min(threads // 32 // cdiv(lines * lanes, 32), length // (8 * lanes), _MAX_PIECES))
