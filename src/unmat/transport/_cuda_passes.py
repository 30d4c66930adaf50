"""Launches the pass that totals one side's lines of an implicit problem: in Triton, or Hopper's own."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from .._runtime import launch
from .._runtime.memory import Region
from . import _cuda_tasks as tasks
from ._cuda_planes import Kind, Planes, Shape, pieces_for, shape_for
from ._problem import COLUMNS, ROWS, Problem, Settings


class Buffers(NamedTuple):
    """What a pass shares with ``kernels/exchange.cuh``."""

    vectors: Region
    bias_planes: Region
    factors: Region
    modes: Region
    partials: Region  # from this side's first


class TritonPass:
    """Works on any card, for either method and any kind of points."""

    def __init__(
        self, planes: Planes, side: int, quadratic: bool, shape: Shape, limits: launch.Limits
    ) -> None:
        self.planes, self.shape, kind = planes, shape, planes.kind
        bundles = planes.batch * -(-planes.counts[side] // shape.rows)
        self.pieces = pieces_for(bundles, planes.counts[1 - side], shape, limits)
        self.grid = (bundles * self.pieces, 1, 1)
        constants = (quadratic, kind.format == "split", kind.one_step, shape.rows, shape.cols, kind.step)
        self.sizes = (*planes.sizes(side), self.pieces, planes.steps, *constants)

    def bind(self, buffers: Buffers, partial_words: int) -> Callable[[], object]:
        """Return the launch, which skips Triton's look-up of the kernel."""
        from .kernels.flash import total_lines

        real = self.planes.kind.real
        arguments = (
            *(self.planes.coordinates(), buffers.vectors.view(real), buffers.factors.view(real)),
            *(buffers.modes.view(torch.int32), buffers.partials.view(real), partial_words, *self.sizes),
        )
        options = {"num_warps": self.shape.warps, "num_stages": self.shape.stages}
        kernel = total_lines  # as it is, in the interpreter
        if self.planes.device.type == "cuda":
            kernel = total_lines.warmup(*arguments, grid=self.grid, **options)
        return functools.partial(kernel[self.grid], *arguments)


@functools.lru_cache(256)
def _quickest_pieces(bundles: int, tiles: int, multiprocessors: int) -> int:
    """One block fills a multiprocessor, so the time is the count of waves times a block's tiles and start."""
    counts = {-(-tiles // -(-tiles // wanted)) for wanted in range(1, multiprocessors + 1)}
    return min(
        sorted(counts), key=lambda count: -(-bundles * count // multiprocessors) * (-(-tiles // count) + 3)
    )


class HopperPass:
    """Sinkhorn's, with the products and the exponentials overlapped."""

    @staticmethod
    def shared_bytes(kind: Kind) -> int:
        """Count the stages of ``kernels/hopper.cu``."""
        stages = int(tasks.ON_HOPPER[kind.format == "split", kind.step].defines["STAGES"])
        # compute-sanitizer counts the last biases twice, since a product reads them twice.
        return 256 + 1024 + stages * tasks.HOPPER_COLUMNS * (kind.step_bytes() + 16)

    @staticmethod
    def takes(kind: Kind, quadratic: bool, limits: launch.Limits) -> bool:
        """Whether it can run a problem on a card."""
        suits = limits.capability == 90 and kind.one_step and not quadratic
        return suits and HopperPass.shared_bytes(kind) <= limits.shared_bytes

    def __init__(self, planes: Planes, side: int, limits: launch.Limits) -> None:
        self.planes, self.side = planes, side
        self.kernel = tasks.ON_HOPPER[planes.kind.format == "split", planes.kind.step]
        self.lines = int(self.kernel.defines["LINES"])
        self.bundles = planes.batch * -(-planes.counts[side] // self.lines)
        tiles = -(-planes.counts[1 - side] // tasks.HOPPER_COLUMNS)
        self.pieces = _quickest_pieces(self.bundles, tiles, limits.multiprocessors)

    def bind(self, buffers: Buffers, partial_words: int) -> Callable[[], object]:
        """Return the launch."""
        planes, side = self.planes, self.side
        fields = (
            *[region.address for region in (planes.points, *buffers)],
            *(partial_words, planes.start(side), planes.start(1 - side), sum(planes.padded)),
            *(planes.counts[side], planes.counts[1 - side], self.pieces),
        )
        shape = (self.bundles * self.pieces, 2 * self.lines, self.shared_bytes(planes.kind))
        return functools.partial(self.kernel.launch, planes.device, *shape, fields)


def passes_for(problem: Problem, settings: Settings, real: torch.dtype) -> list[HopperPass | TritonPass]:
    """Lay the points out for products in ``real``, and return the rows' pass and the columns'."""
    limits, kind = launch.device_limits(problem.first.device), Kind.of(problem, settings.metric, real)
    on_hopper = HopperPass.takes(kind, settings.quadratic, limits)
    planes = Planes(problem, settings, kind, in_tiles=on_hopper)
    if on_hopper:
        return [HopperPass(planes, side, limits) for side in (ROWS, COLUMNS)]
    shape = shape_for(kind, settings.quadratic, math.prod(problem.shape), limits)
    return [TritonPass(planes, side, settings.quadratic, shape, limits) for side in (ROWS, COLUMNS)]
