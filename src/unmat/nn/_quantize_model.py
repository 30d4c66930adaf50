"""``quantize_model``."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import Device, checked_device, checked_seed
from .._core.gram import in_float64
from ..lattice import LatticeMatrix
from ..lattice._internal import checked_bits
from ._calibration import Batch
from ._candidates import Candidate
from ._coding import Rows, candidates_to_code, code, rows_of
from ._conversion import Conversion, convert
from ._report import ConversionReport, LayerReport

_PIECE_VALUES = 2**24


def _relative_error(parts: list[Rows], matrix: LatticeMatrix) -> float:
    def energy(rows: Tensor, gram: Tensor | None) -> float:
        return float((rows * (rows if gram is None else rows @ gram.to(rows.device))).sum())

    missed, total, top, height = 0.0, 0.0, 0, max(1, _PIECE_VALUES // matrix.shape[1])
    for weight, gram in parts:
        for rows in map(in_float64, weight.split(height)):
            missed += energy(rows - in_float64(matrix[top : top + len(rows)].dequantize(torch.float32)), gram)
            total, top = total + energy(rows, gram), top + len(rows)
    return math.sqrt(max(missed, 0) / total) if total > 0 else 0.0


def _report(name: str, parts: list[Rows], matrix: LatticeMatrix) -> LayerReport:
    return LayerReport(
        name=name,
        in_features=matrix.shape[1],
        out_features=len(matrix),
        weights_after=matrix.shape.numel(),
        bytes_before=sum(part.weight.nbytes for part in parts),
        bytes_after=matrix.nbytes,
        bits=matrix.bits,
        error=_relative_error(parts, matrix),
    )


def quantize_model(
    model: nn.Module,
    *,
    bits: int = 4,
    calibration: Iterable[Batch] | Batch | None = None,
    skip: Iterable[str] | str = (),
    seed: int = 0,
    embeddings: bool = False,
    device: Device = None,
) -> ConversionReport:
    """Code each ``nn.Linear``, ``Conv1D`` and stack of Transformers' experts, in place, at 1 to 4 ``bits``.

    The report says which layers stay dense, and why; PEFT's adapters always do. If anything fails, the model
    is left as it was.

    Args:
        calibration: Sample batches, each a dict of the model's keyword arguments or one input tensor. It
            saves most of the loss. Each block of the model sees the quantised ones before it, and padded
            positions are ignored.
        skip: Glob patterns of module names. They cover what is inside those modules.
        embeddings: Whether to code the token embeddings too, and any head that is tied to them.
        device: Where to work, one block at a time, such as a GPU that the model would not fit on. The layers
            end where they began. By default each is coded on its own device.

    >>> model = torch.nn.Sequential(torch.nn.Linear(256, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))
    >>> [(layer.bytes_before, layer.bytes_after) for layer in quantize_model(model).converted]
    [(65536, 8448), (16384, 2304)]
    """
    bits, seed = checked_bits(bits), checked_seed(seed)

    if not isinstance(embeddings, bool):
        raise TypeError(f"embeddings must be True or False; got {type(embeddings).__name__}.")
    workplace = None if device is None else checked_device(device)

    def quantized(candidate: Candidate, evidence: Any) -> Conversion:
        matrices = rows_of(candidate, evidence)
        modules, coded = code(candidate, matrices, bits, seed)
        return Conversion(
            modules, [_report(*one, new.matrix) for one, new in zip(matrices.items(), coded, strict=True)]
        )

    candidates = candidates_to_code(model, bits, skip, embeddings)
    return convert(model, candidates, calibration, quantized, block_by_block=True, device=workplace)
