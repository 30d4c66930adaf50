"""The format's constants as the loops take them."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._format import Rotation, digits_from_zero

Array = NDArray[Any]


@functools.lru_cache(maxsize=64)
def rotation_arrays(rotation: Rotation) -> tuple[Array, Array]:
    """Return the signs and the lengths of the transforms, of which there are none if it only pads."""
    lengths = np.array(rotation.transform_lengths() if rotation.mixes else [], np.int64)
    return rotation.signs(torch.device("cpu")).float().numpy(), lengths


@functools.lru_cache(maxsize=64)
def decoding_arrays(bits: int, blocks: int) -> tuple[Array, Array]:
    """Return each level's codewords in turn, with a byte for each coordinate, and a row's offsets."""
    digits, offsets = digits_from_zero(bits)
    words = digits.numpy().astype(np.uint8).view(np.uint64)[:, 0]
    return np.concatenate([words << np.uint64(level) for level in range(bits)]), np.array(
        offsets * blocks, np.int32
    )
