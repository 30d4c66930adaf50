"""The Tensor Core passes as a function of the biases, for a loop that has work of its own between them.

PyTorch does here what ``kernels/advance.cu`` does in one launch, so a round costs the host more.
"""

import math

import torch
from torch import Tensor

from .._runtime.memory import allocate
from ._cuda_passes import Buffers, HopperPass, passes_for
from ._cuda_planes import on_device
from ._points import fits_whole
from ._problem import COLUMNS, ROWS, Problem, Settings
from .reference import SoftMaximum

_STEADY = 2  # as in kernels/operands.cuh


def soft_maximum(problem: Problem, settings: Settings, least: torch.dtype) -> tuple[SoftMaximum, float]:
    """Return Sinkhorn's totals over points, in ``least`` or better, and the error left in a cost."""
    real = torch.float64 if fits_whole(problem.shape, problem.first.shape[2]) else least
    totals = _FlashSoftMaximum(problem, settings, real)
    return totals, 0.0 if real == torch.float64 else float(totals.scales[:, 2].nan_to_num(0, 0).max())


class _FlashSoftMaximum:
    def __init__(self, problem: Problem, settings: Settings, real: torch.dtype) -> None:
        passes = passes_for(problem, settings, real)
        self.planes = planes = passes[ROWS].planes
        batch, padded, size = planes.batch, sum(planes.padded), real.itemsize
        values = [2 * one.pieces * count for one, count in zip(passes, planes.counts, strict=True)]
        words = [count + -count % 4 for count in values]
        vectors, bias_planes, factors, modes, *partials = allocate(
            planes.device,
            *(2 * size * batch * padded, 16 * batch * padded * isinstance(passes[ROWS], HopperPass)),
            *(size * batch, 4 * batch, *(size * batch * count for count in words)),
        )
        self.scales = planes.scales.view(torch.float64).view(batch, 3)
        self.offsets = planes.offsets.view(torch.float64).view(batch, -1).split(list(planes.counts), 1)
        self.biases = [self.scales.new_full((batch, count), -math.inf) for count in planes.padded]
        self.vectors = vectors.view(real).view(batch, 2, padded)[:, 0].split(list(planes.padded), 1)
        self.bias_planes = None
        if bias_planes.size:
            self.bias_planes = (
                bias_planes.view(torch.bfloat16).view(batch, padded, 8).zero_().split(list(planes.padded), 1)
            )
        self.factors, self.modes, self.epsilons = factors.view(real), modes.view(torch.int32), [0.0, 0.0]
        self.launches, self.partials = [], []
        with on_device(planes.device):
            for side in (ROWS, COLUMNS):
                buffers = Buffers(vectors, bias_planes, factors, modes, partials[side])
                self.launches.append(passes[side].bind(buffers, words[side]))
                own = partials[side].view(real).view(batch, -1)[:, : values[side]]
                self.partials.append(own.unflatten(1, (2, -1, planes.counts[side])).unbind(1))

    def __call__(self, side: int, bias: Tensor, epsilon: float) -> Tensor:
        rate = math.log2(math.e) / epsilon
        self._publish(1 - side, bias, rate)
        torch.mul(self.scales[:, 0], -rate, out=self.factors)
        self.modes.fill_(_STEADY if self.epsilons[side] == epsilon else 0)
        self.epsilons[side] = epsilon
        with on_device(self.planes.device):
            self.launches[side]()
        tops, sums = self.partials[side]
        top = tops.amax(1, keepdim=True)
        total = (tops - top).exp2_().mul_(sums).sum(1, dtype=torch.float64)
        return total.log2_().add_(top[:, 0]).div_(rate).sub_(self.offsets[side])

    def _publish(self, side: int, bias: Tensor, rate: float) -> None:
        biases = self.biases[side]
        torch.sub(bias, self.offsets[side], out=biases[:, : bias.shape[1]])
        torch.mul(biases, rate, out=self.vectors[side])
        if self.bias_planes is not None:  # three bfloat16 numbers whose sum is the float32 one
            rest = (biases / -self.scales[:, :1]).float()
            first, second, third = self.bias_planes[side].unbind(2)[:3]
            rest.sub_(first.copy_(rest)).nan_to_num_(0, 0, 0)
            third.copy_(rest.sub_(second.copy_(rest)))
