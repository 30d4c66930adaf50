"""Runs a conversion: calibrates, fits each layer, swaps them all in, and reports."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from .._core import progress
from . import _dense, _pretrained
from ._calibration import Batch, checked_batches, with_grams
from ._candidates import Candidate
from ._converted import ConvertedLinear
from ._report import ConversionReport, LayerReport

# From a layer and its inputs' Gram matrix to its replacement.
Converter = Callable[[Candidate, Tensor | None], tuple[nn.Module, LayerReport]]


def _skipped(candidate: Candidate) -> LayerReport:
    inputs, outputs = _dense.features_of(candidate.layer)
    return LayerReport(
        name=candidate.names[0],
        in_features=inputs,
        out_features=outputs,
        weights_after=inputs * outputs,
        reason=candidate.objection or "calibration never reached it",
    )


def _warn_if_mostly_dense(model: nn.Module, report: ConversionReport) -> None:
    settled = {
        id(parameter)
        for module in model.modules()
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag, ConvertedLinear))
        for parameter in module.parameters()
    }
    dense = {
        name: parameter.numel()
        for name, parameter in model.named_parameters()
        if id(parameter) not in settled and not nn.parameter.is_lazy(parameter) and parameter.dim() > 1
    }
    left, converted = sum(dense.values()), sum(layer.weights_before for layer in report.converted)
    if left > converted:
        warnings.warn(
            f"{left / (left + converted):.0%} of the model's non-embedding weights stay dense, the largest "
            f"being {max(dense, key=dense.__getitem__)}. Only nn.Linear and Conv1D layers are converted, and "
            "the report says why any of those was skipped.",
            stacklevel=4,
        )


def convert(
    model: nn.Module,
    candidates: Sequence[Candidate],
    calibration: Iterable[Batch] | Batch | None,
    converter: Converter,
) -> ConversionReport:
    """Replace the candidates that have no objection. The model changes only once all are fitted."""
    chosen = [candidate for candidate in candidates if candidate.objection is None]
    work: Iterable[tuple[Candidate, Tensor | None]] = [(candidate, None) for candidate in chosen]
    if calibration is not None:
        work = with_grams(model, chosen, checked_batches(calibration))
    reports = {candidate.layer: _skipped(candidate) for candidate in candidates}
    replacements: dict[str, nn.Module] = {}
    with progress.showing_progress("converting", "layers"), torch.no_grad():
        progress.report(0, len(chosen))
        for done, (candidate, gram) in enumerate(work, 1):
            if gram is not None or calibration is None:
                layer, reports[candidate.layer] = converter(candidate, gram)
                layer.bias = candidate.layer.bias  # The same parameter, since a parent may share it.
                replacements |= dict.fromkeys(candidate.names, layer)
            progress.report(done, len(chosen))
    _dense.replace(model, replacements)
    _pretrained.guard(model, ConvertedLinear)
    report = ConversionReport(tuple(reports.values()))
    _warn_if_mostly_dense(model, report)
    return report
