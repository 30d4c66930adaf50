"""Solves implicit problems: a pass and a vector update for each side of each round."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES, MAILBOX_WORDS, MAX_TEAM
from ..._runtime import address, allocate, gpu, launch
from .. import _tile_totals
from .._points import fits_whole
from .._problem import COLUMNS, ROWS, Problem, Settings, Stage, may_wait
from .._shards import Shards
from . import few_dimensions, logsumexp_sm90, update_potentials
from .logsumexp_direct import DirectPass
from .logsumexp_sm90 import HopperPass
from .pack_points import Buffers, Kind, PackedPoints
from .reduce_lines import TritonPass, tuned_shape
from .state import SOURCES, stopping_fields
from .update_shard import JoinedColumns

ROUNDS_PER_WAIT = 8


def solve_shard(problem: Problem, start: Tensor | None, settings: Settings, shards: Shards) -> Tensor:
    """Solve for a process's rows, as precisely as one process would for all of them."""
    batch, _, m = problem.shape
    is_small = fits_whole((batch, shards.rows, m), problem.first.shape[2])
    return _solve_from(_kind(problem, settings, is_small), problem, start, settings, shards)


def solve(problem: Problem, start: Tensor | None, settings: Settings) -> Tensor:
    """Solve a batch."""
    if few_dimensions.suits(problem, settings):
        return few_dimensions.solve(
            partial(_solve_from, Kind.direct(problem.first.shape[2])), problem, start, settings
        )
    return _solve_from(_kind(problem, settings, False), problem, start, settings)


def _kind(problem: Problem, settings: Settings, in_doubles: bool) -> Kind:
    # The root of a float32 product near 0 would have three digits.
    in_doubles = in_doubles or settings.metric == "euclidean"
    return Kind.of(problem, settings.metric, torch.float64 if in_doubles else problem.dtype)


def _solve_from(
    kind: Kind, problem: Problem, start: Tensor | None, settings: Settings, shards: Shards | None = None
) -> Tensor:
    """What float32 cannot bring to the tolerance goes on in float64 products, and then on exact costs."""
    if kind.format != "direct" and not gpu.runs_triton(problem.first.device):
        return _tile_totals.solve(problem, start, settings, shards)
    tolerance = settings.tolerance
    if tolerance is None or not may_wait(problem.first.device, settings):
        return _run(problem, start, settings, shards, kind, refinable=False)
    result = _run(problem, start, settings, shards, kind, refinable=True)
    ends = result[:, -2:]
    ends = ends if shards is None else shards.greatest(ends.nan_to_num(math.inf, math.inf))
    errors, iterations = ends.cpu().unbind(1)
    lost = ~errors.isfinite()  # Products can also overflow where the costs do not.
    short = (lost | (errors > tolerance) & (iterations < settings.max_iterations)).nonzero()[:, 0]
    if not len(short):
        return result
    some = problem.take(short)
    taken: Tensor | int
    if lost.any():
        start, taken = None if start is None else start[short], 0
    else:
        left = settings.max_iterations - int(iterations[short].max())
        settings = settings._replace(epsilons=settings.epsilons[-1:], max_iterations=left)
        start, taken = result[short], result[short, -1]
    go_on = (
        partial(_solve_from, _kind(some, settings, True))
        if kind.real == torch.float32
        else _tile_totals.solve
    )
    refined = go_on(some, start, settings, shards)
    refined[:, -1] += taken
    result[short] = refined
    return result


def _passes(
    problem: Problem, settings: Settings, kind: Kind
) -> Sequence[DirectPass | HopperPass | TritonPass]:
    """Pack the points, and return the rows' pass and the columns'."""
    if kind.format == "direct":
        packed = PackedPoints(problem, settings, kind)
        return [DirectPass(packed, side, problem, settings) for side in (ROWS, COLUMNS)]
    limits = gpu.limits(problem.first.device)
    on_hopper = logsumexp_sm90.takes(kind, settings.quadratic, limits)
    packed = PackedPoints(problem, settings, kind, in_tiles=on_hopper)
    if on_hopper:
        return [HopperPass(packed, side) for side in (ROWS, COLUMNS)]
    shape = tuned_shape(kind, settings.quadratic, math.prod(problem.shape), limits)
    return [TritonPass(packed, side, settings.quadratic, shape) for side in (ROWS, COLUMNS)]


def _run(
    problem: Problem,
    start: Tensor | None,
    settings: Settings,
    shards: Shards | None,
    kind: Kind,
    refinable: bool,
) -> Tensor:
    (batch, n, m), device, threads = problem.shape, problem.first.device, update_potentials.THREADS
    of_rows, of_columns = _passes(problem, settings, kind)
    packed, source = of_rows.packed, SOURCES[settings.quadratic]
    lines = max(n if shards is None else shards.rows, m)
    team = max(1, min(gpu.limits(device).multiprocessors // batch, lines // threads, MAX_TEAM))
    # One plane serves the early rounds: with a tolerance, until the error nears its rounding.
    coarse_rounds = settings.max_iterations * 3 // 4 if packed.kind.format == "split" else 0
    joined = None if shards is None else JoinedColumns(shards, packed, settings, team, coarse_rounds)
    if joined is not None:
        team, coarse_rounds = joined.team, joined.coarse_rounds
    words = source.PROGRESS_WORDS + source.ARRAYS * (n + m)
    partial_words = source.PARTIAL_VALUES * max(of_rows.pieces * n, of_columns.pieces * m)
    partial_words += -partial_words % 4  # which keeps both sides aligned

    result, padded = torch.empty(batch, n + m + 2, dtype=torch.float64, device=device), sum(packed.padded)
    size = kind.real.itemsize
    # Each side has its own partial totals, since its pass reads its last.
    bias_planes = 16 * padded * isinstance(of_rows, HopperPass)
    sizes = 8 * words, 8 * MAILBOX_WORDS, 2 * size * padded, bias_planes, size, 4, 2 * size * partial_words
    workspace, mailboxes, *regions = allocate(device, *(batch * each for each in sizes))
    if team > 1:
        mailboxes.clear()
    buffers = Buffers(*regions)
    fields = dict(
        stopping_fields(settings), result=result.data_ptr(), a=address(problem.a), b=address(problem.b),
        epsilon_scales=address(problem.scales),
        start=address(start), workspace=workspace.address, mailboxes=mailboxes.address, words=words,
        rows=n, cols=m, team=team, offsets=packed.offsets.address, scales=packed.scales.address,
        **buffers.addresses(), partial_words=partial_words, coarse_rounds=coarse_rounds, refinable=refinable,
        padded_rows=packed.padded[ROWS], padded_cols=packed.padded[COLUMNS],
        row_pieces=of_rows.pieces, col_pieces=of_columns.pieces,
    )  # fmt: skip
    kernel = update_potentials.kernel(kind.real, settings.quadratic)
    update = partial(kernel.bind, device, batch * team, threads, GROUP_BYTES, **fields)
    update_rows, update_columns = update(side=ROWS), update(side=COLUMNS, cooperative=team > 1)
    waits = settings.tolerance is not None and may_wait(device, settings)

    with launch.on_device(device):
        later = buffers._replace(partials=buffers.partials.skip(size * partial_words))
        reduce_rows = of_rows.bind(buffers, 2 * partial_words)
        reduce_columns = of_columns.bind(later, 2 * partial_words)
        update_columns(**next(settings.rounds())._asdict(), side=-1)
        for stage in map(Stage._asdict, settings.rounds()):
            reduce_rows()
            update_rows(**stage)
            reduce_columns()
            if joined is None:
                update_columns(**stage)
            else:
                joined.update(fields | stage)
            is_due = waits and stage["stop_round"] % ROUNDS_PER_WAIT == 0
            if is_due and int(buffers.modes.view(torch.int32).min()) == kernel.constants.DONE:
                break
    return result
