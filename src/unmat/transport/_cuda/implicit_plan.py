"""Sums over the plan of a large implicit problem, on Tensor Cores."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..._runtime import cdiv, gpu, launch, next_power_of_two
from .._coupling import Coupling, Field, Totals
from .._points import Points
from .._problem import COLUMNS, ROWS, Problem, Settings, may_wait
from .c_transform import c_transform
from .pack_points import Kind, PackedPoints
from .reduce_lines import Shape, small_shape

FIELD_STEP = 16  # as in implicit_plan_triton.py
_LEAST_MASS = 1e-20  # The gradient of a lighter line's barycentre is beyond float32.
_LEAST_ERROR = 2.0**-40  # Exact tiles would do little better.


def _shape_for(kind: Kind, width: int, limits: gpu.Limits) -> tuple[Shape, int]:
    """Return the shape of a pass that multiplies ``width`` values, and how many of them it takes at once."""
    roomy = kind.format != "double" and limits.capability <= gpu.HOPPER and limits.shared_bytes > 160 * 1024
    shape = small_shape(kind, limits)._replace(cols=64 if roomy else 32, programs=3)
    return shape, min(max(16, next_power_of_two(width)), 128 if roomy else 64)


class TensorCoreCoupling(Coupling):
    """Works in float32, or in float64 where the solver would have had to. Neither may be ``is_precise``."""

    transform_kernel = staticmethod(c_transform)

    def __init__(self, problem: Problem, packed: Tensor, settings: Settings) -> None:
        super().__init__(problem, packed, settings)
        self.limits = gpu.limits(packed.device)
        self._lay_out(torch.float64 if settings.metric == "euclidean" else problem.dtype)
        self.is_precise = self._meets_tolerance()
        if not self.is_precise and self.real == torch.float32:
            self._lay_out(torch.float64)
            self.is_precise = self._meets_tolerance()
        self.rate = 1 if settings.quadratic else math.log2(math.e) / self.epsilon
        offsets = self.planes.offsets.view(torch.float64).view(len(packed), -1)
        self.offsets = offsets.split(list(self.planes.counts), 1)
        self.own_biases = [(self.bias(side) - self.offsets[side]) * self.rate for side in (ROWS, COLUMNS)]
        self.biases = self._padded(self.own_biases, -math.inf)
        self._known_factors: dict[float, Tensor] = {}

    def _lay_out(self, real: torch.dtype) -> None:
        kind = Kind.of(self.problem, self.settings.metric, real)
        self.real, self.planes = real, PackedPoints(self.problem, self.settings, kind)
        self.scales = self.planes.scales.view(torch.float64).view(-1, 3)

    def _meets_tolerance(self) -> bool:
        tolerance = self.settings.tolerance
        if tolerance is None or not may_wait(self.packed.device, self.settings):
            return True  # The solve's marginal_error has told of the products' error.
        unit = self.epsilon
        if self.settings.quadratic:  # as in exchange.cuh
            unit = unit * self.weights[COLUMNS].sum(1, keepdim=True) / max(self.planes.counts)
        noisy = (self.scales[:, 2:] > max(tolerance, _LEAST_ERROR) * unit)[:, 0]
        if self.real == torch.float32 and (self.problem.a is not None or self.settings.relax is not None):
            masses = torch.cat([self.mass(side) for side in (ROWS, COLUMNS)], 1)
            noisy |= ((masses > 0) & (masses < _LEAST_MASS)).any(1)
        return not noisy.any()

    @functools.cached_property
    def points(self) -> Points:
        return Points.of(self.problem, self.settings, about_mean=True)

    @property
    def rounding(self) -> float:
        return torch.finfo(self.real).eps

    def _padded(self, sides: Any, fill: float = 0, width: int | None = None) -> Tensor:
        """Lay both sides' numbers, or their vectors up to ``width``, out as the points are."""
        shape = (len(self.packed), sum(self.planes.padded), *([] if width is None else [width]))
        padded = self.packed.new_full(shape, fill, dtype=self.real)
        for side, own in enumerate(sides):
            lines = padded[:, self.planes.start(side) : self.planes.start(side) + own.shape[1]]
            (lines if width is None else lines[:, :, : own.shape[2]]).copy_(own)
        return padded

    def _in_range(self, padded: Tensor) -> Tensor:
        # A weight of 0 times an overflowed entry would be NaN.
        return padded.clamp_(-1e30, 1e30) if self.real == torch.float32 else padded

    def _factors(self, cost: float) -> Tensor:
        if cost not in self._known_factors:
            factors = self.scales[:, :1]
            self._known_factors[cost] = torch.cat([factors * -self.rate, factors * cost], 1).to(self.real)
        return self._known_factors[cost]

    @functools.cached_property
    def _row_masses(self) -> Tensor:
        return self.mass(ROWS)

    def _weigh(
        self, side: int, of_plan: bool, field: Field | None, values: Tensor | None, of_squares: bool = False
    ) -> tuple[Tensor, Tensor | None]:
        import triton

        from .implicit_plan_triton import weigh_lines

        planes, quadratic, batch = self.planes, self.settings.quadratic, len(self.packed)
        lines, length = planes.counts[side], planes.counts[1 - side]
        width = 0 if values is None else values.shape[2]
        shape, chunk = _shape_for(planes.kind, width, self.limits)
        chunks = max(1, cdiv(width, chunk))
        bundles = batch * chunks * cdiv(lines, shape.rows)
        pieces = shape.pieces(bundles, length, self.limits)
        # The interpreter has no bfloat16.
        precisions = {} if triton.knobs.runtime.interpret else {"half": "bf16x3", "split": "bf16x6"}

        terms = field_factors = padded_values = results = None
        field_steps = 0
        if field is not None:
            parts: Any = field.terms or (0, 0)
            if field.cost or not field.terms:
                parts = [parts[s] + field.cost * self.offsets[s] for s in (ROWS, COLUMNS)]
            terms = self._in_range(self._padded(parts))
            if field.factors is not None and (field_steps := cdiv(field.factors[ROWS].shape[2], FIELD_STEP)):
                field_factors = self._in_range(self._padded(field.factors, 0, field_steps * FIELD_STEP))
        if values is not None:
            padded_values = self.biases.new_zeros(batch, planes.padded[1 - side], chunks * chunk)
            padded_values[:, :length, :width] = values
            results = self.biases.new_empty(batch, pieces, lines, padded_values.shape[2])
        totals = self.biases.new_empty(batch, pieces, 3, lines)
        with launch.on_device(planes.device):
            launch.bind_triton(
                weigh_lines, planes.device, (bundles * pieces,), **planes.triton_arguments(side),
                biases=self.biases, factors=self._factors(0 if field is None else field.cost), terms=terms,
                field_factors=field_factors, field_steps=field_steps, values=padded_values, chunks=chunks,
                totals=totals, results=results, pieces=pieces, **shape.options(), CHUNK=chunk,
                QUADRATIC=quadratic, OF_PLAN=quadratic and of_plan, OF_SQUARES=of_squares,
                PRECISION=precisions.get(planes.kind.format, "ieee"),
            )()  # fmt: skip
        if pieces > 1:
            tops = totals[:, :, 0].amax(1, keepdim=True)
            shrink = (totals[:, :, 0] - tops).exp2_()
            totals = torch.cat([tops, (totals[:, :, 1:] * shrink[:, :, None]).sum(1)], 1)[:, None]
            results = None if results is None else results.mul_(shrink[..., None]).sum(1, keepdim=True)
        return totals[:, 0].double(), None if results is None else results[:, 0, :, :width]

    def totals(
        self,
        side: int,
        of_plan: bool,
        field: Field | None = None,
        values: Tensor | None = None,
        of_squares: bool = False,
    ) -> Totals:
        totals, products = self._weigh(side, of_plan, field, values, of_squares)
        (tops, plain, sums), epsilon = totals.unbind(1), self.epsilon
        if self.settings.quadratic:
            scale = (1 / epsilon + 0 * self.packed[:, -2:-1]).expand_as(sums)  # NaN for a failed problem
        else:
            row_masses = self._row_masses
            if side == ROWS:
                scale = row_masses / plain.clamp(min=1)
            else:  # At a tiny ε, a rounded exponent could give a column more than all the mass.
                scale = torch.minimum((self.own_biases[side] + tops).exp2(), row_masses.sum(1, keepdim=True))
            scale = scale if of_plan else scale / epsilon
        return Totals(sums * scale, None if products is None else products * scale[:, :, None])

    def point_gradient(self, side: int, of_plan: bool, field: Field | None) -> Tensor:
        others = self.points.split(self.points.vectors)[1 - side]
        sums, products = self.totals(side, of_plan, field, others, self.planes.takes_roots)
        assert products is not None
        return self.points.gradient(self.problem, side, sums, products)

    def draw(self, shares: Tensor) -> Tensor:
        from .implicit_plan_triton import draw_columns

        planes, (tops, plain, _) = self.planes, self._weigh(ROWS, True, None, None)[0].unbind(1)
        goals = torch.stack([tops, plain * shares], 1).to(self.real)
        drawn = torch.empty_like(shares, dtype=torch.int64)
        shape, _ = _shape_for(planes.kind, 0, self.limits)
        with launch.on_device(planes.device):
            launch.bind_triton(
                draw_columns, planes.device, (len(drawn) * cdiv(planes.counts[ROWS], shape.rows),),
                **planes.triton_arguments(ROWS), **shape.options(), biases=self.biases,
                factors=self._factors(0), goals=goals, drawn=drawn, QUADRATIC=self.settings.quadratic,
            )()  # fmt: skip
        return torch.where(self.mass(ROWS) + 0 * self.potentials[ROWS] > 0, drawn, -1)
