"""The hash table on a GPU."""

from .add_batch import add
from .look_up import lookup
from .upkeep import fill, list_entries, rewrite

__all__ = ["add", "fill", "list_entries", "lookup", "rewrite"]
