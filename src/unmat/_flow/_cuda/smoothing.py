"""Sinkhorn on a sparse graph, in one launch."""

from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES, MAX_TEAM, team_memory
from ..._runtime import Kernel, cdiv, gpu, kernel_variants, next_power_of_two
from ..smoothing import MOST_SCALING, OVERSHOOT_DELAY, Scaled

THREADS, ARCS_PER_LANE, MAX_WARP_ARCS = 1024, 4, 2048


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "balance_graph")


def _lanes(arcs_a_node: int) -> int:
    return 0 if arcs_a_node > MAX_WARP_ARCS else min(32, next_power_of_two(arcs_a_node // ARCS_PER_LANE))


def balance(scaled: Scaled, rounds: int, tolerance: float) -> Tensor:
    device, n, edges = scaled.weights.device, scaled.n, len(scaled.others) // 2
    m, error = len(scaled.weights) - n, scaled.weights.new_empty(())
    team = min(gpu.limits(device).multiprocessors, MAX_TEAM, cdiv(edges, 2 * THREADS))
    _memory, mailboxes = team_memory(0, 1, team, device)()
    fields = {
        name: part.data_ptr() if isinstance(part, Tensor) else part for name, part in scaled._asdict().items()
    }
    kernel().bind(device, team, THREADS, GROUP_BYTES, cooperative=team > 1)(
        **fields, m=m, row_lanes=_lanes(edges // n), column_lanes=_lanes(edges // m), rounds=rounds,
        tolerance=tolerance, most_scaling=MOST_SCALING, overshoot_delay=OVERSHOOT_DELAY,
        error=error.data_ptr(), team_blocks=team, mailboxes=mailboxes,
    )  # fmt: skip
    return error
