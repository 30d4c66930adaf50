"""A Transformers cache that keeps a ``PQIndex`` of each layer's keys."""

import copy
import math
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer, StaticCache

from .._runtime import is_capturing
from .._runtime.torch_compat import tree_leaves
from ._cache_layer import Options, SparseLayer

IMPLEMENTATIONS = {"sdpa": "unmat_sdpa", "eager": "unmat_eager"}


def refusal(model_name: str, feature: str) -> ValueError:
    """Return the error for a model that ``sparse_cache`` cannot serve."""
    return ValueError(
        f"sparse_cache needs layers of full causal attention, as Llama has. {model_name} has {feature}."
    )


def full_attention_layers(config: Any) -> tuple[int, ...]:
    """Number the layers that attend to every token, as one does whose window is wider than the context."""
    layers = DynamicCache(config=config).layers
    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    context = getattr(config, "max_position_embeddings", None) or math.inf
    # All sliding layers share one mask, so either all are left to Transformers or none is.
    are_wide = all(window is None or window >= context for window in windows)
    kinds = (DynamicLayer, DynamicSlidingWindowLayer) if are_wide else (DynamicLayer,)
    return tuple(number for number, layer in enumerate(layers) if type(layer) in kinds)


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
    # The masks that this step has found the indices to fit, and what each is like.
    verdicts: tuple[tuple[Tensor | None, Any], ...] = ()

    def __init__(self, config: Any, options: Options, model_name: str) -> None:
        self._config, self._static, self.model_name = config, options.static, model_name
        self.sparse_numbers = full_attention_layers(config)
        super().__init__(layers=self._stock_layers(options))
        for number in self.sparse_numbers:
            self.layers[number] = SparseLayer(options)
        self._tokens_until_upkeep = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(
            {"sparse_numbers": tuple(range(len(state["layers"])))} | state
        )  # for the first release

    def _stock_layers(self, options: Options) -> list[Any]:
        config = self._config
        return (
            StaticCache(config, options.capacity) if options.static else DynamicCache(config=config)
        ).layers

    @property
    def sparse_layers(self) -> list[SparseLayer]:
        """Those that have an index. The others are Transformers' own."""
        return [self.layers[number] for number in self.sparse_numbers]

    @property
    def nbytes(self) -> int:
        """The memory that its sparse layers hold on the model's device, their indices included."""
        return sum(
            one.index.nbytes + one.tokens.nbytes for one in self.sparse_layers if one.index is not None
        )

    def __bool__(self) -> bool:
        return not self.is_false_when_empty or int(self.sparse_layers[0].length) > 0

    def __copy__(self) -> Self:
        return copy.deepcopy(self, {id(self._config): self._config})  # Steps change the layers in place.

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *others: Any, **options: Any
    ) -> tuple[Any, Any]:
        if self._config._attn_implementation not in IMPLEMENTATIONS.values():
            raise ValueError(
                f"The model's attention implementation has become {self._config._attn_implementation!r}, "
                "which cannot use this cache. Call sparse_cache again."
            )
        if layer_idx >= len(self.layers):
            raise refusal(self.model_name, "more attention layers than num_hidden_layers")
        if not isinstance(self.layers[layer_idx], SparseLayer):
            return super().update(key_states, value_states, layer_idx, *others, **options)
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
        return getattr(self.layers[self.sparse_numbers[0]], "device", torch.device("cpu"))

    def upkeep(self, tokens: int = 1) -> None:
        """Retrain if that is due, and check that ``tokens`` more fit.

        ``generate`` and uncompiled calls do this by themselves. A loop that replays its own graph of a step
        should call it every hundred tokens or so.
        """
        first = self.sparse_layers[0]
        length = int(first.length)
        first.check_room(length + tokens)
        for layer in self.sparse_layers:
            layer.retrain_if_due(length)
        due = min(first.retraining_length(), first.options.capacity)
        self._tokens_until_upkeep = due - length - tokens if tokens == 1 else 0

    def reset(self) -> None:
        """Forget every token. Transformers' own layers are made anew, since some would keep their length."""
        for number, fresh in enumerate(self._stock_layers(self.sparse_layers[0].options)):
            if number in self.sparse_numbers:
                self.layers[number].reset()
            else:
                self.layers[number] = fresh
        self._tokens_until_upkeep = 0
