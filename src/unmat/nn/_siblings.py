"""Lets the layers of a Transformers model that read one input share a rotation and a launch.

The model calls them one by one, so the first makes all their products, and the others collect theirs. That is
only done within the model's own forward pass, where nothing changes the input between the calls.

The layers hold no link to each other. A compiled model would check each such link at every step, in Python.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from .._runtime.torch_compat import children_of
from ._converted import Converted

# In the order of their calls
GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)


class _Pass(threading.local):
    """The forward pass that is under way in this thread."""

    def __init__(self) -> None:
        self.groups: dict[nn.Module, tuple[Any, ...]] = {}  # by their first layers
        self.waiting: dict[nn.Module, tuple[Tensor, Tensor]] = {}  # an input, and a layer's product with it


current = _Pass()


def layers_at(model: nn.Module, parent: tuple[str, ...], names: tuple[str, ...]) -> tuple[Any, ...]:
    """Return these children of the module at that path, from inside any adapters."""
    for name in parent:
        model = children_of(model)[name]
    children = [children_of(model).get(name) for name in names]
    return tuple(
        child if isinstance(child, Converted) else getattr(child, "base_layer", child) for child in children
    )


def _begin(model: Any, _: object) -> None:
    if torch.is_grad_enabled():  # Shared products have no derivative.
        return
    siblings = model._siblings
    if is_compiling():  # It must reach each layer by the path that the model takes.
        found = [layers_at(model, *place) for place in siblings.places]
        current.groups, current.waiting = {layers[0]: layers for layers in found}, {}
    else:
        current.groups, current.waiting = siblings.groups, {}


def _end(*_: object) -> None:
    current.groups, current.waiting = {}, {}


class Siblings:
    """A model's groups, and the hooks that make them known for the length of its forward pass."""

    def __init__(self, model: nn.Module, places: Sequence[tuple[tuple[str, ...], tuple[str, ...]]]) -> None:
        self.places = tuple(places)
        self.groups = {layers[0]: layers for layers in (layers_at(model, *place) for place in places)}
        self.hooks = (
            model.register_forward_pre_hook(_begin),
            model.register_forward_hook(_end, always_call=True),
        )
