"""PyTorch operators that never build the big matrix."""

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


# Transformers and PEFT learn of our layers once they are imported, whether before or after this.
wrapt.register_post_import_hook(
    lambda _: importlib.import_module("unmat.nn._quantizer"), "transformers.quantizers"
)
wrapt.register_post_import_hook(lambda _: importlib.import_module("unmat.nn._peft"), "peft")
