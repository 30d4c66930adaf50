"""The network simplex method, in one launch for a batch."""

import torch
from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES, MAX_TEAM, team_memory
from ..._runtime import Kernel, address, cdiv, gpu, kernel_variants, next_power_of_two
from ..network import Forest, Network

MAX_THREADS = 1024
MAX_SOLO_NODES, NODES_PER_MEMBER = 12288, 1024
# In a window. A team, whose pivots are dearer, looks further for a good one.
EDGES_PER_THREAD, EDGES_PER_MEMBER_THREAD = 8, 128
_NODE_BYTES, _STEP_BYTES, _PADDING = 32, 24, 128


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "network_simplex")


def optimise(network: Network, forest: Forest, reaches: Tensor, budget: int) -> Tensor:
    (batch, nodes), device = forest.parents.shape, reaches.device
    limits = gpu.limits(device)
    team = 1 if nodes <= MAX_SOLO_NODES else cdiv(nodes, NODES_PER_MEMBER)
    team = max(1, min(team, limits.multiprocessors // batch, MAX_TEAM))
    threads = max(32, min(MAX_THREADS, next_power_of_two(nodes)))
    arrays = _NODE_BYTES * nodes + 2 * _STEP_BYTES * min(nodes, kernel().constants.NEAR_STEPS) + _PADDING
    shared = 0 if team > 1 else min(arrays, limits.shared_bytes - GROUP_BYTES)
    words = cdiv(arrays * (shared < arrays) + _STEP_BYTES * nodes, 16) * 2
    workspace, mailboxes = team_memory(batch * words, batch, team, device)()
    window = team * threads * (EDGES_PER_THREAD if team == 1 else EDGES_PER_MEMBER_THREAD)
    optimal = torch.empty(batch, dtype=torch.bool, device=device)
    tensors = forest._asdict() | {
        name: getattr(network, name) for name in ("costs", "rows", "columns", "demands")
    }
    kernel().bind(device, batch * team, threads, GROUP_BYTES + shared, cooperative=team > 1)(
        **{name: address(tensor) for name, tensor in tensors.items()},
        reaches=reaches.data_ptr(), optimal=optimal.data_ptr(), n=network.n, m=network.m,
        edge_count=network.costs.shape[1], unit_rows=network.unit_rows, budget=budget,
        least_gain=network.least_gain, window=window,
        workspace=workspace.data_ptr(), workspace_bytes=8 * words, shared_bytes=shared, team_blocks=team,
        mailboxes=mailboxes,
    )  # fmt: skip
    return optimal
