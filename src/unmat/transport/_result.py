"""What the solvers return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.checks import check_matrices, check_same_device, checked_seed
from .._core.rng import signed
from .._runtime.torch_compat import version_of
from ._early_plan import EarlyPlan, suits_early_plan
from ._ops import read, sample_op
from ._prepared import Prepared
from ._problem import DEFAULT_TOLERANCE, Problem, Settings, potentials


def _versions(problem: Problem) -> list[int] | None:
    if is_dynamo_compiling():
        return None
    return [version_of(part) for part in problem if part is not None and not part.is_inference()]


class Solved:
    """A batch of problems that has been solved, and may be read again."""

    def __init__(self, problem: Problem, settings: Settings, batch_shape: Sequence[int]) -> None:
        self._problem, self._settings, self._batch_shape = problem, settings, batch_shape
        self._versions = _versions(problem)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._versions = _versions(self._problem)  # A copy of a tensor counts its changes afresh.

    def _shaped(self, flat: Tensor) -> Tensor:
        return flat if len(self._batch_shape) == 1 else flat.view((*self._batch_shape, *flat.shape[1:]))

    def _unchanged_problem(self) -> Problem:
        now = _versions(self._problem)
        if now is not None and self._versions is not None and now != self._versions:
            raise RuntimeError(
                "An input of this Transport was changed in place after the solve. "
                "Read the results first, or solve with a clone."
            )
        return self._problem

    def _checked_values(self, v: Tensor, transpose: bool) -> Tensor:
        batch, length = self._problem.shape[0], self._problem.shape[1 if transpose else 2]
        check_matrices("v", v, f"[..., {length}, E]", " Give single numbers a last dimension of 1.")
        check_same_device("v", v, "the problem", self._problem.first.device)
        wanted = (*self._batch_shape, length, v.shape[-1])
        pairs = zip(reversed(v.shape), reversed(wanted), strict=False)
        if v.shape[-2] != length or v.dim() > len(wanted) or any(x not in (1, y) for x, y in pairs):
            raise ValueError(f"v must have shape {wanted}; got {tuple(v.shape)}.")
        return v.expand(wanted).reshape(batch, length, v.shape[-1])


class Transport(Solved):
    """The solutions of a batch of N × M problems, held as the potentials ``f`` and ``g``.

    Whatever needs the costs again is computed when it is read, so the inputs must not be changed in
    place before then. ``objective``, ``cost``, ``plan()`` and ``apply()`` are differentiable once, in
    the costs or points, the weights and a tensor ε; the gradients are those of the converged solution, and a
    second derivative raises. Results are float64 for float64 inputs, and float32 otherwise.
    The solvers make these objects.
    """

    _prepared: Prepared | None = None

    def __init__(
        self, problem: Problem, settings: Settings, packed: Tensor, batch_shape: Sequence[int]
    ) -> None:
        super().__init__(problem, settings, batch_shape)
        self._packed = packed
        self._kept: dict[str, Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Launches belong to one process and one device."""
        return {name: value for name, value in vars(self).items() if name != "_prepared"}

    def _copied(self, flat: Tensor) -> Tensor:
        return self._shaped(flat.to(self._problem.dtype, copy=True))

    def _potential(self, side: int) -> Tensor:
        values = potentials(self._packed, self._problem.shape[1])[side]
        return self._copied(-values if self._settings.maximize else values)

    def _read(self, what: str, values: Tensor | None = None) -> Tensor:
        return read(self._unchanged_problem(), self._packed, values, what, self._settings)

    def _rows_among_all(self) -> tuple[int, int]:
        """Return the number of its first row, and of all rows, which only a shard does not hold."""
        return 0, self._problem.shape[1]

    def _read_once(self, what: str) -> Tensor:
        if what in self._kept:
            return self._kept[what]
        # A first read for logging, under no_grad, must not cost a later one its gradient.
        with torch.enable_grad():
            value = self._read(what)
        if is_dynamo_compiling() or not value.is_inference():
            self._kept[what] = value
        return value

    @property
    def f(self) -> Tensor:
        """The rows' potentials [..., N]: 0 for a point of weight 0."""
        return self._potential(0)

    @property
    def g(self) -> Tensor:
        """The columns' potentials [..., M]."""
        return self._potential(1)

    @property
    def objective(self) -> Tensor:
        """The regularised value [...], as the dual gives it. Its gradient needs no linear solve."""
        if suits_early_plan(self._problem):
            problem = self._unchanged_problem()
            solution = problem, self._packed, self._settings, self._prepared
            return self._shaped(EarlyPlan.apply(problem.first, solution))
        return self._copied(self._read_once("objective"))

    @property
    def cost(self) -> Tensor:
        """⟨P, C⟩ [...]."""
        return self._copied(self._read_once("cost"))

    @property
    def marginal_error(self) -> Tensor:
        """The L1 error of both marginals over the total mass [...]; under ``relax``, the fixed point's."""
        return self._copied(self._packed[:, -2])

    @property
    def converged(self) -> Tensor:
        """Whether ``marginal_error`` is within the tolerance, or 1e-3 if there was none: bool [...]."""
        tolerance = self._settings.tolerance
        return self._shaped(self._packed[:, -2] <= (DEFAULT_TOLERANCE if tolerance is None else tolerance))

    @property
    def iterations(self) -> Tensor:
        """How many each problem took: int64 [...]."""
        return self._shaped(self._packed[:, -1].long())

    def plan(self) -> Tensor:
        """Build P [..., N, M]."""
        return self._shaped(self._read("plan"))

    def apply(self, v: Tensor, *, transpose: bool = False, normalize: bool = False) -> Tensor:
        """Return P v [..., N, E] for ``v`` [..., M, E], without building P.

        Args:
            v: Its batch dimensions broadcast to the problem's. Points of weight 0 may hold anything.
            transpose: Return Pᵀ v [..., M, E] for ``v`` [..., N, E].
            normalize: Scale each row of P (or Pᵀ) to sum to 1, which gives the barycentric map.
                A row with no mass gives 0.
        """
        both = self._read("transposed" if transpose else "product", self._checked_values(v, transpose))
        product, mass = both[:, :, :-1], both[:, :, -1:]
        if normalize:
            empty = mass < 1e-150  # or the gradient, which divides by its square, would overflow
            product = torch.where(empty, 0, product / torch.where(empty, 1, mass))
        return self._shaped(product.to(torch.promote_types(self._problem.dtype, v.dtype)).contiguous())

    def sample(self, *, seed: int) -> Tensor:
        """Draw a column for each row, with the probabilities of that row of P: int64 [..., N].

        A row with no mass gets -1. The same ``seed`` gives the same columns.
        """
        seed = signed(checked_seed(seed))
        problem = self._unchanged_problem().detach()
        return self._shaped(sample_op(*problem, self._packed, seed, *self._rows_among_all(), *self._settings))

    def __repr__(self) -> str:
        return (
            f"Transport(shape={(*self._batch_shape, *self._problem.shape[1:])}, "
            f"marginal_error={self.marginal_error}, iterations={self.iterations})"
        )
