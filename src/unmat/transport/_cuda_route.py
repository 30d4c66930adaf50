"""Launches balanced routing on a GPU."""

import torch
from torch import Tensor

from .._runtime import launch
from .._runtime.memory import address
from . import _cuda_tasks as tasks
from ._cuda_plans import power_of_two_above

_THREADS = 512


def route(logits: Tensor, mask: Tensor | None, top_k: int, capacity_factor: float) -> Tensor:
    """Return the experts [B, tokens, top_k] of ``logits`` [B, tokens, experts], best first."""
    (batch, tokens, experts), device = logits.shape, logits.device
    scores, mask = logits.float().contiguous(), None if mask is None else mask.contiguous()
    lanes = min(32, power_of_two_above(experts // 8))
    spare = launch.device_limits(device).multiprocessors // batch
    team = max(1, min(spare, tokens * lanes // (2 * _THREADS), tasks.MAX_TEAM))
    max_lanes = -(-tokens * top_k // experts)
    words = tokens + experts * (max_lanes + 4)
    chosen = logits.new_empty(batch, tokens, top_k, dtype=torch.int64)
    workspace = chosen.new_empty(batch, words)
    mailboxes = chosen.new_zeros(batch, tasks.MAILBOX_WORDS) if team > 1 else None
    addresses = map(address, (scores, mask, chosen, workspace, mailboxes))
    fields = (*addresses, words, tokens, experts, top_k, team, lanes, max_lanes, capacity_factor)
    threads = max(32, min(_THREADS, power_of_two_above(tokens * lanes)))
    tasks.ROUTE.launch(device, batch * team, threads, tasks.GROUP_BYTES + 4 * experts, fields, team > 1)
    return chosen
