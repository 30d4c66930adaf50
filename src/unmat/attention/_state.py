"""The tensors of an index, and the lists that it returns."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._codec import Codec

MAX_TOKENS = 2**30

# The counters, as in codes.cuh: tokens with padding, tokens refused for want of room, a kernel's own count
# of finished blocks, and from COUNTS on, each batch row's real tokens.
LENGTH, REJECTED, FINISHED, COUNTS = range(4)


class Selection(NamedTuple):
    """The tokens that each query head attends to."""

    indices: Tensor
    """int64 [B, H, S]: ascending positions with no repeats, then −1."""
    lengths: Tensor
    """int64 [B, H]: how many are listed."""


class Logits(NamedTuple):
    """How a query's products with keys become the logits of its softmax."""

    scale: float
    softcap: float | None = None  # c, for c tanh(logit / c)
    sinks: Tensor | None = None  # [H]: one more logit, which has no value


class Budget(NamedTuple):
    """What to list."""

    top_k: int
    sink: int
    window: int
    share_heads: bool = False
    first: int = 0  # the least rank that has a code

    def contest(self, count: int) -> tuple[int, int, int]:
        """Return where the sink ends among ``count`` real tokens, and where the contest begins and ends."""
        head = min(self.sink, count)
        end = max(head, count - self.window)
        return head, min(max(head, self.first), end), end


class Codebook(NamedTuple):
    """The state that a caller of ``indexer_next`` keeps. Its tensors are contiguous."""

    codec: Codec
    centroids: Tensor
    codes: Tensor  # int64 [B, n, Hkv, m]
    phi: Tensor | None


class State(NamedTuple):
    """Padding is not stored: a token's rank is its place among the real tokens of its batch row."""

    centroids: Tensor  # [B, Hkv, m, 2^bits, size + augmented]
    phi: Tensor | None  # [B, Hkv, m]: the greatest squared norms, for the "ip" metric
    codes: Tensor  # uint8 [B, Hkv, capacity up to a multiple of 8, width], by rank
    positions: Tensor  # int32 [B, capacity], by rank
    counters: Tensor  # int64

    @classmethod
    def empty(cls, centroids: Tensor, phi: Tensor | None, codec: Codec, capacity: int) -> "State":
        """Return one with no tokens."""
        (batch, kv_heads), rows = centroids.shape[:2], capacity + -capacity % 8
        with torch.inference_mode(False):  # or it could not be updated outside that mode
            codes = centroids.new_zeros(batch, kv_heads, rows, codec.width, dtype=torch.uint8)
            positions = centroids.new_zeros(batch, capacity, dtype=torch.int32)
            counters = centroids.new_zeros(COUNTS + batch, dtype=torch.int64)
            return cls(centroids.clone(), None if phi is None else phi.clone(), codes, positions, counters)

    def is_real(self) -> Tensor:
        """Say which ranks [B, capacity] are in use."""
        ranks = torch.arange(self.positions.shape[1], device=self.positions.device)
        return ranks < self.counters[COUNTS:, None]

    def mask(self, length: int) -> Tensor:
        """Return [B, length], True at the real tokens."""
        places = torch.where(self.is_real(), self.positions.long(), length)
        mask = self.positions.new_zeros(len(places), length + 1, dtype=torch.bool)
        return mask.scatter_(1, places, True)[:, :-1]
