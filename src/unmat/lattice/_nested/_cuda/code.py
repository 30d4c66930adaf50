"""The macros and fields of ``code.cuh``. A kernel is built once for all scales."""

from typing import Any

from ...._runtime import Fields
from ..code import Code

FEW_THREADS, THREADS, LOOKUP_BYTES = 128, 512, 96 * 1024
USES = 4  # An entry of shared memory must be read this often to pay for its making.
SAMPLE = Code(8, 3, 2, 1.0)


def code_defines(code: Code) -> dict[str, Any]:
    """Describe the codes."""
    sizes = dict(DIMENSION=code.dimension, Q=code.q, LEVELS=code.levels, ENTRIES=code.entries)
    return dict(sizes, INDEX=code.index_dtype, COORDINATE="int" if code.dimension == 1 else "signed char")


def unit_fields(code: Code) -> Fields:
    """Return the scale after each count of retries."""
    return dict(zip(("first", "second", "third"), code.units, strict=True))


def codebook_bytes(code: Code) -> int:
    """Size its copy in shared memory."""
    return code.entries * max(4, code.dimension)


def is_worth_copying(code: Code, blocks: float) -> bool:
    """Whether a thread block that reads so many blocks of codes should make that copy."""
    return codebook_bytes(code) <= LOOKUP_BYTES and blocks * code.levels >= USES * code.entries
