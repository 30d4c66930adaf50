"""Brings what surrounds a model's layers up to date, after some were converted, loaded or made dense."""

import importlib
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from . import _dense, _dispatched
from ._description import converted_modules
from ._embedding import LatticeEmbedding
from ._quantized import LatticeLinear
from ._siblings import GROUPS, Pass, Turn


def _can_share(layers: list[Any]) -> bool:
    if not all(isinstance(layer, LatticeLinear) and not _dispatched.is_offloaded(layer) for layer in layers):
        return False
    kinds = {(layer.in_features, layer.bits, layer._backend) for layer in layers}
    return len(kinds) == 1 and len(set(layers)) == len(layers)


def _unlink_siblings(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, LatticeLinear) and (turn := vars(layer).pop("_turn", None)):
            for hook in turn.within.hooks:
                hook.remove()


def _link_siblings(model: nn.Module) -> None:
    passes: dict[nn.Module, Pass] = {}
    homes = {
        inner: part for part in model.modules() if _dense.is_pretrained(part) for inner in part.modules()
    }
    for name, parent in model.named_modules():
        home: Any = homes.get(parent)
        for names in (
            GROUPS if home is not None and type(parent).__module__.startswith("transformers.") else ()
        ):
            children = [getattr(parent, child, None) for child in names]
            layers: list[Any] = [
                getattr(child, "base_layer", child) for child in children
            ]  # inside any adapter
            may_cross = len(names) == 3 and re.search("cross|encoder_attn", name)
            if _can_share(layers) and not may_cross:
                within = passes[home] = passes.get(home) or Pass(home)
                for child, layer in zip(names, layers, strict=True):
                    layer._turn = Turn(
                        within, f"{name}.{child}", tuple(layers[1:]) if layer is layers[0] else ()
                    )


def drop_coded_ties(part: Any) -> None:
    """Keep Transformers from tying parameters that are now an embedding's codes."""
    if "_dense_ties" in vars(part) or any(isinstance(module, LatticeEmbedding) for module in part.modules()):
        patterns, expanded = vars(part).setdefault(
            "_dense_ties", (part._tied_weights_keys, part.all_tied_weights_keys)
        )
        names = [name for name, _ in part.named_parameters(remove_duplicate=False)]
        part.all_tied_weights_keys = {
            target: source for target, source in expanded.items() if target in names
        }
        part._tied_weights_keys = {
            target: source
            for target, source in (patterns or {}).items()
            if any(re.match(target, name) for name in names)
        }


def settle(model: nn.Module, replacements: Mapping[str, nn.Module] | None = None) -> None:
    """Put in any new modules, link those that share an input, and teach Transformers' models to save them."""
    _unlink_siblings(model)
    _dense.replace(model, replacements or {})
    _link_siblings(model)
    for part in filter(_dense.is_pretrained, model.modules()):
        drop_coded_ties(part)
        importlib.import_module("unmat.nn._quantizer").enlist(part, bool(converted_modules(part)))
