"""What the solvers return."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .._core.status import Status as Status
from .._runtime.torch_compat import are_transforms_active


def packed_size(batch: int, n: int, m: int) -> int:
    """Count the 8-byte words of a result: each of ``Assignment``'s tensors in turn, for the whole batch."""
    return batch * (2 * (n + m) + 3)


class Assignment:
    """The matchings of a batch of N × M problems, and the proof that they are optimal.

    With ``u = row_duals`` and ``v = col_duals``, ``u[i] + v[j] <= cost[i, j]`` for every pair
    (``>=`` when maximising), and ``u.sum() + v.sum()`` is within ``gap`` of ``total``. Under a
    ``cost_limit`` the same holds for ``cost - cost_limit``. Unmatched rows and columns have dual 0,
    to within ``gap``. An infeasible or invalid problem has no pairs, a total of 0 and an infinite gap.

    The solvers make these objects. The tensors are views of one buffer, because seven allocations
    would take longer than solving a small batch.
    """

    _differentiable_total: Tensor | None = None

    def __init__(self, packed: Tensor, batch_shape: Sequence[int], n: int, m: int) -> None:
        self._packed, self._batch_shape, self._n, self._m = packed, batch_shape, n, m

    def _field(self, offset: int, size: int | None = None) -> Tensor:
        """View the field that follows ``offset`` words per problem: a vector of ``size``, or a number."""
        shape, strides, stride = ([], [], 1) if size is None else ([size], [1], size)
        batch = 1
        for length in reversed(self._batch_shape):
            shape.insert(0, length)
            strides.insert(0, batch * stride)
            batch *= length
        if is_dynamo_compiling() or are_transforms_active():
            return self._packed.narrow(0, batch * offset, batch * stride).view(shape)
        return self._packed.as_strided(shape, strides, batch * offset)  # the same, in one call

    @property
    def columns(self) -> Tensor:
        """Each row's column, or -1: int64 [..., N]."""
        return self._field(0, self._n)

    @property
    def rows(self) -> Tensor:
        """Each column's row, or -1: int64 [..., M]."""
        return self._field(self._n, self._m)

    @property
    def row_duals(self) -> Tensor:
        """The rows' part of the proof: float64 [..., N]."""
        return self._field(self._n + self._m, self._n).view(torch.float64)

    @property
    def col_duals(self) -> Tensor:
        """The columns' part of the proof: float64 [..., M]."""
        return self._field(2 * self._n + self._m, self._m).view(torch.float64)

    @property
    def total(self) -> Tensor:
        """The sum of the matched pairs' costs: float64 [...], differentiable in the inputs."""
        if self._differentiable_total is not None:
            return self._differentiable_total
        return self._field(2 * (self._n + self._m)).view(torch.float64)

    @property
    def gap(self) -> Tensor:
        """How far from the optimum the objective can be, as the duals prove: float64 [...]."""
        return self._field(2 * (self._n + self._m) + 1).view(torch.float64)

    @property
    def status(self) -> Tensor:
        """Values of ``Status``: int64 [...]."""
        return self._field(2 * (self._n + self._m) + 2)

    def pairs(self) -> tuple[Tensor, Tensor] | list[tuple[Tensor, Tensor]]:
        """Return the matched rows, ascending, and their columns. Waits for the device.

        A batch gives a list with one such pair per problem, its batch dimensions flattened.
        """
        columns = self.columns.reshape(math.prod(self._batch_shape), self._n)
        matched = columns >= 0
        problems, rows = matched.nonzero(as_tuple=True)
        if not self._batch_shape:
            return rows, columns[0, rows]
        counts = matched.sum(1).tolist()
        return list(zip(rows.split(counts), columns[problems, rows].split(counts), strict=True))

    def __repr__(self) -> str:
        return f"Assignment(columns={self.columns}, total={self.total}, gap={self.gap}, status={self.status})"
