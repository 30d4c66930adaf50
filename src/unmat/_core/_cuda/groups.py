"""The memory of the teams of blocks in ``groups.cuh``."""

from torch import Tensor

from ..._runtime import gpu
from ..._runtime.source import Constants

_SOURCE = Constants("_core/_cuda/groups.cuh")
GROUP_BYTES, MAX_TEAM, MAILBOX_WORDS = _SOURCE.GROUP_BYTES, _SOURCE.MAX_TEAM, _SOURCE.MAILBOX_WORDS


def team_memory(like: Tensor, words: int, problems: int, team: int) -> tuple[Tensor, int]:
    """Return a workspace of 8-byte ``words``, as ``like`` has, and the address of zeroed mailboxes after it."""
    if team == 1:
        return like.new_empty(words), 0
    words += -words % 32
    workspace = like.new_empty(words + problems * MAILBOX_WORDS)
    gpu.clear_words(like.device, mailboxes := workspace.data_ptr() + 8 * words, 2 * problems * MAILBOX_WORDS)
    return workspace, mailboxes
