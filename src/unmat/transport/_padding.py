"""Pads a transport problem with points of weight 0."""

from collections.abc import Hashable

import torch
from torch import Tensor

from .._core.padding import Arguments, Padding, fill_corner
from .._runtime import choose_implementation
from ._points import fits_whole
from ._problem import Problem, Settings


class TransportPadding(Padding):
    """For the arguments of ``solve_op``."""

    def __init__(self, arguments: Arguments, n: int, m: int) -> None:
        first, second, _, _, scales, start, *options = arguments
        batch, self.n, self.m = len(first), n, m
        self.weights = first.new_empty(batch * (n + m), dtype=torch.float64)
        self.arguments = (
            first.new_zeros(batch, n, m if second is None else first.shape[2]),
            None if second is None else second.new_zeros(batch, m, second.shape[2]),
            self.weights[: batch * n].view(batch, n),
            self.weights[batch * n :].view(batch, m),
            None if scales is None else torch.empty_like(scales),
            None if start is None else start.new_zeros(batch, n + m + 2),
            *options,
        )

    @staticmethod
    def sides(arguments: Arguments) -> tuple[int, int]:
        return Problem._make(arguments[:5]).shape[1:]

    @staticmethod
    def variant(arguments: Arguments, n: int, m: int) -> Hashable | None:
        (first, second, _, _, scales, start), settings = arguments[:6], Settings._make(arguments[6:])
        if choose_implementation(settings.backend, first.device) != "cuda":
            return None
        if second is None:
            return len(first), first.dtype, scales is None, start is None, settings
        if settings.tolerance is not None and not fits_whole((len(first), n, m), first.shape[2]):
            return None
        return len(first), first.dtype, scales is None, start is None, settings, second.dtype, second.shape[2]

    def fill(self, arguments: Arguments) -> None:
        n, m = self.sides(arguments)
        self.weights.zero_()
        for buffer, given in zip(self.arguments[:5], arguments[:5], strict=True):
            if given is not None:
                fill_corner(buffer, given)
        if arguments[2] is None:
            self.arguments[2][:, :n].fill_(1 / n)
            self.arguments[3][:, :m].fill_(1 / m)
        if (start := arguments[5]) is not None:
            self.arguments[5][:, :n], self.arguments[5][:, self.n : self.n + m] = start[:, :n], start[:, n:-2]

    def cut(self, result: Tensor, n: int, m: int) -> Tensor:
        f, _, g, _, ends = result.split_with_sizes([n, self.n - n, m, self.m - m, 2], 1)
        return torch.cat([f, g, ends], 1)
