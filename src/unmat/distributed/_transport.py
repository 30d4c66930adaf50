"""Readings of a solution whose rows are sharded, and their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._runtime import uncompiled, without_autocast
from ..transport import Transport
from ..transport._internal import (
    Coupling,
    Problem,
    Settings,
    Shards,
    coupling_for,
    differentiable_once,
    pull_back,
    read,
)
from ._agreement import Agreement, needs_gradient
from ._ranks import Ranks

_OF_ROWS = ("plan", "product")  # the readings that have a row for each of the shard's
_ONE_ROW = (0, 0, 0, 1)


def shards_of(ranks: Ranks, rows: int) -> Shards:
    """Give the solvers the exchanges of a group, whose ranks have ``rows`` in all."""
    return Shards(rows, ranks.total, ranks.greatest, ranks.greatest_number)


def with_a_row(problem: Problem) -> Problem:
    """Give an empty shard a row of weight 0, so that it takes the same steps as the others."""
    if problem.shape[1] or problem.a is None:
        return problem
    return problem._replace(first=pad(problem.first, _ONE_ROW), a=pad(problem.a, (0, 1)))


class ShardedTransport(Transport):
    """One rank's view of a solution. ``objective`` is read at once, so that one rank alone can log it."""

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        packed: Tensor,
        batch_shape: Sequence[int],
        ranks: Ranks,
        rows: list[int],
    ) -> None:
        super().__init__(problem, settings, packed, batch_shape)
        self._ranks, self._rows = ranks, rows
        self._kept["objective"] = self._read_once("objective")

    def _rows_among_all(self) -> tuple[int, int]:
        return sum(self._rows[: self._ranks.rank]), sum(self._rows)

    @uncompiled
    def _checked_values(self, v: Tensor, transpose: bool) -> Tensor:
        with Agreement(self._ranks, "apply") as agreed:
            self._unchanged_problem()
            values = super()._checked_values(v, transpose)
            agreed.same(transpose=bool(transpose), E=v.shape[-1], requires_grad=needs_gradient(v))
        return values

    @uncompiled
    def _read(self, what: str, values: Tensor | None = None) -> Tensor:
        if what == "cost":
            with Agreement(self._ranks, what):
                self._unchanged_problem()
        problem, packed, (batch, n, m) = self._unchanged_problem(), self._packed, self._problem.shape
        rows = sum(self._rows)
        if problem.a is None or not rows or (0 in (batch, m) and what != "objective"):  # Others add nothing.
            return super()._read(what, values)
        if not n:
            problem, packed = with_a_row(problem), pad(packed, (1, 0))
            values = pad(values, _ONE_ROW) if values is not None and what == "transposed" else values
        found = _Read.apply(*problem, values, (packed, what, self._settings, self._ranks, rows))
        return found[:, :0] if not n and what in _OF_ROWS else found


def _coupling(problem: Problem, solution: tuple[Any, ...], is_backward: bool) -> Coupling:
    packed, what, settings, ranks, rows = solution
    coupling = coupling_for(problem.detach(), packed, settings, what, is_backward)
    coupling.shards = shards_of(ranks, rows)
    return coupling


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *parts, values, ctx.solution = arguments
        ctx.save_for_backward(*parts, values)
        with without_autocast(parts[0].device):
            return read(_coupling(Problem._make(parts), ctx.solution, False), values, ctx.solution[1])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (_, what, _, ranks, _), wanted = ctx.solution, ctx.needs_input_grad[:-1]
        with Agreement(ranks, f"the backward pass of {what}") as agreed:
            *parts, values = inputs = ctx.saved_tensors
            agreed.same(requires_grad=wanted)
        with torch.no_grad(), without_autocast(upstream.device):
            coupling = _coupling(Problem._make(parts), ctx.solution, True)
            found = pull_back(coupling, values, what, upstream, wanted)
        gradients = [found[at].to(inputs[at].dtype) if want else None for at, want in enumerate(wanted)]
        return *differentiable_once(gradients, inputs, upstream), None
