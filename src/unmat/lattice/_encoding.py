"""From weights to codes and scales: rotate, scale each row, search, and fit the scale to what was found."""

import math

import torch
from torch import Tensor

from .._core import progress
from .._runtime import slices, without_autocast
from . import _beam
from ._backend import LatticeBackend, backend_for
from ._feedback import Feedback, feedback_for
from ._format import BLOCK, FINENESS, WIDTH_MULTIPLE, Rotation

# The lattice's unit over a row's deviation, by the number of levels: the best for Gaussian weights.
UNITS = {1: 1.55, 2: 0.94, 3: 0.53, 4: 0.29}
_FED_FORWARD = 1.03  # Errors from earlier blocks widen the later ones.
_PIECE_VALUES = 2**24
# A rotation can gather a row's whole length in one float32 number. The other half of the range is for the
# code's error.
_LONGEST_ROW = 2.0**127


def _deviations(rows: Tensor) -> Tensor:
    """Return each row's spread, weighted towards its larger parts: clipping costs more than a coarse step.

    One huge weight widens only the segment that it is mixed into. A Gaussian row gets its deviation.
    """
    variances = rows.view(len(rows), -1, WIDTH_MULTIPLE).square().mean(2)
    weighted = variances.square().sum(1, keepdim=True) / variances.sum(1, keepdim=True)
    return (weighted.nan_to_num(0) / (1 + 2 / WIDTH_MULTIPLE)).sqrt()


def encode_rows(
    weight: Tensor, bits: int, rotation: Rotation, feedback: list[Feedback], implementation: LatticeBackend
) -> tuple[Tensor, Tensor]:
    """Return the codes of finite rows, and the scales that fit them best."""
    # Over its largest weight, a row of any size has squares that are in range.
    peaks = weight.abs().amax(1, keepdim=True).double()
    rows = implementation.rotate(weight / peaks.masked_fill(peaks == 0, 1), rotation)
    units = _deviations(rows) * (UNITS[bits] / FINENESS * (_FED_FORWARD if feedback else 1))
    rows /= units.masked_fill(units == 0, 1)
    if feedback:
        codes = torch.cat([part.encode(rows, bits, implementation) for part in feedback], 1)
    else:
        targets = _beam.targets(rows.view(-1, BLOCK), _beam.shift(bits, rows.device))
        codes = implementation.encode(targets, bits).view(len(rows), -1, bits)
    found = implementation.decode(codes, None, torch.float64)
    weighted = torch.cat([part.weighted(found) for part in feedback], 1) if feedback else found
    fit = torch.linalg.vecdot(weighted, rows) / torch.linalg.vecdot(weighted, found)
    return codes, (fit.nan_to_num(0) * units[:, 0] * peaks[:, 0]).float()


def check_range(weight: Tensor, name: str) -> None:
    """Refuse rows that cannot be coded."""
    least, greatest = torch.stack(weight.aminmax()).float().tolist()
    if not (math.isfinite(least) and math.isfinite(greatest)):
        raise ValueError(f"{name} holds NaN, an infinity, or a number past float32's range.")
    if max(-least, greatest) * math.sqrt(weight.shape[1]) <= _LONGEST_ROW:
        return
    lengths = torch.cat(
        [rows.double().norm(dim=1) for rows in weight.split(1 + _PIECE_VALUES // weight.shape[1])]
    )
    if (longest := float(lengths.max())) > _LONGEST_ROW:
        raise ValueError(
            f"Row {int(lengths.argmax())} of {name} has a Euclidean length of {longest:.3g}, "
            f"and the limit is {_LONGEST_ROW:.3g}. Scale it down."
        )


def encode(
    weight: Tensor, bits: int, rotation: Rotation, gram: Tensor | None, backend: str | None, name: str
) -> tuple[Tensor, Tensor]:
    """Return the codes and scales of ``weight`` [N, K], for inputs with this float64 Gram matrix.

    A vector stands for a diagonal one. ``name`` words the weight for errors.
    """
    implementation, weight = backend_for(backend, weight.device), weight.detach()
    codes = weight.new_zeros(len(weight), rotation.width // BLOCK, bits, dtype=torch.uint8)
    scales = weight.new_zeros(len(weight), dtype=torch.float32)
    if not weight.numel():
        return codes, scales
    height = max(1, _PIECE_VALUES // rotation.width)
    check_range(weight, name)
    if gram is not None and not gram.isfinite().all():
        raise ValueError(f"calibration holds NaN or an infinity among the inputs for {name}.")
    with without_autocast(weight.device), progress.showing_progress("encoding", "rows"):
        feedback = [] if gram is None else feedback_for(gram.to(weight.device), rotation, implementation)
        for rows in slices(len(weight), height):
            codes[rows], scales[rows] = encode_rows(weight[rows], bits, rotation, feedback, implementation)
            progress.report(rows.stop, len(weight))
    return codes, scales
