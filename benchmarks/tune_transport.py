"""Regenerates the Triton kernels' table of launch shapes: ``python -m benchmarks.tune_transport``."""

import argparse
import functools
import itertools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from unmat._runtime import gpu
from unmat._runtime.memory import allocate
from unmat._runtime.tuning import format_table
from unmat.transport._cuda import pack_points, reduce_lines
from unmat.transport._cuda.pack_points import ONE_STEP_DEPTHS, Buffers, Kind, PackedPoints
from unmat.transport._cuda.reduce_lines import Shape, TritonPass
from unmat.transport._problem import Problem, Settings

from .harness import Call, device_time

KINDS = [
    *(Kind(form, step, True) for form in ("half", "split") for step in ONE_STEP_DEPTHS),
    *(Kind(form, pack_points.DEEP_STEP, False) for form in ("half", "split")),
    Kind("double", pack_points.DOUBLE_STEP, False),
]
LINES = (4096, 16384, 65536)
TILES = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 4), (128, 64, 8), (128, 128, 8), (256, 64, 8)]
DOUBLE_TILES = [(64, 32, 4), (32, 64, 4), (64, 64, 4), (64, 64, 8), (128, 32, 8), (128, 64, 8)]
STAGES, PROGRAMS = (2, 3, 4), (2, 4, 8, 16)


def candidates(kind: Kind) -> Iterator[Shape]:
    limits = gpu.limits(torch.device("cuda", 0))
    for tile, stages in itertools.product(DOUBLE_TILES if kind.format == "double" else TILES, STAGES):
        if (shape := Shape(*tile, stages, 8)).fits(kind, limits):
            yield shape


@functools.lru_cache(1)
def _planes(kind: Kind, lines: int) -> PackedPoints:
    depth = kind.step * (1 if kind.one_step else 4)
    dtype = {"half": torch.float16, "split": torch.float32, "double": torch.float64}[kind.format]
    problem = Problem(*torch.randn(2, 1, lines, depth, device="cuda", dtype=dtype), None, None)
    return PackedPoints(problem, Settings(False, "dot", False, (1.0,), 1, None, None, None), kind)


def passes(kind: Kind, quadratic: bool, lines: int, shape: Shape) -> Call:
    """Return a call of two passes: a precise one, and a coarse one if the kind has that."""
    planes = _planes(kind, lines)
    one = TritonPass(planes, 0, quadratic, shape)
    words, size, calls = 3 * one.pieces * lines, kind.real.itemsize, []
    for mode in (0, 1):
        buffers = Buffers(*allocate(planes.device, 4 * lines * size, 0, size, 4, words * size))
        buffers.vectors.view(kind.real).uniform_()
        buffers.factors.view(kind.real).copy_(planes.scales.view(torch.float64)[:1] / 4)
        buffers.modes.view(torch.int32).fill_(mode)
        calls.append(one.bind(buffers, words))
    return lambda: [call() for call in calls]


def _compile(job: tuple[Kind, bool, Shape]) -> None:
    passes(job[0], job[1], 256, job[2])()


def compile_all(kinds: list[Kind]) -> None:
    """Fill Triton's cache on all cores, since compiling takes far longer than timing."""
    jobs = [
        (kind, quadratic, shape)
        for kind in kinds
        for quadratic in (False, True)
        for shape in candidates(kind)
    ]
    with ProcessPoolExecutor(min(16, os.cpu_count() or 1), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_compile, jobs))


def tune(kind: Kind, quadratic: bool, lines: int) -> Shape:
    times = {shape: device_time(passes(kind, quadratic, lines, shape)) for shape in candidates(kind)}
    for shape, programs in itertools.product(sorted(times, key=times.__getitem__)[:4], PROGRAMS):
        shape = shape._replace(programs=programs)
        times[shape] = device_time(passes(kind, quadratic, lines, shape))
    ranked = sorted(times, key=times.__getitem__)
    best = (f"{'/'.join(map(str, shape))}={times[shape] * 5e5:.0f}" for shape in ranked[:4])
    print(*kind, "quadratic" * quadratic, f"{lines}:", *best, "µs a pass", flush=True)
    return ranked[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(reduce_lines.__file__).with_suffix(".json"))
    output = parser.parse_args().output
    compile_all(KINDS)
    rows = [
        dict(kind._asdict(), quadratic=quadratic, lines=lines, **tune(kind, quadratic, lines)._asdict())
        for kind in KINDS
        for lines in (LINES if kind.format != "double" and kind.one_step else LINES[:2])
        for quadratic in (False, True)
    ]
    output.write_text(format_table(torch.cuda.get_device_name(), rows), "utf-8")


if __name__ == "__main__":
    main()
