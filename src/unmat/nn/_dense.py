"""One way to read and replace both kinds of dense layer: ``nn.Linear`` and Transformers' ``Conv1D``."""

import sys
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from .._runtime.torch_compat import members_of


def conv1d_types() -> tuple[type[nn.Module], ...]:
    """Return ``Conv1D`` if Transformers is loaded. No such layer exists before that."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return (utilities.Conv1D,) if utilities else ()


def is_dense(module: object) -> bool:
    """Say whether it is an ``nn.Linear`` or Transformers' ``Conv1D``."""
    return isinstance(module, (nn.Linear, *conv1d_types()))


def is_transposed(layer: nn.Module) -> bool:
    """Say whether a dense layer keeps its weight as [in, out]."""
    return isinstance(layer, conv1d_types())


def weight_of(layer: nn.Module) -> Tensor:
    """Return a dense layer's weight as [out, in]."""
    weight = layer.weight
    assert isinstance(weight, Tensor)
    return weight.T if is_transposed(layer) else weight


def features_of(layer: nn.Module) -> tuple[int, int]:
    """Return a dense layer's inputs and outputs, without reading a weight that may be lazy or packed."""
    if isinstance(layer, nn.Linear):
        return layer.in_features, layer.out_features
    outputs, inputs = weight_of(layer).shape
    return inputs, outputs


def linear_with(layer: nn.Module, weight: nn.Parameter, transposed: bool = False) -> nn.Module:
    """Return a dense layer with this weight, and with another layer's bias and mode."""
    with torch.device("meta"):
        dense = conv1d_types()[0](*weight.shape[::-1]) if transposed else nn.Linear(*weight.shape[::-1])
    dense.weight, dense.bias = weight, layer.bias
    return dense.train(layer.training)


def is_pretrained(module: nn.Module) -> bool:
    """Say whether it is a Transformers model."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def check_model(model: nn.Module) -> None:
    """Require a module."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")


def replace(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    """Put each layer at its name."""
    for name, layer in layers.items():
        parent, _, child = name.rpartition(".")
        members_of(model.get_submodule(parent)).children[child] = layer
