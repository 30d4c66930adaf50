"""How ``vectors.cuh`` reads keys or values."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._runtime import Fields
from .._codec import Codec


class Vectors(NamedTuple):
    """What its code depends on."""

    dtype: torch.dtype
    dimensions: int
    piece: int  # elements to a load

    @staticmethod
    def of(*tensors: Tensor) -> "Vectors":
        """Read 16 bytes at once if every vector allows it."""
        dtype, dimensions = tensors[0].dtype, tensors[0].shape[3]
        piece, offsets = 16 // dtype.itemsize, dimensions
        for tensor in tensors:
            batch, head, token, column = tensor.stride()
            offsets |= batch | head | token | (column != 1) | tensor.data_ptr() // dtype.itemsize
        return Vectors(dtype, dimensions, 1 if offsets % piece else piece)

    @staticmethod
    def sample(codec: Codec, dtype: torch.dtype) -> "Vectors":
        """Return a variant for the registry."""
        dimensions = codec.subvectors * codec.size
        return Vectors(dtype, dimensions, 1 if dimensions % 16 else 16 // dtype.itemsize)

    def defines(self) -> dict[str, Any]:
        """Return its macros."""
        return dict(ELEMENT=self.dtype, DIMENSIONS=self.dimensions, PIECE_SIZE=self.piece)


@functools.cache
def _field_names(member: str) -> list[str]:
    return [
        f"{member}_{name}"
        for name in ("vectors", "batch_stride", "head_stride", "token_stride", "column_stride")
    ]


def vectors_fields(member: str, vectors: Tensor) -> Fields:
    """Return the ``VectorsArgs`` of [B, Hkv, N, D]."""
    return dict(zip(_field_names(member), (vectors.data_ptr(), *vectors.stride()), strict=True))
