"""A Transformers cache that keeps a ``PQIndex`` of each layer's keys."""

import copy
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.cache_utils import Cache

from .._runtime import is_capturing
from .._runtime.torch_compat import tree_leaves
from ._cache_layer import Options, SparseLayer

IMPLEMENTATIONS = {"sdpa": "unmat_sdpa", "eager": "unmat_eager"}


def refusal(model_name: str, feature: str) -> ValueError:
    """Return the error for a model that ``sparse_cache`` cannot serve."""
    return ValueError(f"sparse_cache needs plain causal attention, as Llama has. {model_name} has {feature}.")


class Step:
    """What ``update`` returns for both keys and values, since the attention function is not handed the cache.

    Nothing is stored until that function, which has the mask, takes the step. Any other use is refused.
    """

    def __init__(self, cache: "SparseCache", layer_idx: int, keys: Tensor, values: Tensor) -> None:
        self._cache, self._parts, self._is_taken = cache, (layer_idx, keys, values), False

    def take(self) -> tuple["SparseCache", int, Tensor, Tensor]:
        """Return the cache, the layer's number, and the new keys and values."""
        if self._is_taken:
            raise refusal(self._cache.model_name, "layers that attend to the same keys twice")
        self._is_taken = True
        return self._cache, *self._parts

    def _refuse(self, *_: object) -> NoReturn:
        raise refusal(
            self._cache.model_name, "attention code of its own that works on the cached keys or values"
        )

    __getitem__ = __add__ = __radd__ = __mul__ = __rmul__ = __truediv__ = __rmatmul__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        self._refuse()

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, arguments: Any = (), options: Any = None
    ) -> NoReturn:
        step: Step = next(part for part in tree_leaves((arguments, options)) if isinstance(part, cls))
        step._refuse()


class SparseCache(Cache):  # type: ignore[misc]
    """What ``sparse_cache`` returns."""

    model_name = "The model"
    is_false_when_empty = False
    # The one, if any, that this step has found the index to fit.
    followed_masks: tuple[Tensor | None, ...] = ()

    def __init__(self, config: Any, options: Options, model_name: str) -> None:
        super().__init__(layers=[SparseLayer(options) for _ in range(config.num_hidden_layers)])
        self._config, self._static, self.model_name = config, options.static, model_name
        self._tokens_until_upkeep = 0

    def __bool__(self) -> bool:
        return not self.is_false_when_empty or int(self.layers[0].length) > 0

    def __copy__(self) -> Self:
        return copy.deepcopy(self, {id(self._config): self._config})  # Steps change the layers in place.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Step, Step]:
        if self._config._attn_implementation not in IMPLEMENTATIONS.values():
            raise ValueError(
                f"The model's attention implementation has become {self._config._attn_implementation!r}, "
                "which cannot use this cache. Call sparse_cache again."
            )
        if layer_idx >= len(self.layers):
            raise refusal(self.model_name, "more attention layers than num_hidden_layers")
        if key_states.dim() != 4 or value_states.shape != key_states.shape:
            raise refusal(self.model_name, "keys and values of different shapes")
        step = Step(self, layer_idx, key_states, value_states)
        return step, step

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        # For a static cache, generate builds each step's mask before the compiled step and outside it.
        if self._static and not is_compiling() and not is_capturing(self._device()):
            self._tokens_until_upkeep -= query_length
            if self._tokens_until_upkeep < 0 or query_length > 1:
                self.upkeep(query_length)
        return super().get_mask_sizes(query_length, layer_idx)

    def _device(self) -> torch.device:
        return getattr(self.layers[0], "device", torch.device("cpu"))

    def upkeep(self, tokens: int = 1) -> None:
        """Retrain if that is due, and check that ``tokens`` more fit.

        ``generate`` and uncompiled calls do this by themselves. A loop that replays its own graph of a step
        should call it every hundred tokens or so.
        """
        first = self.layers[0]
        length = int(first.length)
        first.check_room(length + tokens)
        for layer in self.layers:
            layer.retrain_if_due(length)
        due = min(first.retraining_length(), first.options.capacity)
        self._tokens_until_upkeep = due - length - tokens if tokens == 1 else 0

    def reset(self) -> None:
        super().reset()
        self._tokens_until_upkeep = 0
