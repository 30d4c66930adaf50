"""Solves implicit problems on Tensor Cores: a pass and a vector update for each side of each round."""

import math
from functools import partial

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.memory import address, allocate
from . import _cuda_tasks as tasks
from . import _tile_totals
from ._cuda_passes import Buffers, HopperPass, passes_for
from ._cuda_planes import on_device
from ._cuda_shards import JoinedColumns
from ._points import fits_whole
from ._problem import COLUMNS, ROWS, Problem, Settings, may_wait
from ._shards import Shards

_DONE = 4  # as in kernels/operands.cuh
ROUNDS_PER_WAIT = 8


def stopping_fields(settings: Settings) -> tuple[int, float, float]:
    """Return the last three fields of ``SolveTask``."""
    tolerance = -1.0 if settings.tolerance is None else settings.tolerance
    return settings.max_iterations, 0.0 if settings.relax is None else 1 / settings.relax, tolerance


def solve_shard(problem: Problem, start: Tensor | None, settings: Settings, shards: Shards) -> Tensor:
    """Solve for a process's rows, as precisely as one process would for all of them."""
    batch, _, m = problem.shape
    is_small = fits_whole((batch, shards.rows, m), problem.first.shape[2])
    return _solve_from(torch.float64 if is_small else problem.dtype, problem, start, settings, shards)


def solve(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Solve a batch."""
    return _solve_from(problem.dtype, problem, start, settings, None)


def _solve_from(
    real: torch.dtype, problem: Problem, start: Tensor | None, settings: Settings, shards: Shards | None
) -> Tensor:
    """What float32 products cannot bring to the tolerance goes on in float64, and then on exact costs."""
    tolerance = settings.tolerance
    if tolerance is None or not may_wait(problem.first.device, settings):
        return _run(problem, start, settings, shards, real, refinable=False)
    result = _run(problem, start, settings, shards, real, refinable=True)
    ends = (
        result[:, -2:] if shards is None else shards.greatest(result[:, -2:].nan_to_num(math.inf, math.inf))
    )
    errors, iterations = ends.cpu().unbind(1)
    lost = ~errors.isfinite()  # Products can also overflow where the costs do not.
    short = (lost | (errors > tolerance) & (iterations < settings.max_iterations)).nonzero()[:, 0]
    if not len(short):
        return result
    some = Problem._make(None if part is None else part[short] for part in problem)
    taken: Tensor | int
    if lost.any():
        start, taken = None if start is None else start[short], 0
    else:
        left = settings.max_iterations - int(iterations[short].max())
        settings = settings._replace(epsilons=settings.epsilons[-1:], max_iterations=left)
        start, taken = result[short], result[short, -1]
    go_on = partial(_solve_from, torch.float64) if real == torch.float32 else _tile_totals.solve
    refined = go_on(some, start, settings, shards)
    refined[:, -1] += taken
    result[short] = refined
    return result


def _run(
    problem: Problem,
    start: Tensor | None,
    settings: Settings,
    shards: Shards | None,
    real: torch.dtype,
    refinable: bool,
) -> Tensor:
    (batch, n, m), device, quadratic = problem.shape, problem.first.device, settings.quadratic
    limits = launch.device_limits(device)
    passes = passes_for(problem, settings, real)
    planes, on_hopper = passes[ROWS].planes, isinstance(passes[ROWS], HopperPass)
    lines = max(n if shards is None else shards.rows, m)
    team = max(1, min(limits.multiprocessors // batch, lines // tasks.ADVANCE_THREADS, tasks.MAX_TEAM))
    # One plane serves the early rounds: with a tolerance, until the error nears its rounding.
    coarse_rounds = settings.max_iterations * 3 // 4 if planes.kind.format == "split" else 0
    joined = None if shards is None else JoinedColumns(shards, planes, settings, team, coarse_rounds)
    if joined is not None:
        team, coarse_rounds = joined.team, joined.coarse_rounds
    words = tasks.PROGRESS_WORDS + tasks.ARRAYS[quadratic] * (n + m)
    partial_words = tasks.VALUES[quadratic] * max(passes[ROWS].pieces * n, passes[COLUMNS].pieces * m)
    partial_words += -partial_words % 4  # which keeps both sides aligned

    result = torch.empty(batch, n + m + 2, dtype=torch.float64, device=device)
    padded, size = batch * sum(planes.padded), real.itemsize
    workspace, mailboxes, partials, vectors, bias_planes, factors, modes = allocate(
        device,
        8 * batch * words,
        8 * batch * tasks.MAILBOX_WORDS,
        2 * size * batch * partial_words,  # Each side's pass reads its last.
        *(2 * size * padded, 16 * padded * on_hopper, size * batch, 4 * batch),
    )
    if team > 1:
        mailboxes.clear()
    fields = (
        *map(address, (result, problem.a, problem.b, start)),
        *(workspace.address, mailboxes.address, words, n, m, team, *stopping_fields(settings)),
        *(planes.offsets.address, planes.scales.address, partials.address, vectors.address),
        *(bias_planes.address, factors.address, modes.address),
        *(partial_words, *planes.padded, *(one.pieces for one in passes), coarse_rounds, refinable),
    )
    advance = partial(
        tasks.ADVANCE[real, quadratic].launch, device, batch * team, tasks.ADVANCE_THREADS, tasks.GROUP_BYTES
    )
    waits = settings.tolerance is not None and may_wait(device, settings)

    with on_device(device):
        launches = [
            one.bind(
                Buffers(vectors, bias_planes, factors, modes, partials.skip(side * size * partial_words)),
                2 * partial_words,
            )
            for side, one in enumerate(passes)
        ]
        advance((*fields, *next(settings.rounds()), -1), team > 1)
        for stage in settings.rounds():
            for side, total_lines in enumerate(launches):
                total_lines()
                if joined is not None and side == COLUMNS:
                    joined.update(fields, stage)
                else:
                    advance((*fields, *stage, side), team > 1 and side == COLUMNS)
            if (
                waits
                and stage.stop_round % ROUNDS_PER_WAIT == 0
                and int(modes.view(torch.int32).min()) == _DONE
            ):
                break
    return result
