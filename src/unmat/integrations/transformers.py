"""unmat inside Hugging Face Transformers, which is imported only when a function here is called."""

from ._detection import use_matcher

__all__ = ["use_matcher"]
