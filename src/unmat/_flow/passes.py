"""One large problem's costs, as edge generation reads them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .._core import progress
from .._core.costs import TILE_ELEMENTS, PointCosts
from .edges import PICKS, Edges, EdgeSource


def key_of(rows: Tensor, columns: Tensor) -> Tensor:
    """Number pairs, in the order of a graph's edges."""
    return rows.long() << 32 | columns


class Passes:
    """With ``has_spare_row``, one more row takes any column for nothing."""

    def __init__(
        self, given: Tensor | PointCosts, source: EdgeSource, factor: float, per_row: int, has_spare_row: bool
    ) -> None:
        self.given, self.source, self.factor, self.per_row = given, source, factor, per_row
        first = given if isinstance(given, Tensor) else given.x[0]
        self.real_rows, self.n, self.device = len(first), len(first) + has_spare_row, first.device
        self.m = given.shape[1] if isinstance(given, Tensor) else given.y.shape[1]
        self.numbers = torch.arange(max(self.n + 1, self.m), dtype=torch.int32, device=self.device)
        self.unit_rows = self.real_rows * (per_row > 1)
        self.generator = torch.Generator(self.device).manual_seed(0)
        self.count = 0  # of the passes so far, which seeds the next

    def costs(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Return those of pairs, which broadcast."""
        rows, columns = (side.contiguous() for side in torch.broadcast_tensors(rows, columns))
        real = rows if self.n == self.real_rows else rows.clamp(max=self.real_rows - 1)
        costs = self.source.costs(real.flatten(), columns.flatten()).view(rows.shape)
        return costs if self.n == self.real_rows else costs.masked_fill_(rows == self.real_rows, 0)

    def noise(self, offers: Tensor) -> Tensor:
        """Return Gumbel noise, which makes the least offer a draw by exp(-offer)."""
        shares = torch.empty_like(offers, dtype=torch.float32).uniform_(2**-32, 1, generator=self.generator)
        return shares.neg_().log1p_().neg_().log_()

    def _tiles(self) -> Iterator[Tensor]:
        step = max(1, TILE_ELEMENTS // self.m)
        for rows in self.numbers[: self.real_rows].split(step):
            tile = self.given[rows].double() if isinstance(self.given, Tensor) else self.given.tile(rows)[0]
            yield tile.mul_(self.factor)

    def pick_columns(self, prices: Tensor, temperature: float, exactly: bool = False) -> Tensor:
        """Return each row's picks, as ``EdgeSource.pick`` does. The first ``per_row`` are distinct."""
        self.count += 1
        progress.add(self.n)
        if self.per_row == 1:
            picks = self.source.pick(False, prices, temperature, self.count, exactly)
        else:  # A source is certain of only the one best column.
            found = []
            for tile in self._tiles():
                offers = tile.add_(prices).add_(self.noise(tile), alpha=temperature)
                found.append(offers.topk(min(self.m, self.per_row + PICKS), largest=False).indices.int())
            picks = torch.cat(found)
        if self.n == self.real_rows:
            return picks
        return torch.cat([picks, prices.argmin().int().expand(1, picks.shape[1])])

    def pick_rows(self, levels: Tensor, temperature: float, exactly: bool = False) -> Tensor:
        """Return the keys of each column's picks, and of the spare row's edges."""
        self.count += 1
        progress.add(self.m)
        picks = self.source.pick(True, -levels[: self.real_rows], temperature, self.count, exactly)
        if self.n > self.real_rows:
            picks = torch.nn.functional.pad(picks, (0, 1), value=self.real_rows)
        return key_of(picks, self.numbers[: self.m, None]).flatten()

    def keys(self, picks: Tensor) -> Tensor:
        """Return those of the rows' picks."""
        return key_of(self.numbers[: self.n, None], picks)

    def offers(self, picks: Tensor, prices: Tensor) -> Tensor:
        """Return the costs plus prices of the rows' picks."""
        return self.costs(self.numbers[: self.n, None], picks).add_(prices[picks])

    def best(self, offers: Tensor) -> Tensor:
        """Return each row's ``per_row`` least, in order."""
        return offers.amin(1, keepdim=True) if self.per_row == 1 else offers.sort().values[:, : self.per_row]

    def graph(self, keys: Tensor) -> Edges:
        """Take sorted, distinct keys."""
        rows, columns = (keys >> 32).int(), keys.int()
        return Edges(
            torch.searchsorted(rows, self.numbers[: self.n + 1]), rows, columns, self.costs(rows, columns)
        )
