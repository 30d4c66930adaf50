"""Transport on a GPU. Stored costs take one launch for each ε, which also tests convergence."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core._cuda.groups import team_memory
from ..._runtime import FLOAT_TYPES, Launch, address, allocator, gpu, per_shape
from .. import _barycenter_reference
from .._barycenter_products import by_products
from .._coupling import Coupling
from .._points import fits_whole
from .._problem import ACCELERATED, ROWS, SYMMETRIC, Problem, Settings, may_wait
from .._retry import solve_with_retry
from .._tiles import Tiles
from . import barycenter_steps, implicit, in_registers, one_pass, two_pass
from .implicit import solve_shard
from .implicit_plan import TensorCoreCoupling
from .route_tokens import route
from .state import stopping_fields
from .stored import Batch
from .stored_plan import KernelCoupling, bind_objective_and_plan

__all__ = ["barycenter", "bind_objective_and_plan", "bind_solve", "coupling", "route", "solve", "solve_shard"]


@per_shape
def _choose(batch: Batch, quadratic: bool, balanced: bool, update: int) -> Launch:
    if update == SYMMETRIC:  # Its update needs f, which the other kernels find only at the end.
        return two_pass.bind(batch, quadratic)
    small = in_registers.bind(batch, update == ACCELERATED) if balanced and not quadratic else None
    return small or (None if quadratic else one_pass.bind(batch)) or two_pass.bind(batch, quadratic)


@per_shape
def bind_solve(settings: Settings, *sizes: Any) -> Callable[[Problem, Tensor | None], Tensor]:
    """Return the solve of stored costs from any start. The ``sizes`` are a ``Batch``'s, from its shape on."""
    batch, stopping = Batch(len(settings.epsilons) == 1, *sizes), stopping_fields(settings)
    (count, n, m), bound = (
        batch.shape,
        _choose(batch, settings.quadratic, settings.relax is None, settings.update),
    )
    unused = dict.fromkeys(("a", "b", "epsilon_scales", "start", "workspace", "mailboxes"), 0)
    launch = bound.with_fields(**stopping, **next(settings.stages())._asdict(), **unused)
    new_result = allocator((count, n + m + 2), torch.float64, batch.device)
    words = count * bound.fields["words"]
    new_workspace = team_memory(words, count, bound.fields["team"], batch.device)

    def solve_stored(problem: Problem, start: Tensor | None) -> Tensor:
        (cost, _, a, b, scales), result = problem, new_result()
        fields = {"costs": cost.data_ptr(), "result": result.data_ptr()}
        if a is not None or start is not None or scales is not None:
            fields.update(a=address(a), b=address(b), epsilon_scales=address(scales), start=address(start))
        if words:
            workspace, fields["mailboxes"] = new_workspace()
            fields["workspace"] = workspace.data_ptr()
        launch.queue(fields)
        for stage in () if batch.one_launch else itertools.islice(settings.stages(), 1, None):
            launch.queue(fields | stage._asdict())
        return result

    return solve_stored


def solve(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    cost, second, a, b, scales = problem
    real = torch.float64 if (dtype := cost.dtype) is torch.float64 else torch.float32
    if second is not None:
        if not fits_whole(problem.shape, cost.shape[2]):
            return solve_with_retry(implicit.solve, problem, start, settings)
        # Rounded to float32, the costs could be off by more than ε, or than dual ascent's slacks.
        cost, dtype, real = Tiles(problem, settings).costs(ROWS), torch.float64, problem.dtype
    elif dtype not in FLOAT_TYPES:
        cost = cost.to(dtype := torch.float32 if dtype.itemsize <= 2 else torch.float64)
    bound = bind_solve(
        settings, cost.shape, cost.stride(), not cost.data_ptr() & 15, dtype, real, cost.device
    )
    return bound(Problem(cost, None, a, b, scales), start)


def barycenter(
    cost: Tensor, histograms: Tensor, weights: Tensor, settings: Settings
) -> _barycenter_reference.Solution:
    arguments = cost, histograms, weights, settings
    found = by_products(barycenter_steps.bind, *arguments) if may_wait(cost.device, settings) else None
    return found or _barycenter_reference.barycenter(solve, *arguments)


def coupling(problem: Problem, packed: Tensor, settings: Settings, what: str) -> Coupling:
    is_large = problem.second is not None and not fits_whole(problem.shape, problem.first.shape[2])
    if settings.metric == "euclidean" and problem.dtype == torch.float64:
        is_large = False  # Such points can be closer than the root of a product resolves.
    # Sinkhorn's objective sums no plan, so no points need packing.
    sums_plan = what != "plan" and (what != "objective" or settings.quadratic)
    if is_large and sums_plan and gpu.runs_triton(packed.device):
        on_tensor_cores = TensorCoreCoupling(problem, packed, settings)
        if on_tensor_cores.is_precise:
            return on_tensor_cores
    return KernelCoupling(problem, packed, settings)
