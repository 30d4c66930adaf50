"""Attention on a GPU. A kernel is compiled for a codec, a head size, a group size and dtypes."""

from .append_keys import append, assign
from .attend_to_tokens import attend
from .codebook import step
from .score_keys import scores
from .select_tokens import select

__all__ = ["append", "assign", "attend", "scores", "select", "step"]
