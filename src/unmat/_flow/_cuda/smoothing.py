"""Sinkhorn on a sparse graph, in one launch."""

import torch
from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES, MAX_TEAM, team_memory
from ..._runtime import Kernel, cdiv, gpu, kernel_variants, next_power_of_two
from ..smoothing import MOST_SCALING, OVERSHOOT_DELAY, Scaled

THREADS, ARCS_PER_LANE, MOST_ARCS_PER_LANE = 1024, 4, 64


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "balance_graph")


def balance(scaled: Scaled, rounds: int, tolerance: float) -> Tensor:
    device, n, edges = scaled.weights.device, scaled.n, len(scaled.others) // 2
    m, error = len(scaled.weights) - n, scaled.weights.new_empty(())
    team = min(gpu.limits(device).multiprocessors, MAX_TEAM, cdiv(edges, 2 * THREADS))
    _memory, mailboxes = team_memory(0, 1, team, device)()
    row_lanes, column_lanes = (
        min(32, next_power_of_two(edges // lines // ARCS_PER_LANE)) for lines in (n, m)
    )
    arcs = scaled.starts.diff()
    is_heavy = torch.cat(
        [arcs[:n] > row_lanes * MOST_ARCS_PER_LANE, arcs[n:] > column_lanes * MOST_ARCS_PER_LANE]
    )
    heavy = is_heavy.nonzero()
    fields = {
        name: part.data_ptr() if isinstance(part, Tensor) else part for name, part in scaled._asdict().items()
    }
    kernel().bind(device, team, THREADS, GROUP_BYTES, cooperative=team > 1)(
        **fields, m=m, row_lanes=row_lanes, column_lanes=column_lanes, most_arcs_per_lane=MOST_ARCS_PER_LANE,
        heavy=heavy.data_ptr(), heavy_rows=int(is_heavy[:n].sum()), heavy_count=len(heavy), rounds=rounds,
        tolerance=tolerance, most_scaling=MOST_SCALING, overshoot_delay=OVERSHOOT_DELAY,
        error=error.data_ptr(), team_blocks=team, mailboxes=mailboxes,
    )  # fmt: skip
    return error
