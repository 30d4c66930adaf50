"""Sums over the lines of a solved plan, which every reading of it and every gradient is made of.

A line is summed with the plan P as its weights, or with the slope W = ∂P/∂f: P / ε for Sinkhorn,
and 1 / ε where P > 0 for dual ascent. Costs here are the ones that are minimised.
"""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ._far_lines import FarLines, add_differences
from ._points import DISTANCES, Points, fits_whole
from ._problem import COLUMNS, ROWS, Problem, Settings, potentials, uniform
from ._shards import Shards
from ._tiles import Tiles, Window, exponentiate_, over_tile

MAX_DOUBLE_SLOPES = 1 << 24  # More slopes than this are kept in the results' dtype.

TileFactor = Callable[[Window, Tensor], Tensor]  # makes a new tile from one of costs


class Field(NamedTuple):
    """A matrix in parts: ``terms[0][i] + terms[1][j] + cost * C + factors[0][i] · factors[1][j] + dense``."""

    terms: tuple[Tensor, Tensor] | None = None
    cost: float = 0
    factors: tuple[Tensor, Tensor] | None = None
    dense: Tensor | None = None

    def transposed(self) -> "Field":
        """Return its transpose."""
        terms, factors = (None if pair is None else (pair[1], pair[0]) for pair in (self.terms, self.factors))
        return Field(terms, self.cost, factors, None if self.dense is None else self.dense.mT)

    def of_rows(self, *index: Tensor) -> "Field":
        """Return the rows at an index of problems and rows."""
        terms, factors = (
            None if pair is None else (pair[0][index], pair[1]) for pair in (self.terms, self.factors)
        )
        return Field(terms, self.cost, factors, None if self.dense is None else self.dense[index])


class Totals(NamedTuple):
    """Of a matrix G, for the lines of one side: float64 ``G @ 1`` and ``G @ values``."""

    sums: Tensor
    products: Tensor | None


class Transform(NamedTuple):
    """Of each chosen line [B, lines]. A line with a NaN cost has NaN, and one with no pair has inf and 0."""

    # Of cost − potential. Sinkhorn's are soft, under the other side's weights scaled to sum to 1.
    minima: Tensor
    means: Tensor  # of the field, under the share of the line's mass that each pair would get


class Coupling(abc.ABC):
    """A solution, ready to be summed. Its methods cover its own rows, whatever ``shards`` says of others."""

    transform_kernel: Callable[[Problem, Settings, Tensor, Tensor, Field | None], Transform] | None = None
    objective_kernel: Callable[[Problem, Tensor, Settings], Tensor] | None = None

    def __init__(self, problem: Problem, packed: Tensor, settings: Settings) -> None:
        self.problem, self.packed, self.settings = problem, packed, settings
        self.shards, self.epsilon = Shards.alone(problem.shape[1]), problem.epsilon(settings)

    def joined(self, side: int, sums: Tensor) -> Tensor:
        """Complete sums along a side's lines: a column also runs through the other shards."""
        return sums if side == ROWS else self.shards.total(sums)

    @functools.cached_property
    def potentials(self) -> tuple[Tensor, Tensor]:
        """f and g."""
        return potentials(self.packed, self.problem.shape[1])

    @functools.cached_property
    def weights(self) -> tuple[Tensor, Tensor]:
        """``a`` and ``b``."""
        return self.problem.weights()

    @property
    @abc.abstractmethod
    def points(self) -> Points | None:
        """The points, for implicit costs."""

    @property
    @abc.abstractmethod
    def rounding(self) -> float:
        """The relative error of ``slopes``."""

    @abc.abstractmethod
    def totals(
        self, side: int, of_plan: bool, field: Field | None = None, values: Tensor | None = None
    ) -> Totals:
        """Total P ∘ field, or else W ∘ field. No field stands for ones. All of it must be finite."""

    @abc.abstractmethod
    def draw(self, shares: Tensor) -> Tensor:
        """Return for each row the column at which its running sum passes that share of its total, or -1."""

    @abc.abstractmethod
    def point_gradient(self, side: int, of_plan: bool, field: Field | None) -> Tensor:
        """Carry what ``totals`` would sum, as a gradient of the costs, to a side's points."""

    def slopes(self) -> Callable[[int, Tensor], Tensor]:
        """Return the function that multiplies W (for the rows) or Wᵀ by a vector."""

        def multiply(side: int, vector: Tensor) -> Tensor:
            own = vector.new_zeros(len(vector), self.problem.shape[1 + side])
            return self.totals(side, False, Field((own, vector) if side == ROWS else (vector, own))).sums

        return multiply

    def finite(self, side: int) -> Tensor:
        """Return a side's potentials, with 0 for a line that can reach no other."""
        return self.potentials[side].nan_to_num(math.nan, 0, 0)

    def kept_share(self, side: int) -> Tensor:
        """Return how much of each line's weight is transported."""
        potential, relax = self.potentials[side], self.settings.penalty(side)
        return torch.ones_like(potential) if relax == math.inf else (-potential / relax).exp()

    def mass(self, side: int) -> Tensor:
        """Return what each line should sum to."""
        if self.settings.relax is not None:
            return self.weights[side] * self.kept_share(side)
        if self.problem.a is None:  # without making the other side's
            return uniform(self.potentials[side].shape, self.packed.device)
        return self.weights[side]

    def bias(self, side: int) -> Tensor:
        """Return what a side's lines add to the negated costs: -inf for those with no mass."""
        values, settings = self.potentials[side], self.settings
        if self.problem.a is None and settings.relax is None:  # the same, in one operation
            shift = self.epsilon * math.log(values.shape[1] or 1)
            return values if settings.quadratic else values - shift
        weights = self.weights[side]
        if not settings.quadratic:
            values = values + self.epsilon * weights.log()
        return values.masked_fill((weights == 0) | (values == math.inf), -math.inf)


class TiledCoupling(Coupling):
    """Works on float64 tiles of whole rows. Sinkhorn's rows are scaled afresh, so rounding cannot add up."""

    add_differences = staticmethod(add_differences)

    @functools.cached_property
    def tiles(self) -> Tiles:
        """The costs."""
        return Tiles(self.problem, self.settings)

    @property
    def points(self) -> Points | None:
        return self.tiles.points

    @property
    def rounding(self) -> float:
        return torch.finfo(self._slope_dtype()).eps

    def _slope_dtype(self) -> torch.dtype:
        kept_narrow = self.problem.second is None and math.prod(self.problem.shape) > MAX_DOUBLE_SLOPES
        return self.problem.dtype if kept_narrow else torch.float64

    def row_numbers(self) -> Tensor:
        """Return what makes a row of weights: its mass for Sinkhorn, and its bias for dual ascent."""
        return self.bias(ROWS) if self.settings.quadratic else self.mass(ROWS)

    def _weighted(
        self,
        of_plan: bool,
        field: Field | None,
        also: TileFactor | None = None,
        windows: list[Window] | None = None,
    ) -> Iterator[tuple[Window, Tensor]]:
        quadratic, bias, own = self.settings.quadratic, self.bias(COLUMNS), self.row_numbers()
        for window, costs in self.tiles.over(ROWS, windows):
            epsilon = over_tile(self.epsilon, window)
            factor = None if field is None else field_tile(field, window, costs)
            if also is not None:
                factor = also(window, costs) if factor is None else factor.mul_(also(window, costs))
            tile = torch.sub(bias[window[0], None], costs, out=costs)
            if quadratic:
                tile.add_(own[window][:, :, None]).relu_()
                # Unlike sign, this keeps the NaN of a failed problem.
                tile = (tile if of_plan else tile.ceil_().clamp_(max=1)).div_(epsilon)
            else:
                exponentiate_(tile, epsilon)
                sums = tile.sum(2, keepdim=True).clamp_(min=1)
                tile *= own[window][:, :, None] / (sums if of_plan else epsilon * sums)
            yield window, tile if factor is None else tile.mul_(factor)

    def totals(
        self, side: int, of_plan: bool, field: Field | None = None, values: Tensor | None = None
    ) -> Totals:
        return self._total(side, self._weighted(of_plan, field), values)

    def point_gradient(self, side: int, of_plan: bool, field: Field | None) -> Tensor:
        points = self.points
        assert points is not None
        others = points.split(points.vectors)[1 - side]
        if points.metric not in DISTANCES:
            return points.gradient(self.problem, side, *self.totals(side, of_plan, field, others))  # type: ignore[arg-type]
        far = FarLines(self.tiles, side)
        also = _slopes_of_roots if points.metric == "euclidean" else None
        weighted = far.summing(self._weighted(of_plan, field, also), self.add_differences)
        sums, products = self._total(side, weighted, others)
        assert products is not None
        return far.mended(points.gradient(self.problem, side, sums, products), points.factor)

    def along_slacks(self, field: Field) -> Tensor:
        """Return the sum [B] of W ∘ field ∘ (f + g − C)."""
        slacks = functools.partial(field_tile, Field((self.finite(ROWS), self.finite(COLUMNS)), cost=-1))
        return self._total(ROWS, self._weighted(False, field, slacks), None).sums.sum(1)

    def _total(self, side: int, weighted: Iterator[tuple[Window, Tensor]], values: Tensor | None) -> Totals:
        sums = torch.zeros_like(self.weights[side])
        products = None if values is None else sums.new_zeros(*sums.shape, values.shape[2])
        values = None if values is None else values.double()
        for window, tile in weighted:
            own, other = (window, window[0]) if side == ROWS else (window[0], window)
            sums[own] += tile.sum(2 - side)
            if products is not None and values is not None:
                products[own].baddbmm_(tile if side == ROWS else tile.mT, values[other])
        return Totals(sums, products)

    def matrix(
        self, of_plan: bool, field: Field | None, dtype: torch.dtype, scale: Tensor | None = None
    ) -> Tensor:
        """Build what ``totals`` would sum, times each problem's ``scale``."""
        matrix = self.packed.new_empty(self.problem.shape, dtype=dtype)
        for window, tile in self._weighted(of_plan, field):
            matrix[window] = tile if scale is None else tile.mul_(scale[window[0], None, None])
        return matrix

    def slopes(self) -> Callable[[int, Tensor], Tensor]:
        first, second = self.problem.first, self.problem.second
        if second is not None and not fits_whole(self.problem.shape, first.shape[2]):
            return self._partly_kept_slopes()
        # Scaled to the size of a plan of mass 1, they are within float32's range at any ε.
        unit = (
            self.weights[ROWS].sum(1, keepdim=True).clamp_(min=1e-300) if not self.settings.quadratic else 1
        )
        unit = torch.ones_like(self.packed[:, :1]) * unit / self.epsilon
        kept = self.matrix(False, None, self._slope_dtype(), 1 / unit[:, 0])

        def multiply(side: int, vector: Tensor) -> Tensor:
            size = vector.abs().amax(1, keepdim=True).clamp_(min=1e-300)
            product = torch.bmm((vector / size).to(kept.dtype)[:, None], kept.mT if side == ROWS else kept)
            return product[:, 0] * (size * unit)

        return multiply

    def _partly_kept_slopes(self) -> Callable[[int, Tensor], Tensor]:
        windows, others = self.tiles.split_windows()
        kept = list(self._weighted(False, None, windows=windows))

        def multiply(side: int, vector: Tensor) -> Tensor:
            sums = torch.zeros_like(self.weights[side])
            for window, tile in itertools.chain(kept, self._weighted(False, None, windows=others)):
                own, other = (window, window[0]) if side == ROWS else (window[0], window)
                sums[own] += torch.bmm(vector[other][:, None], tile.mT if side == ROWS else tile)[:, 0]
            return sums

        return multiply

    def draw(self, shares: Tensor) -> Tensor:
        columns = torch.empty_like(shares, dtype=torch.int64)
        for window, tile in self._weighted(True, None):
            running = tile.cumsum(2)
            totals = running[:, :, -1:]
            # A parallel running sum is not exactly flat across zeros, so they are ruled out by name.
            passed = (running >= shares[window][:, :, None] * totals) & (tile > 0)
            first = passed.byte().argmax(2)
            drawn = torch.where(passed.any(2), first, tile.argmax(2))
            columns[window] = torch.where(totals[:, :, 0] > 0, drawn, -1)
        return columns


def _slopes_of_roots(window: Window, costs: Tensor) -> Tensor:
    """Return the slopes of distances in their squares, with 0 at 0."""
    return torch.where(costs == 0, 0, 0.5 / costs.abs())


def field_tile(field: Field, window: Window, costs: Tensor) -> Tensor:
    """Build a field's rows, from their costs."""
    problems = window[0]
    tile = costs.nan_to_num(0, 0, 0).mul_(field.cost) if field.cost else torch.zeros_like(costs)
    if field.terms is not None:
        tile.add_(field.terms[ROWS][window][:, :, None]).add_(field.terms[COLUMNS][problems, None])
    if field.factors is not None:
        tile.baddbmm_(field.factors[ROWS][window].double(), field.factors[COLUMNS][problems].double().mT)
    if field.dense is not None:
        # A loss such as P log P has an infinite gradient where no mass can go.
        tile += field.dense[window].nan_to_num(math.nan, 0, 0).masked_fill_(costs == math.inf, 0)
    return tile


def coupling(problem: Problem, packed: Tensor, settings: Settings, what: str) -> Coupling:
    """Tiles serve every reading."""
    return TiledCoupling(problem, packed, settings)
