"""Runs a conversion: calibrates, fits each layer, swaps them all in, and reports."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import progress
from . import _dense, _dispatched
from ._blocks import lent_to
from ._calibration import Batch, checked_batches, with_evidence
from ._candidates import Candidate, matrix_shapes
from ._converted import Converted
from ._report import ConversionReport, LayerReport
from ._settling import settle


class Conversion(NamedTuple):
    """A candidate's new modules by their names, and a report for each of its matrices."""

    modules: dict[str, nn.Module]
    reports: list[LayerReport]


# From a candidate, and its inputs' Gram matrix or its experts' calls.
Converter = Callable[[Candidate, Any], Conversion]


def _skipped(candidate: Candidate) -> list[LayerReport]:
    reason = candidate.objection or "calibration never reached it"
    return [
        LayerReport(
            name=name, in_features=inputs, out_features=outputs, weights_after=inputs * outputs, reason=reason
        )
        for name, (inputs, outputs) in matrix_shapes(candidate).items()
    ]


def _warn_if_mostly_dense(model: nn.Module, report: ConversionReport) -> None:
    settled = {
        id(parameter)
        for module in model.modules()
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag, Converted))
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
            f"being {max(dense, key=dense.__getitem__)}. The report lists the layers of the kinds that can "
            "be converted, and says why any of those was skipped.",
            stacklevel=4,
        )


def convert(
    model: nn.Module,
    candidates: Sequence[Candidate],
    calibration: Iterable[Batch] | Batch | None,
    converter: Converter,
    block_by_block: bool = False,
    device: torch.device | None = None,
) -> ConversionReport:
    """Replace the candidates that have no objection, or none of them.

    ``block_by_block``, the calibration runs through the new layers; otherwise they are put in at the end.
    """
    chosen = [candidate for candidate in candidates if candidate.objection is None]
    modules = dict(model.named_modules(remove_duplicate=False))
    batches = None if calibration is None else checked_batches(calibration)
    reports = {candidate.layer: _skipped(candidate) for candidate in candidates}
    replacements: dict[str, nn.Module] = {}
    with progress.showing_progress("converting", "layers"), torch.no_grad(), contextlib.ExitStack() as stack:
        stack.callback(lambda: _dense.replace(model, {name: modules[name] for name in replacements}))
        work = with_evidence(model, chosen, batches, block_by_block, device)
        stack.callback(work.close)
        progress.report(0, len(chosen))
        for done, (candidate, evidence) in enumerate(work, 1):
            if (
                evidence is not None
                or batches is None
                or isinstance(candidate.layer, nn.Embedding)
                or candidate.tied
            ):
                with _dispatched.with_weights(candidate.layer), lent_to(device, candidate.layer):
                    new, reports[candidate.layer] = converter(candidate, evidence)
                for module, name in {module: name for name, module in new.items()}.items():
                    home = next(modules[name].parameters()).device
                    _dispatched.take_over_hook(
                        modules[name], module.to(home) if device and home.type != "meta" else module
                    )
                replacements |= new
                _dense.replace(model, new if block_by_block else {})
            progress.report(done, len(chosen))
    settle(model, replacements)
    report = ConversionReport(tuple(line for lines in reports.values() for line in lines))
    _warn_if_mostly_dense(model, report)
    return report
