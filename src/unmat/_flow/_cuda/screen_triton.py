"""A Tensor Core pass over implicit costs that keeps a few hundred candidates for each row."""

import triton
import triton.language as tl


@triton.jit
def _mantissa(number):  # type: ignore[no-untyped-def]
    """Hash an integer to 23 bits."""
    bits = number.to(tl.uint32) * 0x7FEB352D
    return (bits ^ bits >> 15) * 0x2C1B3C6D >> 9


@triton.jit
def _rough_logarithm(x):  # type: ignore[no-untyped-def]
    """Return about 2¹⁵ (log₂ x + 383), which is what a float's bits count, with no conversion."""
    return ((x.to(tl.int32, bitcast=True) >> 8) + 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["row_count", "column_count", "columns_per_part", "depth", "skipped", "seed"])
def screen_columns(  # type: ignore[no-untyped-def]
    x,  # [N, depth] float16
    y,  # [M, depth] float16
    bias,  # [M] float32
    rows,  # [row_count] int32: which rows of x to screen
    values,  # [row_count, parts, SLOTS] float32
    columns,  # [row_count, parts, SLOTS] int32
    runner_up,  # [row_count, parts] float32; not found if NOISY
    row_count,
    column_count,
    columns_per_part,  # a multiple of SLOTS
    depth,  # in units of STEP
    skipped,  # steps at the start, which hold the low halves
    temperature,  # of Gumbel noise, which also adds a constant
    seed,
    NOISY: tl.constexpr,
    ROWS: tl.constexpr,
    SLOTS: tl.constexpr,
    STEP: tl.constexpr,
):
    """Find the least of ``x[i] · y[j] + bias[j]`` in each slot, and the least that any slot drops.

    Column j falls in slot j % SLOTS of its part. A slot is one element of the accumulator, so the
    loop needs no exchange between threads.
    """
    part, parts = tl.program_id(1), tl.num_programs(1)
    places = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    wanted = places < row_count
    slots, along = tl.arange(0, SLOTS), tl.arange(0, STEP)
    numbers = tl.load(rows + places, mask=wanted, other=0)
    x_rows = x + numbers.to(tl.int64)[:, None] * depth * STEP
    row_keys, slot_keys = _mantissa(numbers) * 509 + numbers, _mantissa(slots + SLOTS * seed) | 0x3F800000
    noise_unit = temperature * (0.693147 / 2**15)
    best = tl.full((ROWS, SLOTS), float("inf"), tl.float32)
    second = tl.full((ROWS, SLOTS), float("inf"), tl.float32)
    best_start = tl.zeros((ROWS, SLOTS), tl.int32)
    first = part * columns_per_part
    for start in tl.range(first, tl.minimum(first + columns_per_part, column_count), SLOTS, flatten=True):
        present = start + slots < column_count
        y_rows = y + tl.where(present, start + slots, 0).to(tl.int64)[None, :] * depth * STEP
        product = tl.zeros((ROWS, SLOTS), tl.float32)
        for step in range(skipped, depth):
            at = step * STEP + along
            product = tl.dot(tl.load(x_rows + at[None, :]), tl.load(y_rows + at[:, None]), product)
        value = product + tl.load(bias + start + slots, mask=present, other=float("inf"))[None, :]
        if NOISY:
            bits = _mantissa(row_keys + start + seed)[:, None] ^ slot_keys[None, :]
            value += noise_unit * _rough_logarithm(bits.to(tl.float32, bitcast=True) - (1 - 2.0**-24))
        else:
            second = tl.minimum(second, tl.maximum(best, value))
        best_start = tl.where(value < best, start, best_start)
        best = tl.minimum(best, value)
    cells = places.to(tl.int64) * parts + part
    tl.store(values + cells[:, None] * SLOTS + slots[None, :], best, mask=wanted[:, None])
    tl.store(
        columns + cells[:, None] * SLOTS + slots[None, :], best_start + slots[None, :], mask=wanted[:, None]
    )
    tl.store(runner_up + cells, tl.min(second, 1), mask=wanted)
