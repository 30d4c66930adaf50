"""Sinkhorn's pass over points of few dimensions, which skips tiles if the points are sorted."""

import math
from collections.abc import Callable

import torch

from ..._runtime import Kernel, address, allocate, cdiv, gpu, kernel_variants
from .._problem import Problem, Settings
from .pack_points import DIRECT_DEPTHS, Buffers, PackedPoints

_UNSEEN = 1 / 64  # of the tolerance: the most that a line loses to skipped tiles
_LEAST_TOLERANCE = 1e-6
_BLOCKS_EACH = 4  # that fill a multiprocessor


@kernel_variants(
    [
        (name, depth, root)
        for name in ("logsumexp_direct", "measure_rises")
        for depth in DIRECT_DEPTHS
        for root in (False, True)
    ]
)
def kernel(name: str, depth: int, root: bool) -> Kernel:
    return Kernel(__file__, name, DEPTH=depth, ROOT=root)


class DirectPass:
    """The log-sum-exp of each of a side's lines."""

    def __init__(self, packed: PackedPoints, side: int, problem: Problem, settings: Settings) -> None:
        self.packed, self.side, self.weights = packed, side, (problem.a, problem.b)[side]
        self.variant = packed.kind.step, settings.metric == "euclidean"
        self.source = source = kernel("logsumexp_direct", *self.variant).constants
        length, self.bundles = packed.counts[1 - side], packed.batch * cdiv(packed.counts[side], source.LINES)
        self.span = source.STEP * cdiv(length, source.STEP * source.MOST_TILES)
        self.tiles, blocks = cdiv(length, self.span), _BLOCKS_EACH * gpu.limits(packed.device).multiprocessors
        self.pieces = max(1, min(cdiv(blocks, self.bundles), self.tiles // (4 * source.WARPS)))
        self.unseen_bits = math.log2(
            length / (_UNSEEN * min(1, max(settings.tolerance or 0, _LEAST_TOLERANCE)))
        )

    def bind(self, buffers: Buffers, partial_words: int) -> Callable[[], object]:
        """Return the launch."""
        packed, source, batch = self.packed, self.source, self.packed.batch
        floats = dict(
            gaps=self.bundles * self.tiles, totals=batch * self.pieces * packed.counts[self.side],
            last_biases=batch * packed.counts[1 - self.side], rises=batch * self.tiles, units=2 * batch,
        )  # fmt: skip
        regions = allocate(packed.device, *(4 * count for count in floats.values()))
        self.memory: torch.Tensor = regions[0].memory.zero_()
        fields = buffers.addresses() | {
            name: region.address for name, region in zip(floats, regions, strict=True)
        }
        del fields["bias_planes"]
        fields.update(
            packed.sizes(self.side, unit=1), points=packed.points.address, weights=address(self.weights),
            partial_words=partial_words, pieces=self.pieces, tiles=self.tiles, span=self.span,
            unseen_bits=self.unseen_bits,
        )  # fmt: skip
        blocks = batch * cdiv(self.tiles, source.WARPS)
        measure = kernel("measure_rises", *self.variant).bind(packed.device, blocks, source.THREADS, **fields)
        shape = self.bundles * self.pieces, source.THREADS, source.SHARED_BYTES
        total = kernel("logsumexp_direct", *self.variant).bind(packed.device, *shape, **fields)

        def run() -> None:
            measure.queue({})
            total.queue({})

        return run
