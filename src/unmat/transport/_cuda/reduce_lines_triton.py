"""Tensor Core passes over implicit costs, which total each line of a tile as it is made.

``points`` is [B, lines, planes × depth]: the rows and then the columns, each padded with zeros to a
multiple of ``PAD``, so that no load needs a mask. With ``SPLIT``, a second plane holds what rounding
took from the first. Counts of padded lines come in units of ``PAD``, which proves their alignment.
"""

import triton
import triton.language as tl

from ..._runtime import Constants
from . import pack_points

_MODES = Constants("transport/_cuda/operands.cuh")
PAD, COARSE, DONE = tl.constexpr(pack_points.PAD), tl.constexpr(_MODES.COARSE), tl.constexpr(_MODES.DONE)


@triton.jit
def products(  # type: ignore[no-untyped-def]
    x,  # pointers [ROWS, STEP] to the first step of the first plane
    y,  # pointers [STEP, COLS]
    x_high,  # what x points to, if there is one step
    x_low,
    steps,
    REFINED: tl.constexpr,
    ONE_STEP: tl.constexpr,
):
    """Return the tile of dot products, from the first plane or (``REFINED``) from both."""
    step: tl.constexpr = x.shape[1]
    kind: tl.constexpr = tl.float64 if x_high.dtype == tl.float64 else tl.float32
    tile = tl.zeros((x.shape[0], y.shape[1]), kind)
    if ONE_STEP:
        y_high = tl.load(y)
        if REFINED:  # The small terms go first, so that their sum is not rounded twice.
            tile = tl.dot(x_low, y_high, tile)
            tile = tl.dot(x_high, tl.load(y + step), tile)
        tile = tl.dot(x_high, y_high, tile, out_dtype=kind)
    else:
        small = tl.zeros(tile.shape, kind)
        for at in range(steps):
            x_part, y_part = tl.load(x + at * step), tl.load(y + at * step)
            if REFINED:
                small = tl.dot(tl.load(x + (steps + at) * step), y_part, small)
                small = tl.dot(x_part, tl.load(y + (steps + at) * step), small)
            tile = tl.dot(x_part, y_part, tile, out_dtype=kind)
        if REFINED:
            tile += small
    return tile


@triton.jit
def lowest(COUNT: tl.constexpr, REAL: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return Sinkhorn's first tops. They are finite, so that a line of masked columns gives 0 and not NaN."""
    return tl.full((COUNT,), -1.7e308 if tl.float64 == REAL else -3.4e38, REAL)


@triton.jit
def _total_piece(  # type: ignore[no-untyped-def]
    x,
    y,
    width,
    steps,
    factor,
    own_vectors,  # pointers [ROWS] to the biases; the margins are `padded` further on
    other_biases,  # pointers [COLS]
    padded,
    tiles,
    QUADRATIC: tl.constexpr,
    ROOT: tl.constexpr,
    REFINED: tl.constexpr,
    ONE_STEP: tl.constexpr,
):
    rows: tl.constexpr = x.shape[0]
    cols: tl.constexpr = y.shape[1]
    x_high = tl.load(x)
    x_low = tl.load(x + x.shape[1]) if REFINED else x_high
    total = tl.zeros((rows,), factor.dtype)
    count = tl.zeros((rows,), factor.dtype)
    if QUADRATIC:
        own, floor = tl.load(own_vectors), -tl.load(own_vectors + padded)
        top = tl.full((rows,), float("-inf"), factor.dtype)
    else:
        top = lowest(rows, factor.dtype)
    for tile in range(tiles):
        first = tile * cols
        product = products(x, y + first.to(tl.int64) * width, x_high, x_low, steps, REFINED, ONE_STEP)
        if ROOT:
            product = tl.sqrt(tl.abs(product))
        value = product * factor + tl.load(other_biases + first)[None, :]
        if QUADRATIC:
            slack = value + own[:, None]
            total += tl.sum(tl.maximum(slack, 0), 1)
            count += tl.sum(tl.where(slack > floor[:, None], 1.0, 0.0), 1)
            top = tl.maximum(top, tl.max(slack, 1))
        else:
            higher = tl.maximum(top, tl.max(value, 1))
            total = total * tl.exp2(top - higher) + tl.sum(tl.exp2(value - higher[:, None]), 1)
            top = higher
    return top, total, count


_SIZES = ["partial_words", "own_at", "other_at", "padded", "lines", "length", "pieces", "steps"]


@triton.jit(do_not_specialize=_SIZES)
def reduce_lines(  # type: ignore[no-untyped-def]
    points,
    vectors,  # [B, 2, padded]: biases and margins
    factors,  # [B]: what a product is multiplied by
    modes,  # [B]
    partials,  # [B, partial_words], each [values, pieces, lines]
    partial_words,
    own_at,  # where the lines to total start
    other_at,
    padded,
    lines,
    length,  # of a line
    pieces,  # that each line is cut into, to fill the GPU
    steps,  # the depth, in units of STEP
    QUADRATIC: tl.constexpr,
    ROOT: tl.constexpr,  # A product is a squared distance.
    SPLIT: tl.constexpr,
    ONE_STEP: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Total a piece of ROWS lines, in the form that sinkhorn.cuh or ascent.cuh merges."""
    bundles = tl.cdiv(lines, ROWS)
    bundle, rest = tl.program_id(0) % bundles, tl.program_id(0) // bundles
    piece, problem = rest % pieces, (rest // pieces).to(tl.int64)
    mode = tl.load(modes + problem)
    if mode == DONE:
        return
    all_tiles = tl.cdiv(length, COLS)
    span = tl.cdiv(all_tiles, pieces)
    tiles = tl.minimum(span, all_tiles - piece * span)
    width = (STEP if ONE_STEP else steps * STEP) * (2 if SPLIT else 1)
    line = bundle * ROWS + tl.arange(0, ROWS)
    own, other = own_at * PAD + line, other_at * PAD + piece * span * COLS + tl.arange(0, COLS)
    base, along = problem * padded * PAD, tl.arange(0, STEP)
    x = points + (base + own)[:, None] * width + along[None, :]
    y = points + (base + other)[None, :] * width + along[:, None]
    vectors += 2 * base
    factor = tl.load(factors + problem)
    out, plane = partials + problem * partial_words + piece * lines + line, pieces * lines
    present, refined = line < lines, mode & COARSE == 0
    operands = (x, y, width, steps, factor, vectors + own, vectors + other, padded * PAD, tiles)
    if SPLIT and refined:
        top, total, count = _total_piece(*operands, QUADRATIC, ROOT, SPLIT, ONE_STEP)
    else:
        top, total, count = _total_piece(*operands, QUADRATIC, ROOT, False, ONE_STEP)
    tl.store(out, total if QUADRATIC else top, mask=present)
    tl.store(out + plane, count if QUADRATIC else total, mask=present)
    if QUADRATIC:
        tl.store(out + 2 * plane, top, mask=present)
