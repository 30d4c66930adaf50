"""What the launches of the solvers for sparse graphs share, as ``graph.cuh`` is for their kernels."""

from ..._core._cuda.groups import GROUP_BYTES, MAX_TEAM, team_memory
from ..._flow.edges import Edges
from ..._runtime import Kernel, cdiv, gpu
from .._matching import Matching

_ROWS_PER_BLOCK, _MAX_THREADS = 128, 1024


def launch_on_graph(kernel: Kernel, edges: Edges, matching: Matching, words: int, **fields: object) -> None:
    """Run a solver with a workspace for arrays of so many 8-byte ``words`` in all."""
    size, device = len(matching.prices), matching.prices.device
    team = min(gpu.limits(device).multiprocessors, MAX_TEAM, cdiv(size, _ROWS_PER_BLOCK))
    threads = min(_MAX_THREADS, 32 * cdiv(size, 64))
    # Rounding up leaves room for the arrays' padding, and lets graphs of nearly one size share a maker.
    workspace, mailboxes = team_memory((words // 4096 + 2) * 4096, 1, team, device)()
    arrays = matching._asdict() | {"starts": edges.starts, "rows": edges.rows, "targets": edges.columns}
    arrays |= {"costs": edges.costs, "workspace": workspace}
    kernel.bind(device, team, threads, GROUP_BYTES, cooperative=team > 1)(
        size=size, edge_count=len(edges.rows), team_blocks=team, mailboxes=mailboxes, **fields,
        **{name: array.data_ptr() for name, array in arrays.items()},
    )  # fmt: skip
