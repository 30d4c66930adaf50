"""``unmat match``."""

import argparse
import math
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.costs import Metric, paired_costs, whole_costs
from .._core.progress import showing_progress
from ..assignment import Status, allocate, allocate_implicit, solve, solve_implicit
from ._csv import MAX_CELLS
from ._output import check_output, write_pairs
from ._problems import Problem, read_problem


def run_match(arguments: argparse.Namespace) -> int:
    """Solve what the command line names, and print the outcome."""
    _check_arguments(arguments)
    device = _device(arguments.device)
    if arguments.output is not None:
        check_output(Path(arguments.output), [arguments.a, arguments.b, arguments.costs, arguments.edges])
    problem, start = read_problem(arguments), time.perf_counter()
    try:
        with showing_progress("solving", "rows scanned"):
            chosen, gap = _solve(problem, arguments, device)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            f"{device} has too little free memory for this problem; try --device cpu."
        ) from error
    seconds, (n, m) = time.perf_counter() - start, problem.shape
    rows, columns = (chosen >= 0).nonzero()[:, 0], chosen[chosen >= 0]
    costs = _costs_of(problem, rows, columns, arguments.metric or "sqeuclidean")

    print(f"pairs   {len(rows):,} of {n:,} x {m:,}")
    print(f"left    {n - len(rows.unique()):,} rows and {m - len(columns.unique()):,} columns unmatched")
    print(f"total   {math.fsum(costs.tolist()):.16g}")
    print(f"gap     {gap:.3g}")
    card = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    print(f"device  {device}{card}")
    print(f"time    {seconds:.3f} s, with loading or compiling the solver")
    if problem.truth is not None and problem.second is not None:
        nearest = torch.cdist(problem.first, problem.second).argmin(1)
        print(f"\nTrue pairs recovered, of {n:,}:")
        print(f"  optimal matching   {int((columns == problem.truth[rows]).sum()):,}")
        print(f"  nearest neighbour  {int((nearest == problem.truth).sum()):,}")
    if arguments.output is not None:
        sides = (
            [line if ids is None else ids[line] for line in lines.tolist()]
            for lines, ids in ((rows, problem.row_ids), (columns, problem.column_ids))
        )
        write_pairs(Path(arguments.output), zip(*sides, costs.tolist(), strict=True))
        print(f"wrote   {arguments.output}")
    return 0


def _check_arguments(arguments: argparse.Namespace) -> None:
    if arguments.costs is not None and arguments.edges is not None:
        raise ValueError("give --costs or --edges, not both.")
    for option in ("costs", "edges"):
        if getattr(arguments, option) is not None and (arguments.a is not None or arguments.metric):
            raise ValueError(
                f"--{option} gives the costs themselves, so it takes no vector files and no --metric."
            )
    if arguments.a is not None and arguments.b is None:
        raise ValueError(f"give two files of vectors, or a cost matrix with --costs {arguments.a}")
    if arguments.a == arguments.b == "-":
        raise ValueError("only one file can come from the standard input.")
    if arguments.edges is not None and arguments.id is not None:
        raise ValueError("--edges takes no --id; name its three columns with --columns.")
    for option, count in (("--capacity", arguments.capacity), ("--per-row", arguments.per_row)):
        if count is not None and count < 1:
            raise ValueError(f"{option} must be at least 1; got {count}.")
    if arguments.cost_limit is not None and not math.isfinite(arguments.cost_limit):
        raise ValueError(f"--cost-limit must be finite; got {arguments.cost_limit}.")


def _device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    choices = ["cpu", *(["cuda"] if gpus else []), *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in choices:
        raise ValueError(f"--device must be one of {', '.join(choices)} on this machine; got {name!r}.")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def _solve(problem: Problem, arguments: argparse.Namespace, device: torch.device) -> tuple[Tensor, float]:
    """Return each row's columns [N, per_row], with −1 for none; and the gap."""
    first, second = (None if part is None else part.to(device) for part in problem[:2])
    assert isinstance(first, Tensor)
    limit, maximize, (n, m) = arguments.cost_limit, arguments.maximize, problem.shape
    metric: Metric = arguments.metric or "sqeuclidean"
    if arguments.capacity is None and arguments.per_row is None:
        if second is None:
            result = solve(first, maximize=maximize, cost_limit=limit, check=False)
        else:
            result = solve_implicit(first, second, metric=metric, maximize=maximize, cost_limit=limit)
        _check_status(int(result.status), problem, arguments)
        return result.columns[:, None].cpu(), float(result.gap)

    capacity, per_row = min(arguments.capacity or 1, n), arguments.per_row or 1
    options: dict[str, Any] = {"per_row": per_row, "maximize": maximize}
    if limit is None and (per_row > m or n * per_row > m * capacity):
        raise ValueError(
            f"infeasible: {m:,} columns that take {capacity:,} rows each "
            f"cannot give {n:,} rows {per_row:,} each; "
            "raise --capacity, or let rows stay unmatched with --cost-limit"
        )
    if second is not None and limit is None:
        found = allocate_implicit(first, second, capacity=capacity, metric=metric, **options)
        return found.columns.cpu(), float(found.gap)
    cost, capacities = _matrix(first, second, metric, maximize), torch.full((m,), capacity, device=device)
    if limit is not None:  # More columns, with room for all, take what stays unmatched.
        options["per_row"] = per_row = min(per_row, max(m, 1))
        cost = cost.double()
        cost = cost.masked_fill(
            cost <= limit if maximize else cost >= limit, -math.inf if maximize else math.inf
        )
        cost, capacities = pad(cost, (0, per_row), value=limit), pad(capacities, (0, per_row), value=n)
    found = allocate(cost, capacity=capacities, check=False, **options)
    _check_status(int(found.status), problem, arguments)
    return found.columns.masked_fill(found.columns >= m, -1).cpu(), float(found.gap)


def _matrix(first: Tensor, second: Tensor | None, metric: str, maximize: bool) -> Tensor:
    if second is None and not first.is_sparse:
        return first
    if len(first) * (first.shape[1] if second is None else len(second)) > MAX_CELLS:
        given = "--edges" if second is None else "--cost-limit"
        raise ValueError(
            f"with {given}, --capacity and --per-row take at most {MAX_CELLS:,} pairs of a row and a column"
        )
    if second is not None:
        return whole_costs(first[None], second[None], metric)[0]
    forbidden = torch.full(
        first.shape, -math.inf if maximize else math.inf, dtype=first.dtype, device=first.device
    )
    return forbidden.index_put_(tuple(first.indices()), first.values())


def _check_status(status: int, problem: Problem, arguments: argparse.Namespace) -> None:
    name = arguments.costs or arguments.edges or arguments.a
    if status == Status.INFEASIBLE:
        raise ValueError(
            f"{name}: infeasible: every full matching uses a forbidden pair; "
            "let rows stay unmatched with --cost-limit"
        )
    if status == Status.INVALID:
        floats = f"NaN or {'+' if arguments.maximize else '-'}inf"
        integers = "integers too large to solve exactly; save it as float64"
        raise ValueError(f"{name}: holds {floats if problem.first.is_floating_point() else integers}")


def _costs_of(problem: Problem, rows: Tensor, columns: Tensor, metric: Metric) -> Tensor:
    first, second, *_ = problem
    if second is not None:
        return paired_costs(first.double()[rows], second.double()[columns], metric)
    if not first.is_sparse:
        return (first if first.is_floating_point() else first.long())[rows, columns]
    (of_rows, of_columns), m = first.indices(), first.shape[1]
    return first.values()[torch.searchsorted(of_rows * m + of_columns, rows * m + columns)]
