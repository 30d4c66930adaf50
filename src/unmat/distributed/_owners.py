"""Which rank owns a cell of a sparse tensor, and the journey of a batch to the owners."""

import torch
from torch import Tensor

from .._core import rng
from ._agreement import Agreement
from ._ranks import Ranks


def owners_of(indices: Tensor, ranks: int) -> Tensor:
    """Hash indices [D, U]. The shape plays no part, so resizing moves nothing."""
    key = torch.zeros_like(indices[0], dtype=torch.int64)
    for index in indices:
        key.add_(index).mul_(rng.signed(0x9E3779B97F4A7C15))
    return rng.shifted(rng.mixed(key), 32) * ranks >> 32


class Route:
    """A batch's way to its owners. It arrives in the order of the ranks, and then in the order given."""

    def __init__(self, indices: Tensor, ranks: Ranks, agreed: Agreement, count: int = 0) -> None:
        """Share the sizes, and ``count``, through an agreement that must end before anything is sent."""
        owners = owners_of(indices, ranks.size)
        owners, self._order = owners.to(torch.uint8 if ranks.size < 256 else torch.int32).sort(stable=True)
        numbers = torch.arange(ranks.size + 1, dtype=owners.dtype, device=owners.device)
        starts = torch.searchsorted(owners, numbers)
        self._ranks, self._agreed, self._sent = ranks, agreed, starts.diff().tolist()
        agreed.share(count, self._sent)

    def send(self, rows: Tensor) -> Tensor:
        """Take a row for each of this rank's updates, and return one for each update that it owns."""
        return self._ranks.exchanged(rows[self._order], self._sent, self._agreed.counts_for(self._ranks.rank))

    def send_back(self, rows: Tensor) -> Tensor:
        """Do the reverse."""
        answers = self._ranks.exchanged(rows, self._agreed.counts_for(self._ranks.rank), self._sent)
        return torch.empty_like(answers).index_copy_(0, self._order, answers)
