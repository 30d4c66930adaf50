"""What each implementation of coded keys and values offers."""

from typing import Protocol

from torch import Tensor

from .._runtime import Implementation, chooser
from ..attention import Selection
from ..attention._internal import Logits
from . import _cuda, reference
from ._format import Coded


class CodedBackend(Protocol):
    """Keys and values have the state's type, and are not empty. ``counters`` are the layer's index's."""

    def encode(self, state: Coded, keys: Tensor, values: Tensor, first: int, backend: str | None, /) -> None:
        """Code whole segments [B, Hkv, n, D], from position ``first`` on. Their vectors are aligned."""

    def decode(self, state: Coded, keys: Tensor, values: Tensor, first: int, backend: str | None, /) -> None:
        """Fill such segments from their codes."""

    def append(
        self, state: Coded, counters: Tensor, key: Tensor, value: Tensor, real: Tensor | None, window: int,
        backend: str | None, /,
    ) -> None:  # fmt: skip
        """Add a token that the counters do not have yet, and code any segment that leaves the window."""

    def attend(
        self, state: Coded, counters: Tensor, query: Tensor, selection: Selection, window: int,
        logits: Logits, offloaded: bool, backend: str | None, /,
    ) -> Tensor:  # fmt: skip
        """Return softmax attention over the listed tokens, of which the sink comes first."""


@chooser
def backend_for(implementation: Implementation) -> CodedBackend:
    return _cuda if implementation == "cuda" else reference
