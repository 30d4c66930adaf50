"""Exact assignment against SciPy, lapx and torch-linear-assignment."""

import math
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from scipy.optimize import linear_sum_assignment as scipy_solve
from torch import Tensor

from unmat.assignment import Assignment, linear_sum_assignment, solve

from .harness import Call, Row, copy_bandwidth, graph_time, optional, wall_times

PACKAGES = ("triton", "numba", "scipy", "lapx", "torch-linear-assignment")
CPU = torch.device("cpu")


def uniform(batch: int, n: int, m: int) -> Tensor:
    return torch.rand(batch, n, m)


def points(dimensions: int, batch: int, n: int, m: int) -> Tensor:
    return torch.cdist(torch.randn(batch, n, dimensions), torch.randn(batch, m, dimensions)) ** 2


def detection(batch: int, queries: int, targets: int) -> Tensor:
    """A class cost plus five times the L1 distance between boxes, correlated as in training."""
    predicted, true = torch.rand(batch, queries, 4), torch.rand(batch, targets, 4) * 0.5 + 0.25
    labels = torch.randint(91, (batch, 1, targets)).expand(batch, queries, targets)
    return 5 * torch.cdist(predicted, true, p=1) - torch.randn(batch, queries, 91).softmax(-1).gather(
        2, labels
    )


def copied_rows(batch: int, n: int, m: int) -> Tensor:
    return points(8, batch, 10, m)[:, torch.randint(10, (n,))]


COSTS: dict[str, Callable[[int, int, int], Tensor]] = {
    "DETR-like": detection,
    "uniform": uniform,
    "64-d points": partial(points, 64),
    "2-d points": partial(points, 2),
    "c = i·j": lambda batch, n, m: (torch.arange(n)[:, None] * torch.arange(m)).float().repeat(batch, 1, 1),
    "costs in {0, 1, 2}": lambda *shape: torch.randint(3, shape).float(),
    "all equal": lambda *shape: torch.ones(shape),
    "10 distinct rows": copied_rows,
}


class Workload(NamedTuple):
    group: str
    kind: str
    shape: tuple[int, int, int]
    target: float | None = None

    @property
    def name(self) -> str:
        return f"{self.kind} {'×'.join(map(str, self.shape))}"

    def costs(self, device: torch.device) -> Tensor:
        with device:
            return COSTS[self.kind](*self.shape)


HARD = ("c = i·j", "costs in {0, 1, 2}", "all equal", "10 distinct rows")
ON_GPU = [
    Workload("Stored costs", "DETR-like", (96, 300, 20), 5),
    Workload("Stored costs", "DETR-like", (96, 900, 100), 5),
    Workload("Stored costs", "uniform", (256, 256, 256), 4),
    Workload("Stored costs", "uniform", (64, 1024, 1024), 10),
    Workload("Stored costs", "64-d points", (64, 1024, 1024), 10),
    Workload("Stored costs", "64-d points", (1, 1024, 1024), 4),
    Workload("Stored costs", "uniform", (1, 4096, 4096), 20),
    Workload("Stored costs", "64-d points", (1, 4096, 4096), 20),
    Workload("Stored costs", "2-d points", (1, 4096, 4096), 5),
    Workload("Stored costs", "uniform", (1, 16384, 16384), 100),
    Workload("Stored costs", "uniform", (1, 64, 64)),
    *(Workload("Hard cases", kind, (1, 1024, 1024)) for kind in HARD),
]
ON_CPU = [
    Workload("Stored costs", "uniform", (16, 512, 512), 2),
    *(Workload("Stored costs", "uniform", (1, n, n), 1) for n in (64, 128, 256, 1024, 4096)),
    *(
        Workload("Stored costs", kind, (1, n, n), 1)
        for kind in ("64-d points", "2-d points")
        for n in (64, 1024, 2048)
    ),
    Workload("Stored costs", "DETR-like", (1, 900, 100), 1),
    *(Workload("Hard cases", kind, (1, n, n)) for kind in HARD for n in (64, 1024)),
]


def certify(result: Assignment, costs_of: Callable[[slice], Tensor], rel: float) -> None:
    """Prove in float64 that square or wide problems are solved, from the duals and all the costs."""
    columns, v = result.columns, result.col_duals
    n = columns.shape[1]
    assert (columns >= 0).all()
    assert (columns.sort().values.diff() > 0).all()
    assert (v <= 0).all()
    total, lower_bound = 0, v.sum(1)
    for first in range(0, n, 1024):
        rows = slice(first, first + 1024)
        costs = costs_of(rows)
        total += costs.gather(2, columns[:, rows, None]).sum((1, 2))
        lower_bound += costs.sub_(v[:, None]).amin(2).sum(1)
    assert (total - lower_bound <= rel * total.abs()).all(), "unmat missed the optimum"


def _ours(cost: Tensor) -> Call:
    if cost.is_cpu and len(cost) == 1:
        return partial(linear_sum_assignment, cost[0].numpy())
    return lambda: solve(cost, check=False).columns


def _scipy(cost: Tensor) -> Call | str:
    if cost.is_cpu and len(cost) == 1:
        return partial(scipy_solve, cost[0].numpy())
    if cost.numel() > 1 << 26:
        return "not run"
    return lambda: [scipy_solve(matrix) for matrix in cost.cpu().numpy()]


def _lapx(cost: Tensor) -> Call | str:
    if (lap := optional("lap")) is None:
        return "missing"
    host = cost.cpu().double().numpy()  # It is spared the copy.
    if len(cost) == 1:
        return partial(lap.lapjvh, host[0])
    return partial(lap.lapjvh_batch, host, extend_cost=True, n_threads=os.cpu_count())


def _torch_linear_assignment(cost: Tensor) -> Call | str:
    # Its public function always checks the costs, which would add a wait that ours is spared.
    if (peer := optional("torch_linear_assignment._triton")) is None:
        return "missing"
    return (
        partial(peer.batch_linear_assignment, cost, validation="off") if cost.shape[1] <= 1024 else "not run"
    )


def _stored(workload: Workload, device: torch.device, bandwidth: float | None) -> Iterator[Row]:
    # Small problems rotate, or a CPU's branch predictor would learn the one answer.
    torch.manual_seed(0)
    costs = [workload.costs(device) for _ in range(32 if math.prod(workload.shape) < 1 << 20 else 1)]
    for cost in costs:
        wide = cost if cost.shape[1] <= cost.shape[2] else cost.mT
        certified = solve(wide)
        certify(certified, lambda rows, wide=wide: wide[:, rows].double(), 1e-9)
        torch.testing.assert_close(solve(cost).total, certified.total, rtol=1e-9, atol=0)

    contenders = {"unmat": (_ours, device)}
    if device != CPU:
        contenders |= {"torch-linear-assignment": (_torch_linear_assignment, device), "lapx": (_lapx, CPU)}
    contenders["SciPy"] = (_scipy, CPU)
    entries = {
        name: ([solver(cost) for cost in costs], place) for name, (solver, place) in contenders.items()
    }
    reasons = {name: calls[0] for name, (calls, _) in entries.items() if isinstance(calls[0], str)}
    if device != CPU:
        entries["one op"] = ([partial(torch.zeros(1, device=device).add_, 1)], device)
    times = wall_times({name: entry for name, entry in entries.items() if name not in reasons}) | reasons

    peers = {name: times[name] for name in contenders if name != "unmat"}
    floor = bandwidth and costs[0].nbytes / bandwidth
    row = Row(workload.name, workload.group, times["unmat"], peers, workload.target, floor)
    if device != CPU and row.ours < 60e-6:
        row.note = f"`x.add_(1)` takes {times['one op'] * 1e6:.0f} µs"
    yield row

    if device != CPU and workload.kind == "DETR-like":
        costs += [workload.costs(device) for _ in range(2)]  # With these, more than the L2 cache holds.
        name = "torch-linear-assignment"
        peers = {name: reasons.get(name) or graph_time([_torch_linear_assignment(cost) for cost in costs])}
        replayed = graph_time([_ours(cost) for cost in costs])
        yield Row(f"{row.name}, CUDA graph", row.group, replayed, peers, row.target, floor)


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    """Check and time the workloads whose names are ``wanted``."""
    bandwidth = None if device == CPU else copy_bandwidth()
    for workload in ON_CPU if device == CPU else ON_GPU:
        if wanted(workload.name):
            yield from _stored(workload, device, bandwidth)
