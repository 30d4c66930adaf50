"""Exact transport's registered operators."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.costs import TILE_ELEMENTS, whole_costs
from .._core.status import Status
from .._flow import FACTOR, Costs, fits_whole
from .._runtime import choose_implementation, define_op, without_autocast
from ._c_transform import c_transform
from ._exact_solution import Solution, marked, solve_tall
from ._ops import coupling_for
from ._problem import COLUMNS, ROWS, Problem, Settings

_PROBLEM = "Tensor first, Tensor? second, Tensor? a, Tensor? b"
_OPTIONS = "str metric, bool maximize, str? backend"


def exact_settings(metric: str, maximize: bool, backend: str | None) -> Settings:
    """Return dual ascent's. Its c-transforms are the hard minima that an exact plan has, at any ε."""
    return Settings(True, metric, maximize, (1.0,), 1, None, None, backend)


def _blank(first: Tensor, second: Tensor | None, *_: object) -> tuple[Tensor, ...]:
    batch, n, m = Problem(first, second, None, None).shape
    shapes = *[[n + m]] * 3, [n], [m], [], [], []
    dtypes = torch.int64, torch.int64, *[torch.float64] * 5, torch.int64
    return tuple(
        first.new_zeros([batch, *shape], dtype=dtype) for shape, dtype in zip(shapes, dtypes, strict=True)
    )


@define_op(f"_transport_exact({_PROBLEM}, {_OPTIONS}) -> ({', '.join(['Tensor'] * 8)})", _blank)
def solve_op(
    first: Tensor, second: Tensor | None, a: Tensor | None, b: Tensor | None, metric: str, maximize: bool,
    backend: str | None,
) -> tuple[Tensor, ...]:  # fmt: skip
    problem = Problem(first, second, a, b)
    if 0 in problem.shape:
        blank = Solution(*_blank(first, second))
        if a is None or b is None:
            return tuple(blank)
        return tuple(marked(blank._replace(status=(torch.cat([a, b], 1) != 0).any(1) * int(Status.INVALID))))
    costs, (batch, n, m) = Costs(first, second, metric, -FACTOR if maximize else FACTOR), problem.shape
    is_small = choose_implementation(backend, first.device) == "cpu" and fits_whole(batch, n, m, first.device)
    solve = _solve_on_cpu if is_small else solve_tall
    with without_autocast(first.device):
        if n >= m:
            return tuple(solve(costs, a, b, backend))
        # The solver's rows start as leaves, each of which saves it a pivot.
        found = solve(costs.turned(), b, a, backend)
        return tuple(found._replace(rows=found.columns, columns=found.rows, f=found.g, g=found.f))


def _solve_on_cpu(costs: Costs, a: Tensor | None, b: Tensor | None, backend: str | None) -> Solution:
    from ._cpu import exact

    batch, n, m = (problem := Problem(costs.first, costs.second, a, b)).shape
    step, pieces = max(1, TILE_ELEMENTS // 4 // (n * m)), []
    for start in range(0, batch, step):
        first, second, a, b, _ = some = problem.take(slice(start, start + step)) if step < batch else problem
        matrices = first if second is None else whole_costs(first, second, costs.metric, *some.live() or ())
        pieces.append(exact.solve_tall(matrices, costs.factor, a, b))
    return pieces[0] if len(pieces) == 1 else Solution(*map(torch.cat, zip(*pieces, strict=True)))


def _fake_limits(*arguments: Tensor) -> Tensor:
    return arguments[4].new_empty(len(arguments[4]), arguments[4].shape[1] + arguments[5].shape[1])


@define_op(
    f"_transport_exact_limits({_PROBLEM}, Tensor f, Tensor g, bool jointly, {_OPTIONS}) -> Tensor",
    _fake_limits,
)
def limits_op(
    first: Tensor, second: Tensor | None, a: Tensor, b: Tensor, f: Tensor, g: Tensor, jointly: bool,
    metric: str, maximize: bool, backend: str | None,
) -> Tensor:  # fmt: skip
    """Return f and g side by side, where a line of weight 0 has what its first mass would cost, or else 0.

    ``jointly``, such columns also allow for such rows, so that no pair's cost is below its duals.
    """
    settings = exact_settings(metric, maximize, backend)

    def minima(side: int, row_weights: Tensor, others: Tensor) -> Tensor:
        problem, packed = Problem(first, second, row_weights, b), pad(torch.cat([f, g], 1), (0, 2))
        coupling = coupling_for(problem, packed, settings, "plan")
        return c_transform(coupling, side, (a if side == ROWS else b) == 0, others).minima

    if not a.numel() or not b.numel():
        return torch.cat([f, g], 1)
    with without_autocast(first.device):
        f = torch.where(a == 0, minima(ROWS, a, g), f)
        of_columns = minima(COLUMNS, a, f.nan_to_num(0, 0, 0))
        if jointly:
            of_columns = of_columns.fmin(minima(COLUMNS, f.isfinite().double(), f.nan_to_num(0, 0, 0)))
    both, is_empty = torch.cat([f, torch.where(b == 0, of_columns, g)], 1), torch.cat([a, b], 1) == 0
    return both.masked_fill_(is_empty & ~both.isfinite(), 0)
