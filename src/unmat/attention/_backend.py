"""What each implementation of attention offers."""

from typing import Protocol

import torch
from torch import Tensor

from .._runtime import Implementation, chooser
from . import reference
from ._state import Budget, Codebook, Logits, Selection, State


class AttentionBackend(Protocol):
    """Its arguments have been checked."""

    def assign(self, points: Tensor, centroids: Tensor, /) -> Tensor:
        """Return the nearest centroids, uint8 [B, Hkv, n, m], of ``points`` [B, Hkv, n, m, d]."""

    def append(self, state: State, keys: Tensor, mask: Tensor | None, /) -> None:
        """Code ``keys`` [B, Hkv, n, D] onto the end, or count them as rejected if they do not fit."""

    def scores(self, state: State, query: Tensor, length: int, /) -> Tensor:
        """Return [B, H, length], with −inf at padding."""

    def select(self, state: State, query: Tensor, budget: Budget, true_keys: Tensor | None, /) -> Selection:
        """List each head's sink, best tokens and window."""

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, selection: Selection, weights: Tensor | None, logits: Logits, /
    ) -> Tensor:
        """Return softmax attention over the listed tokens."""

    def step(
        self, query: Tensor, key: Tensor, weight: torch.dtype, budget: Budget, codebook: Codebook, /
    ) -> tuple[Selection, Tensor, Tensor]:
        """Return ``indexer_next``'s lists, weights and extended codes."""


@chooser
def _backend_for(implementation: Implementation) -> AttentionBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda

    return _cuda if implementation == "cuda" else reference


def backend_of(backend: str | None, batch: Tensor) -> AttentionBackend:
    """An empty batch has no work for a kernel, and only its counters to keep."""
    chosen = _backend_for(backend, batch.device)
    return chosen if batch.shape[0] else reference
