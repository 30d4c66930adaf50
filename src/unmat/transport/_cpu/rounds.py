"""Sinkhorn's rounds for one problem, as ``reference.py`` takes them, about a kernel that others multiply by.

The kernel is K = b exp((anchors − cost − tops) / ε), with each row's greatest at 1, so the plan is
u K v for v = exp((g − anchors) / ε) (Schmitzer 2019). It is made again when ε changes or v grows large.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from ..._runtime.cpu import jit
from .._annealing import COOLING, MOST_ERROR, MOST_PULL, OVERSHOOT, change_of_level, judge_round
from .._problem import ACCELERATED, SYMMETRIC

Array = NDArray[Any]

assert (COOLING, MOST_ERROR, MOST_PULL, OVERSHOOT) == (4, 2.001, 30, 0.8)
assert (ACCELERATED, SYMMETRIC) == (1, 2)
register_jitable(change_of_level)
register_jitable(judge_round)

# A kernel has dropped its terms below 2 ** LEAST_EXPONENT. Within these bounds, that shows in no sum.
LEAST_EXPONENT, _LEAST_SUM, _MOST_DRIFT = -900, 2.0**-750, 50.0

_NUMBERS = ("scale", "mass", "epsilon", "kernel_epsilon", "last_error")
_COUNTS = ("round", "level", "age", "coolings", "pushes")
_PROGRESS = np.dtype([(name, "f8") for name in _NUMBERS] + [(name, "i8") for name in _COUNTS])


class Rules(NamedTuple):
    """The settings, as numbers."""

    epsilons: Array
    last_round: int
    tolerance: float  # or -1
    row_inverse_relax: float
    column_inverse_relax: float
    update: int


class State(NamedTuple):
    """A solve on its way."""

    progress: Array  # of one record
    a: Array
    f: Array
    tops: Array
    row_sums: Array  # K v
    u: Array
    b: Array
    g: Array
    anchors: Array
    biases: Array  # anchors + ε log b
    v: Array
    column_sums: Array  # Kᵀ u
    balancing: Array  # the g that would give each column exactly its weight
    pull: Array
    push: Array


@jit
def _read_side(given: Array, start: Array, weights: Array, potentials: Array) -> float:
    mass = 0.0
    for k in range(len(weights)):
        weight = given[k] if len(given) else 1 / len(weights)
        weights[k] = weight = weight if 0 <= weight < math.inf else math.nan
        potentials[k] = start[k] if len(start) and weight > 0 and abs(start[k]) < math.inf else 0
        mass += weight
    return mass


@jit
def begin(n: int, m: int, a: Array, b: Array, start: Array, scale: float, rules: Rules) -> State:
    """``a`` and ``b`` are empty for uniform weights, and ``start`` for none."""
    rows, cols = np.zeros((5, n)), np.zeros((9, m))
    state = State(
        np.zeros(1, _PROGRESS), rows[0], rows[1], rows[2], rows[3], rows[4],
        cols[0], cols[1], cols[2], cols[3], cols[4], cols[5], cols[6], cols[7], cols[8],
    )  # fmt: skip
    of_a, of_b = _read_side(a, start[:0], state.a, state.f), _read_side(b, start[n:], state.b, state.g)
    now, is_stranded = state.progress[0], of_b == 0 and of_a > 0 and rules.row_inverse_relax == 0
    now["scale"], now["mass"], now["last_error"] = (
        scale,
        math.nan if is_stranded else of_b + 0 * of_a,
        math.inf,
    )
    return state


@jit
def open_round(state: State, rules: Rules) -> bool:
    """Set ε and v. Returns whether the kernel has to be made, from the biases."""
    now, g, anchors = state.progress[0], state.g, state.anchors
    epsilon = (
        rules.epsilons[min(now["round"], len(rules.epsilons) - 1)] * now["scale"] * COOLING ** now["level"]
    )
    now["epsilon"], is_stale = epsilon, epsilon != now["kernel_epsilon"]
    for j in range(len(g)):
        drift = 0.0 if g[j] == anchors[j] else (g[j] - anchors[j]) / epsilon
        is_stale |= not abs(drift) < _MOST_DRIFT
        state.v[j] = math.exp(drift)
    if is_stale:
        now["kernel_epsilon"] = epsilon
        for j in range(len(g)):
            anchors[j], state.v[j] = g[j], 1
            state.biases[j] = -math.inf if g[j] == math.inf else g[j] + epsilon * math.log(state.b[j])
    state.column_sums[:] = 0
    return is_stale


@register_jitable
def _damped(balancing: float, epsilon: float, inverse_relax: float) -> float:
    if inverse_relax == 0:  # A line that can reach no other is infeasible.
        return balancing + 0 * balancing
    return balancing / (1 + epsilon * inverse_relax)


@register_jitable
def _row_potential(top: float, total: float, epsilon: float, inverse_relax: float) -> float:
    return _damped(-(top + epsilon * math.log(total)), epsilon, inverse_relax)


@register_jitable
def row_scaling(weight: float, top: float, total: float, epsilon: float, inverse_relax: float) -> float:
    """Return a row's u. Relaxed, it gets its weight times exp(−f / relax)."""
    if weight == 0 or (total == 0 and inverse_relax > 0):
        return 0.0
    if inverse_relax > 0:
        weight *= math.exp(-_row_potential(top, total, epsilon, inverse_relax) * inverse_relax)
    return weight / total


@jit
def scale_rows(state: State, rules: Rules, start: int, stop: int) -> None:
    """Set u from the row sums."""
    epsilon = state.progress[0]["epsilon"]
    for i in range(start, stop):
        state.u[i] = row_scaling(
            state.a[i], state.tops[i], state.row_sums[i], epsilon, rules.row_inverse_relax
        )


@jit
def set_f(state: State, rules: Rules) -> None:
    """Most rounds need only u."""
    epsilon = state.progress[0]["epsilon"]
    for i in range(len(state.f)):
        if state.a[i] != 0:
            state.f[i] = _row_potential(state.tops[i], state.row_sums[i], epsilon, rules.row_inverse_relax)


@jit
def row_biases(state: State, rules: Rules) -> Array:
    """Return what the rows add to the negated costs."""
    set_f(state, rules)
    biases, epsilon = np.empty(len(state.f)), state.progress[0]["epsilon"]
    for i, f in enumerate(state.f):
        biases[i] = -math.inf if f == math.inf else f + epsilon * math.log(state.a[i])
    return biases


@jit
def balance_columns(state: State) -> bool:
    """Set ``balancing`` from the column sums. Returns False if one of them has lost digits."""
    epsilon, least = state.progress[0]["epsilon"], 1e-290
    for u in state.u:
        least = max(least, _LEAST_SUM * u)
    for j, g in enumerate(state.g):
        if state.b[j] == 0 or g == math.inf:
            state.balancing[j] = g
            continue
        ratio = state.column_sums[j] / state.b[j]
        if not (state.column_sums[j] > least and 1e-290 < ratio < math.inf):
            return False
        state.balancing[j] = state.anchors[j] - epsilon * math.log(ratio)
    return True


@jit
def _translation(state: State, rules: Rules) -> float:
    epsilon, inverse_relax, moved, wanted = state.progress[0]["epsilon"], rules.column_inverse_relax, 0.0, 0.0
    for j, proposal in enumerate(state.balancing):
        if state.b[j] != 0 and proposal != math.inf:
            moved += state.b[j] * math.exp((state.g[j] - proposal) / epsilon - proposal * inverse_relax)
            wanted += state.b[j] * math.exp(-proposal * inverse_relax)
    gap = math.log(np.float64(moved) / wanted)
    return gap / (rules.row_inverse_relax + inverse_relax) if 1e-14 < abs(gap) < math.inf else 0.0


@jit
def _write_side(
    weights: Array, potentials: Array, epsilon: float, inverse_relax: float, result: Array
) -> float:
    """Returns the mass that the rounding of the potentials can misplace."""
    rounding = 0.0
    for k, potential in enumerate(potentials):
        kept = math.exp(min(-potential * inverse_relax, 0)) if inverse_relax > 0 else 1
        rounding += weights[k] * kept * min(abs(potential) * (2.0**-53 / epsilon), 1)
        result[k] = potential
    return rounding


@jit
def _finish(state: State, rules: Rules, error: float, result: Array) -> None:
    set_f(state, rules)
    now = state.progress[0]
    rounding = _write_side(state.a, state.f, now["epsilon"], rules.row_inverse_relax, result)
    rounding += _write_side(
        state.b, state.g, now["epsilon"], rules.column_inverse_relax, result[len(state.a) :]
    )
    result[-2], result[-1] = max(error, rounding / now["mass"] if now["mass"] else 0), now["round"]
    if math.isnan(error):
        result[:-1] = math.nan


@jit
def close_round(state: State, rules: Rules, result: Array) -> bool:
    """Take the step to the next g, or else write the packed result and return True."""
    now, b, g, proposals, push = state.progress[0], state.b, state.g, state.balancing, state.push
    epsilon, error, slope = now["epsilon"], 0.0, 0.0
    inverse_unit = 1 / epsilon + rules.column_inverse_relax
    for j in range(len(b)):
        if b[j] != 0:
            proposals[j] = _damped(proposals[j], epsilon, rules.column_inverse_relax)
            exponent = 0.0 if proposals[j] == g[j] else (g[j] - proposals[j]) * inverse_unit
            excess = math.expm1(80 if exponent > 80 else exponent)
            state.pull[j] = pull = -min(excess, MOST_PULL)
            error, slope = error + b[j] * abs(excess), slope + b[j] * pull * (push[j] + pull)
    error = error / now["mass"] if now["mass"] else 0.0
    may_stop = now["round"] >= len(rules.epsilons) - 1 and now["level"] == 0
    if now["round"] == rules.last_round or math.isnan(error) or (may_stop and error <= rules.tolerance):
        _finish(state, rules, error, result)
        return True

    shift, is_setback = 0.0, False
    if rules.update == SYMMETRIC:
        set_f(state, rules)
    elif rules.row_inverse_relax + rules.column_inverse_relax > 0:
        shift = _translation(state, rules)
    if rules.update == ACCELERATED:
        is_setback, is_slow = judge_round(error, now["last_error"], now["pushes"] > 0)
        age, left, may_heat = now["age"] + 1, rules.last_round - now["round"], is_slow and not now["coolings"]
        change = change_of_level(now["level"], age, may_heat, error, rules.tolerance, left, False)
        now["level"], now["age"] = now["level"] + change, age * (change == 0)
        now["coolings"] += change < 0
        now["pushes"] = change == 0 and is_slow and slope > 0 and error < MOST_ERROR
        now["last_error"] = now["last_error"] if is_setback else error
    for j in range(len(b)):
        last_push, push[j] = push[j], push[j] + (1 + OVERSHOOT) * state.pull[j] if now["pushes"] else 0
        if b[j] != 0 and rules.update == SYMMETRIC:
            g[j] = (g[j] + 2 * state.f[j] + proposals[j]) / 4
        elif b[j] != 0:
            g[j] = (
                g[j] - last_push / inverse_unit
                if is_setback
                else proposals[j] - shift + push[j] / inverse_unit
            )
    now["round"] += 1
    return False
