"""Sinkhorn's pass over implicit costs on Hopper, with wgmma and the exponentials overlapped."""

import functools
from collections.abc import Callable

from ..._runtime import Kernel, cdiv, gpu, kernel_variants
from .pack_points import ONE_STEP_DEPTHS, Buffers, Kind, PackedPoints


@kernel_variants([(split, depth) for split in (False, True) for depth in ONE_STEP_DEPTHS])
def kernel(split: bool, depth: int) -> Kernel:
    # The deepest points need more of each thread's registers, and more shared memory for a stage.
    lines, stages = (128, 3) if split and depth > 64 else (256, 4)
    return Kernel(__file__, "logsumexp_sm90", DEPTH=depth, PLANES=1 + split, LINES=lines, STAGES=stages)


def _shared_bytes(kind: Kind) -> int:
    source = kernel(kind.format == "split", kind.step).constants
    # compute-sanitizer counts the last biases twice, since a product reads them twice.
    return source.STAGES_AT + source.STAGES * source.STAGE_BYTES + 1024


def takes(kind: Kind, quadratic: bool, limits: gpu.Limits) -> bool:
    """Whether it can run a problem on a card."""
    suits = limits.capability == gpu.HOPPER and kind.one_step and not quadratic
    return suits and _shared_bytes(kind) <= limits.shared_bytes


@functools.lru_cache(256)
def _quickest_pieces(bundles: int, tiles: int, multiprocessors: int) -> int:
    """One block fills a multiprocessor, so the time is the count of waves times a block's tiles and start."""
    counts = sorted({cdiv(tiles, cdiv(tiles, wanted)) for wanted in range(1, multiprocessors + 1)})
    return min(counts, key=lambda count: cdiv(bundles * count, multiprocessors) * (cdiv(tiles, count) + 3))


class HopperPass:
    """The log-sum-exp of each of a side's lines."""

    def __init__(self, packed: PackedPoints, side: int) -> None:
        self.packed, self.side = packed, side
        self.kernel = kernel(packed.kind.format == "split", packed.kind.step)
        self.bundles = packed.batch * cdiv(packed.counts[side], self.kernel.constants.LINES)
        tiles = cdiv(packed.counts[1 - side], self.kernel.constants.TILE_LINES)
        self.pieces = _quickest_pieces(self.bundles, tiles, gpu.limits(packed.device).multiprocessors)

    def bind(self, buffers: Buffers, partial_words: int) -> Callable[[], object]:
        """Return the launch."""
        packed, threads = self.packed, self.kernel.constants.THREADS
        launch = self.kernel.bind(
            packed.device, self.bundles * self.pieces, threads, _shared_bytes(packed.kind),
            points=packed.points.address, **buffers.addresses(), partial_words=partial_words,
            **packed.sizes(self.side, unit=1), pieces=self.pieces,
        )  # fmt: skip
        return functools.partial(launch.queue, {})
