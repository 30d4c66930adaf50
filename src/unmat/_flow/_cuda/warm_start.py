"""Sinkhorn on a batch's whole problems, in one launch. Its prices save about seven pivots in eight."""

import torch
from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES
from ..._runtime import Kernel, gpu, kernel_variants, next_power_of_two
from ..network import COLD_REACH, Network

MAX_THREADS, ROUNDS, LEAST_NODES = 1024, 64, 48
_COSTS_PER_THREAD, _COOLING = 8, 1e-3  # The second is of all the rounds together.


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "warm_start")


def warm_prices(network: Network, supplies: Tensor) -> tuple[Tensor, Tensor] | None:
    (batch, m), n, device = network.demands.shape, network.n, supplies.device
    shared_bytes = GROUP_BYTES + kernel().constants.COLUMN_BYTES * m
    if network.unit_rows or n + m < LEAST_NODES or shared_bytes > gpu.limits(device).shared_bytes:
        return None
    prices, reaches = (supplies.new_empty(shape, dtype=torch.float64) for shape in ((batch, m), batch))
    lanes, supplies = min(32, next_power_of_two(m // _COSTS_PER_THREAD)), supplies.contiguous()
    kernel().bind(device, batch, max(32, min(MAX_THREADS, next_power_of_two(n * lanes))), shared_bytes)(
        costs=network.costs.data_ptr(), supplies=supplies.data_ptr(), demands=network.demands.data_ptr(),
        prices=prices.data_ptr(), reaches=reaches.data_ptr(), n=n, m=m, lanes=lanes, rounds=ROUNDS,
        cooling=_COOLING ** (1 / ROUNDS), cold_reach=COLD_REACH,
    )  # fmt: skip
    return prices, reaches
