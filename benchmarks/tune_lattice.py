"""Regenerates the lattice products' tables of launch shapes: ``python -m benchmarks.tune_lattice``."""

import argparse
import functools
import itertools
import multiprocessing
import re
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch

from unmat._runtime import gpu, launch, nvrtc
from unmat._runtime.tuning import format_table, read_table
from unmat.lattice import LatticeMatrix, matmul
from unmat.lattice._cuda import gemm_int8, gemm_sm90, prepare_tiles_sm90
from unmat.lattice._cuda.codebook import piece_blocks
from unmat.lattice._cuda.gemm_int8 import Shape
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
        operands = piece_blocks(bits) * (row_tiles * bits // 2 + 2 * column_tiles)
        needed = depth * operands + 4 * row_tiles * max(1, column_tiles) + (30 if column_tiles else 45)
        is_wanted = row_tiles >= column_tiles // 2 if column_tiles else row_tiles < 4 and threads > 256
        if registers // (2 if column_tiles else 3) < needed <= registers + 12 and is_wanted:
            for staggered in range(1 + (column_tiles == 4)):
                yield Shape(threads, row_tiles, depth, staggered, 0)


def build(bits: int, column_tiles: int, shape: Shape) -> None:
    nvrtc.cached_cubin(gemm_int8.kernel(torch.bfloat16, bits, column_tiles, shape).source(), gpu.HOPPER)


def build_for_hopper(bits: int, vectors: int) -> None:
    preparations = (prepare_tiles_sm90.kernel(torch.bfloat16, bits, size) for size in (1, 2, 4, 8))
    for kernel in (gemm_sm90.kernel(torch.bfloat16, bits, vectors), *preparations):
        nvrtc.cached_cubin(kernel.source(), gpu.HOPPER)


@functools.lru_cache(4)
def matrices(rows: int, features: int, bits: int) -> list[LatticeMatrix]:
    """Enough to exceed L2. Any codes take as long as a real matrix's, which are close to uniform."""
    count, scales = max(4, 2**31 // (rows * features * bits)), torch.rand(rows, device="cuda")
    codes = torch.randint(256, (count, rows, features // 8, bits), dtype=torch.uint8, device="cuda")
    return [LatticeMatrix(some, scales.clone(), Rotation(features, 0, True)) for some in codes]


def time_with(shape: Shape, bits: int, vectors: int, size: tuple[int, int]) -> float:
    xs, ws = torch.randn(vectors, size[1], device="cuda", dtype=torch.bfloat16), matrices(*size, bits)
    launch.forget_shapes()
    expected = matmul(xs, ws[0])
    with (
        mock.patch.object(gemm_int8, "tuned_shape", return_value=shape),
        mock.patch.object(gemm_sm90, "bind", return_value=None),
    ):
        launch.forget_shapes()
        assert torch.equal(matmul(xs, ws[0]), expected), f"{shape} gives another product"
        return graph_time([functools.partial(matmul, xs, w) for w in (ws * 4)[: max(16, len(ws))]], 5)


def best_shape(bits: int, column_tiles: int, height: int, **_: int) -> dict[str, int]:
    """Rank the builds at one lead, then try every lead on the best."""
    name, sizes = f"{bits} bits, {column_tiles} column tiles, {height} rows", SIZES[height]

    @functools.cache
    def times(shape: Shape) -> list[float]:
        return [time_with(shape, bits, VECTORS[column_tiles], size) for size in sizes]

    def ranked(shapes: Iterator[Shape]) -> list[Shape]:
        return sorted(shapes, key=lambda shape: statistics.geometric_mean(times(shape)))

    builds = ranked(shape._replace(lead=32) for shape in candidates(bits, column_tiles))
    finalists = ranked(shape._replace(lead=lead) for shape in builds[:3] for lead in LEADS)
    for shape in (*finalists, *builds[3:]):
        print(name, tuple(shape), *(f"{1e6 * time:.2f}" for time in times(shape)), flush=True)
    return finalists[0]._asdict()


@functools.cache
def round_time(bits: int, shape: gemm_sm90.Shape, steps: int, sharers: int) -> float:
    """Return the nanoseconds of one round, in which each team takes so many steps."""
    features = gemm_sm90.STEP * steps * shape.teams * sharers
    xs = torch.randn(2 * shape.vectors, features, device="cuda", dtype=torch.bfloat16)
    ws = matrices(gpu.limits(xs.device).multiprocessors // (2 * sharers) * shape.rows, features, bits)[:16]
    with mock.patch.object(gemm_sm90, "SHAPES", [shape]):
        launch.forget_shapes()
        return 1e9 * graph_time([functools.partial(matmul, xs, w) for w in ws], 5)


def tile_times(bits: int, vectors: int, rows: int, **_: int) -> dict[str, int]:
    """An end's time is what it takes beyond that of the smallest tile."""

    def times(shape: gemm_sm90.Shape) -> tuple[float, float, float]:
        short, long, shared = (round_time(bits, shape, *how) for how in ((4, 1), (16, 1), (4, 2)))
        return (step := (long - short) / 12), short - 4 * step, shared - 4 * step

    (step, whole, shared), least = times(gemm_sm90.Shape(vectors, rows)), times(gemm_sm90.SHAPES[1])[1]
    return {
        "step": round(step),
        "whole": max(0, round(whole - least)),
        "shared": max(0, round(shared - least)),
    }


TABLES = {"gemm_int8": (gemm_int8.__file__, best_shape), "gemm_sm90": (gemm_sm90.__file__, tile_times)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="REGEX", help="such as 'gemm_int8 bits=4 column_tiles=0'"
    )
    parser.add_argument("--output", type=Path, default=Path(gemm_int8.__file__).parent, metavar="FOLDER")
    parser.add_argument(
        "--build", action="store_true", help="only fill the cache of kernels, which takes no GPU"
    )
    arguments = parser.parse_args()
    chosen = [
        (table, row)
        for table, (launcher, _) in TABLES.items()
        for row in read_table(launcher)
        if re.search(arguments.only, " ".join([table, *(f"{name}={value}" for name, value in row.items())]))
    ]
    kinds = {(row["bits"], row["column_tiles"]) for table, row in chosen if table == "gemm_int8"}
    tiles = {(row["bits"], row["vectors"]) for table, row in chosen if table == "gemm_sm90"}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(build, *kind, shape) for kind in kinds for shape in candidates(*kind)]
        for job in jobs + [pool.submit(build_for_hopper, *tile) for tile in tiles]:
            job.result()
    for table, row in () if arguments.build else chosen:
        launcher, measure = TABLES[table]
        row.update(measure(**row))
        text = format_table(torch.cuda.get_device_name(), read_table(launcher))
        (arguments.output / f"{table}.json").write_text(text, "utf-8")


if __name__ == "__main__":
    main()
