"""Which of a model's dense layers may be replaced, and why the others may not."""

import collections
import fnmatch
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import Tensor, nn

from .._core.checks import FLOATS
from .._runtime.torch_compat import has_hooks
from ._dense import check_model, conv1d_types, features_of, is_dense, weight_of

_NARROW, _NEGLIGIBLE_SHARE = 32, 1e-3


class Candidate(NamedTuple):
    """A dense layer, every name that it has in its model, and why it must stay, if it must."""

    layer: nn.Module
    names: list[str]
    objection: str | None


def _memory(tensor: Tensor) -> object:
    has_address = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not tensor.is_sparse
    return (tensor.device, tensor.data_ptr()) if has_address else id(tensor)


def _lineage(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def _checked_patterns(skip: Iterable[str] | str, names: list[str]) -> list[str]:
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold glob patterns of module names; got {type(pattern).__name__}.")
        if not any(fnmatch.fnmatchcase(name, pattern) for name in names):
            raise ValueError(
                f"skip has the pattern {pattern!r}, which matches no module. Patterns match whole names, "
                f"such as {names[-1]!r}, and * matches any part of one."
            )
    return patterns


def _objection(layer: nn.Module) -> str | None:
    """Say why a plain product cannot stand in for this layer."""
    own_forwards = [nn.Linear.forward, *(kind.forward for kind in conv1d_types())]
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "its parent multiplies by its weight"
    if has_hooks(layer) or "forward" in vars(layer):
        return "it has hooks"
    if type(layer).forward not in own_forwards or not layer.state_dict().keys() <= {"weight", "bias"}:
        return "it does more than a product"
    weight = layer.weight
    if type(weight) is not nn.Parameter or weight.dtype not in FLOATS or weight.is_meta or weight.is_sparse:
        return "its weight is not an ordinary float matrix in memory"
    return None


def find_candidates(model: nn.Module, skip: Iterable[str] | str) -> list[Candidate]:
    """List the model's dense layers, each once."""
    check_model(model)
    if is_dense(model):
        raise ValueError("model is itself one layer, so it cannot be converted in place. Use from_linear.")
    modules = dict(model.named_modules(remove_duplicate=False))
    patterns = _checked_patterns(skip, list(modules))
    names: dict[nn.Module, list[str]] = {}
    for name, module in modules.items():
        if is_dense(module):
            names.setdefault(module, []).append(name)
    owners = collections.Counter(
        _memory(tensor)
        for module in model.modules()
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))
    )
    total = sum(inputs * outputs for inputs, outputs in map(features_of, names))

    def objection(layer: nn.Module) -> str | None:
        family = [relative for name in names[layer] for relative in _lineage(name)]
        if any(fnmatch.fnmatchcase(name, pattern) for name in family for pattern in patterns):
            return "it matches skip"
        if reason := _objection(layer):
            return reason
        if owners[_memory(weight_of(layer))] > 1:
            return "its weight is tied"
        inputs, outputs = features_of(layer)
        # Classifier heads and routers: every one of their few directions matters, and they save nothing.
        if min(inputs, outputs) < _NARROW and inputs * outputs < _NEGLIGIBLE_SHARE * total:
            return "it is narrow, and holds under 0.1% of the weights"
        return None

    return [Candidate(layer, names[layer], objection(layer)) for layer in names]
