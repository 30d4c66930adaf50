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
from ._sketched import SKLinear


@functools.cache
def _disguise(kind: type[nn.Module], is_transposed: bool) -> type[Any]:
    return type(kind.__name__, (kind, Conv1D if is_transposed else nn.Linear), {})


def _make_frozen_and_dense(model: nn.Module, wanted: set[nn.Module]) -> None:
    """Any that is tied to one of them goes with it."""
    converted = converted_modules(model)
    tables = {getattr(module, "table", module) for module in converted.values() if module in wanted}
    if chosen := {name: one for name, one in converted.items() if getattr(one, "table", one) in tables}:
        make_dense(model, chosen)
        for name, module in chosen.items():
            for weight in module._replaced:
                model.get_parameter(f"{name}.{weight}").requires_grad_(False)


@wrapt.patch_function_wrapper(BaseTuner, "inject_adapter")
def _inject_adapter(
    inject: Callable[..., Any], tuner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    given = dict(zip(("model", "adapter_name"), args, strict=False)) | kwargs
    model, config = given["model"], tuner.peft_config[given["adapter_name"]]
    in_full = tuple(getattr(config, "modules_to_save", None) or ())
    copied = {
        part for name, module in model.named_modules() if name.endswith(in_full) for part in module.modules()
    }
    # PEFT trains copies of these, and codes have nothing to train.
    _make_frozen_and_dense(model, {part for part in copied if not isinstance(part, SKLinear)})
    layers = converted_modules(model).values()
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
    _make_frozen_and_dense(model, adapted)
    return merge(*args, **kwargs)


for _method in ("merge_adapter", "merge_and_unload"):
    wrapt.wrap_function_wrapper(BaseTuner, _method, _merge)
