"""What a layer's inputs will be like, as far as its weight tells and a calibration can be trusted."""

import math

import torch
from torch import Tensor

_MOST_ENERGY = 5000  # times an ordinary column's
_USUAL_PEAK, _PEAK_POWER = 1.25, 6  # Few Gaussian columns' peaks are further above the median one.
# What guesses may cost an ordinary column, as factors of its squared error; and the least that they must
# promise to gain.
_MOST_COST_OF_PEAKS, _MOST_COST, _LEAST_GAIN = 1.2, 1.5, 1.1
_PIECE_VALUES = 2**24


def _over_median(sizes: Tensor) -> Tensor:
    """A column of zeros counts as ordinary."""
    sizes = sizes.masked_fill(sizes == 0, torch.nan)
    return (sizes / sizes.nanmedian()).nan_to_num(1)


def _within(cost: float, logs: Tensor) -> Tensor:
    """Error feedback spares some columns at the price of the energies' geometric mean."""
    logs = logs.clamp(0, math.log(_MOST_ENERGY))
    return logs * (math.log(cost) / logs.mean()).clamp(max=1)


def guessed_energies(weight: Tensor) -> Tensor | None:
    """Guess the diagonal of the inputs' Gram matrix from a trained weight; None if its columns are alike.

    Training leaves unusual columns where the inputs are large: small ones where a layer ignores such a
    channel, and large ones where it makes or cancels one. Often one weight does that alone (Yu et al.,
    The Super Weight in Large Language Models, 2024), which shows only in the column's peak.
    """
    wide = torch.promote_types(weight.dtype, torch.float)
    squares, peaks = weight.new_zeros(2, weight.shape[1], dtype=wide)
    for rows in weight.detach().split(max(1, _PIECE_VALUES // weight.shape[1])):
        rows = rows.to(wide).square()
        squares += rows.sum(0)
        peaks = peaks.fmax(rows.div_(rows.sum(1, keepdim=True)).nan_to_num_(0).amax(0))
    ratios = _over_median(squares).double()
    of_lengths = ((ratios**2 + ratios**-2) / 2).log()
    of_peaks = _PEAK_POWER * (_over_median(peaks).sqrt() / _USUAL_PEAK).log()
    logs = _within(_MOST_COST, of_lengths.maximum(_within(_MOST_COST_OF_PEAKS, of_peaks)))
    return logs.exp() if logs.exp().mean() > _LEAST_GAIN * logs.mean().exp() else None


def hedged(gram: Tensor, guess: Tensor | None) -> Tensor:
    """Allow for a model's use on other text than its calibration.

    There, channels keep their sizes better than their correlations, and quiet ones wake. The guess covers
    a sequence's first token, which is rare in a calibration but is read by every later one.
    """
    energies = gram.diagonal()
    floor = energies.median() * (1 if guess is None else guess.to(gram.device))
    return gram.diagonal_scatter(2 * energies + floor / 2)
