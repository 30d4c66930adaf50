"""Which kernel solves a batch of a given size, and its launch shape."""

from ..._runtime import read_table


def _ratio(a: int, b: int) -> float:
    return max(a / b, b / a)


def tuned_shape(batch: int, short: int, long: int) -> tuple[int, int]:
    """Return the nearest tuned size's blocks on a problem (0 for the path kernel), and threads of each."""

    def remoteness(row: dict[str, int]) -> float:
        return _ratio(short, row["short"]) ** 4 * _ratio(long, row["long"]) ** 3 * _ratio(batch, row["batch"])

    nearest = min(read_table(__file__), key=remoteness)
    return nearest["team"], nearest["threads"]
