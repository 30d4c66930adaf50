"""Finds the greatest score in each stretch of a long context, before the selection."""

from typing import Any

import torch

from ..._runtime import Kernel, Launch, cdiv, gpu, kernel_variants
from . import table


@kernel_variants(
    [(one, 512, 4, False) for one in table.USUAL], [(one, 512, 4, one.group == 7) for one in table.RARE]
)
def kernel(scoring: table.Scoring, threads: int, heads: int, spills: bool) -> Kernel:
    return scoring.kernel(__file__, "survey_keys", THREADS=threads, SURVEY_HEADS=heads, TABLE_SPILLS=spills)


def bind(
    scoring: table.Scoring, rows: int, capacity: int, device: torch.device, **fields: Any
) -> tuple[Launch, int]:
    """Return the launch for ``rows`` KV heads, and the bytes of tables that spill from shared memory."""
    limits = gpu.limits(device)
    heads = 4 if scoring.group > 1 and scoring.table_bytes(4) <= limits.shared_bytes else 1
    tables, size = rows * cdiv(scoring.group, heads), scoring.table_bytes(heads)
    splits, spills = table.splits_of(tables, capacity, limits.multiprocessors), size > limits.shared_bytes
    chosen = kernel(scoring, table.THREADS, heads, spills)
    shape = tables * splits, table.THREADS, size * (not spills)
    return chosen.bind(device, *shape, splits=splits, **fields), tables * splits * size * spills
