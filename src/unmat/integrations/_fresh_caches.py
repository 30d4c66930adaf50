"""``use_sparse_cache``."""

import inspect
from collections.abc import Callable
from typing import Any

from ._decoding import sparse_cache

_NAMES = "cache", "past_key_values"


class _WithFreshCache:
    """Stands in for ``generate``."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model, self.generate, self.options = model, model.generate, options

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        from transformers import GenerationMixin

        if options.get("use_cache") is not False and all(options.get(name) is None for name in _NAMES):
            known = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
            options = {name: value for name, value in options.items() if name not in _NAMES}
            options[next(name for name in _NAMES if name in known)] = sparse_cache(self.model, **self.options)
        return self.generate(*arguments, **options)


def use_sparse_cache(model: Any, **options: Any) -> Callable[[], None]:
    """Give each call of ``model.generate`` that brings no cache a new ``sparse_cache(model, **options)``.

    It is for callers that generate several times, such as a ``pipeline`` over several prompts.
    Calling it again replaces the options. Returns a function that undoes it.
    """

    def undo() -> None:
        if isinstance(model.generate, _WithFreshCache):
            model.generate = model.generate.generate

    sparse_cache(model, **options)  # which refuses now what would be refused later
    undo()
    model.generate = _WithFreshCache(model, options)
    return undo
