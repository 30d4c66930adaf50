"""The families across the ranks of a ``torch.distributed`` group.

Every rank of the group makes the same calls in the same order. Each call first compares the ranks'
arguments, so it waits for the device, and bad input on one rank raises on all.
"""

from ._accumulator import ShardedAccumulator
from ._reduction import all_reduce
from ._search import search
from ._sinkhorn import sinkhorn_implicit
from ._sketch import sketch

__all__ = ["ShardedAccumulator", "all_reduce", "search", "sinkhorn_implicit", "sketch"]
