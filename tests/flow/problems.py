"""Kinds of costs and of weights that break transport solvers."""

import math

import torch

from .oracle import weights


def _squares(x, y):
    return (x[:, None].double() - y.double()).square().sum(2)


def _forbidding(value, share):
    return lambda n, m: torch.rand(n, m).double().masked_fill(torch.rand(n, m) < share, value)


COSTS = {
    "uniform": lambda n, m: torch.rand(n, m),
    "signed": lambda n, m: torch.randn(n, m).double() + 100 * torch.randn(m),
    "apart": lambda n, m: _squares(torch.rand(n, 2).square(), 0.3 * torch.randn(m, 2) + 1),
    "line": lambda n, m: _squares(torch.rand(n, 1), torch.rand(m, 1)),
    "copies": lambda n, m: _squares(torch.randint(3, (n, 2)), torch.randint(4, (m, 2))),
    "ties": lambda n, m: torch.randint(3, (n, m)),
    "constant": lambda n, m: torch.ones(n, m, dtype=torch.float16),
    "zero": lambda n, m: torch.zeros(n, m, dtype=torch.bool),
    "forbidden": _forbidding(math.inf, 0.3),
    "mostly forbidden": _forbidding(math.inf, 0.85),
}
WEIGHTS = {
    "default": lambda size: None,
    "equal": lambda size: torch.full((size,), 1 / size),
    "random": weights,
    "padded": lambda size: (kept := weights(size) * (torch.arange(size) % 3 != 1)) / kept.sum(),
    "thirty orders": lambda size: (
        (powers := torch.logspace(-30, 0, size, dtype=torch.float64)) / powers.sum()
    ),
}
