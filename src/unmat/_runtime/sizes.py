"""The integer arithmetic of tiles and grids."""


def cdiv(count: int, size: int) -> int:
    """Return how many pieces of ``size`` cover ``count``."""
    return -(-count // size)


def next_power_of_two(count: int) -> int:
    """Return the least power of two that is at least ``count``."""
    return 1 << max(count - 1, 0).bit_length()


def slices(count: int, size: int) -> list[slice]:
    """Return the pieces of ``size`` that cover ``count``, of which the last may be short."""
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]
