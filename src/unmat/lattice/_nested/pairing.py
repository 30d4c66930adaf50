"""How two contiguous batches of vectors pair up when they broadcast, as at most three axes."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

AXES = 3


class Axis(NamedTuple):
    """One of the result's. The strides of the operands count blocks."""

    size: int
    query_stride: int
    codes_stride: int
    result_stride: int


class Pairing(NamedTuple):
    """The result's shape, and its axes with the longest last."""

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]


def _strides(shape: Sequence[int], rank: int, unit: int) -> list[int]:
    padded = (1,) * (rank - len(shape)) + tuple(shape)
    return [0 if size == 1 else unit * math.prod(padded[k + 1 :]) for k, size in enumerate(padded)]


@functools.lru_cache(maxsize=1024)
def pairing_of(queries: tuple[int, ...], codes: tuple[int, ...], blocks: int) -> Pairing:
    """Merge the neighbouring dimensions that broadcast alike. More than ``AXES`` may be left."""
    shape = tuple(torch.broadcast_shapes(queries, codes))
    units = (queries, blocks), (codes, blocks), (shape, 1)
    strides = [_strides(side, len(shape), unit) for side, unit in units]
    axes: list[Axis] = []
    for axis in map(Axis, shape, *strides):
        if axes and all(
            outer == inner * axis.size for outer, inner in zip(axes[-1][1:], axis[1:], strict=True)
        ):
            axes[-1] = axis._replace(size=axis.size * axes[-1].size)
        elif axis.size != 1:
            axes.append(axis)
    return Pairing(shape, tuple(sorted([Axis(1, 0, 0, 0)] * (AXES - len(axes)) + axes)))
