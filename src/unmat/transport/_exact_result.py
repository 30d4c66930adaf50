"""What the exact solvers return."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.checks import checked_seed
from .._core.costs import paired_costs
from .._core.rng import uniforms
from .._runtime import first_order, needs_derivative, without_derivative
from ._exact_ops import limits_op
from ._exact_solution import Solution
from ._problem import Problem, Settings
from ._result import Solved


class _Cost(torch.autograd.Function):
    """By the envelope theorem, its slopes are the plan in the costs, and the duals in the weights."""

    generate_vmap_rule = True

    @staticmethod
    def forward(
        cost: Tensor, masses: Tensor, duals: Tensor | None, paid: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        return cost.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        masses, duals, paid, weights = ctx.saved_tensors
        of_paid, of_weights, name = None, None, "an ExactTransport's weights"
        if paid is not None:  # A small change of the costs leaves the plan as it is.
            of_paid = upstream[:, None] * (
                masses if weights is None else first_order(name, masses, [weights])
            )
        if weights is not None:
            of_weights = upstream[:, None] * first_order(name, duals, [paid, weights])
        return None, None, None, of_paid, of_weights


class ExactTransport(Solved):
    """The optimal plans of a batch of N × M problems, and the proof that they are optimal.

    ``f[i] + g[j] <= cost[i, j]`` for every pair (``>=`` when maximising), and ⟨a, f⟩ + ⟨b, g⟩ is within
    ``gap`` of ``cost``. A plan has fewer than N + M entries. An infeasible or invalid problem has none, a
    NaN cost and an infinite gap. All but ``apply`` is float64.

    Gradients and the duals of empty points read the inputs again, so those must not be changed in place
    before then. The solvers make these objects.
    """

    def __init__(
        self, problem: Problem, settings: Settings, solution: Solution, batch_shape: Sequence[int]
    ) -> None:
        super().__init__(problem, settings, batch_shape)
        self._solution = solution

    def _duals(self, jointly: bool) -> Tensor:
        """Return f and g side by side."""
        settings, f, g = self._settings, self._solution.f, self._solution.g
        if self._problem.a is None:
            both = torch.cat([f, g], 1)
        else:
            options = jointly, settings.metric, settings.maximize, settings.backend
            arguments: Any = (*self._unchanged_problem().detach()[:4], f, g, *options)
            both = limits_op(*arguments)
        return -both if settings.maximize else both

    def _problems(self) -> Tensor:
        return torch.arange(len(self._solution.rows), device=self._solution.rows.device)[:, None]

    def _paid(self) -> Tensor:
        (first, second, *_), (rows, columns, masses, *_) = self._unchanged_problem(), self._solution
        problems, is_used = self._problems(), masses > 0
        if 0 in self._problem.shape:
            return masses + first.sum() * 0 + (0 if second is None else second.sum() * 0)
        if second is None:
            return first[problems, rows, columns].double()
        # Unused points are replaced before any arithmetic, so that their NaNs reach no gradient.
        q, k = (
            torch.where(is_used[:, :, None], ends, 0)
            for ends in (first[problems, rows], second[problems, columns])
        )
        return paired_costs(q, k, self._settings.metric)

    @property
    def cost(self) -> Tensor:
        """⟨P, C⟩ [...], differentiable in the costs or points, and once in the weights."""
        first, second, a, b, _ = self._problem
        of_costs, of_weights = (
            any(x is not None and needs_derivative(x) for x in pair) for pair in ((first, second), (a, b))
        )
        if not (of_costs or of_weights):
            return self._shaped(self._solution.cost.clone())
        duals, weights = None, None
        if of_weights and a is not None and b is not None:
            duals, weights = self._duals(jointly=False), torch.cat([a, b], 1)
        paid = self._paid() if of_costs else None
        return self._shaped(_Cost.apply(self._solution.cost, self._solution.masses, duals, paid, weights))

    @property
    def f(self) -> Tensor:
        """The rows' duals [..., N]. A point of weight 0 has the most that the others allow, or else 0."""
        return self._shaped(self._duals(jointly=False)[:, : self._problem.shape[1]].contiguous())

    @property
    def g(self) -> Tensor:
        """The columns' duals [..., M]."""
        return self._shaped(self._duals(jointly=True)[:, self._problem.shape[1] :].contiguous())

    @property
    def gap(self) -> Tensor:
        """How far from the optimum ``cost`` can be, as the duals prove [...]."""
        return self._shaped(self._solution.gap.clone())

    @property
    def status(self) -> Tensor:
        """Values of ``unmat.assignment.Status``: int64 [...]."""
        return self._shaped(self._solution.status.clone())

    def _masses(self) -> Tensor:
        message = "An exact plan has no derivative in the weights. Detach them, or differentiate its cost."
        return without_derivative(message, self._solution.masses, self._problem[2:4])

    def _summed(self, places: Tensor, size: int, values: Tensor) -> Tensor:
        """Add up the entries' values [B, N + M, ...], in an order that repeats."""
        sums = values.new_zeros(len(values), size, *values.shape[2:])
        if 0 in self._problem.shape:
            return sums + values.sum() * 0
        return sums.index_put((self._problems(), places), values, accumulate=True)

    def plan(self) -> Tensor:
        """Build P [..., N, M]."""
        (batch, n, m), (rows, columns, *_) = self._problem.shape, self._solution
        return self._shaped(self._summed(rows * m + columns, n * m, self._masses()).view(batch, n, m))

    def sparse_plan(self) -> Tensor:
        """Return P [..., N, M] as a coalesced COO tensor. Waits for the device."""
        (_, n, m), (rows, columns, masses, *_) = self._problem.shape, self._solution
        used = (masses > 0).nonzero(as_tuple=True)
        batch = (
            torch.unravel_index(used[0], tuple(self._batch_shape))
            if self._batch_shape and len(masses)
            else ()
        )
        indices = torch.stack([*(batch or [used[0]] * len(self._batch_shape)), rows[used], columns[used]])
        shape = (*self._batch_shape, n, m)
        return torch.sparse_coo_tensor(
            indices, self._masses()[used], shape, device=masses.device, check_invariants=False
        ).coalesce()

    def apply(self, v: Tensor, *, transpose: bool = False, normalize: bool = False) -> Tensor:
        """Return P v [..., N, E] as ``Transport.apply`` does. It is differentiable in ``v``."""
        values, (rows, columns, *_), masses = (
            self._checked_values(v, transpose),
            self._solution,
            self._masses(),
        )
        own, others = (columns, rows) if transpose else (rows, columns)
        size = self._problem.shape[1 + transpose]
        if normalize and 0 not in self._problem.shape:
            masses = masses / self._summed(own, size, masses).gather(1, own).masked_fill(masses == 0, 1)
        taken = values[self._problems(), others] if values.shape[1] else values.sum(1, keepdim=True)
        product = self._summed(own, size, torch.where(masses[:, :, None] > 0, taken, 0) * masses[:, :, None])
        return self._shaped(product.to(torch.promote_types(self._problem.dtype, v.dtype)))

    def sample(self, *, seed: int) -> Tensor:
        """Draw a column for each row, with the probabilities of that row of P: int64 [..., N].

        A row with no mass gets -1. The same ``seed`` gives the same columns.
        """
        seed, (batch, n, m), (rows, columns, masses, *_) = (
            checked_seed(seed),
            self._problem.shape,
            self._solution,
        )
        drawn = rows.new_full((batch, n), -1)
        if 0 in self._problem.shape:
            return self._shaped(drawn)
        # Each entry waits for an exponential time, at the rate of its mass, and a row takes its first.
        waits = (-uniforms(seed, (self._problems() * n + rows) * m + columns).log()).log() - masses.log()
        first = masses.new_full((batch, n), math.inf).scatter_reduce(1, rows, waits, "amin")
        is_first = (waits == first.gather(1, rows)) & (masses > 0)
        return self._shaped(drawn.scatter_reduce(1, rows, torch.where(is_first, columns, -1), "amax"))

    def __repr__(self) -> str:
        shape = (*self._batch_shape, *self._problem.shape[1:])
        return (
            f"ExactTransport(shape={shape}, cost={self._shaped(self._solution.cost)}, status={self.status})"
        )
