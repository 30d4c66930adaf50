"""Packs points into the float16 planes, or the doubles, that the Tensor Core kernels read."""

from typing import Any, NamedTuple

import torch

from ..._core._cuda.groups import GROUP_BYTES, MAILBOX_WORDS, MAX_TEAM
from ..._runtime import FLOAT_TYPES, Fields, Kernel, Region, address, allocate, cdiv, gpu, kernel_variants
from .._points import product_factor
from .._problem import ROWS, Problem, Settings

PAD = 256  # Each side is padded to a multiple of this many lines.
ONE_STEP_DEPTHS = (16, 32, 64, 128)  # Deeper points, and float64 ones, are read in steps.
DIRECT_DEPTHS = (2, 3, 4, 8)
DEEP_STEP, DOUBLE_STEP = 64, 16
_THREADS = 1024


@kernel_variants([(dtype,) for dtype in FLOAT_TYPES])
def kernel(dtype: torch.dtype) -> Kernel:
    return Kernel(__file__, "pack_points", COORDINATE=dtype)


class Kind(NamedTuple):
    """What a kernel's code depends on in the points."""

    format: str  # "half", "split" (two float16 planes), "double" or "direct" (float32, for differences)
    step: int
    one_step: bool

    @staticmethod
    def of(problem: Problem, metric: str, real: torch.dtype) -> "Kind":
        """Choose the least that holds the points exactly, or to the precision of ``real``."""
        if real == torch.float64:
            return Kind("double", DOUBLE_STEP, False)
        q, k = problem.first, problem.second
        step = next((step for step in ONE_STEP_DEPTHS if step >= q.shape[2]), None)
        short = k is not None and q.dtype == k.dtype and q.dtype in (torch.float16, torch.bfloat16)
        return Kind("half" if short and metric != "cosine" else "split", step or DEEP_STEP, step is not None)

    @staticmethod
    def direct(depth: int) -> "Kind":
        """Return that of ``logsumexp_direct.cu``."""
        return Kind("direct", next(step for step in DIRECT_DEPTHS if step >= depth), True)

    def step_bytes(self) -> int:
        """Count a point's bytes in one step."""
        return self.step * {"half": 2, "split": 4, "direct": 4, "double": 8}[self.format]

    @property
    def real(self) -> torch.dtype:
        """The dtype of its products."""
        return torch.float64 if self.format == "double" else torch.float32


class Buffers(NamedTuple):
    """What a pass over them shares with ``exchange.cuh``."""

    vectors: Region
    bias_planes: Region
    factors: Region
    modes: Region
    partials: Region

    def addresses(self) -> Fields:
        """Return the kernels' fields."""
        return {name: region.address for name, region in zip(self._fields, self, strict=True)}


class PackedPoints:
    """``points`` [B, padded lines, planes × depth], scaled by a power of two to suit float16.

    ``in_tiles`` orders them for ``logsumexp_sm90.cu`` instead. The three ``scales`` of a problem are a
    product's factor, and a cost's typical error from one plane and from all.
    """

    def __init__(self, problem: Problem, settings: Settings, kind: Kind, in_tiles: bool = False) -> None:
        q, k, a, b, _ = problem
        assert k is not None
        (batch, n, m), depth, device = problem.shape, q.shape[2], q.device
        if q.dtype != k.dtype or q.dtype not in FLOAT_TYPES:
            q, k = q.double(), k.double()
        q, k, source = q.contiguous(), k.contiguous(), kernel(q.dtype).constants
        self.takes_roots = settings.metric == "euclidean" and kind.format == "double"
        self.kind, self.batch, self.device = kind, batch, device
        self.steps = max(1, cdiv(depth + 2 * self.takes_roots, kind.step))
        self.counts, self.padded = (n, m), (n + -n % PAD, m + -m % PAD)
        team = max(1, min(gpu.limits(device).multiprocessors // batch, (n + m) // 64, MAX_TEAM))
        sizes = sum(self.padded) * self.steps * kind.step_bytes(), 8 * (n + m), 24, 24 * (team + 1) * depth
        regions = allocate(device, *(batch * size for size in (*sizes, 8 * MAILBOX_WORDS)))
        self.points, self.offsets, self.scales, workspace, mailboxes = regions
        if team > 1:
            mailboxes.clear()
        shape = batch * team, _THREADS, GROUP_BYTES + 24 * _THREADS
        kernel(q.dtype).bind(device, *shape, cooperative=team > 1)(
            q=q.data_ptr(), k=k.data_ptr(), a=address(a), b=address(b), planes=self.points.address,
            offsets=self.offsets.address, scales=self.scales.address, workspace=workspace.address,
            mailboxes=mailboxes.address, team=team, rows=n, cols=m, depth=depth, in_tiles=in_tiles,
            padded_rows=self.padded[0], padded_cols=self.padded[1], padded_depth=self.steps * kind.step,
            metric=getattr(source, settings.metric.upper()), format=getattr(source, kind.format.upper()),
            factor=product_factor(settings),
        )  # fmt: skip

    def start(self, side: int) -> int:
        """Return where a side's lines begin."""
        return 0 if side == ROWS else self.padded[ROWS]

    def sizes(self, side: int, unit: int) -> Fields:
        """Place a side's lines for a pass, with padded counts in units of so many lines."""
        places = dict(own_at=self.start(side) // unit, other_at=self.start(1 - side) // unit)
        counts = dict(lines=self.counts[side], length=self.counts[1 - side])
        return dict(places, padded=sum(self.padded) // unit, **counts)

    def triton_arguments(self, side: int) -> dict[str, Any]:
        """Return those that all the Triton kernels take."""
        form, step, one_step = self.kind
        points = self.points.view(torch.float64 if form == "double" else torch.float16)
        constants = dict(SPLIT=form == "split", ONE_STEP=one_step, STEP=step, ROOT=self.takes_roots)
        return dict(self.sizes(side, PAD), points=points, steps=self.steps, **constants)
