"""Kinds of cost matrix, each of which has slowed or broken some solver."""

import torch


def _distances(q, k):
    return torch.cdist(q.double(), k.double()).square()


def _with(cost, share, value):
    return cost.masked_fill(torch.rand(cost.shape) < share, value)


def _copies(count, kinds):
    return torch.randn(kinds, 4)[torch.randint(kinds, (count,))]


def _outer(n, m):
    return torch.arange(n)[:, None] * torch.arange(m)


KINDS = {
    "uniform": lambda n, m: torch.rand(n, m),
    "signed": lambda n, m: torch.randn(n, m, dtype=torch.float64),
    "points-64d": lambda n, m: _distances(torch.randn(n, 64), torch.randn(m, 64)).float(),
    "points-2d": lambda n, m: _distances(torch.randn(n, 2), torch.randn(m, 2)),
    "clouds-apart": lambda n, m: _distances(0.3 * torch.randn(n, 2) + 3, torch.randn(m, 2)),
    "machol-wien": _outer,
    "zero-one-two": lambda n, m: torch.randint(3, (n, m)),
    "all-equal": lambda n, m: torch.full((n, m), 0.1),
    "half-ties": lambda n, m: (1 + torch.rand(n, m) / 16).half(),
    "copied-rows": lambda n, m: _distances(_copies(n, 3), torch.randn(m, 4)),
    "copied-columns": lambda n, m: _distances(torch.randn(n, 4), _copies(m, 3)),
    "copied-both": lambda n, m: _distances(_copies(n, 4), _copies(m, 3)),
    "rank-one-sum": lambda n, m: torch.rand(n, 1).double() + torch.rand(1, m),
    "tiny": lambda n, m: torch.rand(n, m) * 1e-10,
    "near-underflow": lambda n, m: torch.rand(n, m, dtype=torch.float64) * 1e-290,
    "near-overflow": lambda n, m: torch.rand(n, m, dtype=torch.float64) * 1e305,
    "large-offset": lambda n, m: torch.rand(n, m, dtype=torch.float64) + 1e9,
    "sentinels": lambda n, m: _with(torch.rand(n, m, dtype=torch.float64) * 1e-10, 0.6, 1e6),
    "mostly-sentinels": lambda n, m: _with(torch.rand(n, m) * 1e-10, 0.97, 1e6).fill_diagonal_(1e-10),
    "float32-max": lambda n, m: _with(torch.rand(n, m), 0.8, torch.finfo(torch.float32).max),
    "float64-max": lambda n, m: _with(torch.rand(n, m).double(), 0.8, 1.797e308).fill_diagonal_(1),
    "all-scales": lambda n, m: 10 ** (60 * torch.rand(n, m, dtype=torch.float64) - 30),
    "forbidden": lambda n, m: _with(torch.rand(n, m), 0.5, torch.inf),
    "mostly-forbidden": lambda n, m: _with(torch.rand(n, m), 0.95, torch.inf),
    "triangular": lambda n, m: torch.rand(n, m).masked_fill(torch.ones(n, m).tril(-1).bool(), torch.inf),
}
