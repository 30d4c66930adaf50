"""Points as the Tensor Core kernels read them, and the shapes that the Triton ones are launched in."""

import contextlib
import functools
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.memory import address, allocate
from . import _cuda_tasks as tasks
from ._points import product_factor
from ._problem import ROWS, Problem, Settings

PAD = 256  # as in kernels/flash.py
TABLE_FILE = Path(__file__).with_name("launch_shapes.json")

DEEP_STEP, DOUBLE_STEP = 64, 16

# In the order of the enums in kernels/planes.cu
_METRICS, _FORMATS = ("dot", "sqeuclidean", "cosine"), ("half", "split", "double")
_THREADS = 1024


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
    def of(problem: Problem, metric: str, real: torch.dtype) -> "Kind":
        """Choose the least that holds the points exactly, or to the precision of ``real``."""
        if real == torch.float64:
            return Kind("double", DOUBLE_STEP, False)
        q, k, _, _ = problem
        step = next((step for step in tasks.ONE_STEP_DEPTHS if step >= q.shape[2]), None)
        short = k is not None and q.dtype == k.dtype and q.dtype in (torch.float16, torch.bfloat16)
        return Kind("half" if short and metric != "cosine" else "split", step or DEEP_STEP, step is not None)

    def step_bytes(self) -> int:
        """Count a point's bytes in one step."""
        return self.step * {"half": 2, "split": 4, "double": 8}[self.format]

    @property
    def real(self) -> torch.dtype:
        """The dtype of its products."""
        return torch.float64 if self.format == "double" else torch.float32

    def constants(self) -> dict[str, Any]:
        """Return the kernels' arguments for it."""
        return {"SPLIT": self.format == "split", "ONE_STEP": self.one_step, "STEP": self.step}


# Fits the 99 KiB of shared memory that the smallest supported cards have, for every kind.
_SMALL_SHAPE = Shape(64, 32, 4, 2, 4)


def small_shape(kind: Kind, limits: launch.Limits) -> Shape:
    """Return a shape that compiles for the card, whatever the pass."""
    # From 64 rows on, Triton gives float64 to sm_100's newest product, which has none, and crashes.
    has_few_rows = kind.format == "double" and limits.capability > launch.HOPPER
    return _SMALL_SHAPE._replace(rows=32) if has_few_rows else _SMALL_SHAPE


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
    needed = kind.step_bytes() * (
        shape.rows * (1 if kind.one_step else shape.stages) + shape.cols * shape.stages
    )
    return needed + 4096 <= limits.shared_bytes


def shape_for(kind: Kind, quadratic: bool, costs: int, limits: launch.Limits) -> Shape:
    """Return the shape that was tuned for the nearest count of costs."""
    tuned = _table()[kind, quadratic]
    shape = min(tuned, key=lambda entry: abs(math.log(entry[0] ** 2 / costs)))[1]
    # Later cards stage tiles in other ways, which outgrow their shared or tensor memory at these shapes.
    suits = limits.capability <= launch.HOPPER and fits(kind, shape, limits)
    return shape if suits else small_shape(kind, limits)


def pieces_for(bundles: int, length: int, shape: Shape, limits: launch.Limits) -> int:
    """Return how many pieces to cut a line into, so that ``bundles`` of lines fill the GPU. None is empty."""
    tiles = -(-length // shape.cols)
    wanted = max(1, min(shape.programs * limits.multiprocessors // bundles, tiles // 2, 128))
    return -(-tiles // -(-tiles // wanted))


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device. Its interpreter takes CPU tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


class Planes:
    """``points`` [B, padded lines, planes × depth], scaled by a power of two to suit float16.

    ``in_tiles`` orders them for ``kernels/hopper.cu`` instead.
    """

    def __init__(self, problem: Problem, settings: Settings, kind: Kind, in_tiles: bool = False) -> None:
        q, k, a, b = problem
        assert k is not None
        (batch, n, m), depth, device = problem.shape, q.shape[2], q.device
        if q.dtype != k.dtype or q.dtype not in launch.FLOAT_TYPES:
            q, k = q.double(), k.double()
        q, k = q.contiguous(), k.contiguous()
        self.kind = kind
        self.counts, self.padded = (n, m), (n + -n % PAD, m + -m % PAD)
        self.steps = max(1, -(-depth // kind.step))
        self.batch, self.device = batch, device
        team = max(
            1, min(launch.device_limits(device).multiprocessors // batch, (n + m) // 64, tasks.MAX_TEAM)
        )
        # The scales are a product's factor, and a cost's typical error from one plane and from all.
        self.points, self.offsets, self.scales, _, mailboxes = regions = allocate(
            device,
            batch * sum(self.padded) * self.steps * kind.step_bytes(),
            *(
                8 * batch * (n + m),
                24 * batch,
                24 * batch * (team + 1) * depth,
                8 * batch * tasks.MAILBOX_WORDS,
            ),
        )
        if team > 1:
            mailboxes.clear()
        fields = (
            *map(address, (q, k, a, b)),
            *[region.address for region in regions],
            *(n, m, depth, *self.padded, self.steps * kind.step, team),
            *(
                _METRICS.index(settings.metric),
                _FORMATS.index(kind.format),
                in_tiles,
                product_factor(settings),
            ),
        )
        shared_bytes = tasks.GROUP_BYTES + 24 * _THREADS
        tasks.LAY_OUT[q.dtype].launch(device, batch * team, _THREADS, shared_bytes, fields, team > 1)

    def coordinates(self) -> Tensor:
        """Return ``points`` for Triton."""
        return self.points.view(torch.float64 if self.kind.format == "double" else torch.float16)

    def start(self, side: int) -> int:
        """Return where a side's lines begin."""
        return 0 if side == ROWS else self.padded[ROWS]

    def sizes(self, side: int) -> tuple[int, ...]:
        """Return the kernels' ``own_at``, ``other_at``, ``padded``, ``lines`` and ``length``."""
        starts = (self.start(side), self.start(1 - side), sum(self.padded))
        return *(at // PAD for at in starts), self.counts[side], self.counts[1 - side]
