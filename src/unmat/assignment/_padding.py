"""Pads an assignment problem with masked rows and columns."""

from collections.abc import Hashable

import torch
from torch import Tensor

from .._core.padding import Arguments, Padding, fill_corner
from .._runtime import choose_implementation
from ._problem import MAX_WHOLE_COSTS
from ._result import Assignment

_MASKS = -6  # where the two masks stand among either operator's arguments


def _inputs(arguments: Arguments) -> Arguments:
    return arguments[:1] if len(arguments) == 1 - _MASKS else arguments[:2]


class AssignmentPadding(Padding):
    """For the arguments of ``solve_op`` and of ``solve_implicit_op``."""

    def __init__(self, arguments: Arguments, n: int, m: int) -> None:
        inputs = _inputs(arguments)
        self.batch, self.n, self.m = batch, _, _ = len(inputs[0]), n, m
        shapes = [(n, m)] if len(inputs) == 1 else [(n, inputs[0].shape[2]), (m, inputs[0].shape[2])]
        self.masks = inputs[0].new_empty(batch * (n + m), dtype=torch.bool)
        self.arguments = (
            *(given.new_zeros(batch, *shape) for given, shape in zip(inputs, shapes, strict=True)),
            *arguments[len(inputs) : _MASKS],
            self.masks[: batch * n].view(batch, n),
            self.masks[batch * n :].view(batch, m),
            *arguments[_MASKS + 2 :],
        )

    @staticmethod
    def sides(arguments: Arguments) -> tuple[int, int]:
        first, *second = _inputs(arguments)
        return first.shape[1], second[0].shape[1] if second else first.shape[2]

    @staticmethod
    def variant(arguments: Arguments, n: int, m: int) -> Hashable | None:
        first, *second = _inputs(arguments)
        if choose_implementation(arguments[-1], first.device) != "cuda":
            return None
        if second:
            points = (second[0].dtype, first.shape[2], arguments[2])
            key = len(first), first.dtype, points, arguments[_MASKS + 2 :]
            return None if n * m > MAX_WHOLE_COSTS else key
        # The largest integer that is solved exactly depends on the size, and only 64 bits can pass it.
        if first.dtype in (torch.int64, torch.uint64):
            return None
        return len(first), first.dtype, arguments[_MASKS + 2 :]

    def fill(self, arguments: Arguments) -> None:
        for buffer, given in zip(self.arguments, _inputs(arguments), strict=False):
            fill_corner(buffer, given)
        self.masks.zero_()
        for at, size in enumerate(self.sides(arguments), _MASKS):
            self.arguments[at][:, :size] = True if arguments[at] is None else arguments[at]

    def cut(self, result: Tensor, n: int, m: int) -> Tensor:
        padded = Assignment(result, (self.batch,), self.n, self.m)
        sides = ((padded.columns, n), (padded.rows, m), (padded.row_duals, n), (padded.col_duals, m))
        vectors = [vector.view(torch.int64)[:, :size].flatten() for vector, size in sides]
        return torch.cat([*vectors, result[-3 * self.batch :]])
