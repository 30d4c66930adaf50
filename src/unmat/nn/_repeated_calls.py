"""Tells whether a coded layer's call is like its last, so that the launches made ready then still hold.

In a model, Python runs from cold caches, and working them out again takes longer than the product does.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import default_backend, is_unrecorded
from .._runtime.torch_compat import is_any_autocast_on
from ..lattice._internal import Matrix


class LastCall(NamedTuple):
    """Its circumstances and, if the call before was like it too, its products as a function of the input."""

    key: object = None
    products: Callable[..., list[Tensor]] | None = None


def circumstances(x: Tensor, matrices: list[Matrix], seed: int) -> list[object] | None:
    """Return all that a plain call depends on, but for x's address; or None if it is not one."""
    if not (type(x) is Tensor and is_unrecorded(x)) or is_any_autocast_on():
        return None
    if x.layout is not torch.strided or x.is_nested or not x.is_contiguous():
        return None
    key: list[object] = [x.shape, x.dtype, x.device, seed, default_backend()]
    for codes, scales, bias in matrices:
        if type(codes) is not Tensor or not (bias is None or is_unrecorded(bias)):
            return None
        key += codes.data_ptr(), scales.data_ptr(), bias is None or (bias.data_ptr(), bias.dtype, bias.shape)
    return key


def circumstances_of_experts(x: Tensor, chosen: Tensor, stack: Matrix, seed: int) -> list[object] | None:
    """Likewise, but for the address of ``chosen`` too."""
    key = circumstances(x, [stack], seed)
    if key is None or type(chosen) is not Tensor or chosen.dtype is not torch.int64:
        return None
    return [*key, chosen.shape, chosen.device] if chosen.is_contiguous() and not chosen.is_neg() else None
