"""Lets the layers of a Transformers model that read one input share a rotation and a launch.

The model calls them one by one, so the first makes all their products, and the others collect theirs. That is
only done within the model's own forward pass, where nothing changes the input between the calls.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.torch_compat import has_hooks

# In the order of their calls
GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)


class Pass:
    """Knows whether a model's forward pass is under way, and holds the products that wait to be collected."""

    def __init__(self, model: nn.Module) -> None:
        self.is_open = False
        self.waiting: dict[str, tuple[Tensor, Tensor]] = {}
        self.hooks = (
            model.register_forward_pre_hook(self.open),
            model.register_forward_hook(self.close, always_call=True),
        )

    def open(self, *_: object) -> None:
        self.is_open = True

    def close(self, *_: object) -> None:
        self.is_open, self.waiting = False, {}


class Turn:
    """A layer's part in a group. Only the first has followers."""

    def __init__(self, within: Pass, name: str, followers: tuple[Any, ...] = ()) -> None:
        self.within, self.name, self.followers = within, name, followers

    def can_lead(self, layer: Any) -> bool:
        """Hooks might change the input or the weights, and shared products have no derivative."""
        if not (self.followers and self.within.is_open) or torch.is_grad_enabled() or has_hooks(layer):
            return False
        return all(other._seeds == layer._seeds and not has_hooks(other) for other in self.followers)

    def hand_on(self, x: Tensor, products: list[Tensor]) -> Tensor:
        """Keep the followers', and return the first."""
        for other, y in zip(self.followers, products[1:], strict=True):
            self.within.waiting[other._turn.name] = x, y
        return products[0]

    def waiting_product(self, x: Tensor) -> Tensor | None:
        """Return the layer's product, if it was made for this input."""
        found = None if self.followers else self.within.waiting.pop(self.name, None)
        return found[1] if found is not None and found[0] is x else None
