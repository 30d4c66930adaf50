"""Sinkhorn between points whose rows are sharded."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._core.costs import Metric, checked_points
from .._runtime import Backend, choose_implementation, gpu, uncompiled, without_autocast
from ..transport import Transport
from ..transport._internal import (
    ROWS,
    Epsilon,
    Problem,
    Relax,
    Settings,
    backend_for,
    check_outcome,
    checked_problem,
    checked_settings,
    checked_start,
    checked_switch,
    fault_of_points,
    fault_of_side,
    first_failure,
    mass_tolerance,
    mean_cost,
    pack,
    potentials,
    scaled,
    scaled_to,
    solve_op,
    solve_with_retry,
    total_cost,
)
from ._agreement import Agreement, checksum, needs_gradient
from ._ranks import Group, Ranks, differentiable_total, replicated
from ._transport import ShardedTransport, shards_of, with_a_row


@uncompiled
def sinkhorn_implicit(
    q_shard: Tensor,
    k: Tensor,
    a: Tensor | None = None,
    b: Tensor | None = None,
    *,
    metric: Metric = "sqeuclidean",
    maximize: bool = False,
    epsilon: Epsilon,
    relative_epsilon: bool = False,
    max_iterations: int = 1000,
    tolerance: float | None = 1e-3,
    relax: Relax = None,
    init: Transport | None = None,
    check: bool = True,
    backend: Backend | None = None,
    group: Group = None,
) -> Transport:
    """``transport.sinkhorn_implicit`` between all ranks' ``q_shard`` [..., n, D] and one ``k`` [..., M, D].

    ``a`` [..., n] weighs this rank's rows, and is by default 1 over the rows of all ranks. ``k``, ``b`` and
    the options must be the same on each, to the bit. An iteration sums M numbers a problem over the ranks.

    In the result, ``f``, ``plan()``, ``sample`` and ``apply`` cover this rank's rows, and the rest is of the
    whole problem. Every rank must take part in ``cost``, ``apply`` and any backward pass. Each then has the
    gradients that one process would have: of its own rows, and all of those of ``k`` and ``b``.
    """
    ranks = Ranks(group, q_shard)
    with Agreement(ranks, "sinkhorn_implicit") as agreed:
        q, wide_k = checked_points(q_shard, k, metric, ("q_shard", "k"))
        ranks.check_carries("q_shard", q.device)
        own, batch_shape = checked_problem("q_shard", q, wide_k, a, b, False)
        options = epsilon, False, max_iterations, tolerance, relax, backend
        own, settings = checked_settings(own, batch_shape, False, metric, maximize, *options)
        start = None if init is None else checked_start(init, own, batch_shape, settings.maximize)
        agreed.same(**settings._replace(backend=None)._asdict(), check=bool(check), device=q.device.type)
        agreed.same(backend=(implementation := choose_implementation(backend, q.device)))
        # Ranks that work in tiles exchange other sums.
        agreed.same(runs_triton=implementation == "cuda" and gpu.runs_triton(q.device))
        agreed.same(batch_shape=tuple(batch_shape), dtype=own.dtype, k=checksum(k), b=checksum(b))
        agreed.same(a=None if a is None else a.dtype, init=checksum(None if init is None else init.g))
        agreed.same(epsilon=checksum(own.scales), relative_epsilon=checked_switch(relative_epsilon))
        agreed.same(requires_grad=[needs_gradient(part) for part in (q, k, a, b, own.scales)])
        agreed.share(q.shape[-2])
    rows = agreed.counts
    problem, mass = _weighted(own, a, b, sum(rows), settings, ranks)
    with without_autocast(q.device):
        if relative_epsilon:
            own_part = total_cost(own._replace(second=replicated(own.second, ranks)), settings)  # type: ignore[arg-type]
            problem = scaled(
                problem, settings, mean_cost(*differentiable_total(torch.stack(own_part), ranks))
            )
    packed = solve_with_retry(functools.partial(_solve, sum(rows), ranks), problem.detach(), start, settings)
    if check:
        _check_shard(packed[:, -2], problem.detach(), batch_shape, ranks)
        whole_a = None if a is None else mass.detach().view(*batch_shape, 1)
        padded = with_a_row(problem.detach())
        check_outcome(packed, padded, settings, batch_shape, (whole_a, b), ("q_shard", "k"), stacklevel=4)
    kept = problem if torch.is_grad_enabled() else problem.detach()
    return ShardedTransport(kept, settings, packed, batch_shape, ranks, rows)


def _weighted(
    own: Problem, a: Tensor | None, b: Tensor | None, rows: int, settings: Settings, ranks: Ranks
) -> tuple[Problem, Tensor]:
    """Return the shard with its part of the whole problem's weights, and the mass [B, 1] of all rows."""
    moves_nothing = not rows or (not own.shape[2] and settings.relax is None)
    if moves_nothing and a is None and b is None:
        return own, own.first.new_zeros(len(own.first), 1)
    row_weights, column_weights = own.weights()
    if a is None:
        row_weights = torch.full_like(row_weights, 1 / max(rows, 1))
    is_valid = (row_weights >= 0) & (row_weights < math.inf)
    mass = differentiable_total(torch.where(is_valid, row_weights, math.nan).sum(1, keepdim=True), ranks)
    # Either way, one rank's bad weight fails the problem on all.
    if settings.relax is None:
        column_weights = scaled_to(mass, column_weights, mass_tolerance(a, b))
    else:
        column_weights = column_weights + 0 * mass.detach()
    return own._replace(a=row_weights, b=column_weights), mass


def _solve(rows: int, ranks: Ranks, problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Return the packed result, with this rank's part of f."""
    batch, n, m = problem.shape
    if 0 in (batch, rows, m):
        packed = solve_op(*problem, start, *settings)
    else:
        start = start if start is None or n else torch.nn.functional.pad(start, (1, 0))
        solve = backend_for(settings.backend, problem.first.device).solve_shard
        with without_autocast(problem.first.device):
            packed = solve(with_a_row(problem), start, settings, shards_of(ranks, rows))[:, int(not n) :]
    # The errors differ only in what each rank allows for the rounding of its own f.
    error = ranks.greatest(packed[:, -2].nan_to_num(math.inf))
    return pack(*potentials(packed, n), error.masked_fill_(error == math.inf, math.nan), packed[:, -1])


def _check_shard(errors: Tensor, problem: Problem, batch_shape: Sequence[int], ranks: Ranks) -> None:
    """Raise on all ranks for a failure whose cause only one can see."""
    if not errors.isnan().any():
        return
    number, _, where = first_failure(errors, batch_shape)
    weights = problem.weights()[ROWS][number]
    with Agreement(ranks, "sinkhorn_implicit"):
        fault = fault_of_side("a", weights, where)
        if fault := fault or fault_of_points("q_shard", problem.first[number][weights != 0], where):
            raise ValueError(fault)
