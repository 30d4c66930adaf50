"""``unmat match``."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from .._core.costs import Metric, paired_costs
from .._core.progress import showing_progress
from ..assignment import Assignment, Status, solve, solve_implicit
from ._files import read_matrix
from ._output import check_output, write_output

_DEMO_VECTORS, _DEMO_DIMENSIONS, _DEMO_NOISE = 2000, 32, 0.9


def run_match(arguments: argparse.Namespace) -> int:
    """Solve what the command line names, and print the outcome."""
    if arguments.costs is not None and (arguments.a is not None or arguments.metric):
        raise ValueError("--costs gives the costs themselves, so it takes no vector files and no --metric.")
    if arguments.a is not None and arguments.b is None:
        raise ValueError(f"give two files of vectors, or a cost matrix with --costs {arguments.a}")
    device = _device(arguments.device)
    if arguments.output is not None:
        check_output(Path(arguments.output), [arguments.a, arguments.b, arguments.costs])
    try:
        match = _match_vectors if arguments.costs is None else _match_costs
        rows, columns, costs = match(arguments, device)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            f"{device} has too little free memory for this problem; try --device cpu."
        ) from error
    if arguments.output is not None:
        pairs = zip(rows.tolist(), columns.tolist(), costs.tolist(), strict=True)
        lines = "".join(f"{i},{j},{c}\n" for i, j, c in pairs)
        write_output(Path(arguments.output), "row,column,cost\n" + lines)
        print(f"wrote   {arguments.output}")
    return 0


def _device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    choices = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in choices:
        raise ValueError(f"--device must be one of {', '.join(choices)} on this machine; got {name!r}.")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def _match_costs(arguments: argparse.Namespace, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    cost = read_matrix(arguments.costs, "a cost matrix [N, M]")
    result = _solve_and_report(
        lambda: solve(cost.to(device), maximize=arguments.maximize, check=False), device
    )
    if result.status == Status.INFEASIBLE:
        raise ValueError(f"{arguments.costs}: infeasible: every full matching uses an infinite cost")
    if result.status == Status.INVALID:
        floats = f"NaN or {'+' if arguments.maximize else '-'}inf"
        integers = "integers too large to solve exactly; save it as float64"
        fault = floats if cost.is_floating_point() else integers
        raise ValueError(f"{arguments.costs}: holds {fault}")
    rows, columns = _pairs(result)
    return rows, columns, (cost if cost.is_floating_point() else cost.long())[rows, columns]


def _match_vectors(arguments: argparse.Namespace, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    metric: Metric = arguments.metric or "sqeuclidean"
    q, k, truth = _demo_vectors() if arguments.a is None else (*_read_vectors(arguments.a, arguments.b), None)
    result = _solve_and_report(
        lambda: solve_implicit(q.to(device), k.to(device), metric=metric, maximize=arguments.maximize), device
    )
    rows, columns = _pairs(result)
    if truth is not None:
        nearest = torch.cdist(q, k).argmin(1)
        print(f"\nTrue pairs recovered, of {len(q):,}:")
        print(f"  optimal matching   {int((columns == truth).sum()):,}")
        print(f"  nearest neighbour  {int((nearest == truth).sum()):,}")
    return rows, columns, paired_costs(q.double()[rows], k.double()[columns], metric)


def _read_vectors(a: str, b: str) -> tuple[Tensor, Tensor]:
    q, k = read_matrix(a, "vectors [N, D]"), read_matrix(b, "vectors [M, D]")
    if q.shape[1] != k.shape[1]:
        raise ValueError(f"{a} holds vectors of length {q.shape[1]}, but {b} of length {k.shape[1]}")
    for name, vectors in ((a, q), (b, k)):
        if len(bad := (~vectors.double().isfinite().all(1)).nonzero()):
            raise ValueError(f"{name}: row {int(bad[0])} holds NaN or infinity")
    return q, k


def _demo_vectors() -> tuple[Tensor, Tensor, Tensor]:
    print(f"Matching {_DEMO_VECTORS:,} random vectors to a shuffled, noisy copy of themselves.\n")
    generator = torch.Generator().manual_seed(0)
    q, noise = torch.randn(2, _DEMO_VECTORS, _DEMO_DIMENSIONS, generator=generator)
    order = torch.randperm(_DEMO_VECTORS, generator=generator)
    return q, (q + _DEMO_NOISE * noise)[order], order.argsort()


def _pairs(result: Assignment) -> tuple[Tensor, Tensor]:
    columns = result.columns.cpu()
    rows = (columns >= 0).nonzero()[:, 0]
    return rows, columns[rows]


def _solve_and_report(run: Callable[[], Assignment], device: torch.device) -> Assignment:
    start = time.perf_counter()
    with showing_progress("solving", "rows scanned"):
        result = run()
        solved = int(result.status) == Status.OPTIMAL
    if solved:
        seconds = time.perf_counter() - start
        n, m = len(result.columns), len(result.rows)
        print(f"pairs   {min(n, m):,} of {n:,} x {m:,}")
        print(f"total   {float(result.total):.16g}")
        print(f"gap     {float(result.gap):.3g}")
        card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
        print(f"device  {device}{card}")
        print(f"time    {seconds:.3f} s, with loading or compiling the solver")
    return result
