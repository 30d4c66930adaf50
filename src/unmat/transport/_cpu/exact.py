"""What ``_exact_solution.py`` and the flow solver do around the simplex, for whole problems in compiled code.

PyTorch's calls for the same steps take as long as solving 128 × 128.
"""

import math

import numpy as np
import torch
from torch import Tensor

from ..._flow import FACTOR
from ..._flow._cpu import simplex
from ..._flow.network import COLD_REACH
from ..._flow.result import ACCEPTABLE, PIVOTS_A_NODE
from ..._runtime.cpu import jit, run_in_threads
from .._exact_solution import MOST_STRANDED, UNITS, Solution
from .rounds import Array

assert (FACTOR, ACCEPTABLE, PIVOTS_A_NODE, COLD_REACH) == (2.0**-32, 2.0**-27, 1000, 1024)
assert (MOST_STRANDED, UNITS) == (1e-9, 2.0**60)
_OPTIMAL, _WITHIN_TOLERANCE, _INFEASIBLE, _INVALID = range(4)


@jit
def _read_weights(a: Array, b: Array, n: int, amounts: Array, worths: Array) -> float:
    """Set each node's whole amount, and the share of the mass that its unit is. Returns the mass, or NaN."""
    m = len(amounts) - n
    if not len(a):
        for node in range(n + m):
            amounts[node], worths[node] = m if node < n else n, 1 / (n * m)
        return 1.0
    mass, surplus, largest_row, largest_column = a.sum(), 0, 0, n
    for node in range(n + m):
        weight = a[node] if node < n else b[node - n]
        if not (weight >= 0 and mass < math.inf):
            return math.nan
        worths[node] = max(weight / mass, 1e-300) if weight > 0 else 0.0
        amounts[node] = math.ceil(worths[node] * UNITS)
        surplus += amounts[node] if node < n else -amounts[node]
        largest_row = node if node < n and worths[node] > worths[largest_row] else largest_row
        largest_column = node if node >= n and worths[node] > worths[largest_column] else largest_column
    amounts[largest_column if surplus > 0 else largest_row] += abs(surplus)
    for node in range(n + m):
        worths[node] /= max(amounts[node], 1)
    return float(mass)


@jit
def _plant_leaves(
    given: Array, factor: float, amounts: Array, costs: Array, parents: Array, edges: Array, flows: Array
) -> float:
    """Scale the costs, and send each row to its best. Returns their magnitude, or NaN if any is invalid."""
    (n, m), magnitude, total = given.shape, 0.0, 0.0
    for j in range(n, n + m):
        parents[j], edges[j], flows[j] = -1, 0, -amounts[j]
    for i in range(n):
        least, best = math.inf, 0
        for j in range(m):
            costs[i * m + j] = cost = given[i, j] * factor if amounts[i] and amounts[n + j] else math.inf
            if not cost > -math.inf:
                return math.nan
            if cost < least:
                least, best = cost, j
        parents[i], edges[i], flows[i] = n + best if least < math.inf else -1, i * m + best, amounts[i]
        if least < math.inf:
            flows[n + best] += amounts[i]
            magnitude, total = magnitude + abs(least) * (amounts[i] / UNITS), total + amounts[i] / UNITS
    return magnitude / total if total else 0.0


@jit
def _read_forest(
    n: int, costs: Array, amounts: Array, worths: Array, parents: Array, edges: Array, flows: Array,
    potentials: Array, places: Array, numbers: Array,
) -> tuple[float, float, float, float]:  # fmt: skip
    """Write the entries and the duals. Returns the cost, its magnitude, the gap and the stranded share."""
    m, total = len(amounts) - n, max(float(amounts[:n].sum()), 1.0)
    cost, magnitude, gap, dust, stranded, duals = 0.0, 0.0, 0.0, 0.0, 0.0, numbers[1]
    for i in range(n):
        duals[i] = math.inf
        for j in range(m):
            duals[i] = min(duals[i], costs[i * m + j] + potentials[n + j])
    for node in range(n + m):
        i, j, amount = edges[node] // m, edges[node] % m, abs(flows[node])
        places[0, node], places[1, node], numbers[0, node] = i, j, 0
        if node >= n:
            duals[node] = 0 - potentials[node]
            gap += 2.0**-52 * abs(potentials[node]) * (amounts[node] / total)
        if parents[node] < 0:
            dust, stranded = (
                dust + flows[node] / total * potentials[node],
                stranded + max(flows[node], 0) / total,
            )
        elif amount:
            paid, price = costs[edges[node]], potentials[n + j]
            sent, taken = worths[i] * amount, worths[n + j] * amount
            numbers[0, node] = share = min(sent, taken)
            cost, magnitude = cost + share * paid, magnitude + share * abs(paid)
            gap += (paid + price - duals[i]) * (amount / total)
            gap += abs((sent - taken) * (duals[i] if sent > taken else price))
    return cost, magnitude, gap + abs(dust), stranded


@jit
def _solve_each(
    given: Array, factor: float, a: Array, b: Array, places: Array, numbers: Array, ends: Array
) -> None:
    _, n, m = given.shape
    costs, worths, potentials = np.empty((1, n * m)), np.empty(n + m), np.empty((1, n + m))
    amounts, flows = np.empty(n + m, np.int64), np.empty((1, n + m), np.int64)
    parents, edges, no_ends = (
        np.empty((1, n + m), np.int32),
        np.empty((1, n + m), np.int32),
        np.empty(0, np.int32),
    )
    no_full, optimal, reaches = np.empty((1, 0), np.bool_), np.empty(1, np.bool_), np.empty(1)
    for at in range(len(given)):
        ends[at, 0], ends[at, 1], ends[at, 2] = math.nan, math.inf, _INVALID
        mass = _read_weights(a[at], b[at], n, amounts, worths)
        if not math.isnan(mass):
            reaches[0] = COLD_REACH * _plant_leaves(
                given[at], factor, amounts, costs[0], parents[0], edges[0], flows[0]
            )
        if not math.isnan(mass) and not math.isnan(reaches[0]):
            potentials.fill(0)
            simplex.solve_each(
                n, m, np.int64(0), np.float64(0), costs, no_ends, no_ends, amounts[n:].reshape(1, m), parents,
                edges, flows, potentials, no_full, reaches, PIVOTS_A_NODE * (n + m), optimal,
            )  # fmt: skip
            cost, magnitude, gap, stranded = _read_forest(
                n,
                costs[0],
                amounts,
                worths,
                parents[0],
                edges[0],
                flows[0],
                potentials[0],
                places[at],
                numbers[at],
            )
            is_proved = optimal[0] and (gap <= ACCEPTABLE * magnitude or magnitude == 0)
            ends[at, 2] = _INFEASIBLE
            if stranded <= MOST_STRANDED or not optimal[0]:
                ends[at, 0], ends[at, 1] = (
                    cost / factor * mass,
                    gap / FACTOR * mass if optimal[0] else math.inf,
                )
                ends[at, 2] = _OPTIMAL if is_proved else _WITHIN_TOLERANCE
        for node in range(n + m):
            dual = numbers[at, 1, node]
            numbers[at, 0, node] *= mass
            numbers[at, 1, node] = dual / FACTOR if amounts[node] and dual < math.inf else 0
            if ends[at, 2] >= _INFEASIBLE:
                places[at, 0, node], places[at, 1, node] = 0, 0
                numbers[at, 0, node], numbers[at, 1, node] = 0, math.nan


def solve_tall(costs: Tensor, factor: float, a: Tensor | None, b: Tensor | None) -> Solution:
    """Solve a batch of matrices with no more columns than rows."""
    (batch, n, m), given = costs.shape, np.ascontiguousarray(costs.double().numpy())
    sides = [np.empty((batch, 0)) if side is None else np.ascontiguousarray(side.numpy()) for side in (a, b)]
    places, numbers, ends = (
        np.empty((batch, 2, n + m), np.int64),
        np.empty((batch, 2, n + m)),
        np.empty((batch, 3)),
    )

    def solve_some(start: int, stop: int) -> None:
        _solve_each(
            given[start:stop], factor, *(part[start:stop] for part in (*sides, places, numbers, ends))
        )

    run_in_threads(solve_some, batch, 10 * n * m, n * m * (n + m))
    parts = (
        places[:, 0],
        places[:, 1],
        numbers[:, 0],
        numbers[:, 1, :n],
        numbers[:, 1, n:],
        ends[:, 0],
        ends[:, 1],
    )
    return Solution(*(torch.from_numpy(part.copy()) for part in (*parts, ends[:, 2].astype(np.int64))))
