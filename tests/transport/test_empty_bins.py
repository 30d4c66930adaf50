"""The gradient at a weight of 0, against differences from above."""

import math

import pytest
import torch

from unmat.transport import dual_ascent_implicit, sinkhorn, sinkhorn_divergence, sinkhorn_implicit

from .oracle import point_costs, weights
from .test_gradients import EXACT, VARIANTS


@pytest.mark.parametrize(("method", "epsilon"), [(sinkhorn_implicit, 0.1), (dual_ascent_implicit, 1e-3)])
def test_the_worst_bin_looks_worst_when_it_is_empty(implicit_solver, method, epsilon):
    q, k, a = (
        torch.tensor(part, device=implicit_solver) for part in ([[0.0], [1], [5]], [[2.0]], [0.5, 0.5, 0])
    )
    (slopes,) = torch.autograd.grad(method(q, k, a.requires_grad_(), epsilon=epsilon).objective, a)
    assert (slopes - slopes[1] + 1).tolist() == pytest.approx([4, 1, 9], abs=1e-3)


def _with_empty_bins(device):
    a, b = weights(2, 4, device=device), weights(2, 5, device=device)
    a[0, 1] = a[1, 0] = a[1, 3] = b[1, 2] = 0
    return [(1.3 * side / side.sum(1, True)).requires_grad_() for side in (a, b)]


def assert_slopes_from_above(loss, a, b, relaxed, expected_of=None):
    """Each empty bin is given a little mass. In a balanced problem, that comes from the next bin."""
    found, step = torch.autograd.grad(loss(a, b), (a, b)), 1e-7
    loss, given = expected_of or loss, [a.detach(), b.detach()]
    start = loss(*given)
    for side, own in enumerate(given):
        for problem, line in (own == 0).nonzero().tolist():
            move = torch.zeros_like(own)
            move[problem, line] = 1
            move[problem, int(own[problem].argmax())] = 0 if relaxed else -1
            moved = [part + step * move if at == side else part for at, part in enumerate(given)]
            expected = (loss(*moved) - start).item() / step
            assert (found[side] * move).sum().item() == pytest.approx(expected, rel=1e-3, abs=1e-4)


READINGS = {
    "objective": lambda result, u, v: result.objective,
    "cost": lambda result, u, v: result.cost,
    "plan": lambda result, u, v: (result.plan() + u @ v.T).square(),
    "apply": lambda result, u, v: (result.apply(v) + u).square(),
    "transposed": lambda result, u, v: (result.apply(u, transpose=True) + v).square(),
}


@pytest.mark.parametrize("reading", READINGS)
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("metric", [None, "sqeuclidean", "cosine"])
@pytest.mark.parametrize(
    "implicit_solver", ["cpu", "shim", pytest.param("cuda", marks=pytest.mark.cuda)], indirect=True
)
def test_every_reading_has_its_slope_from_above(implicit_solver, metric, variant, reading):
    stored, implicit, options = VARIANTS[variant]
    u, v = (torch.randn(size, 2, dtype=torch.float64, device=implicit_solver) for size in (4, 5))

    def loss(a, b, backend=None):
        rest = options | EXACT | {"backend": backend}
        if metric is None:
            result = stored(point_costs(u, v, "dot"), a, b, **rest)
        else:
            result = implicit(u / 2, v / 2, a, b, metric=metric, maximize=metric == "cosine", **rest)
        return READINGS[reading](result, u, v).sum()

    a, b = _with_empty_bins(implicit_solver)
    assert_slopes_from_above(loss, a, b, "relax" in options, lambda a, b: loss(a, b, "reference"))


@pytest.mark.parametrize("relax", [None, 0.7])
def test_the_divergence_has_its_slope_from_above(quick_solver, relax):
    x, y = (torch.rand(size, 2, dtype=torch.float64, device=quick_solver) for size in (4, 5))

    def loss(a, b):
        return sinkhorn_divergence(x, y, a, b, epsilon=0.5, relax=relax, **EXACT).sum()

    assert_slopes_from_above(loss, *_with_empty_bins(quick_solver), relax)


@pytest.mark.parametrize("fill", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("relax", [None, 0.7])
@pytest.mark.parametrize("is_stored", [False, True], ids=["points", "stored"])
def test_padding_gets_exactly_zero_beside_an_empty_bin(implicit_solver, is_stored, relax, fill):
    q, k = torch.rand(2, 5, 2, device=implicit_solver)
    a, b = (torch.tensor([0.3, 0.3, 0.4, 0, 0], device=implicit_solver, requires_grad=True) for _ in "ab")
    q[4] = k[4] = fill

    def slopes(count):
        sides = (point_costs(q, k)[:count, :count].float(),) if is_stored else (q[:count], k[:count])
        method = sinkhorn if is_stored else sinkhorn_implicit
        result = method(*sides, a[:count], b[:count], epsilon=0.5, relax=relax, tolerance=1e-5)
        return torch.stack(torch.autograd.grad(result.objective + result.cost, (a, b)))

    padded = slopes(5)
    assert not padded[:, 4].any()
    assert padded[:, 3].all()
    torch.testing.assert_close(padded, slopes(4), atol=1e-4, rtol=0)
