"""A process group, and the exchanges that the families are built from."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

# Its functions' default arguments hold the group that exists when it is first imported, and making an
# optimiser imports it. Such a group's threads outlive destroy_process_group, and can abort the exit.
if dist.is_available():
    import_module("torch.distributed.nn")

Group: TypeAlias = "dist.ProcessGroup | None"


class Ranks:
    """This process's place in a group.

    ``device`` carries the small messages about a call. It follows ``data``: a device, or anything on one.
    """

    def __init__(self, group: Group, data: object = None) -> None:
        if not dist.is_available() or not dist.is_initialized():
            raise RuntimeError(
                "Call torch.distributed.init_process_group first, in a program started by torchrun."
            )
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that includes this rank, or None; got {group!r}.")
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self._carried = [part.split(":")[0] for part in dist.get_backend_config(group).split(",")]
        self.device = torch.device("cpu" if "cpu" in self._carried else self._carried[0])
        place = getattr(data, "device", data)
        if isinstance(place, torch.device) and place.type == self.device.type:
            self.device = place

    def check_carries(self, name: str, device: torch.device) -> None:
        """Require a device whose tensors the group can send."""
        if device.type not in self._carried:
            raise ValueError(
                f"{name} must be on a device of the group's ({', '.join(self._carried)}); got {device}."
            )

    def total(self, part: Tensor) -> Tensor:
        """Return the sum of all ranks' parts, with the same bits on each. ``part`` may be overwritten."""
        return self._reduced(part, dist.ReduceOp.SUM)

    def greatest(self, part: Tensor) -> Tensor:
        """Return their maximum, in which a NaN may or may not show. ``part`` may be overwritten."""
        return self._reduced(part, dist.ReduceOp.MAX)

    def greatest_number(self, number: float) -> float:
        """Return the maximum of the ranks' numbers."""
        return float(self.greatest(torch.tensor([number], dtype=torch.float64, device=self.device)))

    def _reduced(self, part: Tensor, operation: Any) -> Tensor:
        part = part.contiguous()
        if part.numel():
            dist.all_reduce(part, operation, self.group)
        return part

    def gathered(self, part: Tensor, counts: Sequence[int] | None = None) -> Tensor:
        """Return all ranks' rows, in their order. ``counts`` says how many each has, if that varies."""
        most = len(part) if counts is None else max(counts)
        if len(part) < most:
            part = torch.cat((part, part.new_zeros(most - len(part), *part.shape[1:])))
        whole = part.new_empty(self.size, *part.shape)
        if part.numel():
            dist.all_gather(list(whole.unbind()), part.contiguous(), self.group)
        if counts is None:
            return whole.flatten(0, 1)
        return torch.cat([rows[:count] for rows, count in zip(whole, counts, strict=True)])

    def exchanged(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send each rank its run of ``rows``, and return those that come, in the ranks' order."""
        result = rows.new_empty(sum(received), *rows.shape[1:])
        if rows.shape[1:].numel():
            dist.all_to_all_single(result, rows.contiguous(), list(received), list(sent), self.group)
        return result

    def handed_to_first(self, rows: Tensor, sender: int, count: int) -> Tensor:
        """Return the ``count`` rows of ``sender`` on the first rank, and none on the others."""
        sent = [count * (self.rank == sender and rank == 0) for rank in range(self.size)]
        received = [count * (self.rank == 0 and rank == sender) for rank in range(self.size)]
        return self.exchanged(rows[: sent[0]], sent, received)


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return ranks.total(part.clone())

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _Replicated.apply(upstream, ctx.ranks), None


class _Replicated(torch.autograd.Function):
    """Marks where ranks go their own ways from one value, so that a second derivative sums over them."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(upstream, ctx.ranks), None


def differentiable_total(part: Tensor, ranks: Ranks) -> Tensor:
    """Return the ranks' sum. All go on to compute the same from it, so each has the whole gradient."""
    return _Total.apply(part, ranks)


def replicated(whole: Tensor, ranks: Ranks) -> Tensor:
    """Return what all ranks have, for each to compute its own part from. Their gradients are summed."""
    return _Replicated.apply(whole, ranks)
