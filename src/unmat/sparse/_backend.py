"""What each implementation of the hash table offers. The reference is a ``Store`` of its own."""

from typing import Protocol

from torch import Tensor

from .._runtime import Implementation, chooser
from ._values import Number


class TableBackend(Protocol):
    """Each function works on a table's three tensors."""

    def add(
        self, header: Tensor, slots: Tensor, rows: Tensor, indices: Tensor, values: Tensor,
        reduce: int, floor: Number | None, ordered: bool, wait: bool, /,
    ) -> int:  # fmt: skip
        """Apply a batch or reject it. Without ``wait``, the verdict goes to the header instead."""

    def lookup(
        self, header: Tensor, slots: Tensor, rows: Tensor, indices: Tensor, wait: bool, /
    ) -> tuple[Tensor, bool]:
        """Return the entries and, with ``wait``, whether there is a bad index or a rejection to report."""

    def rewrite(
        self, header: Tensor, slots: Tensor, rows: Tensor, action: int, a: Number, b: Number, /
    ) -> None:
        """Clear, scale or clamp."""

    def list_entries(
        self, header: Tensor, slots: Tensor, rows: Tensor, keys: Tensor, values: Tensor, /
    ) -> None:
        """Write every key to ``keys``, beside its number in ``values`` or at the index of its row."""

    def fill(self, header: Tensor, slots: Tensor, rows: Tensor, keys: Tensor, values: Tensor, /) -> None:
        """Put such a list into empty slots."""


@chooser
def backend_for(implementation: Implementation) -> TableBackend:
    if implementation == "cpu":
        from . import _cpu

        return _cpu
    from . import _cuda

    return _cuda
