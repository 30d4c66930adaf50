"""Assignment on a GPU. For stored costs, nothing here waits for it."""

from functools import partial

import torch
from torch import Tensor

from ..._runtime import FLOAT_TYPES, gpu, per_shape
from .._problem import Scaling, Shape, Solver
from .._tiles import TileSolver
from . import jv, large, lists, paths, shapes
from .direct_costs import costs_of
from .problem import ELEMENTS


def _as_int64(cost: Tensor) -> Tensor:
    # Through float64, an unsigned cost past the signed range stays too large instead of wrapping.
    return cost.double().clamp_(max=2.0**62).to(torch.int64)


@per_shape
def prepare(
    shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling, may_copy: bool = False
) -> Solver:
    if dtype not in ELEMENTS:
        wider, widen = (torch.int32, Tensor.int) if dtype.itemsize <= 2 else (torch.int64, _as_int64)
        solve_wider = prepare(shape, wider, device, scaling)
        return lambda cost, row_mask, col_mask: solve_wider(widen(cost), row_mask, col_mask)
    short, long = sorted(shape[1:])
    fits_jv = jv.fits(short, long, dtype, gpu.limits(device))
    team, threads = shapes.tuned_shape(shape[0], short, long, fits_jv)
    if team == shapes.JV and fits_jv:
        return jv.prepare(shape, dtype, device, scaling, threads)
    if team == shapes.PATHS and paths.fits(short, long, dtype, gpu.limits(device)):
        return paths.prepare(shape, dtype, device, scaling, threads)
    team, threads = (team, threads) if team > 0 else (1, 256)
    return lists.prepare(shape, dtype, device, scaling, team, threads, may_copy=may_copy)


def prepare_waiting(shape: Shape, dtype: torch.dtype, device: torch.device, scaling: Scaling) -> Solver:
    # Integer costs must end exactly tight, which edge generation does not promise.
    is_steered = dtype in FLOAT_TYPES and large.is_steered(*shape[1:])
    return (large.prepare if is_steered else prepare)(shape, dtype, device, scaling)


solve_implicit = TileSolver(
    partial(prepare, may_copy=True), large.solve_points, costs_of, large.most_held
).solve
