"""Functions of a matrix of vectors, for vectors in a batch of any shape."""

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec

from torch import Tensor

from .._runtime.torch_compat import unsafe_view

_Rest = ParamSpec("_Rest")
_Map = Callable[Concatenate[Tensor, _Rest], Tensor]


def any_batch(function: _Map[_Rest]) -> _Map[_Rest]:
    """Extend a map from [T, n] to fresh [T, m], to one from [..., n] to [..., m]."""

    @functools.wraps(function)
    def call(x: Tensor, /, *rest: _Rest.args, **options: _Rest.kwargs) -> Tensor:
        if x.dim() == 2:
            return function(x, *rest, **options)
        y = function(x.reshape(-1, x.shape[-1]), *rest, **options)
        return unsafe_view(y, (*x.shape[:-1], y.shape[1]))  # Autograd would forbid changing a view in place.

    return call


def as_vectors(x: Tensor) -> tuple[Tensor, int]:
    """Return [..., n] as kernels read it, each vector in one run, and the stride between them."""
    strides = x.stride()
    return (x, strides[0]) if len(strides) == 2 and strides[1] == 1 else (x.contiguous(), x.shape[-1])
