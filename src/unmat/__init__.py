"""PyTorch operators that never build the big matrix."""

import contextlib
import functools
import importlib
from types import ModuleType
from typing import TYPE_CHECKING

import wrapt

if TYPE_CHECKING:
    from . import (
        assignment,
        attention,
        distributed,
        graphs,
        integrations,
        lattice,
        nn,
        sketch,
        sparse,
        tensor_cores,
        transport,
    )

__version__ = "0.1.0"
__all__ = [
    "assignment",
    "attention",
    "distributed",
    "graphs",
    "integrations",
    "lattice",
    "nn",
    "sketch",
    "sparse",
    "tensor_cores",
    "transport",
]


def __getattr__(name: str) -> ModuleType:
    if name in __all__:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _extend(module: str, library: ModuleType) -> None:
    """Teach a library our layers. One that is too old for that must still import."""
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module(f"{__name__}.nn.{module}")


# These run when the library is imported, or now if it has been.
wrapt.register_post_import_hook(functools.partial(_extend, "_quantizer"), "transformers.quantizers")
wrapt.register_post_import_hook(functools.partial(_extend, "_peft"), "peft")
