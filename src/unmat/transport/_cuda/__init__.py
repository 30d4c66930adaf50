"""Transport on a GPU. Stored costs take one launch for each ε, which also tests convergence."""

import torch
from torch import Tensor

from ..._core._cuda.groups import team_memory
from ..._runtime.launch import FLOAT_TYPES, per_shape
from ..._runtime.memory import address
from .._coupling import Coupling
from .._points import fits_whole
from .._problem import ROWS, Problem, Settings
from .._tiles import Tiles
from . import implicit, in_registers, one_pass, two_pass
from .implicit import solve_shard
from .implicit_plan import TensorCoreCoupling
from .route_tokens import route
from .state import stage_fields
from .stored import Batch, Bound
from .stored_plan import KernelCoupling

__all__ = ["coupling", "route", "solve", "solve_shard"]


@per_shape
def _bind(quadratic: bool, balanced: bool, *fields: object) -> Bound:
    batch = Batch._make(fields)
    small = in_registers.bind(batch) if balanced and not quadratic else None
    return small or (None if quadratic else one_pass.bind(batch)) or two_pass.bind(batch, quadratic)


def solve(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    cost, second, a, b = problem
    real = torch.float64 if (dtype := cost.dtype) is torch.float64 else torch.float32
    if second is not None:
        if not fits_whole(problem.shape, cost.shape[2]):
            return implicit.solve(problem, start, settings)
        # Rounded to float32, the costs could be off by more than ε, or than dual ascent's slacks.
        cost, dtype, real = Tiles(problem, settings).costs(ROWS), torch.float64, problem.dtype
    elif dtype not in FLOAT_TYPES:
        cost = cost.to(dtype := torch.float32 if dtype.itemsize <= 2 else torch.float64)
    (count, n, m), costs, stages = (shape := cost.shape), cost.data_ptr(), stage_fields(settings)
    launch, words, team, new_doubles = _bind(
        settings.quadratic, settings.relax is None,
        shape, cost.stride(), not costs & 15, dtype, real, len(stages) == 1, cost.device,
    )  # fmt: skip
    result, workspace, mailboxes = new_doubles(count, n + m + 2), None, 0
    if words:
        workspace, mailboxes = team_memory(result, count * words, count, team)
    for stage in stages:
        launch(
            **stage, costs=costs, a=address(a), b=address(b), start=address(start),
            result=result.data_ptr(), workspace=address(workspace), mailboxes=mailboxes,
        )  # fmt: skip
    return result


def coupling(problem: Problem, packed: Tensor, settings: Settings, what: str) -> Coupling:
    is_large = problem.second is not None and not fits_whole(problem.shape, problem.first.shape[2])
    # Sinkhorn's objective sums no plan, so no points need packing.
    if is_large and what != "plan" and (what != "objective" or settings.quadratic):
        on_tensor_cores = TensorCoreCoupling(problem, packed, settings)
        if on_tensor_cores.is_precise:
            return on_tensor_cores
    return KernelCoupling(problem, packed, settings)
