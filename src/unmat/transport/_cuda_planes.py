"""Points as the Triton kernels read them, and the shapes that those kernels are launched in."""

import contextlib
import functools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import launch
from ._points import Points
from ._problem import ROWS

PAD = 256  # as in kernels/flash.py
TABLE_FILE = Path(__file__).with_name("launch_shapes.json")

ONE_STEP_DEPTHS = (16, 32, 64, 128)  # Deeper points, and float64 ones, are read in steps.
DEEP_STEP, DOUBLE_STEP = 64, 16

# The typical error of a product, over the root mean squares of the two sets' lengths
_HALF_ROUNDING, _FLOAT_ROUNDING = 2.0**-12, 2.0**-22


class Shape(NamedTuple):
    """A pass's tile, and how it is run."""

    rows: int
    cols: int
    warps: int
    stages: int
    programs: int  # for each multiprocessor, which lines are cut into pieces to reach


class Kind(NamedTuple):
    """What a kernel's code depends on in the points."""

    format: str  # "half", "split" (two float16 planes) or "double"
    step: int
    one_step: bool

    @staticmethod
    def of(points: Points) -> "Kind":
        """Choose the least that holds ``points`` exactly, or to float32's precision."""
        if points.vectors.dtype == torch.float64:
            return Kind("double", DOUBLE_STEP, False)
        step = next((step for step in ONE_STEP_DEPTHS if step >= points.vectors.shape[2]), None)
        return Kind("half" if points.short else "split", step or DEEP_STEP, step is not None)

    def constants(self) -> dict[str, Any]:
        """Return the kernels' arguments for it."""
        return {"SPLIT": self.format == "split", "ONE_STEP": self.one_step, "STEP": self.step}


# Fits the 99 KiB of shared memory that the smallest supported cards have, for every kind.
SMALL_SHAPE = Shape(64, 32, 4, 2, 4)


@functools.cache
def _table() -> dict[tuple[Kind, bool], list[tuple[int, Shape]]]:
    table: dict[tuple[Kind, bool], list[tuple[int, Shape]]] = {}
    for row in json.loads(TABLE_FILE.read_text("utf-8"))["shapes"]:
        table.setdefault((Kind(*row["kind"]), row["quadratic"]), []).append(
            (row["lines"], Shape(*row["shape"]))
        )
    return table


def fits(kind: Kind, shape: Shape, limits: launch.Limits) -> bool:
    """Whether the shape's tiles fit in the card's shared memory."""
    cell = kind.step * {"half": 2, "split": 4, "double": 8}[kind.format]
    needed = cell * (shape.rows * (1 if kind.one_step else shape.stages) + shape.cols * shape.stages)
    return needed + 4096 <= limits.shared_bytes


def shape_for(kind: Kind, quadratic: bool, costs: int, limits: launch.Limits) -> Shape:
    """Return the shape that was tuned for the nearest count of costs."""
    tuned = _table()[kind, quadratic]
    shape = min(tuned, key=lambda entry: abs(math.log(entry[0] ** 2 / costs)))[1]
    return shape if fits(kind, shape, limits) else SMALL_SHAPE


def pieces_for(bundles: int, length: int, shape: Shape, limits: launch.Limits) -> int:
    """Return how many pieces to cut a line into, so that ``bundles`` of lines fill the GPU. None is empty."""
    tiles = -(-length // shape.cols)
    wanted = max(1, min(shape.programs * limits.multiprocessors // bundles, tiles // 2, 128))
    return -(-tiles // -(-tiles // wanted))


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device. Its interpreter takes CPU tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Planes:
    """``points`` [B, padded lines, planes × depth], scaled by a power of two to suit float16."""

    def __init__(self, points: Points) -> None:
        self.kind = kind = Kind.of(points)
        batch, lines, depth = points.vectors.shape
        self.counts = n, m = points.n, lines - points.n
        self.padded = n + -n % PAD, m + -m % PAD
        self.steps = max(1, -(-depth // kind.step))
        vectors = points.vectors
        self.scale = vectors.new_ones(batch, 1, 1)
        if kind.format != "double" and depth:
            # With the largest entry near 2**14, even the low planes of small ones stay clear of underflow.
            largest = torch.linalg.vector_norm(vectors, math.inf, dim=(1, 2), keepdim=True).clamp_(
                min=2.0**-100
            )
            self.scale = largest / torch.frexp(largest).mantissa * 2.0**-14
            vectors = vectors / self.scale
        self.points = vectors.new_zeros(
            (batch, sum(self.padded), 2 if kind.format == "split" else 1, self.steps * kind.step),
            dtype=torch.float64 if kind.format == "double" else torch.float16,
        )
        for side, own in enumerate(points.split(vectors)):
            planes = self.points[:, self.start(side) : self.start(side) + own.shape[1], :, :depth]
            planes[:, :, 0] = own
            if kind.format == "split":
                torch.sub(own, planes[:, :, 0], out=planes[:, :, 1])
        unit = self.scale[:, 0].double()
        self.norms = torch.linalg.vector_norm(vectors, dim=2) * unit
        self.offsets = points.offsets(self.norms)
        self.factors = points.factor * unit[:, 0].square()  # of the planes' products
        self._factor, self._depth = abs(points.factor), max(depth, 1)

    def start(self, side: int) -> int:
        """Return where a side's lines begin."""
        return 0 if side == ROWS else self.padded[ROWS]

    def sizes(self, side: int) -> tuple[int, ...]:
        """Return the kernels' ``own_at``, ``other_at``, ``padded``, ``lines`` and ``length``."""
        starts = (self.start(side), self.start(1 - side), sum(self.padded))
        return *(at // PAD for at in starts), self.counts[side], self.counts[1 - side]

    def scales(self, a: Tensor | None, b: Tensor | None) -> Tensor:
        """Return [B, 3]: a product's factor, and a cost's typical error from one plane and from all."""
        squares = self.norms.square()
        if a is None or b is None:
            size = squares.mean(1)
        else:
            weights = torch.cat([a, b], 1)
            size = (squares * weights).sum(1) / weights.sum(1)
        size *= self._factor
        # The roundings of a product's terms mostly cancel.
        return torch.stack(
            [self.factors, size * (_HALF_ROUNDING / self._depth**0.5), size * _FLOAT_ROUNDING], 1
        )
