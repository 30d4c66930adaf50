"""Arguments, errors and results of the public functions."""

import fractions
import math
import sys

import numpy as np
import pytest
import scipy.optimize
import torch

from unmat.assignment import _cpu, linear_sum_assignment, permutation, solve, solve_implicit

X = torch.rand(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: solve([[1.0]]), TypeError, "cost must be a torch.Tensor; got list"),
        (lambda: solve(torch.rand(3)), ValueError, r"got shape \(3,\).*solve_implicit"),
        (lambda: solve(X.cfloat()), TypeError, "cost must hold.*complex64"),
        (lambda: permutation(X[0].to_sparse()), TypeError, "cost must be a dense tensor"),
        (lambda: solve(X.expand(2, *X.shape).to_sparse()), TypeError, "must be one real matrix"),
        (lambda: solve(X, row_mask=torch.ones(2, 3)), TypeError, "row_mask must be boolean"),
        (
            lambda: solve(X, col_mask=X[..., 0] > 0),
            ValueError,
            r"col_mask must have shape \(2, 4\); got \(2, 3\)",
        ),
        (lambda: solve(X, col_mask=X[0] > 0), ValueError, "col_mask must have shape"),
        (
            lambda: solve(X, col_mask=X[:, 0].to("meta") > 0),
            ValueError,
            "col_mask must be on the same device",
        ),
        (lambda: solve(X, tolerance=-1), ValueError, "tolerance must be a finite number, 0 or more; got -1"),
        (lambda: solve(X, tolerance=math.nan), ValueError, "tolerance must be"),
        (lambda: solve(X, tolerance=None), TypeError, "tolerance must be"),
        (lambda: solve(X, cost_limit=math.nan), ValueError, "cost_limit must be"),
        (lambda: solve(X, cost_limit=-math.inf), ValueError, "cost_limit must be"),
        (lambda: solve(X, backend="triton"), ValueError, "backend must be 'auto', 'kernel' or 'reference'"),
        (lambda: solve(torch.zeros(1).expand(2**27, 2**27)), ValueError, "at most 67,108,864 rows"),
        (lambda: solve_implicit(X, X[..., :3]), ValueError, "must agree in D"),
        (lambda: solve_implicit(X, torch.rand(3, 3, 4)), ValueError, "batch dimensions"),
        (lambda: solve_implicit(X, X, metric="l1"), ValueError, "metric must be.*'l1'"),
        (lambda: solve_implicit(X, X.to("meta")), ValueError, "k must be on the same device"),
        (lambda: solve_implicit(X[0, 0], X), ValueError, r"q must be \[..., N, D\]"),
        (lambda: permutation(X, strength=0), ValueError, "strength must be"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_environment_sets_the_default_backend(monkeypatch):
    monkeypatch.setenv("UNMAT_BACKEND", "fastest")
    with pytest.raises(ValueError, match="UNMAT_BACKEND must be"):
        solve(X)
    assert torch.equal(solve(X, backend="kernel").columns, solve(X, backend="reference").columns)


def test_the_reference_runs_on_the_tensors_device(device):
    result = solve(X.to(device), backend="reference")
    assert result.columns.device.type == device.type
    assert torch.equal(result.columns.cpu(), solve(X).columns)


def test_a_mask_broadcasts_over_the_batch():
    mask = torch.tensor([True, False, True, True])
    assert torch.equal(solve(X, col_mask=mask).columns, solve(X, col_mask=mask.repeat(2, 1)).columns)


def test_pairs_lists_each_problem_of_a_batch(device):
    cost = torch.tensor([[[5, 1], [0, 9], [9, 9]], [[9, 9], [9, 9], [1, 9]]], device=device)
    pairs = solve(cost[None], cost_limit=8).pairs()
    assert [(rows.tolist(), columns.tolist()) for rows, columns in pairs] == [([0, 1], [1, 0]), ([2], [0])]
    assert solve(cost[:0]).pairs() == []


def _read_only(array):
    array.flags.writeable = False
    return array


VALUES = np.random.default_rng(0).random((6, 9))
ARRAY_LIKES = {
    "wide": VALUES,
    "tall": VALUES.T,
    "reversed": VALUES[::-1, ::-1],
    "read-only": _read_only(VALUES.copy()),
    "big-endian": VALUES.astype(">f4"),
    "broadcast": np.broadcast_to(2, (4, 6)),
    "constant": np.ones((5, 3), bool),
    "lists": VALUES.tolist(),
    "integers": (VALUES * 1e6).astype(np.uint32),
    "halves": VALUES.astype(np.float16),
    "fractions": [[fractions.Fraction(1, 3), 1], [0, 2]],
    "no-rows": np.zeros((0, 3)),
    "no-columns": [[], []],
}


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("kind", ARRAY_LIKES)
def test_linear_sum_assignment_gives_scipys_arrays(kind, maximize):
    expected = scipy.optimize.linear_sum_assignment(ARRAY_LIKES[kind], maximize)
    for got, wanted in zip(linear_sum_assignment(ARRAY_LIKES[kind], maximize), expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("kind", ["wide", "tall", "no-rows"])
def test_linear_sum_assignment_answers_tensors_with_tensors(device, kind):
    got = linear_sum_assignment(torch.tensor(ARRAY_LIKES[kind], device=device, requires_grad=True))
    expected = scipy.optimize.linear_sum_assignment(ARRAY_LIKES[kind])
    torch.testing.assert_close(got, tuple(torch.tensor(indices, device=device) for indices in expected))


@pytest.mark.parametrize(
    "cost",
    [
        [1, 2],
        3,
        np.ones((2, 2, 2)),
        [[math.nan]],
        [[-math.inf, 1]],
        [[math.inf]],
        np.ones((2, 2), complex),
        [["a"]],
    ],
)
def test_linear_sum_assignment_raises_scipys_errors(cost):
    with pytest.raises((ValueError, TypeError)) as expected:
        scipy.optimize.linear_sum_assignment(cost)
    with pytest.raises(expected.type) as got:
        linear_sum_assignment(cost)
    assert str(got.value) == str(expected.value)


@pytest.mark.parametrize("backend", [None, "kernel", "reference"])
@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("huge", [sys.maxsize, 2**52, 2**64 - 1, 10**30])
def test_linear_sum_assignment_takes_huge_integers_as_scipy_does(huge, maximize, backend):
    sign = -1 if maximize else 1
    cost = [[sign * value for value in row] for row in ([huge, 2, 9], [4, huge, 1], [3, 8, huge])]
    assert scipy.optimize.linear_sum_assignment(cost, maximize)[1].tolist() == [1, 2, 0]
    assert linear_sum_assignment(cost, maximize, backend=backend)[1].tolist() == [1, 2, 0]


def test_only_scipys_door_rounds_a_tensor_of_huge_integers(device):
    cost = torch.tensor([[0, 2, 9], [4, 0, 1], [3, 8, 0]], device=device).fill_diagonal_(sys.maxsize)
    assert linear_sum_assignment(cost)[1].tolist() == [1, 2, 0]
    with pytest.raises(ValueError, match="cannot be solved exactly"):
        solve(cost)


@pytest.mark.parametrize("rows", [5, _cpu.MAX_PATH_ROWS + 1])
@pytest.mark.parametrize("code", np.typecodes["AllInteger"] + "?efd")
def test_linear_sum_assignment_takes_every_numpy_type_at_any_size(code, rows):
    cost = np.random.default_rng(0).integers(100, size=(rows, rows)).astype(code)
    cost[0, 0] = np.iinfo(code).max if cost.dtype.kind in "iu" else 1
    ours, theirs = linear_sum_assignment(cost), scipy.optimize.linear_sum_assignment(cost)
    assert cost[ours].astype(float).sum() == cost[theirs].astype(float).sum()


def _scipy_matrix(cost, maximize):
    matrix = torch.zeros_like(cost)
    matrix[scipy.optimize.linear_sum_assignment(cost, maximize)] = 1
    return matrix


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("shape", [(6, 6), (4, 7), (7, 4)])
def test_permutation_and_its_gradient(device, shape, maximize):
    cost, grad, sign = torch.rand(shape).double(), torch.randn(shape).double(), -1 if maximize else 1
    leaf = cost.to(device, copy=True).requires_grad_()
    matrix = permutation(leaf, maximize=maximize, strength=0.5)
    matrix.backward(grad.to(device))
    change = _scipy_matrix(cost + sign * 0.5 * grad, maximize) - _scipy_matrix(cost, maximize)
    assert change.any()
    assert torch.equal(matrix.cpu(), _scipy_matrix(cost, maximize))
    assert torch.equal(leaf.grad.cpu(), sign * change / 0.5)


@pytest.mark.parametrize("maximize", [False, True])
def test_descent_through_permutation_learns_a_matching(maximize):
    cost, wanted = torch.rand(8, 8, requires_grad=True), torch.eye(8)[torch.randperm(8)]
    optimizer = torch.optim.SGD([cost], lr=0.1)
    for _ in range(30):
        optimizer.zero_grad()
        (permutation(cost, maximize=maximize) - wanted).square().sum().backward()
        optimizer.step()
    assert torch.equal(permutation(cost, maximize=maximize), wanted)


def test_an_overflowed_gradient_stays_visible_through_permutation(device):
    cost, grad = (
        torch.rand(2, 3, 3, device=device).half().requires_grad_(),
        torch.zeros(2, 3, 3, device=device),
    )
    grad[1, 0, 0] = math.inf
    permutation(cost).backward(grad.half())
    assert not cost.grad[0].any()
    assert cost.grad[1].isnan().all()
