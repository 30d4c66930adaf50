"""Barycenters, against POT."""

import math

import numpy as np
import ot
import pytest
import torch

from tests.places import places
from unmat.transport import barycenter

from .conftest import force
from .oracle import array, point_costs, weights

some_solvers = places(force, "reference", "cpu", "shim", "cuda", "cuda-team")


def pot(cost, histograms, shares, epsilon):
    options = {"method": "sinkhorn_log", "stopThr": 1e-9, "numItermax": 10**5}
    columns = array(histograms).T
    return ot.bregman.barycenter(columns / columns.sum(0), array(cost), epsilon, array(shares), **options)


def bumps(count, bins):
    line = torch.linspace(0, 1, bins)
    histograms = (-(line - torch.linspace(0.2, 0.8, count)[:, None]).square() / 0.01).softmax(1)
    return (line[:, None] - line).square(), histograms


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_batch_agrees_with_pot(some_solvers, dtype):
    cost, histograms, shares = torch.rand(12, 12, dtype=dtype), weights(2, 3, 12, dtype=dtype), weights(2, 3)
    histograms[0, :, :4], shares[1, 0] = 0, 0
    histograms /= histograms.sum(2, True)
    found = barycenter(
        *(part.to(some_solvers) for part in (cost, 5 * histograms, 2 * shares)), epsilon=0.05, tolerance=1e-5
    )
    assert found.dtype == dtype
    for at in range(2):
        expected = pot(cost, histograms[at], shares[at] / shares[at].sum(), 0.05)
        assert np.abs(array(found[at]) / 5 - expected).sum() < 1e-4


@pytest.mark.parametrize("epsilon", [3e-3, 3e-4])
def test_a_small_epsilon_converges_past_the_range_of_its_kernel(device, epsilon):
    cost, histograms = bumps(2, 40)
    histograms[histograms < 1e-4] = 0
    histograms /= histograms.sum(1, True)
    found = barycenter(cost.to(device), histograms.to(device), epsilon=epsilon)
    assert np.abs(array(found) - pot(cost, histograms, torch.ones(2) / 2, epsilon)).sum() < 2e-3


@pytest.mark.parametrize("tolerance", [None, 1e-12])
def test_all_loops_take_the_same_steps(some_solvers, tolerance):
    options = {"epsilon": 2e-3, "max_iterations": 12, "tolerance": tolerance, "check": False}
    cost, histograms = (part.to(some_solvers, torch.float64) for part in bumps(3, 40))
    found, expected = (
        barycenter(cost, histograms, **options, backend=name) for name in ("kernel", "reference")
    )
    torch.testing.assert_close(found, expected)


def test_sums_that_leave_the_range_are_taken_from_the_costs(some_solvers):
    cost, ends = bumps(2, 11)[0].to(some_solvers), torch.eye(11, device=some_solvers)[[0, 10]]
    torch.testing.assert_close(barycenter(cost, ends, epsilon=1e-4), torch.eye(11, device=some_solvers)[5])


def test_it_passes_gradcheck(device):
    def function(points, histograms, shares, mass):
        histograms = mass * histograms / histograms.sum(2, True)
        return barycenter(point_costs(*points), histograms, shares, epsilon=0.1, tolerance=1e-13)

    shapes = (2, 5, 2), (2, 3, 5), (3,), ()
    inputs = [torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, rtol=1e-5)


def test_float32_gradients_of_sparse_histograms_are_those_of_float64(device):
    cost, histograms = (part.to(device) for part in bumps(3, 50))
    histograms[histograms < 1e-3] = 0
    gradients = []
    for dtype in (torch.float32, torch.float64):
        shares, given = weights(1, device=device).repeat(3).requires_grad_(), histograms.to(dtype)
        found = barycenter(cost.to(dtype), given / given.sum(1, True), shares, epsilon=2e-3)
        gradients += torch.autograd.grad(found @ torch.linspace(0, 1, 50, device=device).to(dtype), shares)
    expected = torch.tensor([-0.1, 0, 0.1], dtype=torch.float64, device=device)  # The means interpolate.
    torch.testing.assert_close(gradients, [expected] * 2, atol=2e-3, rtol=0)


def test_a_bad_problem_spoils_only_itself_and_no_mass_gives_zeros(device):
    cost, histograms = (part.to(device) for part in bumps(2, 9))
    found = barycenter(cost, torch.stack([histograms, -histograms, 0 * histograms]), epsilon=0.1, check=False)
    torch.testing.assert_close(found[0], barycenter(cost, histograms, epsilon=0.1))
    assert found[1].isnan().all()
    assert not found[2].any()


def test_stopping_short_warns_at_the_callers_line():
    with pytest.warns(UserWarning, match="above the tolerance of 0.0001") as caught:
        barycenter(*bumps(2, 20), epsilon=0.01, max_iterations=1)
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cost": torch.rand(3, 4)}, ValueError, r"cost must be \[N, N\]"),
        ({"histograms": torch.ones(3, 2)}, ValueError, "with one in each row"),
        ({"histograms": torch.ones(0, 3)}, ValueError, "at least one"),
        *(
            ({"cost": torch.eye(3).masked_fill(torch.eye(3) > 0, bad)}, ValueError, "cost must be finite")
            for bad in (math.inf, -math.inf, math.nan)
        ),
        (
            {"histograms": torch.tensor([[1, 1, 1], [2, 2, 0]])},
            ValueError,
            "same total mass; got from 3 to 4",
        ),
        ({"histograms": torch.tensor([[1, 1, 1], [2, 2, -1]])}, ValueError, "histograms must hold finite"),
        ({"weights": torch.ones(3)}, ValueError, r"weights must have shape \(2,\)"),
        ({"weights": torch.tensor([2.0, -1.0])}, ValueError, "weights must hold finite"),
        ({"weights": torch.zeros(2)}, ValueError, "weights must not all be 0"),
        ({"weights": [0.5, 0.5]}, TypeError, "weights must be a torch.Tensor"),
        ({"epsilon": [1.0]}, TypeError, "epsilon must be a number"),
        ({"epsilon": -1.0}, ValueError, "epsilon"),
    ],
)
def test_bad_input_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        barycenter(**{"cost": torch.rand(3, 3), "histograms": torch.ones(2, 3), "epsilon": 0.1, **options})
