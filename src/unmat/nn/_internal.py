"""What nn offers the packages above it, beside its public names. It needs Transformers."""

from ._quantizer import LatticeConfig

__all__ = ["LatticeConfig"]
