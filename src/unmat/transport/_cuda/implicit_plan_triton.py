"""Tensor Core passes over a solved plan. The layout of ``points`` is that of ``reduce_lines_triton.py``.

A pair's value is its product (or with ``ROOT``, the root of that) times the first of the problem's
``factors``, plus its column's bias. Sinkhorn weighs it by ``2 ** (value − top)``. Dual ascent adds the row's
bias, which gives the slack.
"""

import triton
import triton.language as tl

from .reduce_lines_triton import PAD, lowest, products

_SIZES = ["own_at", "other_at", "padded", "lines", "length", "steps"]


@triton.jit(do_not_specialize=[*_SIZES, "pieces", "field_steps", "chunks"])
def weigh_lines(  # type: ignore[no-untyped-def]
    points,
    biases,  # [B, padded]
    factors,  # [B, 2]: of a product in a value, and in the field
    terms,  # [B, padded], or None for no field
    field_factors,  # [B, padded, field_steps × 16], or None
    values,  # [B, padded length, chunks × CHUNK], or None
    totals,  # [B, pieces, 3, lines]: the top, and the sums of the weights without and with the field
    results,  # [B, pieces, lines, chunks × CHUNK]
    own_at,
    other_at,
    padded,
    lines,
    length,
    steps,
    pieces,
    field_steps,
    chunks,
    QUADRATIC: tl.constexpr,
    OF_PLAN: tl.constexpr,
    ROOT: tl.constexpr,
    OF_SQUARES: tl.constexpr,  # The field also has a distance's slope in its square.
    SPLIT: tl.constexpr,
    ONE_STEP: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
):
    """Total weight × field × (1, a chunk of values) over a piece of ROWS lines."""
    bundles = tl.cdiv(lines, ROWS)
    bundle, rest = tl.program_id(0) % bundles, tl.program_id(0) // bundles
    chunk, job = rest % chunks, (rest // chunks).to(tl.int64)
    piece, problem = (job % pieces).to(tl.int32), job // pieces
    all_tiles = tl.cdiv(length, COLS)
    span = tl.cdiv(all_tiles, pieces)
    width = (STEP if ONE_STEP else steps * STEP) * (2 if SPLIT else 1)
    line, along, depth = bundle * ROWS + tl.arange(0, ROWS), tl.arange(0, STEP), tl.arange(0, 16)
    own = (problem * padded + own_at) * PAD + line
    others = (problem * padded + other_at) * PAD + tl.arange(0, COLS)
    entries = chunk * CHUNK + tl.arange(0, CHUNK)
    x = points + own[:, None] * width + along[None, :]
    x_high = tl.load(x)
    x_low = tl.load(x + STEP) if SPLIT else x_high
    factor, cost_factor = tl.load(factors + 2 * problem), tl.load(factors + 2 * problem + 1)
    real: tl.constexpr = factor.dtype
    top, total, weighted = lowest(ROWS, real), tl.zeros((ROWS,), real), tl.zeros((ROWS,), real)
    result = tl.zeros((ROWS, CHUNK), real)
    own_biases = tl.load(biases + own)
    own_terms = own_biases if terms is None else tl.load(terms + own)
    for tile in range(piece * span, tl.minimum(all_tiles, (piece + 1) * span)):
        other = others + tile * COLS
        product = products(
            x, points + other[None, :] * width + along[:, None], x_high, x_low, steps, SPLIT, ONE_STEP
        )
        if ROOT:
            product = tl.sqrt(tl.abs(product))
        value = product * factor + tl.load(biases + other)[None, :]
        if QUADRATIC:
            slack = value + own_biases[:, None]
            weight = tl.where(slack > 0, slack if OF_PLAN else 1.0, 0.0)
        else:
            higher = tl.maximum(top, tl.max(value, 1))
            weight, shrink = tl.exp2(value - higher[:, None]), tl.exp2(top - higher)
            top, total, weighted = higher, total * shrink, weighted * shrink
            result *= shrink[:, None]
        total += tl.sum(weight, 1)
        if terms is not None:
            field = product * cost_factor + tl.load(terms + other)[None, :] + own_terms[:, None]
            if field_factors is not None:
                for at in range(field_steps):
                    left = tl.load(field_factors + (own[:, None] * field_steps + at) * 16 + depth[None, :])
                    right = tl.load(field_factors + (other[None, :] * field_steps + at) * 16 + depth[:, None])
                    field = tl.dot(left, right, field, input_precision=PRECISION, out_dtype=real)
            weight *= field
        if OF_SQUARES:
            weight *= tl.where(product == 0, 0.0, 0.5 / tl.maximum(product, 1e-30))
        if terms is not None or OF_SQUARES:
            weighted += tl.sum(weight, 1)
        if values is not None:
            column = problem * tl.cdiv(length, PAD) * PAD + tile * COLS + tl.arange(0, COLS)
            some = tl.load(values + column[:, None] * (chunks * CHUNK) + entries[None, :])
            result = tl.dot(weight, some, result, input_precision=PRECISION, out_dtype=real)
    out, first = totals + job * 3 * lines + line, (line < lines) & (chunk == 0)
    tl.store(out, top, mask=first)
    tl.store(out + lines, total, mask=first)
    tl.store(out + 2 * lines, weighted if terms is not None or OF_SQUARES else total, mask=first)
    if values is not None:
        places = (job * lines + line)[:, None] * (chunks * CHUNK) + entries[None, :]
        tl.store(results + places, result, mask=(line < lines)[:, None])


@triton.jit(do_not_specialize=_SIZES)
def draw_columns(  # type: ignore[no-untyped-def]
    points,
    biases,
    factors,
    goals,  # [B, 2, lines]: each line's top, and the running sum at which to stop
    drawn,  # [B, lines]
    own_at,
    other_at,
    padded,
    lines,
    length,
    steps,
    QUADRATIC: tl.constexpr,
    ROOT: tl.constexpr,
    SPLIT: tl.constexpr,
    ONE_STEP: tl.constexpr,
    STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
):
    """Find each line's last column of positive weight that starts before the goal."""
    bundles = tl.cdiv(lines, ROWS)
    bundle, problem = tl.program_id(0) % bundles, (tl.program_id(0) // bundles).to(tl.int64)
    width = (STEP if ONE_STEP else steps * STEP) * (2 if SPLIT else 1)
    line, along = bundle * ROWS + tl.arange(0, ROWS), tl.arange(0, STEP)
    own = (problem * padded + own_at) * PAD + line
    x = points + own[:, None] * width + along[None, :]
    x_high = tl.load(x)
    x_low = tl.load(x + STEP) if SPLIT else x_high
    factor, own_biases = tl.load(factors + 2 * problem), tl.load(biases + own)
    top = tl.load(goals + 2 * problem * lines + line, mask=line < lines, other=0)
    left = tl.load(goals + (2 * problem + 1) * lines + line, mask=line < lines, other=0)
    found = tl.full((ROWS,), -1, tl.int32)
    for first in range(0, length, COLS):
        column = first + tl.arange(0, COLS)
        other = (problem * padded + other_at) * PAD + column
        product = products(
            x, points + other[None, :] * width + along[:, None], x_high, x_low, steps, SPLIT, ONE_STEP
        )
        if ROOT:
            product = tl.sqrt(tl.abs(product))
        value = product * factor + tl.load(biases + other)[None, :]
        weight = (
            tl.maximum(value + own_biases[:, None], 0)
            if QUADRATIC
            else tl.exp2(tl.minimum(value - top[:, None], 0))
        )
        before = tl.cumsum(weight, 1) - weight
        found = tl.maximum(
            found, tl.max(tl.where((weight > 0) & (before < left[:, None]), column[None, :], -1), 1)
        )
        left -= tl.sum(weight, 1)
    tl.store(drawn + problem * lines + line, found, mask=line < lines)
