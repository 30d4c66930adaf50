"""Coded keys and values on a GPU. A kernel is compiled for a head size, a rate and a dtype."""

from .attend_to_codes import attend
from .decode_tokens import decode
from .encode_tokens import append, encode

__all__ = ["append", "attend", "decode", "encode"]
