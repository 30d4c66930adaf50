"""A derivative that an output offers is right, however it is asked for, or raises."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from .operators import CASES

# Its first derivative is a surrogate, which differences cannot check.
SMOOTH = {name: case for name, case in CASES.items() if name != "permutation"}
STEP = 1e-5


class Losses:
    """For each differentiable output of a case, a random sum of its entries."""

    def __init__(self, case, device, power):
        self.call, self.power = case.call(device), power
        first, *self.rest = (x.double() / 2 for x in case.inputs(device, batch=2 if case.is_hot else 3))
        self.x, self.direction = first, torch.randn_like(first)
        if isinstance(self.call, torch.nn.Module):
            self.call.double()
        try:
            outputs = tree_leaves(self.call(first.clone().requires_grad_(), *self.rest))
        except TypeError:
            pytest.skip("it takes no float64, and has no gradient")
        self.mixes = {at: torch.randn_like(y) for at, y in enumerate(outputs) if y.requires_grad}
        if not self.mixes:
            pytest.skip("it has no gradient")

    def __iter__(self):
        for at, mix in self.mixes.items():
            yield lambda x, at=at, mix=mix: (
                tree_leaves(self.call(x, *self.rest))[at] ** self.power * mix
            ).sum()

    def difference(self, function):
        return (function(self.x + STEP * self.direction) - function(self.x - STEP * self.direction)) / (
            2 * STEP
        )


def gradient(loss, x, create_graph=False):
    return torch.autograd.grad(loss(x), x, create_graph=create_graph)[0]


def by_autograd(loss, x, direction):
    x = x.clone().requires_grad_()
    along = (gradient(loss, x, create_graph=True) * direction).sum()
    return torch.autograd.grad(along + 0 * x.sum(), x)[0]  # which would hide a gradient that had no graph


SECOND_ORDER = {
    "autograd": by_autograd,
    "grad of grad": lambda loss, x, direction: func.grad(lambda x: (func.grad(loss)(x) * direction).sum())(x),
    "jvp of grad": lambda loss, x, direction: func.jvp(func.grad(loss), (x,), (direction,))[1],
}


def by_dual_numbers(loss, x, direction):
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(loss(forward_ad.make_dual(x, direction))).tangent
    return x.new_zeros(()) if tangent is None else tangent


FIRST_ORDER = {
    "dual numbers": by_dual_numbers,
    "jvp": lambda loss, x, direction: func.jvp(loss, (x,), (direction,))[1],
    "grad of vmap": lambda loss, x, direction: (
        func.grad(lambda x: func.vmap(loss)(x[None])[0])(x) * direction
    ).sum(),
}


def assert_right_or_raises(derivative, loss, losses, expected):
    try:
        found = derivative(loss, losses.x, losses.direction)
    except RuntimeError:
        return
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("power", [1, 2], ids=["linear", "squared"])
@pytest.mark.parametrize("case", SMOOTH.values(), ids=SMOOTH)
def test_a_second_derivative_is_right_or_raises(case, device, power):
    for loss in (losses := Losses(case, device, power)):
        expected = losses.difference(lambda x, loss=loss: gradient(loss, x.requires_grad_()))
        for derivative in SECOND_ORDER.values():
            assert_right_or_raises(derivative, loss, losses, expected)


@pytest.mark.parametrize("how", FIRST_ORDER)
@pytest.mark.parametrize("case", SMOOTH.values(), ids=SMOOTH)
def test_another_way_to_the_first_derivative_agrees_or_raises(case, device, how):
    for loss in (losses := Losses(case, device, 1)):
        expected = (gradient(loss, losses.x.clone().requires_grad_()) * losses.direction).sum()
        assert_right_or_raises(FIRST_ORDER[how], loss, losses, expected)


@pytest.mark.parametrize("how", SECOND_ORDER)
def test_a_surrogate_gradient_has_no_derivative(device, how):
    losses = Losses(CASES["permutation"], device, 1)
    with pytest.raises(RuntimeError, match=r"differentiate twice|jvp"):
        SECOND_ORDER[how](*losses, losses.x, losses.direction)


@pytest.mark.parametrize("name", ["solve", "solve_implicit", "sinkhorn_implicit", "sinkhorn_divergence"])
def test_vmap_without_derivatives_gives_the_batchs_values(device, name):
    call, (first, *rest) = CASES[name].call(device), CASES[name].inputs(device)
    rest = [x[0] if x.dim() == 3 else x for x in rest]
    found, expected = (
        tree_leaves(each) for each in (func.vmap(lambda x: call(x, *rest))(first), call(first, *rest))
    )
    torch.testing.assert_close(found[:4], expected[:4])
