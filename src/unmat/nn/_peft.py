"""Lets PEFT adapt our layers. It is imported when PEFT is, which has no registry for them.

PEFT finds its targets by their class. Ours cannot derive from ``nn.Linear``, since other code takes that to
mean a weight that can be changed. So they do only while PEFT puts its adapters in.
"""

import functools
from collections.abc import Callable
from typing import Any

import wrapt
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from ._converted import ConvertedLinear
from ._dequantize_model import make_dense
from ._description import converted_modules


@functools.cache
def _disguise(kind: type[nn.Module], is_transposed: bool) -> type[Any]:
    return type(kind.__name__, (kind, Conv1D if is_transposed else nn.Linear), {})


@wrapt.patch_function_wrapper(BaseTuner, "inject_adapter")
def _inject_adapter(
    inject: Callable[..., Any], tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    layers = converted_modules(args[0] if args else kwargs["model"]).values()
    kinds = {layer: type(layer) for layer in layers if isinstance(layer, ConvertedLinear)}
    try:
        for layer, kind in kinds.items():
            layer.__class__ = _disguise(kind, layer._weight_is_transposed)
        return inject(*args, **kwargs)
    finally:
        for layer, kind in kinds.items():
            layer.__class__ = kind


def _merge(merge: Callable[..., Any], tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make the adapted layers dense first. Coded again, a small update would be rounded away."""
    model = tuner.model
    adapted = {part.get_base_layer() for part in model.modules() if isinstance(part, BaseTunerLayer)}
    if chosen := {name: module for name, module in converted_modules(model).items() if module in adapted}:
        make_dense(model, chosen)
        for name in chosen:
            model.get_submodule(name).weight.requires_grad_(False)
    return merge(*args, **kwargs)


for _method in ("merge_adapter", "merge_and_unload"):
    wrapt.wrap_function_wrapper(BaseTuner, _method, _merge)
