"""``sketch_model``."""

import math
from collections.abc import Iterable

from torch import Tensor, nn

from .._core.checks import checked_number
from . import _dense
from ._calibration import Batch
from ._candidates import Candidate, find_candidates
from ._conversion import Conversion, convert
from ._fitting import fit
from ._report import ConversionReport, LayerReport
from ._sketched import SKLinear


def sketch_model(
    model: nn.Module,
    *,
    ratio: float,
    calibration: Iterable[Batch] | Batch | None = None,
    skip: Iterable[str] | str = (),
) -> ConversionReport:
    """Replace each ``nn.Linear`` and ``Conv1D``, in place, by an ``SKLinear`` with ``ratio`` of its weights.

    ``calibration`` holds sample batches, each a dict of the model's keyword arguments or one input tensor.
    It makes the fit much better, and padded positions are ignored. ``skip`` holds glob patterns of module
    names, and covers what is inside those modules. The report says which layers stay dense, and why. If
    anything fails, the model is left as it was.

    >>> model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256))
    >>> report = sketch_model(model, ratio=0.5, calibration=[torch.randn(512, 256)])
    >>> [layer.sketch_size for layer in report.converted]
    [64, 64]
    """
    ratio = checked_number("ratio", ratio, "a number above 0 and at most 1", above=0, at_most=1)

    def width(candidate: Candidate) -> int:
        inputs, outputs = _dense.features_of(candidate.layer)
        return math.floor(round(ratio * inputs * outputs / max(inputs + outputs, 1), 6))

    def sketched(candidate: Candidate, gram: Tensor | None) -> Conversion:
        weight = _dense.weight_of(candidate.layer)
        factors = fit(weight, width(candidate), gram, candidate.names[0])
        weights_after = factors.down.numel() + factors.up.numel()
        layer = SKLinear._from_fit(candidate.layer, factors)._stand_in_for(candidate.layer, True)
        report = LayerReport(
            name=candidate.names[0],
            in_features=layer.in_features,
            out_features=layer.out_features,
            weights_after=weights_after,
            bytes_before=weight.nbytes,
            bytes_after=weights_after * weight.itemsize,
            sketch_size=layer.sketch_size,
            error=factors.error,
        )
        return Conversion(dict.fromkeys(candidate.names, layer), [report])

    candidates = [
        found
        if found.objection or width(found)
        else found._replace(objection="it is too small for this ratio")
        for found in find_candidates(model, skip)
    ]
    return convert(model, candidates, calibration, sketched)
