"""What attention offers the packages above it, beside its public names."""

from ._arguments import checked_codec, checked_tokens
from ._state import LENGTH

__all__ = ["LENGTH", "checked_codec", "checked_tokens"]
