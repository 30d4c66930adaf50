"""The table of a query's scores that ``table.cuh`` builds, for the kernels that score keys."""

from typing import Any, NamedTuple

import torch

from ..._runtime import Fields, Kernel, cdiv
from .._codec import Codec
from .._state import State
from . import codes

THREADS = 512
_TABLE_TIME = 8192  # building a table, counted in keys scored


class Scoring(NamedTuple):
    """What a table is compiled for."""

    codec: Codec
    centroid: torch.dtype
    query: torch.dtype
    group: int

    def kernel(self, launcher: str, name: str, **more: Any) -> Kernel:
        """Return a kernel that builds such tables."""
        defines = codes.codec_defines(self.codec, self.centroid)
        return Kernel(launcher, name, QUERY=self.query, GROUP=self.group, **defines, **more)

    def table_bytes(self, heads: int) -> int:
        """Return ``Table<heads>::BYTES``."""
        dots = self.codec.width * self.codec.per_byte * heads * 4 << self.codec.bits
        return cdiv(self.codec.width, 8) * 256 * 128 + dots + -dots % 16


USUAL = [Scoring(codec, torch.float32, dtype, 4) for codec, dtype in codes.USUAL]
RARE = [Scoring(one[0], torch.float32, one[1], group) for one, group in zip(codes.RARE, (4, 7), strict=True)]


def splits_of(tables: int, tokens: int, multiprocessors: int) -> int:
    """Return how many blocks should share each table's keys, for the least time over all the waves."""
    most = max(1, min(multiprocessors, tokens // (8 * THREADS)))
    return min(
        range(1, most + 1), key=lambda n: cdiv(tables * n, multiprocessors) * (_TABLE_TIME + tokens / n)
    )


def index_fields(state: State) -> Fields:
    """Return the addresses of an index's tensors, and the lengths of their rows."""
    centroids, _, packed, positions, counters = state
    return {
        "centroids": centroids.data_ptr(), "codes": packed.data_ptr(), "code_rows": packed.shape[2],
        "positions": positions.data_ptr(), "capacity": positions.shape[1], "counters": counters.data_ptr(),
    }  # fmt: skip
