"""``dequantize_model``."""

from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import nn

from . import _dense, _dispatched
from ._converted import Converted
from ._description import converted_modules
from ._settling import settle
from ._sketched import SKLinear

_Model = TypeVar("_Model", bound=nn.Module)


def make_dense(model: nn.Module, converted: Mapping[str, Converted]) -> None:
    """Replace these modules of it. The model changes only once all are decoded."""
    weights: dict[int, nn.Parameter] = {}
    dense: dict[nn.Module, nn.Module] = {}
    with torch.inference_mode(False), torch.no_grad():
        for module in dict.fromkeys(converted.values()):
            with _dispatched.with_weights(module):
                dense[module] = module._dense(weights)
            _dispatched.take_over_hook(module, dense[module])
    settle(model, {name: dense[module] for name, module in converted.items()})


def dequantize_model(model: _Model) -> _Model:
    """Turn each quantised layer back into a dense, trainable one, in place, and return the model.

    The weights are those that the codes stand for, not the originals. Tied ones are tied again, and sketched
    layers stay as they are.

    >>> from unmat.nn import LatticeLinear
    >>> model = torch.nn.Sequential(LatticeLinear.from_linear(torch.nn.Linear(64, 8)))
    >>> dequantize_model(model)[0]
    Linear(in_features=64, out_features=8, bias=True)
    """
    _dense.check_model(model)
    if isinstance(model, Converted):
        raise ValueError(
            "model is itself one layer, so it cannot be replaced in place. Read its weight instead."
        )
    coded = {
        name: module for name, module in converted_modules(model).items() if not isinstance(module, SKLinear)
    }
    make_dense(model, coded)
    return model
