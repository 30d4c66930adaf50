"""Matches queries to a batch's ragged lists of targets, in one solve and with no wait for the device."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..assignment import solve

Pairs = list[tuple[Tensor, Tensor]]  # for each image: queries in order, and their targets


class Targets:
    """A batch's targets as [images, most], whose padding repeats one of them. The layers share it."""

    def __init__(self, labels: Sequence[Tensor], device: torch.device) -> None:
        self.counts = [own.shape[0] for own in labels]
        is_real = np.arange(max(self.counts)) < np.array(self.counts)[:, None]
        places = np.where(is_real, is_real.cumsum().reshape(is_real.shape) - 1, 0)
        self.is_real, self.places = (
            torch.from_numpy(x).to(device, non_blocking=True) for x in (is_real, places)
        )
        self.labels = self.padded(labels).long()
        self.masks: Any = None

    def padded(self, parts: Sequence[Tensor], *shape: int) -> Tensor:
        """An image without targets may give them any shape and dtype."""
        if not (filled := [part for part, count in zip(parts, self.counts, strict=True) if count]):
            return self.places.new_empty(*self.places.shape, *shape)
        return torch.cat(filled).to(self.places.device)[self.places]


def best_pairs(cost: Tensor, targets: Targets, groups: int, on_host: bool) -> list[Pairs]:
    """Match within each group of queries, for costs [layers, images, targets, queries]."""
    (layers, images, most, queries), is_real = cost.shape, targets.is_real
    size = queries // groups
    if most:
        # A broken prediction costs more than any set of sound ones, so it is matched last. The
        # dtype's maximum would do that too, but would round the sound costs away in the duals.
        finite = cost.nan_to_num(0, 0, 0)
        worst = torch.linalg.vector_norm(finite, math.inf).clamp_(1, torch.finfo(cost.dtype).max / (4 * most))
        cost = torch.where(finite == cost, cost, worst.mul_(3 * most))
    if groups > 1:
        cost = cost[..., : groups * size].unflatten(3, (groups, size)).transpose(2, 3)
        is_real = is_real[:, None]
    # The remainder turns −1 into a query past the last.
    chosen = solve(cost, row_mask=is_real.expand(cost.shape[:-1]), check=False).columns % (queries + 1)
    if groups > 1:
        chosen = (chosen + size * torch.arange(groups, device=chosen.device)[:, None]).flatten(2)

    # The number of pairs is known on the host, so sorting the unmatched to the end needs no wait.
    sources, order = chosen.sort()
    sides = sources.flatten(), (order % most if groups > 1 and most else order).flatten()
    pairs = [groups * min(size, count) for count in targets.counts]
    cuts = [length for count in pairs for length in (count, groups * most - count)] * layers
    of_queries, of_targets = ((side.cpu() if on_host else side).split_with_sizes(cuts)[::2] for side in sides)
    found = list(zip(of_queries, of_targets, strict=True))
    return [found[first : first + images] for first in range(0, len(found), images)]
