"""Regenerates the lattice product's table of launch shapes: ``python -m benchmarks.tune_lattice``."""

import argparse
import functools
import itertools
import json
import multiprocessing
import re
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from unmat._runtime import nvrtc
from unmat._runtime.launch import HOPPER
from unmat.lattice import LatticeMatrix, _cuda_plans, _cuda_tasks, _cuda_wide, matmul
from unmat.lattice._cuda_tasks import Shape, WideShape
from unmat.lattice._format import Rotation

from .harness import graph_time

VECTORS = {0: 1, 1: 4, 2: 8, 4: 16}  # by the tiles of digits
SIZES = {  # by the rows to a multiprocessor
    32: [(4096, 4096), (4096, 14_336)],
    64: [(8192, 8192)],
    256: [(14_336, 4096), (28_672, 8192)],
}
LEADS = (16, 32, 64, 96)  # KiB


def candidates(bits: int, column_tiles: int) -> Iterator[Shape]:
    """Yield the shapes whose operands and sums may fit in registers."""
    for threads, row_tiles, depth in itertools.product((1024, 512, 256), (1, 2, 4), (1, 2, 3, 4)):
        registers = min(255, 2**16 // threads)
        operands = _cuda_tasks.piece_blocks(bits) * (row_tiles * bits // 2 + 2 * column_tiles)
        needed = depth * operands + 4 * row_tiles * max(1, column_tiles) + (30 if column_tiles else 45)
        is_wanted = row_tiles >= column_tiles // 2 if column_tiles else row_tiles < 4 and threads > 256
        if registers // (2 if column_tiles else 3) < needed <= registers + 12 and is_wanted:
            for staggered in range(1 + (column_tiles == 4)):
                yield Shape(threads, row_tiles, depth, staggered, 0)


def build(bits: int, column_tiles: int, shape: Shape) -> None:
    nvrtc.cached_cubin(_cuda_tasks.multiply(torch.bfloat16, bits, column_tiles, shape).source(), HOPPER)


@functools.lru_cache(4)
def matrices(rows: int, features: int, bits: int) -> list[LatticeMatrix]:
    """Enough to exceed L2. Any codes take as long as a real matrix's, which are close to uniform."""
    count, scales = max(4, 2**31 // (rows * features * bits)), torch.rand(rows, device="cuda")
    codes = torch.randint(256, (count, rows, features // 8, bits), dtype=torch.uint8, device="cuda")
    return [LatticeMatrix(some, scales.clone(), Rotation(features, 0, True)) for some in codes]


def time_with(name: str, shape: Shape, bits: int, vectors: int, size: tuple[int, int]) -> float:
    xs, ws = torch.randn(vectors, size[1], device="cuda", dtype=torch.bfloat16), matrices(*size, bits)
    expected = matmul(xs, ws[0])
    before, _cuda_plans.tuned()[name] = _cuda_plans.tuned()[name], shape
    _cuda_plans.plan.cache_clear()
    assert torch.equal(matmul(xs, ws[0]), expected), f"{shape} gives another product"
    time = graph_time([functools.partial(matmul, xs, w) for w in (ws * 4)[: max(16, len(ws))]], 5)
    _cuda_plans.tuned()[name] = before
    _cuda_plans.plan.cache_clear()
    return time


def best_shape(bits: int, column_tiles: int, rows_each: int) -> Shape:
    """Rank the builds at one lead, then try every lead on the best."""
    name, sizes = _cuda_plans.bucket(bits, column_tiles, rows_each), SIZES[rows_each]

    @functools.cache
    def times(shape: Shape) -> list[float]:
        return [time_with(name, shape, bits, VECTORS[column_tiles], size) for size in sizes]

    def ranked(shapes: Iterator[Shape]) -> list[Shape]:
        return sorted(shapes, key=lambda shape: statistics.geometric_mean(times(shape)))

    builds = ranked(shape._replace(lead=32) for shape in candidates(bits, column_tiles))
    finalists = ranked(shape._replace(lead=lead) for shape in builds[:3] for lead in LEADS)
    for shape in (*finalists, *builds[3:]):
        print(name, tuple(shape), *(f"{1e6 * time:.2f}" for time in times(shape)), flush=True)
    return finalists[0]


def wave_time(bits: int, shape: WideShape) -> list[int]:
    """Return the nanoseconds that one block for each multiprocessor takes, for 8,192 features."""
    row_blocks = torch.cuda.get_device_properties(0).multi_processor_count // 2
    kernels = _cuda_tasks.arrange(torch.bfloat16), _cuda_tasks.multiply_wide(torch.bfloat16, bits, shape)
    plan = _cuda_wide.Plan(*kernels, shape, row_blocks, 2)
    xs = torch.randn(2 * _cuda_wide.TILE * shape.column_tiles, 8192, device="cuda", dtype=torch.bfloat16)
    calls = [
        functools.partial(_cuda_wide.multiply, plan, xs, w._codes, w._scales, w._rotation, None)
        for w in matrices(row_blocks * shape.rows, 8192, bits)
    ]
    return [round(1e9 * graph_time(calls, 5))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="tune just these entries")
    parser.add_argument("--output", type=Path, default=_cuda_plans.SHAPES_FILE)
    parser.add_argument(
        "--build", action="store_true", help="only fill the cache of kernels, which takes no GPU"
    )
    arguments = parser.parse_args()
    buckets = itertools.product((1, 2, 3, 4), VECTORS, SIZES)
    buckets = [bucket for bucket in buckets if re.search(arguments.only, _cuda_plans.bucket(*bucket))]
    builds = {(bits, tiles, shape) for bits, tiles, _ in buckets for shape in candidates(bits, tiles)}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(build, *wanted) for wanted in builds]:
            job.result()
    work = {_cuda_plans.bucket(*bucket): functools.partial(best_shape, *bucket) for bucket in buckets}
    for wave in itertools.product((1, 2, 3, 4), _cuda_wide.SHAPES):
        if re.search(arguments.only, name := _cuda_wide.entry(*wave)):
            work[name] = functools.partial(wave_time, *wave)
    for name, measure in () if arguments.build else work.items():
        _cuda_plans.tuned()[name] = measure()
        lines = [f" {json.dumps(name)}: {json.dumps(entry)}" for name, entry in _cuda_plans.tuned().items()]
        arguments.output.write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


if __name__ == "__main__":
    main()
