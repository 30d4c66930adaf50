"""``quantize_model``."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .._core.checks import checked_seed
from .._core.gram import in_float64
from ..lattice import LatticeMatrix
from ..lattice._internal import BLOCK, Rotation, checked_bits
from . import _dense
from ._calibration import Batch
from ._candidates import Candidate, find_candidates
from ._conversion import convert
from ._quantized import LatticeLinear
from ._report import ConversionReport, LayerReport

_PIECE_VALUES = 2**24


def _relative_error(weight: Tensor, matrix: LatticeMatrix, gram: Tensor | None) -> float:
    def energy(rows: Tensor) -> float:
        return float((rows * (rows if gram is None else rows @ gram.to(rows.device))).sum())

    missed, total, height = 0.0, 0.0, max(1, _PIECE_VALUES // weight.shape[1])
    for top in range(0, len(weight), height):
        rows = in_float64(weight[top : top + height])
        missed += energy(rows - in_float64(matrix[top : top + height].dequantize(torch.float32)))
        total += energy(rows)
    return math.sqrt(max(missed, 0) / total) if total > 0 else 0.0


def quantize_model(
    model: nn.Module,
    *,
    bits: int = 4,
    calibration: Iterable[Batch] | Batch | None = None,
    skip: Iterable[str] | str = (),
    seed: int = 0,
) -> ConversionReport:
    """Replace each ``nn.Linear`` and ``Conv1D``, in place, by a ``LatticeLinear`` of 1 to 4 ``bits``.

    ``calibration`` holds sample batches, each a dict of the model's keyword arguments or one input tensor.
    It saves most of the loss, and padded positions are ignored. ``skip`` holds glob patterns of module names,
    and covers what is inside those modules. Each layer is coded on its own device. The report says which
    layers stay dense, and why. If anything fails, the model is left as it was.

    >>> model = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))
    >>> [(layer.bytes_before, layer.bytes_after) for layer in quantize_model(model).converted]
    [(65536, 8448), (16384, 2304)]
    """
    bits, seed = checked_bits(bits), checked_seed(seed)

    def shrinks(candidate: Candidate) -> bool:
        weight = _dense.weight_of(candidate.layer)
        return len(weight) * (Rotation(weight.shape[1], 0, True).width // BLOCK * bits + 4) < weight.nbytes

    def quantized(candidate: Candidate, gram: Tensor | None) -> tuple[nn.Module, LayerReport]:
        name, weight = candidate.names[0], _dense.weight_of(candidate.layer)
        layer = LatticeLinear._from_gram(candidate.layer, bits, gram, seed, f"{name}.weight", None)
        return layer, LayerReport(
            name=name,
            in_features=layer.in_features,
            out_features=layer.out_features,
            weights_after=weight.numel(),
            bytes_before=weight.nbytes,
            bytes_after=layer.matrix.nbytes,
            bits=bits,
            error=_relative_error(weight, layer.matrix, gram),
        )

    candidates = [
        found
        if found.objection or shrinks(found)
        else found._replace(objection="its codes would be no smaller")
        for found in find_candidates(model, skip)
    ]
    return convert(model, candidates, calibration, quantized)
