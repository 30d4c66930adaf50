"""The macros of ``rounding.cuh``."""

from collections.abc import Iterable
from typing import Any

import torch

from .. import _beam
from .._format import FINENESS, centre
from .._rounding import LARGEST, tables
from .encode_blocks import search_defines

PACKED_WORDS_BYTES = 8 * 256  # of shared memory, after the beams'


def _listed(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def rounding_defines(bits: int) -> dict[str, Any]:
    """The roots are padded with zeros, to 8 for each lane."""
    _, roots, packed_roots, packed_words = tables()
    doubled = (2 * roots).to(torch.int8).view(torch.int64)[:, 0]
    return search_defines() | dict(
        ROOTS=_listed(torch.stack([packed_roots, doubled], 1).flatten().tolist()),
        PACKED=_listed(packed_words.tolist()), LARGEST=LARGEST, CENTRE=_listed(centre(bits)),
        FINENESS=FINENESS, SHIFT=_listed(_beam.shift(bits, torch.device("cpu")).tolist()),
        REACH=_beam.REACH, RESOLUTION=_beam.RESOLUTION,
    )  # fmt: skip
