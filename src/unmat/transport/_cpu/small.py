"""Sinkhorn from start to end in compiled code, for problems that one core takes as quickly as several."""

import functools
import math

import numpy as np
from numba.extending import register_jitable

from ..._runtime.cpu import jit, jit_with_sums_in_any_order
from . import rounds
from .rounds import LEAST_EXPONENT, Array, Rules, State

assert LEAST_EXPONENT == -900
_LOWEST, _LOG2_E = float(np.finfo(np.float64).min), math.log2(math.e)
_ROUNDER = 1.5 * 2.0**52  # Adding it leaves the nearest integer in a number's low bits.
_TAYLOR = tuple(math.log(2) ** power / math.factorial(power) for power in range(13))
_jit_with_fused_products = functools.partial(jit, fastmath={"contract"})


@register_jitable(fastmath={"contract"})
def _power_of_two(x: float) -> float:
    """For x ≤ 0. Unlike a call to the maths library, it vectorises."""
    rounded = x + _ROUNDER
    rest, c = x - (rounded - _ROUNDER), _TAYLOR
    square = rest * rest
    even = c[0] + square * (
        c[2] + square * (c[4] + square * (c[6] + square * (c[8] + square * (c[10] + square * c[12]))))
    )
    odd = c[1] + square * (c[3] + square * (c[5] + square * (c[7] + square * (c[9] + square * c[11]))))
    whole = np.int64(np.float64(rounded).view(np.int64) + 1023 << 52).view(np.float64)
    return 0.0 if x < LEAST_EXPONENT else (even + rest * odd) * whole


@register_jitable
def _ordered(bits: np.int64) -> np.int64:
    """Floats' maxima vectorise only as integers of the same order. This is its own inverse."""
    return np.int64(bits ^ (bits >> 63 & 0x7FFFFFFFFFFFFFFF))


@_jit_with_fused_products
def make_kernel(costs: Array, state: State, kernel: Array, first: int) -> None:
    """Make the kernel's rows from ``first`` on, and their tops."""
    biases, rate = state.biases, _LOG2_E / state.progress[0]["epsilon"]
    for i in range(len(costs)):
        row, terms, highest = costs[i], kernel[first + i], _ordered(np.float64(_LOWEST).view(np.int64))
        for j in range(len(row)):
            highest = max(highest, _ordered(np.float64(biases[j] - row[j]).view(np.int64)))
        state.tops[first + i] = top = np.int64(_ordered(highest)).view(np.float64)
        for j in range(len(row)):
            terms[j] = _power_of_two((biases[j] - row[j] - top) * rate)


@jit_with_sums_in_any_order
def _dot(x: Array, y: Array) -> float:
    total = 0.0
    for j in range(len(x)):
        total += x[j] * y[j]
    return total


@_jit_with_fused_products
def sweep(kernel: Array, state: State, inverse_relax: float) -> None:
    """Take both products in one read of the kernel's first rows."""
    epsilon, a, tops = state.progress[0]["epsilon"], state.a, state.tops
    row_sums, u, v, sums = state.row_sums, state.u, state.v, state.column_sums
    for i in range(len(kernel)):
        row = kernel[i]
        row_sums[i] = _dot(row, v)
        u[i] = scaling = rounds.row_scaling(a[i], tops[i], row_sums[i], epsilon, inverse_relax)
        for j in range(len(row)):
            sums[j] += scaling * row[j]


@_jit_with_fused_products
def _balance_from_costs(costs: Array, biases: Array, state: State) -> None:
    epsilon, tops, sums = state.progress[0]["epsilon"], state.balancing, state.column_sums
    tops[:], sums[:], rate = _LOWEST, 0, _LOG2_E / epsilon
    for i in range(len(costs)):
        row, bias = costs[i], biases[i]
        for j in range(len(row)):
            tops[j] = bias - row[j] if bias - row[j] > tops[j] else tops[j]
    for i in range(len(costs)):
        row, bias = costs[i], biases[i]
        for j in range(len(row)):
            sums[j] += _power_of_two((bias - row[j] - tops[j]) * rate)
    for j in range(len(tops)):
        tops[j] = -(tops[j] + epsilon * math.log(sums[j]))


@jit
def solve_each(
    costs: Array, a: Array, b: Array, start: Array, scales: Array, results: Array, kernel: Array,
    first: int, stop: int, epsilons: Array, last_round: int, tolerance: float, of_rows: float,
    of_columns: float, update: int,
) -> None:  # fmt: skip
    """Solve problems of ``costs`` [B, N, M]. What is not given is empty, and the rest are the ``Rules``."""
    (_, n, m), rules = costs.shape, Rules(epsilons, last_round, tolerance, of_rows, of_columns, update)
    for at in range(first, stop):
        state = rounds.begin(n, m, a[at], b[at], start[at], scales[at] if len(scales) else 1.0, rules)
        while True:
            if rounds.open_round(state, rules):
                make_kernel(costs[at], state, kernel, np.int64(0))
            sweep(kernel, state, rules.row_inverse_relax)
            if not rounds.balance_columns(state):
                _balance_from_costs(costs[at], rounds.row_biases(state, rules), state)
            if rounds.close_round(state, rules, results[at]):
                break
