"""What every solver does around its search: scale the costs, drop masked lines, pack the result."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ._result import Assignment, Status, packed_size

MAX_SIDE = 1 << 26  # the kernels pack a row's number into 26 bits
# An implicit problem up to 2,048 × 2,048 fits in a 32 MiB tile, which needs no loop on the host.
MAX_WHOLE_COSTS = 1 << 22
MIN_STEERED_COSTS = 1 << 26  # With fewer, edge generation on a GPU is no quicker than candidate lists.
NEGLIGIBLE = 2.0**-32  # of the sum of the matched costs' magnitudes: the gap that an optimum may have

Shape = tuple[int, int, int]  # B, N and M
Masks = tuple[Tensor | None, Tensor | None]
# Takes costs [B, N, M] and the contiguous masks of their rows and columns; returns the packed result.
Solver = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


def integer_magnitude(n: int, m: int) -> int:
    """Return the largest integer cost whose sums along any path stay exact in float64."""
    return 2**51 // max(1, min(n, m))


class Scaling(NamedTuple):
    """Solvers minimise ``min(cost * factor, limit)``."""

    factor: float
    limit: float
    tolerance: float
    magnitude: float  # a larger integer cost is invalid; inf for floats

    @staticmethod
    def of(
        dtype: torch.dtype, n: int, m: int, maximize: bool, limit: float | None, tolerance: float
    ) -> "Scaling":
        """Restate a call's options."""
        # A power of two changes no digit, and leaves room to add up costs as large as float64 allows.
        may_overflow = dtype == torch.float64 or (dtype.is_floating_point and abs(limit or 0) > 1e290)
        size = 0.125 / 2 ** min(n, m).bit_length() if may_overflow else 1.0
        factor = -size if maximize else size
        magnitude = math.inf if dtype.is_floating_point else float(integer_magnitude(n, m))
        return Scaling(factor, math.inf if limit is None else limit * factor, tolerance * size, magnitude)


def blank_result(batch: int, n: int, m: int, device: torch.device) -> Assignment:
    """Return the result of empty problems: optimal, with nothing matched."""
    packed = torch.zeros(packed_size(batch, n, m), dtype=torch.int64, device=device)
    result = Assignment(packed, (batch,), n, m)
    result.columns.fill_(-1)
    result.rows.fill_(-1)
    return result


def failure(status: Status, n: int, m: int, device: torch.device) -> Assignment:
    """Return the result of one infeasible or invalid problem."""
    result = blank_result(1, n, m, device)
    result.gap.fill_(math.inf)
    result.status.fill_(status)
    return result


def success(
    columns: Tensor,
    paid: Tensor,
    levels: Tensor,
    prices: Tensor,
    scaling: Scaling,
    status: Status = Status.OPTIMAL,
) -> Assignment:
    """Return the result of one problem whose rows are all matched.

    ``paid`` is each pair's scaled cost, and ``levels`` each row's least scaled cost plus price.
    """
    result = blank_result(1, len(columns), len(prices), columns.device)
    kept = (paid < scaling.limit).nonzero()[:, 0]
    result.columns[0, kept] = columns[kept]
    result.rows[0, columns[kept]] = kept
    result.row_duals[0] = (levels - scaling.limit if scaling.limit < math.inf else levels) / scaling.factor
    result.col_duals[0] = 0 - prices / scaling.factor
    result.total[0] = paid[kept].sum() / scaling.factor
    result.gap[0] = (paid + prices[columns] - levels).abs().sum() / abs(scaling.factor)
    result.status[0] = status
    return result


class Part(NamedTuple):
    """The rows and columns of one problem that take part."""

    problem: int
    rows: Tensor | slice
    cols: Tensor | slice
    transposed: bool  # it has more rows than columns, so its transpose is solved

    def costs(self, cost: Tensor) -> Tensor:
        """Return its matrix, short side first, from ``cost`` [B, N, M]."""
        matrix = cost[self.problem][self.rows][:, self.cols]
        return matrix.mT if self.transposed else matrix

    def points(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        """Return its two sets of vectors, the smaller first."""
        q, k = q[self.problem][self.rows], k[self.problem][self.cols]
        return (k, q) if self.transposed else (q, k)


def solve_parts(
    shape: tuple[int, int, int],
    row_mask: Tensor | None,
    col_mask: Tensor | None,
    device: torch.device,
    solve_all: Callable[[list[Part]], Iterable[Assignment]],
) -> Tensor:
    """Solve a batch one unmasked problem at a time, and pack the results. Waits for the device."""
    batch, n, m = shape
    parts = []
    for problem in range(batch):
        rows = slice(None) if row_mask is None else row_mask[problem].nonzero()[:, 0]
        cols = slice(None) if col_mask is None else col_mask[problem].nonzero()[:, 0]
        height = n if isinstance(rows, slice) else len(rows)
        width = m if isinstance(cols, slice) else len(cols)
        if height and width:
            parts.append(Part(problem, rows, cols, height > width))
    result = blank_result(batch, n, m, device)
    for (problem, rows, cols, transposed), one in zip(parts, solve_all(parts), strict=True):
        sides = [(one.columns[0], one.row_duals[0]), (one.rows[0], one.col_duals[0])]
        (of_rows, row_duals), (of_cols, col_duals) = reversed(sides) if transposed else sides
        result.columns[problem, rows] = _unmasked_numbers(of_rows, cols)
        result.rows[problem, cols] = _unmasked_numbers(of_cols, rows)
        result.row_duals[problem, rows], result.col_duals[problem, cols] = row_duals, col_duals
        result.total[problem], result.gap[problem] = one.total[0], one.gap[0]
        result.status[problem] = one.status[0]
    return result._packed


def _unmasked_numbers(partners: Tensor, ids: Tensor | slice) -> Tensor:
    return partners if isinstance(ids, slice) else torch.where(partners >= 0, ids[partners], -1)


def join_results(pieces: list[Tensor], n: int, m: int) -> Tensor:
    """Pack the packed results of consecutive batches as one."""
    if len(pieces) == 1:
        return pieces[0]
    widths = (n, m, n, m, 1, 1, 1)
    fields = [piece.split([len(piece) // sum(widths) * width for width in widths]) for piece in pieces]
    return torch.cat([part for field in zip(*fields, strict=True) for part in field])


def flat_batch(matrices: Tensor, keeps_history: bool = False) -> Tensor:
    """Return them with one batch dimension."""
    if matrices.requires_grad and not keeps_history:
        matrices = matrices.detach()
    dim = matrices.dim()
    return matrices if dim == 3 else matrices.unsqueeze(0) if dim == 2 else matrices.flatten(0, -3)


def check_has_float64(name: str, data: Tensor) -> None:
    """Refuse Apple's GPUs."""
    if data.is_mps:
        raise ValueError(
            f"{name} is on {data.device}, which has no float64 for the duals. Move it to the CPU."
        )
