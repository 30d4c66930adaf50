"""Gromov-Wasserstein, against POT and the definition."""

import math

import numpy as np
import ot
import pytest
import torch

from tests.places import places
from unmat.transport import gromov_wasserstein

from .conftest import force
from .oracle import array, point_costs, weights

some_solvers = places(force, "reference", "cpu", "cpu-tiles", "cuda", "cuda-direct", "cuda-hopper")


def loss(x, y, plan):
    differences = point_costs(x, x)[:, None, :, None] - point_costs(y, y)[None, :, None]
    return torch.einsum("ijkl,ij,kl", differences.square(), plan.double(), plan.double())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("depths", [(2, 3), (6, 1)], ids=str)
def test_it_agrees_with_pot(some_solvers, depths, dtype):
    x, y = (
        torch.rand(size, depth, dtype=dtype).square() + 5
        for size, depth in zip((20, 26), depths, strict=True)
    )
    a, b, within = weights(20), weights(26), [array(point_costs(side, side)) for side in (x, y)]
    plan, log = ot.gromov.entropic_gromov_wasserstein(*within, array(a), array(b), epsilon=0.05, log=True)
    result = gromov_wasserstein(
        *(part.to(some_solvers) for part in (x, y, a, b)), epsilon=0.05, tolerance=1e-4
    )
    assert result.converged
    assert np.abs(array(result.plan()) - plan).sum() < 2e-3
    assert result.cost.item() == pytest.approx(log["gw_dist"], rel=1e-3)
    divergence = (plan * np.log(plan / array(a[:, None] * b))).sum()
    assert result.objective.item() == pytest.approx(log["gw_dist"] + 0.05 * divergence, rel=1e-4)


def test_it_finds_a_rotation_into_more_dimensions(device):
    x = torch.rand(60, 2, device=device) ** 3 * torch.tensor([2.0, 1.0], device=device)
    order, rotation = torch.randperm(60, device=device), torch.linalg.qr(torch.randn(4, 2, device=device)).Q
    y = (x @ rotation.T + 3)[order]
    result = gromov_wasserstein(x, y, epsilon=1e-3)
    assert (result.apply(x[order], normalize=True) - x).norm(dim=1).mean() < 0.03
    assert result.cost.item() == pytest.approx(loss(x, y, result.plan()).item(), rel=1e-3)


def test_a_padded_batch_of_any_mass_is_solved_like_its_parts(device):
    x, y = torch.rand(2, 9, 2, device=device).double(), torch.rand(7, 3, device=device).double()
    a, epsilons = torch.ones(2, 9, device=device), torch.tensor([0.3, 0.1], device=device)
    a[1, 6:], x[1, 6:] = 0, math.nan
    a, b = 3 * a / a.sum(1, True), torch.full((7,), 3 / 7, device=device)
    together = gromov_wasserstein(x, y, a, b, epsilon=epsilons, tolerance=1e-8)
    for at, rows in enumerate((9, 6)):
        alone = gromov_wasserstein(
            x[at, :rows], y, a[at, :rows], b, epsilon=epsilons[at].item(), tolerance=1e-8
        )
        torch.testing.assert_close(together.plan()[at, :rows], alone.plan(), atol=1e-6, rtol=0)
        assert together.cost[at].item() == pytest.approx(loss(x[at, :rows], y, alone.plan()).item())


def test_the_objective_passes_gradcheck_and_the_plan_refuses(device):
    def solve(x, y, a, b, mass, epsilon):
        a, b = (mass * (side + 1) / (side + 1).sum() for side in (a, b))
        return gromov_wasserstein(x, y, a, b, epsilon=0.3 + epsilon, tolerance=1e-11)

    shapes = (4, 2), (5, 3), (4,), (5,), (), ()
    inputs = [torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(
        lambda *inputs: solve(*inputs).objective, inputs, fast_mode=True, rtol=1e-5
    )
    for reading in ((result := solve(*inputs)).cost, result.plan(), result.apply(inputs[1])):
        with pytest.raises(RuntimeError, match="only objective is differentiable"):
            reading.sum().backward()


def test_stopping_short_is_not_converged():
    x, y = torch.rand(20, 2), torch.rand(20, 3)
    with pytest.warns(UserWarning, match=r"still changing after max_steps \(2\)") as caught:
        assert not gromov_wasserstein(x, y, epsilon=0.01, max_steps=2).converged
    assert caught[0].filename == __file__


@pytest.mark.parametrize("shapes", [((1, 2), (1, 3)), ((3, 0), (4, 2)), ((0, 2), (5, 3))], ids=str)
def test_sets_with_no_distances(shapes):
    x, y = (torch.rand(shape) for shape in shapes)
    result = gromov_wasserstein(x, y, epsilon=0.1)
    assert result.converged
    assert result.objective.item() == pytest.approx(loss(x, y, result.plan()).item(), abs=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"x": torch.rand(3)}, ValueError, r"x must be \[..., N, D\]"),
        ({"x": torch.rand(2, 3, 2), "y": torch.rand(3, 4, 1)}, ValueError, "batch dimensions of x and y"),
        ({"y": torch.full((4, 3), math.inf)}, ValueError, "y must be finite"),
        ({"a": torch.ones(3)}, ValueError, "same total mass; got 3 and 1"),
        ({"b": -torch.ones(4)}, ValueError, "b must hold finite weights"),
        ({"epsilon": [1.0, 0.5]}, TypeError, "epsilon must be a number"),
        ({"epsilon": 0}, ValueError, "epsilon"),
        ({"max_steps": 0}, ValueError, "max_steps"),
    ],
)
def test_bad_input_is_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        gromov_wasserstein(**{"x": torch.rand(3, 2), "y": torch.rand(4, 3), "epsilon": 0.1, **options})
