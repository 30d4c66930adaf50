"""Stand-ins for a model's methods, which are pickled and copied with it."""

import inspect
from collections.abc import Callable
from typing import Any

from ._cache import SparseCache


class Preparing:
    """Stands in for ``prepare_inputs_for_generation``."""

    def __init__(self, prepare: Callable[..., Any]) -> None:
        self._prepare = prepare

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._prepare)  # generate reads it.

    @classmethod
    def wrap(cls, model: Any, *arguments: Any) -> None:
        """Put one around the model's method, unless there is one already."""
        name = "prepare_inputs_for_generation"
        name = f"base_model_{name}" if hasattr(model, f"base_model_{name}") else name  # where PEFT keeps it
        method = getattr(model, name, None)
        while isinstance(method, Preparing) and not isinstance(method, cls):
            method = method._prepare
        if method is not None and not isinstance(method, cls):
            setattr(model, name, cls(getattr(model, name), *arguments))


def cache_among(options: dict[str, Any]) -> SparseCache | None:
    """Find it, by whichever name this release of Transformers passes it."""
    return next((value for value in options.values() if isinstance(value, SparseCache)), None)
