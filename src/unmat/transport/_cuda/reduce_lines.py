"""The pass that totals one side's lines of an implicit problem in Triton: for any card, method and points."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..._runtime import cdiv, gpu, launch, read_table
from .pack_points import Buffers, Kind, PackedPoints


class Shape(NamedTuple):
    """A pass's tile, and how it is run."""

    rows: int
    cols: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor, which lines are cut into pieces to reach

    def options(self) -> dict[str, int]:
        """Return the kernels' arguments for it."""
        return dict(ROWS=self.rows, COLS=self.cols, num_warps=self.warps, num_stages=self.stages)

    def fits(self, kind: Kind, limits: gpu.Limits) -> bool:
        """Whether its tiles fit in the card's shared memory."""
        lines = self.rows * (1 if kind.one_step else self.stages) + self.cols * self.stages
        return lines * kind.step_bytes() + 4096 <= limits.shared_bytes

    def pieces(self, bundles: int, length: int, limits: gpu.Limits) -> int:
        """Cut a line into pieces, none of them empty, so that ``bundles`` of lines fill the GPU."""
        tiles = cdiv(length, self.cols)
        wanted = max(1, min(self.programs * limits.multiprocessors // bundles, tiles // 2, 128))
        return cdiv(tiles, cdiv(tiles, wanted))


def small_shape(kind: Kind, limits: gpu.Limits) -> Shape:
    """Return a shape that compiles for the card, whatever the pass, and fits 99 KiB of shared memory."""
    # From 64 rows on, Triton gives float64 to sm_100's newest product, which has none, and crashes.
    return Shape(32 if kind.format == "double" and limits.capability > gpu.HOPPER else 64, 32, 4, 2, 4)


@launch.per_shape
def tuned_shape(kind: Kind, quadratic: bool, costs: int, limits: gpu.Limits) -> Shape:
    """Return the shape that was tuned for the nearest count of costs."""
    wanted = dict(kind._asdict(), quadratic=quadratic).items()
    rows = [row for row in read_table(__file__) if wanted <= row.items()]
    nearest = min(rows, key=lambda row: abs(math.log(row["lines"] ** 2 / costs)))
    shape = Shape._make(nearest[name] for name in Shape._fields)
    # Later cards stage tiles in other ways, which outgrow their shared or tensor memory at these shapes.
    is_safe = limits.capability <= gpu.HOPPER and shape.fits(kind, limits)
    return shape if is_safe else small_shape(kind, limits)


class TritonPass:
    """The log-sum-exp of each of a side's lines, or dual ascent's totals of their slacks.

    Slacks stay in float32: packed halves would round them, and Triton's conversions make those slower.
    """

    def __init__(self, packed: PackedPoints, side: int, quadratic: bool, shape: Shape) -> None:
        self.packed, self.side, self.quadratic, self.shape = packed, side, quadratic, shape
        self.bundles = packed.batch * cdiv(packed.counts[side], shape.rows)
        self.pieces = shape.pieces(self.bundles, packed.counts[1 - side], gpu.limits(packed.device))

    def bind(self, buffers: Buffers, partial_words: int) -> Callable[[], object]:
        """Return the launch."""
        from .reduce_lines_triton import reduce_lines

        packed, real = self.packed, self.packed.kind.real
        return launch.bind_triton(
            reduce_lines, packed.device, (self.bundles * self.pieces,), **packed.triton_arguments(self.side),
            vectors=buffers.vectors.view(real), factors=buffers.factors.view(real),
            modes=buffers.modes.view(torch.int32), partials=buffers.partials.view(real),
            partial_words=partial_words, pieces=self.pieces, QUADRATIC=self.quadratic, **self.shape.options(),
        )  # fmt: skip
