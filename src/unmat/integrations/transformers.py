"""unmat inside Hugging Face Transformers, which is imported only when a name here needs it."""

from typing import TYPE_CHECKING

from ._decoding import sparse_cache
from ._detection import use_matcher
from ._fresh_caches import use_sparse_cache

if TYPE_CHECKING:
    from ..nn._internal import LatticeConfig

__all__ = ["LatticeConfig", "sparse_cache", "use_matcher", "use_sparse_cache"]


def __getattr__(name: str) -> type:
    if name != "LatticeConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ..nn._internal import LatticeConfig

    return LatticeConfig
