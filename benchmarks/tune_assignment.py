"""Regenerates the assignment kernels' table of launch shapes: ``python -m benchmarks.tune_assignment``."""

import argparse
import itertools
from pathlib import Path
from unittest import mock

import torch

from unmat._runtime import gpu, launch
from unmat._runtime.tuning import format_table
from unmat.assignment import solve
from unmat.assignment._cuda import jv, paths, shapes

from .assignment import COSTS
from .harness import device_time

SIDES = [
    *((n, n) for n in (8, 32, 64, 96, 128, 256, 512, 1024, 2048, 4096, 16384)),
    *((20, 300), (100, 300), (20, 900), (100, 900), (300, 900), (30, 4000), (300, 4000), (100, 30000)),
]
BATCHES = (1, 16, 96, 1024)
MAX_COSTS = 1 << 28
Shape = tuple[int, int]


def candidates(batch: int, short: int, long: int, device: torch.device) -> list[Shape]:
    """Return the distinct teams and threads that have a chance."""
    limits, found = gpu.limits(device), []
    if paths.fits(short, long, torch.float32, limits):
        found += [(shapes.PATHS, size) for size in (32, 64, 128, 256, 512, 640) if size <= 16 * long]
    if jv.fits(short, long, torch.float32, limits):
        found += [(shapes.JV, size) for size in (32, 64, 128, 256, 512) if size <= 32 * long]
    if long >= 32:
        found += [(1, threads) for threads in (64, 128, 256, 512) if short / 32 <= threads <= 4 * long]
    if long >= 512:
        teams = {max(1, min(team, limits.multiprocessors // batch)) for team in (2, 4, 8, 16, 32, 64, 132)}
        found += itertools.product(teams, (256, 512))
    return sorted({(team, threads) for team, threads in found if team < 1 or short <= 8 * team * threads})


def tune(batch: int, short: int, long: int, device: torch.device) -> dict[str, int]:
    """Return the row for the least total time on an easy and a harder kind of cost."""
    with device:
        hard = (
            COSTS["DETR-like"](batch, long, short)
            if short < long
            else COSTS["64-d points"](batch, short, long)
        )
        costs = [COSTS["uniform"](batch, short, long), hard]
    times = {}
    for shape in candidates(batch, short, long, device):
        with mock.patch.object(shapes, "tuned_shape", return_value=shape):
            launch.forget_shapes()
            times[shape] = device_time(lambda: [solve(cost, check=False) for cost in costs]) / len(costs)
    ranked = sorted(times, key=times.__getitem__)
    print(
        f"{batch}×{short}×{long}:",
        *(f"{s[0]}/{s[1]}={times[s] * 1e6:.0f}" for s in ranked),
        flush=True,
    )
    return dict(batch=batch, short=short, long=long, team=ranked[0][0], threads=ranked[0][1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(shapes.__file__).with_suffix(".json"))
    output = parser.parse_args().output
    device = torch.device("cuda", torch.cuda.current_device())
    torch.manual_seed(0)
    rows = [
        tune(batch, short, long, device)
        for short, long in SIDES
        for batch in BATCHES
        if batch * short * long <= MAX_COSTS
    ]
    output.write_text(format_table(torch.cuda.get_device_name(), rows), "utf-8")


if __name__ == "__main__":
    main()
