"""Balanced routing."""

import torch
from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES, MAX_TEAM, team_memory
from ..._runtime import Kernel, address, cdiv, contiguous, gpu, kernel_variants, next_power_of_two

_THREADS = 512


@kernel_variants()
def kernel() -> Kernel:
    return Kernel(__file__, "route_tokens")


def route(logits: Tensor, mask: Tensor | None, top_k: int, capacity_factor: float) -> Tensor:
    (batch, tokens, experts), device = logits.shape, logits.device
    scores, mask = logits.float().contiguous(), contiguous(mask)
    lanes = min(32, next_power_of_two(experts // 8))
    most = min(gpu.limits(device).multiprocessors // batch, MAX_TEAM)
    team = max(1, min(tokens * lanes // (2 * _THREADS), most))
    max_lanes = cdiv(tokens * top_k, experts)
    threads = max(32, min(_THREADS, next_power_of_two(tokens * lanes)))
    words = tokens + experts * (max_lanes + 5)
    chosen = logits.new_empty(batch, tokens, top_k, dtype=torch.int64)
    workspace, mailboxes = team_memory(batch * words, batch, team, device)()
    kernel().bind(device, batch * team, threads, GROUP_BYTES + 4 * experts, cooperative=team > 1)(
        scores=scores.data_ptr(), mask=address(mask), chosen=chosen.data_ptr(), team=team,
        workspace=workspace.data_ptr(), mailboxes=mailboxes, words=words, tokens=tokens, experts=experts,
        top_k=top_k, lanes=lanes, max_lanes=max_lanes, capacity_factor=capacity_factor,
    )  # fmt: skip
    return chosen
