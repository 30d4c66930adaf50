"""Checks the options and binds the launches once for each kind of call on a GPU's stored costs.

A training loop makes one kind again and again, and Python would take longer than a small batch does.
"""

import functools
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._runtime import (
    FLOAT_TYPES,
    INTERCEPTOR,
    PLAIN_TENSORS,
    choose_implementation,
    is_unrecorded,
    is_watched,
    per_shape,
)
from ._arguments import checked_settings
from ._backend import backend_for
from ._problem import Problem, Settings

_SCALARS = frozenset((bool, int, float, str, NoneType))


class Prepared:
    """The launches for costs with the layout of ``like``."""

    def __init__(self, kernels: Any, settings: Settings, like: Problem, device: torch.device) -> None:
        shape, strides, dtype = like.first.shape, like.first.stride(), like.first.dtype
        self.settings, self._kernels, self._sizes = settings, kernels, (shape, strides, dtype, device)
        self._solve_for = functools.cache(
            lambda aligned: kernels.bind_solve(settings, shape, strides, aligned, dtype, like.dtype, device)
        )

    def solve(self, problem: Problem, start: Tensor | None) -> Tensor:
        """Return the packed solution."""
        return self._solve_for(not problem.first.data_ptr() & 15)(problem, start)

    @functools.cached_property
    def objective_and_plan(self) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
        """Takes the costs and their solution, of balanced Sinkhorn with uniform weights."""
        return self._kernels.bind_objective_and_plan(*self._sizes, self.settings)


@per_shape
def _prepare(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device,
    options: tuple[Any, ...], _kinds: tuple[type, ...],
) -> Prepared | None:  # fmt: skip
    *_, relative_epsilon, _, _, _, backend = options
    if relative_epsilon is not False or dtype not in FLOAT_TYPES or 0 in shape:
        return None
    like = Problem(torch.empty_strided(shape, strides, dtype=dtype, device="meta"), None, None, None)
    _, settings = checked_settings(like, shape[:1], *options)
    return Prepared(backend_for(backend, device), settings, like, device)


def prepared_for(problem: Problem, options: tuple[Any, ...]) -> Prepared | None:
    """Take the ``options`` of ``checked_settings``. Returns None for a call that needs the operator."""
    cost, second, a, b, _ = problem
    if second is not None or is_watched() or INTERCEPTOR.get() is not None:
        return None
    if type(cost) not in PLAIN_TENSORS or cost.is_meta:
        return None
    if choose_implementation(options[-1], device := cost.device) != "cuda":
        return None
    if cost.is_neg() or not (a is None or is_unrecorded(a, b)):
        return None
    kinds = tuple(map(type, options))  # They are part of the key, since True == 1 == 1.0.
    if not _SCALARS.issuperset(kinds):
        return None
    return _prepare(cost.shape, cost.stride(), cost.dtype, device, options, kinds)
