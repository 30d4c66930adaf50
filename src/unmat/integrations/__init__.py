"""unmat inside other libraries."""

from . import transformers

__all__ = ["transformers"]
