"""Which kernel solves a batch of a given size, and its launch shape."""

from ..._runtime import read_table

PATHS, JV = 0, -1  # in place of a team: the kernels that keep a problem in one block's shared memory


def _ratio(a: int, b: int) -> float:
    return max(a / b, b / a)


def tuned_shape(batch: int, short: int, long: int, fits_jv: bool = False) -> tuple[int, int]:
    """Return the nearest tuned size's blocks on a problem, or ``PATHS`` or ``JV``, and threads of each."""

    def remoteness(row: dict[str, int]) -> float:
        return _ratio(short, row["short"]) ** 4 * _ratio(long, row["long"]) ** 3 * _ratio(batch, row["batch"])

    nearest = min((row for row in read_table(__file__) if fits_jv or row["team"] != JV), key=remoteness)
    return nearest["team"], nearest["threads"]
