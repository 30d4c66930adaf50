"""Points of any range, against the same problem's costs summed from differences."""

import math

import pytest
import torch

from tests.cards import require_triton
from unmat.transport import (
    dual_ascent,
    dual_ascent_implicit,
    sinkhorn,
    sinkhorn_divergence,
    sinkhorn_implicit,
)

from .oracle import marginal_error, point_costs

VARIANTS = {
    "kl": (sinkhorn, sinkhorn_implicit, {"epsilon": 0.3}),
    "relaxed": (sinkhorn, sinkhorn_implicit, {"epsilon": 0.3, "relax": 1.0}),
    "l2": (dual_ascent, dual_ascent_implicit, {"epsilon": 30.0}),
}


def with_fill_values(fill, device, dtype=torch.float32, shape=(12, 3)):
    """Each set has one point that is all fill, and one with it in a single coordinate."""
    q, k = torch.rand(2, *shape, dtype=dtype, device=device)
    q[..., 3, :] = k[..., 7, :] = fill
    q[..., 5, 0] = k[..., 1, 0] = -fill
    return q, k


def assert_like_stored_costs(variant, q, k, a=None, b=None, reading="objective", **changes):
    stored, implicit, options = VARIANTS[variant]
    points = q.requires_grad_(), k.requires_grad_()
    ours = implicit(*points, a, b, **options | changes, tolerance=1e-4)
    theirs = stored(point_costs(*points), a, b, **options | changes, tolerance=1e-7, backend="reference")
    assert ours.converged.all()
    assert (ours.plan() - theirs.plan()).abs().sum((-2, -1)).max() < 5e-4
    found = [
        (result.objective, result.cost, *torch.autograd.grad(getattr(result, reading).sum(), points))
        for result in (ours, theirs)
    ]
    torch.testing.assert_close(*found, atol=2e-4, rtol=1e-3, check_dtype=False)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize(
    ("fill", "dtype"), [(1e8, torch.float32), (1e20, torch.float32), (1e100, torch.float64)], ids=str
)
def test_fill_values_in_both_sets_spoil_nothing(implicit_solver, variant, fill, dtype):
    assert_like_stored_costs(variant, *with_fill_values(fill, implicit_solver, dtype))


@pytest.mark.parametrize("fill", [1e4, 1e12])
def test_the_costs_gradient_in_a_batch_with_one_far_problem(implicit_solver, fill):
    q, k = with_fill_values(fill, implicit_solver, shape=(2, 9, 2))
    q[0], k[0] = torch.rand(2, 9, 2)
    assert_like_stored_costs("kl", q, k, reading="cost")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_relaxed_plan_leaves_one_far_point_behind(implicit_solver, dtype):
    q, k = torch.rand(2, 10, 3, device=implicit_solver).to(dtype)
    q[4] = 1e12
    ours = sinkhorn_implicit(q, k, epsilon=0.3, relax=1.0, tolerance=1e-5)
    theirs = sinkhorn(point_costs(q, k), epsilon=0.3, relax=1.0, tolerance=1e-8, backend="reference")
    assert ours.converged
    torch.testing.assert_close(
        *((result.objective, result.cost, result.apply(k.float())) for result in (ours, theirs)),
        atol=1e-4,
        rtol=0,
        check_dtype=False,
    )


@pytest.mark.parametrize("metric", ["sqeuclidean", "dot"])
def test_far_points_of_next_to_no_weight_do_not_hide_the_rest(implicit_solver, metric):
    """They leave the mean and the weighted spread as they are, but set the scale of the float16 planes."""
    q, k = torch.rand(2, 10, 3, device=implicit_solver)
    a = torch.tensor([1e-60] * 2 + [1 / 8] * 8, dtype=torch.float64, device=implicit_solver)
    for side in (q, k) if metric == "sqeuclidean" else (q,):
        side[0], side[1] = 2.0**45, -(2.0**45)
    ours = sinkhorn_implicit(q, k, a, a, metric=metric, epsilon=0.3, tolerance=1e-5)
    theirs = sinkhorn(point_costs(q[2:], k[2:], metric), epsilon=0.3, tolerance=1e-8, backend="reference")
    assert (ours.apply(torch.eye(10, device=q.device))[2:, 2:] - theirs.plan()).abs().sum() < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_huge_costs_of_next_to_no_weight_do_not_stall_the_rest(kernel_solver, seed):
    """Their rounding to float32 is far above ε, and is as often up as down."""
    torch.manual_seed(seed)
    q, k = torch.rand(2, 10, 3).to(kernel_solver)
    q[0], q[1] = 2.0**45, -(2.0**45)
    a = torch.tensor([1e-60] * 2 + [1 / 8] * 8, dtype=torch.float64, device=kernel_solver)
    assert sinkhorn_implicit(q, k, a, a, metric="dot", epsilon=0.3, tolerance=1e-5).converged


@pytest.mark.parametrize("distance", [1e3, 1e6, 1e9])
def test_float64_clusters_meet_a_tight_tolerance_on_their_own_costs(implicit_solver, distance):
    q, k = torch.rand(2, 10, 2, dtype=torch.float64, device=implicit_solver)
    q[5:] += distance
    k[5:] += distance
    result = sinkhorn_implicit(q, k, epsilon=0.5, tolerance=1e-11)
    plan = ((result.f[:, None] + result.g - point_costs(q, k)) / 0.5).exp() / 100
    assert result.converged
    assert marginal_error(plan) < 2e-11


def test_maximising_and_the_divergence_take_the_same_care(implicit_solver):
    q, k = with_fill_values(1e10, implicit_solver)
    values = [
        sinkhorn(point_costs(x, y), epsilon=0.3, tolerance=1e-7, backend="reference").objective.item()
        for x, y in ((q, k), (q, q), (k, k))
    ]
    found = sinkhorn_divergence(q, k, epsilon=0.3, tolerance=1e-4).item()
    assert found == pytest.approx(values[0] - (values[1] + values[2]) / 2, abs=1e-5)
    q, k = (side.double() + 1e9 for side in torch.rand(2, 8, 2, device=implicit_solver))
    ours = sinkhorn_implicit(q, k, maximize=True, epsilon=0.3, tolerance=1e-8)
    theirs = sinkhorn(-point_costs(q, k), epsilon=0.3, tolerance=1e-8, backend="reference")
    torch.testing.assert_close(ours.cost, -theirs.cost)


@pytest.mark.parametrize("method", [sinkhorn_implicit, dual_ascent_implicit])
def test_fixed_iterations_on_tensor_cores_say_when_the_products_are_too_coarse(tensor_core_solver, method):
    require_triton()
    options = {
        "epsilon": 0.3 if method is sinkhorn_implicit else 30.0,
        "tolerance": None,
        "max_iterations": 12,
    }
    with pytest.warns(UserWarning, match="points spread too far"):
        result = method(*with_fill_values(1e8, tensor_core_solver), **options)
    assert (result.marginal_error.item(), result.converged.item()) == (math.inf, False)
    assert not method(*with_fill_values(300, tensor_core_solver), **options).converged
