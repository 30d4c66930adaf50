"""Gradients, against finite differences and against autograd through a long plain loop."""

import math

import pytest
import torch

from unmat.transport import (
    _result,
    dual_ascent,
    dual_ascent_implicit,
    sinkhorn,
    sinkhorn_divergence,
    sinkhorn_implicit,
)

from .oracle import point_costs, weights

EXACT = {"tolerance": 1e-13, "max_iterations": 5000}
VARIANTS = {
    "kl": (sinkhorn, sinkhorn_implicit, {"epsilon": 0.8}),
    "relaxed": (sinkhorn, sinkhorn_implicit, {"epsilon": 0.8, "relax": 0.6}),
    "l2": (dual_ascent, dual_ascent_implicit, {"epsilon": 8.0}),
}


def readings(result, u, v):
    products = (
        result.apply(v),
        result.apply(v, normalize=True),
        result.apply(u, transpose=True, normalize=True),
    )
    return result.objective, result.cost, result.plan(), *products


def leaves(device, *shapes, dtype=torch.float64):
    return [torch.rand(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def marginals(a, b, mass, relaxed):
    """A finite difference in one weight would make the masses unequal, so the mass is a separate input."""
    a, b = a + 0.5, b + 0.5
    return (a, b * mass) if relaxed else (a / a.sum(-1, True) * (1 + mass), b / b.sum(-1, True) * (1 + mass))


@pytest.mark.parametrize("variant", VARIANTS)
def test_stored_costs_pass_gradcheck(device, variant):
    method, _, options = VARIANTS[variant]

    def function(cost, a, b, mass, u, v):
        return readings(
            method(4 * cost, *marginals(a, b, mass, "relax" in options), **options, **EXACT), u, v
        )

    inputs = leaves(device, (2, 3, 4), (2, 3), (4,), (), (3, 2), (2, 4, 1))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=variant == "l2" and device.type == "cpu")


@pytest.mark.parametrize(("metric", "maximize"), [("sqeuclidean", False), ("cosine", False), ("dot", True)])
@pytest.mark.parametrize("variant", VARIANTS)
def test_points_pass_gradcheck(quick_solver, variant, metric, maximize):
    _, method, options = VARIANTS[variant]

    def function(q, k, a, b, mass, u, v):
        given = marginals(a, b, mass, "relax" in options)
        result = method(2 * q - 1, 2 * k - 1, *given, metric=metric, maximize=maximize, **options, **EXACT)
        return torch.cat([reading.flatten() for reading in readings(result, u, v)])

    inputs = leaves(quick_solver, (4, 2), (5, 2), (4,), (5,), (), (4, 2), (5, 1))
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, rtol=1e-5)


@pytest.mark.parametrize("relax", [None, 0.7])
def test_the_divergence_passes_gradcheck(device, relax):
    def function(x, y, a, b, mass):
        return sinkhorn_divergence(x, y, *marginals(a, b, mass, relax), epsilon=0.5, relax=relax, **EXACT)

    assert torch.autograd.gradcheck(function, leaves(device, (3, 2), (4, 2), (3,), (4,), ()))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_kernels_give_the_references_gradients_of_stored_costs(kernel_solver, variant, dtype):
    method, _, options = VARIANTS[variant]
    cost, a = torch.rand(2, 37, 9, device=kernel_solver).to(dtype).mT, weights(2, 9, device=kernel_solver)
    cost[0, 0], a[0, 0], cost[1, 2, 3] = math.nan, 0, math.inf
    inputs, upstream = (cost.requires_grad_(), (a / a.sum(1, True)).requires_grad_()), a[:, 1]
    found = []
    for backend in ("kernel", "reference"):
        result = method(*inputs, **options, tolerance=None, max_iterations=30, backend=backend)
        found.append(
            [
                torch.autograd.grad(value, inputs, upstream.to(value.dtype), retain_graph=True)
                for value in (result.objective, result.cost)
            ]
        )
    error = 1e-9 if dtype == torch.float64 else 1e-2
    torch.testing.assert_close(*found, atol=error / 1000, rtol=error)


def unrolled_plan(cost, a, b, epsilon):
    kernel, v = (-cost / epsilon).exp(), b
    for _ in range(300):
        u = a / (kernel @ v)
        v = b / (u @ kernel)
    return u[:, None] * kernel * v


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("reading", ["objective", "cost", "apply", "transposed"])
def test_narrow_points_get_the_gradients_of_a_plain_loop(implicit_solver, dtype, reading):
    q, k = leaves(implicit_solver, (20, 6), (27, 6), dtype=dtype)
    a, b = (weights(size, device=implicit_solver) for size in (20, 27))
    mix = torch.randn(27, 6, dtype=torch.float64, device=implicit_solver)
    result, cost = sinkhorn_implicit(q, k, a, b, epsilon=0.4, tolerance=1e-5), point_costs(q, k)
    plan = unrolled_plan(cost, a, b, 0.4)
    ours, theirs = {
        "objective": lambda: (result.objective, (plan * (cost + 0.4 * (plan / a[:, None] / b).log())).sum()),
        "cost": lambda: (result.cost, (plan * cost).sum()),
        "apply": lambda: (
            result.apply(k, normalize=True) * mix[:20],
            plan @ k.double() / a[:, None] * mix[:20],
        ),
        "transposed": lambda: (result.apply(q, transpose=True) * mix, plan.mT @ q.double() * mix),
    }[reading]()
    for got, expected in zip(
        *(torch.autograd.grad(loss.sum(), (q, k)) for loss in (ours, theirs)), strict=True
    ):
        assert got.dtype == dtype
        assert (got - expected).norm() <= (2e-4 if dtype == torch.float32 else 1e-2) * expected.norm()


def test_dual_ascents_kernels_give_the_gradients_of_stored_costs(tensor_core_solver):
    q, k = leaves(tensor_core_solver, (20, 3), (27, 3), dtype=torch.float32)
    implicit = dual_ascent_implicit(q, k, epsilon=100.0, tolerance=1e-4)
    stored = dual_ascent(point_costs(q, k), epsilon=100.0, tolerance=1e-6, backend="reference")
    losses = [
        result.objective + result.cost + result.apply(k).square().sum() for result in (implicit, stored)
    ]
    for got, expected in zip(*(torch.autograd.grad(loss, (q, k)) for loss in losses), strict=True):
        assert (got - expected).norm() <= 2e-3 * expected.norm()


@pytest.mark.parametrize("variant", VARIANTS)
def test_padding_gets_a_zero_gradient_and_changes_no_other(quick_solver, variant):
    _, method, options = VARIANTS[variant]
    q, k = leaves(quick_solver, (5, 2), (6, 2))
    a, b = (weights(size, device=quick_solver).requires_grad_() for size in (5, 6))
    padded = [
        torch.cat([part, torch.full_like(part[:2], fill)]).detach().requires_grad_()
        for part, fill in ((q, math.nan), (k, math.inf), (a, 0), (b, 0))
    ]
    gradients = []
    for inputs in ((q, k, a, b), padded):
        loss = sum(part.square().sum() for part in readings(method(*inputs, **options, **EXACT), *inputs[:2]))
        gradients.append(torch.autograd.grad(loss, inputs))
    for expected, got in zip(*gradients, strict=True):
        torch.testing.assert_close(got[:-2], expected)
        assert got[-2:].isfinite().all()
    assert not gradients[1][0][-2:].any()
    assert not gradients[1][1][-2:].any()


@pytest.mark.parametrize("method", [sinkhorn, dual_ascent])
def test_a_plan_in_separate_parts_has_the_gradients_of_each(device, method):
    parts = leaves(device, (3, 3), (3, 3))
    apart = torch.full((3, 3), math.inf, dtype=torch.float64, device=device)
    cost = torch.cat([torch.cat([parts[0], apart], 1), torch.cat([apart, parts[1]], 1)])
    ones, options = torch.ones(6, dtype=torch.float64, device=device), {"epsilon": 0.5, **EXACT}
    whole = method(cost, ones, ones, **options)
    each = [method(part, ones[:3], ones[:3], **options) for part in parts]
    losses = [sum(r.cost + r.plan().pow(3).sum() for r in results) for results in ([whole], each)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, parts) for loss in losses))


def test_a_plan_that_is_a_matching_has_a_finite_gradient(device):
    cost = torch.tensor([[1.0, 2.0], [2.0, 1.0]], device=device, requires_grad=True)
    result = sinkhorn(cost, epsilon=1e-3)
    (result.cost + result.plan()[0].square().sum()).backward()
    torch.testing.assert_close(cost.grad, torch.eye(2, device=device) / 2)


def test_reading_under_no_grad_first_keeps_the_gradient(device):
    (cost,) = leaves(device, (3, 4))
    result = sinkhorn(cost, epsilon=0.3)
    with torch.no_grad():
        assert not result.objective.requires_grad
        unlinked = sinkhorn(cost, epsilon=0.3)
    torch.testing.assert_close(torch.autograd.grad(result.objective, cost)[0], result.plan())
    assert not unlinked.objective.requires_grad


@pytest.mark.parametrize("power", [1, 2], ids=["linear", "squared"])
@pytest.mark.parametrize("reading", range(6))
@pytest.mark.parametrize("source", range(3), ids=["points", "a", "b"])
def test_a_second_derivative_is_refused(device, source, reading, power):
    q, k, a, b = leaves(device, (3, 2), (4, 2), (3,), (4,))
    leaf, result = (q, a, b)[source], sinkhorn_implicit(q, k, a, b, epsilon=0.3, relax=1.0)
    loss = readings(result, q.detach(), k.detach())[reading].pow(power).sum()
    (gradient,) = torch.autograd.grad(loss, leaf, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        torch.autograd.grad(loss + gradient.square().sum(), leaf)


def test_a_gradient_penalty_is_refused_and_not_dropped(device):
    x = torch.tensor([[3.0]], device=device, requires_grad=True)
    objective = sinkhorn_implicit(x, torch.zeros_like(x), epsilon=0.1).objective
    (gradient,) = torch.autograd.grad(objective, x, create_graph=True)
    assert (
        torch.autograd.grad(objective + gradient.detach().square().sum(), x, retain_graph=True)[0].item() == 6
    )
    with pytest.raises(RuntimeError, match="differentiate twice"):
        (objective + gradient.square().sum()).backward()


def test_a_linear_loss_of_a_fixed_plan_has_a_constant_gradient(device):
    (v,) = leaves(device, (4, 2))
    result = sinkhorn(torch.rand(3, 4, device=device), epsilon=0.3)
    assert not torch.autograd.grad(result.apply(v).sum(), v, create_graph=True)[0].requires_grad


@pytest.mark.parametrize(("n", "m"), [(0, 4), (4, 0), (0, 0)])
def test_the_objective_of_an_empty_problem_has_gradients_of_zero(device, n, m):
    q, k, cost = (
        torch.ones(2, *shape, device=device, requires_grad=True) for shape in ((n, 3), (m, 3), (n, m))
    )
    total = sinkhorn_implicit(q, k, epsilon=1.0).objective + sinkhorn(cost, epsilon=1.0).objective
    assert not any(gradient.any() for gradient in torch.autograd.grad(total.sum(), (q, k, cost)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("epsilon", [0.1, 1e4])
def test_a_gradient_made_with_the_objective_is_the_references(
    kernel_solver, monkeypatch, epsilon, weighted, dtype
):
    cost = torch.rand(3, 21, 9, dtype=dtype, device=kernel_solver).mT.requires_grad_()
    a = torch.rand(9, dtype=dtype, device=kernel_solver).softmax(0) if weighted else None
    upstream, results = torch.randn(3, dtype=dtype, device=kernel_solver), []
    for backend in ("reference", None):
        monkeypatch.setattr(_result, "suits_early_plan", lambda problem, backend=backend: backend is None)
        value = sinkhorn(
            cost, a, epsilon=epsilon, tolerance=None, max_iterations=30, backend=backend
        ).objective
        results.append((value, *torch.autograd.grad(value, cost, upstream)))
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)
