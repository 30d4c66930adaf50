"""Regenerates the assignment kernels' table of launch shapes: ``python -m benchmarks.tune_assignment``."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from unmat._runtime.launch import device_limits
from unmat.assignment import _cuda_plans, _ops, solve
from unmat.assignment._cuda_plans import Plan, Shape

from .assignment import COSTS
from .harness import device_time

SIDES = [
    *((n, n) for n in (8, 32, 64, 96, 128, 256, 512, 1024, 2048, 4096, 16384)),
    *((20, 300), (100, 300), (20, 900), (100, 900), (300, 900), (30, 4000), (300, 4000), (100, 30000)),
]
BATCHES = (1, 16, 96, 1024)
MAX_COSTS = 1 << 28


def candidates(batch: int, short: int, long: int, device: torch.device) -> Iterator[tuple[Plan, Shape]]:
    """Yield the distinct plans that have a chance."""
    shapes = [
        Shape(0, threads)
        for threads in (32, 64, 128, 256, 512, 1024)
        if short <= 128 and threads <= 16 * long
    ]
    if long >= 32:
        shapes += [Shape(1, threads) for threads in (64, 128, 256, 512) if short / 32 <= threads <= 4 * long]
    if long >= 512:
        shapes += [Shape(team, threads) for team in (2, 4, 8, 16, 32, 64, 132) for threads in (256, 512)]
    plans = {}
    for shape in shapes:
        plan = _cuda_plans.fit(shape, batch, short, long, torch.float32, device_limits(device))
        if plan.team == 0 or short <= 8 * plan.team * plan.threads:
            plans.setdefault(plan, Shape(plan.team, plan.threads))
    yield from plans.items()


def tune(batch: int, short: int, long: int, device: torch.device) -> Shape:
    """Return the shape with the least total time on an easy and a harder kind of cost."""
    with device:
        hard = (
            COSTS["DETR-like"](batch, long, short)
            if short < long
            else COSTS["64-d points"](batch, short, long)
        )
        costs = [COSTS["uniform"](batch, short, long), hard]
    times = {}
    for plan, shape in candidates(batch, short, long, device):
        with mock.patch.object(_cuda_plans, "plan_for", lambda *_, plan=plan: plan):
            _ops._prepared.cache_clear()
            times[shape] = device_time(lambda: [solve(cost, check=False) for cost in costs]) / len(costs)
    ranked = sorted(times, key=times.__getitem__)
    print(
        f"{batch}×{short}×{long}:",
        *(f"{s.team}/{s.threads}={times[s] * 1e6:.0f}" for s in ranked),
        flush=True,
    )
    return ranked[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=_cuda_plans.TABLE_FILE)
    output = parser.parse_args().output
    device = torch.device("cuda", torch.cuda.current_device())
    torch.manual_seed(0)
    rows = [
        json.dumps(
            {"batch": batch, "short": short, "long": long, **tune(batch, short, long, device)._asdict()}
        )
        for short, long in SIDES
        for batch in BATCHES
        if batch * short * long <= MAX_COSTS
    ]
    shapes = ",\n".join(rows)
    output.write_text(f'{{"card": {json.dumps(torch.cuda.get_device_name())}, "shapes": [\n{shapes}\n]}}\n')


if __name__ == "__main__":
    main()
