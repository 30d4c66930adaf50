"""Arguments, shapes, errors and warnings."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

from unmat.transport import dual_ascent, epsilon_schedule, sinkhorn, sinkhorn_divergence, sinkhorn_implicit

from .oracle import entropic, marginal_error, point_costs, weights

COST, THIRDS = torch.rand(3, 4), torch.full((3,), 1 / 3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        *(
            ({"epsilon": value}, ValueError, "epsilon must be a number above 0")
            for value in (0, -1.0, 9e-31, 1.1e30, math.nan)
        ),
        ({"epsilon": math.inf}, ValueError, "epsilon"),
        ({"epsilon": [1.0, 0.0]}, ValueError, "epsilon"),
        ({"epsilon": []}, ValueError, "non-empty"),
        ({"epsilon": None}, TypeError, "epsilon"),
        ({"epsilon": "small"}, TypeError, "epsilon"),
        ({"epsilon": torch.ones(2)}, ValueError, r"each problem, so it must have shape \(\); got \(2,\)"),
        ({"epsilon": torch.tensor(0.0)}, ValueError, "epsilon must be from 1e-30"),
        ({"epsilon": torch.tensor(1j)}, TypeError, "epsilon must hold"),
        ({"epsilon": torch.tensor(0.1, device="meta")}, ValueError, "same device"),
        ({"cost": -COST, "relative_epsilon": True}, ValueError, "mean cost, which cannot be negative"),
        ({"relax": (1.0, 2.0, 3.0)}, ValueError, "a pair with one for a and one for b; got 3"),
        ({"relative_epsilon": "std"}, TypeError, "relative_epsilon must be True or False; got 'std'"),
        ({"relax": THIRDS}, TypeError, "relax must be a number"),
        ({"relax": (None, -1.0)}, ValueError, "relax must be a number above 0"),
        ({"relax": (None, None), "a": 2 * THIRDS}, ValueError, "same total mass"),
        ({"max_iterations": 0}, ValueError, "max_iterations"),
        ({"max_iterations": 2.5}, TypeError, "max_iterations"),
        ({"tolerance": -1e-3}, ValueError, "tolerance"),
        ({"relax": 0}, ValueError, "relax"),
        ({"backend": "gpu"}, ValueError, "backend"),
        ({"a": 2 * THIRDS}, ValueError, "same total mass; got 2 and 1. Rescale one of them, or pass relax"),
        ({"a": 0 * THIRDS}, ValueError, "same total mass; got 0 and 1"),
        ({"b": THIRDS}, ValueError, r"b must have shape \(4,\); got \(3,\)"),
        ({"a": [0.5, 0.25, 0.25]}, TypeError, "a must be a torch.Tensor"),
        ({"a": THIRDS.cfloat()}, TypeError, "a must hold"),
        ({"a": THIRDS.to("meta")}, ValueError, "same device"),
        ({"init": THIRDS}, TypeError, "init must be the Transport"),
        ({"init": sinkhorn(COST.mT, epsilon=1.0)}, ValueError, r"shape \(3, 4\); got one of shape \(4, 3\)"),
        ({"cost": THIRDS}, ValueError, "use sinkhorn_implicit"),
        ({"cost": COST.to_sparse()}, TypeError, "dense"),
        ({"cost": torch.zeros(1).expand(1, 2**27)}, ValueError, "at most 67,108,864"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        sinkhorn(**{"cost": COST, "epsilon": 0.1, **options})


def test_errors_about_points_use_the_callers_names():
    with pytest.raises(ValueError, match=r"x \[..., N, D\] and y"):
        sinkhorn_divergence(COST, COST.mT, epsilon=1.0)
    with pytest.raises(ValueError, match="y must be finite"):
        sinkhorn_divergence(COST, COST / 0, epsilon=1.0)
    with pytest.raises(ValueError, match="metric"):
        sinkhorn_implicit(COST, COST, metric="l1", epsilon=1.0)


@pytest.mark.parametrize("method", [sinkhorn, dual_ascent])
def test_stopping_short_warns_at_the_callers_line(device, method, recwarn):
    cost, options = torch.rand(2, 20, 20, device=device), {"epsilon": 0.01, "max_iterations": 2}
    assert not method(cost, **options, check=False).converged.any()
    assert not method(cost, **options, tolerance=None).converged.any()
    assert not recwarn.list
    with pytest.warns(UserWarning, match="in 2 of 2 problems, above the tolerance of 0.001") as caught:
        method(cost, **options)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("method", [sinkhorn, dual_ascent])
def test_marginals_that_no_plan_can_meet_do_not_converge(device, method):
    cost = torch.tensor([[0, math.inf], [math.inf, 0]], device=device)
    with pytest.warns(UserWarning, match="stopped at a marginal error"):
        result = method(cost, torch.tensor([0.9, 0.1], device=device), epsilon=0.1, max_iterations=200)
    assert result.plan().isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_masses_that_differ_by_rounding_are_equal(device, dtype):
    a, b = (weights(size, device=device).to(dtype) for size in (50, 70))
    assert sinkhorn(torch.rand(50, 70, device=device).double(), a, b, epsilon=0.2, tolerance=1e-12).converged


@pytest.mark.parametrize(
    ("dtype", "epsilon"),
    [(torch.float32, 1e-30), (torch.float32, 1e30), (torch.float64, 1e-290), (torch.float64, 1e290)],
    ids=str,
)
def test_the_least_and_greatest_epsilons_work(device, dtype, epsilon):
    plan = sinkhorn(COST.to(device, dtype) * epsilon, epsilon=epsilon, tolerance=1e-6).plan()
    assert np.allclose(plan.cpu(), entropic(COST, None, None, 1.0)[0], atol=1e-5)


def test_integer_weights_are_counts(device):
    a, b = torch.tensor([3, 0, 1], device=device), torch.ones(4, dtype=torch.bool, device=device)
    assert marginal_error(sinkhorn(COST.to(device), a, b, epsilon=0.1).plan(), a, b.double()) <= 1e-3


def test_batch_dimensions_broadcast(device):
    q, k, a = (
        torch.rand(2, 1, 5, 2, device=device),
        torch.rand(6, 2, device=device),
        weights(3, 5, device=device),
    )
    result = sinkhorn_implicit(q, k, a, epsilon=0.2)
    assert result.f.shape == result.sample(seed=0).shape == (2, 3, 5)
    assert result.objective.shape == result.iterations.shape == result.converged.shape == (2, 3)
    one = sinkhorn(point_costs(q[1, 0], k).float(), a[2], epsilon=0.2)
    torch.testing.assert_close((result.plan()[1, 2], result.apply(k)[1, 2]), (one.plan(), one.apply(k)))
    assert sinkhorn_divergence(q, k, a, epsilon=0.5).shape == (2, 3)
    assert "shape=(2, 3, 5, 6)" in repr(result)


@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4), (3, 0), (0, 0)])
def test_empty_problems(device, shape):
    cost = torch.empty(shape, device=device, requires_grad=True)
    result = sinkhorn(cost, epsilon=1.0)
    assert result.converged.all()
    assert result.plan().shape == shape
    assert result.apply(torch.ones(shape[-1], 2, device=device)).shape == (*shape[:-1], 2)
    assert (result.sample(seed=0) == -1).all()
    assert torch.autograd.grad(result.cost.sum(), cost)[0].shape == shape
    assert not result.objective.any()


def test_mass_cannot_go_to_an_empty_side(device):
    x, b = torch.empty(0, 2, device=device), torch.ones(3, device=device, requires_grad=True)
    y = torch.rand(3, 2, device=device, requires_grad=True)
    with pytest.raises(ValueError, match="same total mass; got 0 and 3"):
        sinkhorn_implicit(x, y, None, b, epsilon=1.0)
    objective = sinkhorn_implicit(x, y, None, b, epsilon=1.0, relax=2.0).objective
    assert objective == 6
    assert [part.tolist() for part in torch.autograd.grad(objective, (y, b))] == [[[0, 0]] * 3, [2] * 3]


def test_apply_and_sample_check_their_arguments():
    result = sinkhorn(COST, epsilon=1.0)
    for v, message in ((torch.ones(4), "last dimension of 1"), (torch.ones(3, 2), r"\(4, 2\); got \(3, 2\)")):
        with pytest.raises(ValueError, match=message):
            result.apply(v)
    with pytest.raises(TypeError, match="seed"):
        result.sample(seed=0.5)


def test_an_input_that_changed_is_not_read_silently():
    cost = COST.clone()
    result = sinkhorn(cost, epsilon=1.0)
    value = result.cost.item()
    cost += 1
    assert result.cost.item() == value
    with pytest.raises(RuntimeError, match="changed in place"):
        result.plan()


def test_a_copy_can_be_read():
    result = sinkhorn(torch.rand(3, 4).mul_(2).add_(1), epsilon=1.0)
    for twin in (copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        assert torch.equal(twin.plan(), result.plan())


def test_changing_what_was_read_changes_nothing_else():
    result = sinkhorn(COST.double(), epsilon=1.0)
    names = ("f", "g", "objective", "cost", "marginal_error")
    before = [getattr(result, name).clone() for name in names]
    for name in names:
        getattr(result, name).add_(1)
    torch.testing.assert_close([getattr(result, name) for name in names], before, atol=0, rtol=0)


def test_schedules():
    assert epsilon_schedule(8, 1) == (8, 4, 2, 1)
    assert epsilon_schedule(1, 1) == (1,)
    assert epsilon_schedule(1, 0.001, decay=0.1) == pytest.approx((1, 0.1, 0.01, 0.001))
    for arguments, decay in (((1, 2), 0.5), ((1, 0), 0.5), ((1, 0.1), 1.0), ((1, 0.1), 1 - 1e-12)):
        with pytest.raises(ValueError, match=r"end|decay"):
            epsilon_schedule(*arguments, decay=decay)
    expected = sinkhorn(COST, epsilon=(1.0, 0.5)).f
    for given in ([1, 0.5], np.array([1, 0.5], np.float32), iter((1.0, 0.5))):
        assert torch.equal(sinkhorn(COST, epsilon=given).f, expected)


def test_a_schedule_saves_iterations():
    q, k = torch.rand(60, 2), torch.rand(60, 2) + torch.tensor([1.0, 0.0])
    direct = sinkhorn_implicit(q, k, epsilon=[5e-4], tolerance=1e-2, max_iterations=10000)
    gradual = sinkhorn_implicit(q, k, epsilon=epsilon_schedule(1, 5e-4, decay=0.9), tolerance=1e-2)
    assert gradual.iterations < direct.iterations / 3


EXAMPLES = (
    "sinkhorn",
    "sinkhorn_implicit",
    "dual_ascent",
    "sinkhorn_divergence",
    "epsilon_schedule",
    "route",
)
