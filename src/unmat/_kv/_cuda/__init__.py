"""Keys and values on a GPU. A kernel of codes is compiled for a head size, a rate and a dtype."""

from .attend_to_codes import attend
from .decode_tokens import decode
from .encode_tokens import append, encode
from .stage_tokens import stage

__all__ = ["append", "attend", "decode", "encode", "stage"]
