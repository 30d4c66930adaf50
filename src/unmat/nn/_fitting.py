"""The best factors of a given width for a dense weight."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.gram import in_float64
from .._core.rng import uniforms

# Directions that the calibration never reached are ranked by the weight alone. The share is of the median
# channel's energy, because a transformer's few huge channels would set a mean.
_DAMPING = 1e-4


class Fit(NamedTuple):
    """W ≈ ``up``ᵀ ``down``. ``error`` is relative: of the outputs on the calibration, or else of W."""

    down: Tensor  # [width, in]
    up: Tensor  # [width, out]
    error: float


def _output_directions(weight: Tensor, width: int, gram: Tensor | None) -> tuple[Tensor, float]:
    """Return the top eigenvectors of the outputs' Gram matrix, as rows, and the share that they miss."""
    basis, core = torch.linalg.qr(weight) if weight.shape[0] > weight.shape[1] else (None, weight)
    energy = ranking = core @ core.T
    if gram is not None and (live := gram.diagonal()[gram.diagonal() > 0]).numel():
        energy = core @ gram @ core.T
        ranking = energy + _DAMPING * live.median() * ranking
    top = torch.linalg.eigh(ranking).eigenvectors[:, -width:].flip(1)
    total, kept = float(energy.trace()), float((energy @ top * top).sum())
    return (top if basis is None else basis @ top).T, max(0.0, 1 - kept / total) if total > 0 else 0.0


def fit(weight: Tensor, width: int, gram: Tensor | None, name: str) -> Fit:
    """Fit ``weight`` [out, in] for inputs with this Gram matrix. ``name`` words the layer for errors."""
    weight = in_float64(weight)
    if not weight.isfinite().all():
        raise ValueError(f"The weight of {name} holds NaN or an infinity.")
    if gram is not None and not gram.isfinite().all():
        raise ValueError(f"calibration gives {name} an input that holds NaN or an infinity.")
    up, missed = _output_directions(weight, width, None if gram is None else gram.to(weight.device))
    down = up @ weight
    # Rows of equal length in the two factors use half precision's range best, and train at one rate.
    balance = down.norm(dim=1, keepdim=True).sqrt()
    balance = balance.masked_fill(balance == 0, 1)
    down, up = down / balance, up * balance
    if spare := width - len(up):
        # These add nothing yet. Were both their factors zero, they could never learn.
        counters = torch.arange(spare * weight.shape[1], device=weight.device).view(spare, -1)
        down = torch.cat((down, (uniforms(0, counters) - 0.5).sign() / math.sqrt(weight.shape[1])))
        up = torch.cat((up, up.new_zeros(spare, weight.shape[0])))
    return Fit(down, up, math.sqrt(missed))
