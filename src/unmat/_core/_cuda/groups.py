"""The memory of the teams of blocks in ``groups.cuh``."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._runtime import Constants, allocator, gpu, per_shape

_SOURCE = Constants("_core/_cuda/groups.cuh")
GROUP_BYTES, MAX_TEAM, MAILBOX_WORDS = _SOURCE.GROUP_BYTES, _SOURCE.MAX_TEAM, _SOURCE.MAILBOX_WORDS


@per_shape
def team_memory(
    words: int, problems: int, team: int, device: torch.device
) -> Callable[[], tuple[Tensor, int]]:
    """Return the maker of a workspace of 8-byte ``words``, and the address of zeroed mailboxes after it."""
    start, mailbox_words = words + -words % 32, problems * MAILBOX_WORDS * (team > 1)
    new_words = allocator([start + mailbox_words], torch.int64, device)

    def make() -> tuple[Tensor, int]:
        mailboxes = (workspace := new_words()).data_ptr() + 8 * start
        if mailbox_words:
            gpu.clear_words(device, mailboxes, 2 * mailbox_words)
        return workspace, mailboxes

    return make
