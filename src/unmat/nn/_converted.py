"""What the layers that replace a dense one have in common."""

import abc
from typing import Any, Self

import torch
from torch import Tensor, nn

from .._core.checks import check_float_dtype, check_floats, checked_count
from .._runtime import Backend, check_backend
from . import _dense, _pretrained, _tripwires

_MAX_SIZE = 2**31 - 1


def checked_size(name: str, size: int) -> int:
    """Return one of a layer's sizes."""
    return checked_count(name, size, "an integer from 1 to 2^31 - 1", 1, _MAX_SIZE)


def checked_weight(linear: nn.Module) -> Tensor:
    """Return the weight [out, in] of a layer that a user wants converted."""
    if not _dense.is_dense(linear):
        raise TypeError(f"linear must be an nn.Linear or a Conv1D; got {type(linear).__name__}.")
    weight = _dense.weight_of(linear)
    check_floats("linear.weight", weight)
    if weight.is_meta or not weight.numel():
        raise ValueError("linear.weight holds no values to fit: it is empty, or on the meta device.")
    return weight


class Converted(nn.Module, abc.ABC):
    """A module that stands in for a dense one, and does not store its weights."""

    _replaced: tuple[str, ...] = ("weight",)  # the names of those

    @abc.abstractmethod
    def _dense(self, weights: dict[int, nn.Parameter]) -> nn.Module:
        """Return the dense module. ``weights`` keeps those that are tied, by their table's ``id``."""

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _pretrained.refuse_if_unprepared()
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in self._replaced:
            if _tripwires.is_tripwire(state_dict.get(prefix + name)):
                del state_dict[prefix + name]
        super()._load_from_state_dict(state_dict, prefix, *rest)


class ConvertedLinear(Converted):
    """A layer y = x Wᵀ + b that does not store W."""

    bias: nn.Parameter | None

    def __init__(
        self, in_features: int, out_features: int, dtype: torch.dtype | None, backend: Backend | None
    ) -> None:
        super().__init__()
        self.in_features = checked_size("in_features", in_features)
        self.out_features = checked_size("out_features", out_features)
        if dtype is not None:
            check_float_dtype("dtype", dtype)
        check_backend(backend)
        self._backend = backend
        self._weight_is_transposed = False  # as in the Conv1D that it replaces

    def _stand_in_for(self, dense: Any, shares_bias: bool = False) -> Self:
        """Take a dense layer's mode, layout and bias: the same parameter in a model, where it may be tied."""
        if shares_bias or (bias := dense.bias) is None:
            self.bias = dense.bias
        else:
            with torch.inference_mode(False):
                values = bias.detach().to(_dense.weight_of(dense).device, copy=True)
                self.bias = nn.Parameter(values, bias.requires_grad)
        self._weight_is_transposed = _dense.is_transposed(dense)
        return self.train(dense.training)

    def _check_features(self, input: Tensor) -> None:
        if isinstance(input, Tensor) and (not input.dim() or input.size(-1) != self.in_features):
            raise ValueError(f"input must be [..., {self.in_features}]; got shape {tuple(input.shape)}.")

    def _weight_shape(self) -> tuple[int, ...]:
        return (self.out_features, self.in_features)[:: -1 if self._weight_is_transposed else 1]

    def _dense(self, weights: dict[int, nn.Parameter]) -> nn.Module:
        assert isinstance(self.weight, Tensor)
        return _dense.linear_with(
            self, nn.Parameter(self.weight.detach().clone()), self._weight_is_transposed
        )
