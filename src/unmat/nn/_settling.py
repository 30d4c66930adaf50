"""Brings what surrounds a model's layers up to date, after some were converted, loaded or made dense."""

import contextlib
import importlib
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from . import _dense, _dispatched
from ._description import converted_modules
from ._embedding import LatticeEmbedding
from ._quantized import LatticeLinear
from ._siblings import GROUPS, Siblings, layers_at


def _can_share(layers: tuple[Any, ...]) -> bool:
    is_coded = all(
        isinstance(layer, LatticeLinear) and not _dispatched.is_offloaded(layer) for layer in layers
    )
    return is_coded and len(set(layers)) == len(layers)


def _link_siblings(model: nn.Module) -> None:
    """Find the groups of one Transformers model, but for those of any that it holds."""
    for hook in getattr(vars(model).pop("_siblings", None), "hooks", ()):
        hook.remove()
    inner = {
        part
        for child in model.modules()
        if child is not model and _dense.is_pretrained(child)
        for part in child.modules()
    }
    places = [
        (tuple(name.split(".")), names)
        for name, parent in model.named_modules()
        if name and parent not in inner and type(parent).__module__.startswith("transformers.")
        for names in GROUPS
        if _can_share(layers_at(parent, (), names))
        and not (len(names) == 3 and re.search("cross|encoder_attn", name))
    ]
    if places:
        vars(model)["_siblings"] = Siblings(model, places)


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
    _dense.replace(model, replacements or {})
    for part in filter(_dense.is_pretrained, model.modules()):
        _link_siblings(part)
        drop_coded_ties(part)
        with contextlib.suppress(ImportError):  # Under an older Transformers, save_pretrained then refuses.
            importlib.import_module("unmat.nn._quantizer").enlist(part, bool(converted_modules(part)))
