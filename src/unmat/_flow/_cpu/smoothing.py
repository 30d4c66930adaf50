"""Over-relaxed Sinkhorn on a sparse graph, on the arrays of a ``Scaled``."""

import math
from typing import Any

import numpy as np

from ..._core._cpu.distances import Array
from ..._runtime.cpu import jit_with_sums_in_any_order


@jit_with_sums_in_any_order
def balance(
    starts: Array, others: Array, kernel: Array, weights: Array, scalings: Array, unit_rows: int, most: float,
    overshoot: float,
) -> float:  # fmt: skip
    """Take each node in turn, and return the sum of their errors."""
    error = 0.0
    for node in range(len(weights)):
        own, weight, total = scalings[node], weights[node], 0.0
        for arc in range(np.uint64(starts[node]), np.uint64(starts[node + 1])):
            other: Any = np.uint32(others[arc])
            flow = own * kernel[arc] * scalings[other]
            total += min(flow, 1.0) if min(node, other) < unit_rows else flow
        error += abs(total - weight)
        step = math.log(min(max(weight / total, 1e-30), 1e30))
        step += overshoot * (math.log1p(step) if step > 0 else step)
        scalings[node] = min(max(own * math.exp(step), 1 / most), most)
    return error
