"""What sketch offers the packages above it, beside its public names."""

from ._modules import _Sketch as Sketch

__all__ = ["Sketch"]
