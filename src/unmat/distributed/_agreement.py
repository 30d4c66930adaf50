"""Before a call sends any data, its ranks compare their arguments, so that all go on or all raise."""

import hashlib
import itertools
import json
from collections.abc import Sequence
from types import TracebackType
from typing import Self

import torch
from torch import Tensor

from .._core import rng
from ._ranks import Ranks

_KINDS = {kind.__name__: kind for kind in (ValueError, TypeError, FileNotFoundError, OSError, RuntimeError)}
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensor: Tensor | None) -> str | None:
    """Describe a tensor that must have the same bits on every rank."""
    if tensor is None:
        return None
    words = tensor.detach().resolve_neg().view(_WORDS[tensor.element_size()])
    rows = (words.sum(-1) if words.dim() > 1 else words.long()).flatten()
    total = rng.stream(rows, torch.arange(len(rows), device=rows.device)).sum()
    return f"{tensor.dtype} {tuple(tensor.shape)} with checksum {int(total) % 2**64:016x}"


def needs_gradient(tensor: Tensor | None) -> bool:
    """Say whether a backward pass will reach it. Ranks that differed in this would wait for each other."""
    return tensor is not None and tensor.requires_grad and torch.is_grad_enabled()


class Agreement:
    """A block of local checks. As it ends, an error or a difference in it on any rank is raised on all.

    The message is the same size for every call, so ranks that have parted ways are told so too.
    """

    def __init__(self, ranks: Ranks, call: str) -> None:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{call} cannot be captured into a CUDA graph: its ranks compare their arguments."
            )
        self._ranks, self._same, self._own = ranks, {"call": call}, [0]
        self._all: list[list[int]] = []

    def same(self, **values: object) -> None:
        """Require these to have one ``repr`` on all ranks."""
        self._same |= {name: repr(value) for name, value in values.items()}

    def share(self, count: int, for_each: Sequence[int] = ()) -> None:
        """Tell all ranks a number, and perhaps one more for each of them."""
        self._own = [count, *for_each]

    @property
    def counts(self) -> list[int]:
        """Each rank's number, once the block has ended."""
        return [message[2] for message in self._all]

    def counts_for(self, rank: int) -> list[int]:
        """Return each rank's number for that one."""
        return [message[3 + rank] for message in self._all]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None and not isinstance(error, Exception):
            return  # The process is being stopped.
        ranks, digest = self._ranks, hashlib.blake2b(json.dumps(self._same).encode(), digest_size=7).digest()
        padding = [0] * (ranks.size + 1 - len(self._own))
        message = [error is not None, int.from_bytes(digest), *self._own, *padding]
        self._all = ranks.gathered(torch.tensor([message], device=ranks.device)).tolist()
        if any(message[0] for message in self._all):
            self._raise_failure(error)
        elif len({message[1] for message in self._all}) > 1:
            self._raise_difference()

    def _texts(self, own: object) -> list[str]:
        """Gather JSON, since unpickling another process's bytes could run them."""
        ranks, data = self._ranks, json.dumps(own).encode()
        lengths = ranks.gathered(torch.tensor([len(data)], device=ranks.device)).tolist()
        sent = torch.tensor([*data], dtype=torch.uint8, device=ranks.device)
        whole = bytes(ranks.gathered(sent, lengths).tolist())
        ends = itertools.accumulate(lengths)
        return [whole[end - length : end].decode() for length, end in zip(lengths, ends, strict=True)]

    def _raise_failure(self, error: Exception | None) -> None:
        kind = next((name for name, kind in _KINDS.items() if isinstance(error, kind)), "RuntimeError")
        texts, failed = self._texts([kind, str(error)]), [message[0] for message in self._all].index(1)
        if error is None:
            kind, text = json.loads(texts[failed])
            raise _KINDS[kind](f"On rank {failed} of the group: {text}")

    def _raise_difference(self) -> None:
        first, *others = map(json.loads, self._texts(self._same))
        rank, other = next((rank, other) for rank, other in enumerate(others, 1) if other != first)
        name = next(name for name in first | other if first.get(name) != other.get(name))
        raise ValueError(
            f"{'The call' if name == 'call' else name} must be the same on every rank; "
            f"got {first.get(name)} on rank 0 of the group, and {other.get(name)} on rank {rank}."
        )
