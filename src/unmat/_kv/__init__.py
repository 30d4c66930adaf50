"""A layer's cached keys and values: as they are or as lattice codes, on the GPU or the host."""

from ._coded import CodedTokens, check_codable
from ._format import RECENT_SLACK
from ._plain import PlainTokens
from ._tokens import Tokens

__all__ = ["RECENT_SLACK", "CodedTokens", "PlainTokens", "Tokens", "check_codable"]
