"""From weights to codes and scales: rotate, scale each row, search, and fit the scale to what was found."""

import math

import torch
from torch import Tensor

from .._core import progress
from .._runtime import without_autocast
from . import _beam
from ._backend import LatticeBackend, backend_for
from ._format import BLOCK, FINENESS, WIDTH_MULTIPLE, Rotation

# The lattice's unit over a row's deviation, by the number of levels: the best for Gaussian weights.
_UNITS = {1: 1.55, 2: 0.94, 3: 0.53, 4: 0.29}
_FED_FORWARD = 1.03  # Errors from earlier blocks widen the later ones.
_DAMPING = 0.01  # of the mean channel's energy, as in GPTQ
_PANEL = 128  # columns whose errors reach the rest in one product
_PIECE_VALUES = 2**24
# A rotation can gather a row's whole length in one float32 number. The other half of the range is for the
# code's error.
_LONGEST_ROW = 2.0**127


class _Feedback:
    """Block LDLQ (Tseng et al., QuIP#, 2024) for the Gram matrix H = U D Uᵀ, U being block unit upper.

    If each block aims at its weights plus the earlier errors times U, the outputs' error is that of D alone.
    """

    def __init__(self, gram: Tensor, rotation: Rotation, implementation: LatticeBackend) -> None:
        width, blocks = rotation.width, rotation.width // BLOCK
        half_rotated = implementation.rotate(gram / gram.diagonal().mean(), rotation)
        self.gram = implementation.rotate(half_rotated.T, rotation)
        self.gram.diagonal().add_(_DAMPING)  # which also makes it definite, whatever channels are dead
        upper = torch.linalg.cholesky(self.gram.flip(0, 1)).flip(0, 1)
        columns = upper.reshape(width, blocks, BLOCK).transpose(0, 1)
        diagonal = upper.reshape(blocks, BLOCK, blocks, BLOCK).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
        self.upper = (columns @ torch.linalg.inv(diagonal)).transpose(0, 1).reshape(width, width)

    def encode(self, rows: Tensor, bits: int, implementation: LatticeBackend) -> Tensor:
        """Return the codes of float64 rows in units of their scales."""
        shift, codes, errors = _beam.shift(bits, rows.device), [], rows.clone()
        for left in range(0, rows.shape[1], _PANEL):
            panel = slice(left, left + _PANEL)
            aims = torch.addmm(rows[:, panel], errors[:, :left], self.upper[:left, panel])
            for first in range(0, aims.shape[1], BLOCK):
                block = slice(left + first, left + first + BLOCK)
                targets = _beam.targets(aims[:, first : first + BLOCK], shift)
                codes.append(implementation.encode(targets, bits))
                errors[:, block] -= implementation.decode(codes[-1][:, None], None, torch.float64)
                aims.addmm_(errors[:, block], self.upper[block, panel])
        return torch.stack(codes, 1)


def _deviations(rows: Tensor) -> Tensor:
    """Return each row's spread, weighted towards its larger parts: clipping costs more than a coarse step.

    One huge weight widens only the segment that it is mixed into. A Gaussian row gets its deviation.
    """
    variances = rows.view(len(rows), -1, WIDTH_MULTIPLE).square().mean(2)
    weighted = variances.square().sum(1, keepdim=True) / variances.sum(1, keepdim=True)
    return (weighted.nan_to_num(0) / (1 + 2 / WIDTH_MULTIPLE)).sqrt()


def _encode_rows(
    weight: Tensor, bits: int, rotation: Rotation, feedback: _Feedback | None, implementation: LatticeBackend
) -> tuple[Tensor, Tensor]:
    # Over its largest weight, a row of any size has squares that are in range.
    peaks = weight.abs().amax(1, keepdim=True).double()
    rows = implementation.rotate(weight / peaks.masked_fill(peaks == 0, 1), rotation)
    units = _deviations(rows) * (_UNITS[bits] / FINENESS * (1 if feedback is None else _FED_FORWARD))
    rows /= units.masked_fill(units == 0, 1)
    if feedback is None:
        targets = _beam.targets(rows.view(-1, BLOCK), _beam.shift(bits, rows.device))
        codes = implementation.encode(targets, bits).view(len(rows), -1, bits)
    else:
        codes = feedback.encode(rows, bits, implementation)
    found = implementation.decode(codes, None, torch.float64)
    weighted = found if feedback is None else found @ feedback.gram
    fit = torch.linalg.vecdot(weighted, rows) / torch.linalg.vecdot(weighted, found)
    return codes, (fit.nan_to_num(0) * units[:, 0] * peaks[:, 0]).float()


def _check_range(weight: Tensor, height: int, name: str) -> None:
    least, greatest = torch.stack(weight.aminmax()).float().tolist()
    if not (math.isfinite(least) and math.isfinite(greatest)):
        raise ValueError(f"{name} holds NaN, an infinity, or a number past float32's range.")
    if max(-least, greatest) * math.sqrt(weight.shape[1]) <= _LONGEST_ROW:
        return
    lengths = torch.cat([rows.double().norm(dim=1) for rows in weight.split(height)])
    if (longest := float(lengths.max())) > _LONGEST_ROW:
        raise ValueError(
            f"Row {int(lengths.argmax())} of {name} has a Euclidean length of {longest:.3g}, "
            f"and the limit is {_LONGEST_ROW:.3g}. Scale it down."
        )


def encode(
    weight: Tensor, bits: int, rotation: Rotation, gram: Tensor | None, backend: str | None, name: str
) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of ``weight`` [N, K], for inputs with this float64 Gram matrix.

    ``name`` words the weight for errors.
    """
    implementation, weight = backend_for(backend, weight.device), weight.detach()
    codes = weight.new_zeros(len(weight), rotation.width // BLOCK, bits, dtype=torch.uint8)
    scales = weight.new_zeros(len(weight), dtype=torch.float32)
    if not weight.numel():
        return codes, scales
    height = max(1, _PIECE_VALUES // rotation.width)
    _check_range(weight, height, name)
    if gram is not None and not gram.isfinite().all():
        raise ValueError(f"calibration holds NaN or an infinity among the inputs for {name}.")
    with without_autocast(weight.device), progress.showing_progress("encoding", "rows"):
        has_energy = gram is not None and bool(gram.trace() > 0)
        feedback = None
        if gram is not None and has_energy:
            feedback = _Feedback(gram.to(weight.device), rotation, implementation)
        for top in range(0, len(weight), height):
            rows = slice(top, top + height)
            codes[rows], scales[rows] = _encode_rows(weight[rows], bits, rotation, feedback, implementation)
            progress.report(min(top + height, len(weight)), len(weight))
    return codes, scales
