"""A call on stored costs reuses the checks and launches of an earlier one of its kind, and of no other."""

import copy
import pickle

import pytest
import torch

from unmat.transport import _cuda, dual_ascent, sinkhorn

FIXED = dict(epsilon=0.2, max_iterations=8, tolerance=None, check=False)


def test_calls_that_differ_in_one_thing_each_get_their_own_result(kernel_solver):
    memory = torch.rand(2 * 8 * 8 + 1, device=kernel_solver)
    cost, a = memory[:-1].view(2, 8, 8), torch.rand(8, device=kernel_solver).softmax(0)
    earlier = sinkhorn(cost.flip(0), **FIXED)
    costs = cost, cost.flip(1), memory[1:].view(2, 8, 8), cost.mT, cost[:1], cost.double(), cost.half()
    changes = {"a": a}, {"b": a}, {"init": earlier}, {"epsilon": 0.1}, {"relax": 0.5}, {"max_iterations": 2}
    calls = [(sinkhorn, one, {}) for one in costs] + [(sinkhorn, cost, change) for change in changes]
    for solve, one, change in [
        *calls,
        (sinkhorn, cost, {"relative_epsilon": True}),
        (dual_ascent, cost, {}),
    ] * 2:
        found, wanted = (solve(one, **FIXED | change, backend=name) for name in (None, "reference"))
        torch.testing.assert_close(found.plan(), wanted.plan(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("max_iterations", 1, True),
        ("max_iterations", 3, 3.0),
        ("epsilon", 1, True),
        ("tolerance", 0.0, False),
    ],
)
def test_a_bad_option_is_refused_after_a_good_one_that_equals_it(kernel_solver, name, good, bad):
    cost = torch.rand(4, 4, device=kernel_solver)
    sinkhorn(cost, **FIXED | {name: good})
    with pytest.raises(TypeError, match=name):
        sinkhorn(cost, **FIXED | {name: bad})


def test_the_default_backend_can_change_between_two_calls(kernel_solver, monkeypatch):
    cost = torch.rand(4, 4, device=kernel_solver)
    sinkhorn(cost, **FIXED)
    monkeypatch.setenv("UNMAT_BACKEND", "reference")
    assert torch.equal(sinkhorn(cost, **FIXED).f, sinkhorn(cost, **FIXED, backend="reference").f)
    monkeypatch.setenv("UNMAT_BACKEND", "quickest")
    with pytest.raises(ValueError, match="UNMAT_BACKEND"):
        sinkhorn(cost, **FIXED)


def test_launches_are_bound_once(kernel_solver, monkeypatch):
    bound, bind = [], _cuda.bind_solve
    monkeypatch.setattr(_cuda, "bind_solve", lambda *sizes: bound.append(sizes) or bind(*sizes))
    for _ in range(3):
        sinkhorn(torch.rand(4, 4, device=kernel_solver), **FIXED)
    assert len(bound) == 1


def test_a_copy_of_a_result_has_its_gradient(kernel_solver):
    cost = torch.nn.Parameter(torch.rand(2, 5, 6, device=kernel_solver))
    result = sinkhorn(cost, **FIXED)
    plan, both = sinkhorn(cost, **FIXED, backend="reference").plan(), (result, cost)
    for twin, its_cost in (both, copy.deepcopy(both), pickle.loads(pickle.dumps(both))):
        torch.testing.assert_close(torch.autograd.grad(twin.objective.sum(), its_cost), (plan,))


@pytest.mark.parametrize("backend", [None, "kernel", "reference"])
def test_meta_costs_give_shapes_on_every_backend(backend):
    result = sinkhorn(torch.empty(2, 4, 5, device="meta"), **FIXED, backend=backend)
    assert result.g.is_meta
    assert result.g.shape == (2, 5)
