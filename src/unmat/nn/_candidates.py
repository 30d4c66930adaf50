"""Which of a model's dense layers may be replaced, and why the others may not."""

import collections
import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from torch import Tensor, nn

from .._core.checks import FLOATS
from .._runtime.torch_compat import has_hooks
from . import _dispatched
from ._dense import check_model, conv1d_types, features_of, is_dense
from ._embedding import token_embeddings
from ._experts import is_dense_experts, stack_names, stack_of

_NARROW, _NEGLIGIBLE_SHARE = 32, 1e-3


class Candidate(NamedTuple):
    """A dense layer, every name that it has in its model, and why it must stay, if it must."""

    layer: nn.Module
    names: list[str]
    objection: str | None
    tied: tuple["Candidate", ...] = ()  # the others that share an embedding's weight


def _memory(tensor: Tensor) -> object:
    has_address = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta and not tensor.is_sparse
    return (tensor.device, tensor.data_ptr()) if has_address else id(tensor)


def _lineage(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.rpartition(".")[0]


def checked_patterns(skip: Iterable[str] | str) -> list[str]:
    """Return ``skip`` as a list."""
    patterns = [skip] if isinstance(skip, str) or not isinstance(skip, Iterable) else list(skip)
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"skip must hold glob patterns of module names; got {type(pattern).__name__}.")
    return patterns


def _skipped_names(skip: Iterable[str] | str, names: list[str]) -> set[str]:
    skipped: set[str] = set()
    for pattern in checked_patterns(skip):
        if not (matches := {name for name in names if fnmatch.fnmatchcase(name, pattern)}):
            raise ValueError(
                f"skip has the pattern {pattern!r}, which matches no module. Patterns match whole names, "
                f"such as {names[-1]!r}, and * matches any part of one."
            )
        skipped |= matches
    return skipped


def _adapter_names(modules: Mapping[str, nn.Module]) -> set[str]:
    """Name the parts that PEFT trains."""
    return {
        f"{name}.{part}".lstrip(".")
        for name, module in modules.items()
        for part in (*getattr(type(module), "adapter_layer_names", ()), "prompt_encoder")
    }


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    """Name the parameters that a conversion replaces."""
    return stack_names(layer) if is_dense_experts(layer) else ("weight",)


def matrix_shapes(candidate: Candidate) -> dict[str, tuple[int, int]]:
    """Return the inputs and outputs of each of its matrices, by the name under which it is reported."""
    layer, name = candidate.layer, candidate.names[0]
    if is_dense_experts(layer):
        stacks = {stack: stack_of(layer, stack).shape for stack in stack_names(layer)}
        return {
            f"{name}.{stack}": (inputs, experts * rows) for stack, (experts, rows, inputs) in stacks.items()
        }
    return {name: features_of(layer)}


def _does_more(layer: nn.Module) -> bool:
    if is_dense_experts(layer):
        return getattr(layer, "has_post_expert_norm", False) or getattr(layer, "_is_expert_parallel", False)
    if isinstance(layer, nn.Embedding):
        return layer.max_norm is not None
    forward = type(layer).forward
    is_falcons = forward.__qualname__ == "FalconLinear.forward" and forward.__module__.startswith(
        "transformers."
    )
    is_plain = is_falcons or forward in (nn.Linear.forward, *(kind.forward for kind in conv1d_types()))
    return not (is_plain and layer.state_dict().keys() <= {"weight", "bias"})


def _objection(layer: nn.Module, is_loading: bool) -> str | None:
    """Say why a plain product cannot stand in for this layer."""
    if isinstance(layer, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return "its parent multiplies by its weight"
    if has_hooks(layer) or _dispatched.has_own_forward(layer):
        return "it has hooks"
    if _does_more(layer):
        return "it does more than a product"
    for weight in (getattr(layer, name) for name in weight_names(layer)):
        is_absent = weight.is_meta and not (is_loading or _dispatched.is_offloaded(layer))
        if type(weight) is not nn.Parameter or weight.dtype not in FLOATS or is_absent or weight.is_sparse:
            return "its weight is not an ordinary float matrix in memory"
    return None


def find_candidates(
    model: nn.Module,
    skip: Iterable[str] | str,
    *,
    experts: bool = False,
    embeddings: bool = False,
    future_ties: Mapping[str, str] | None = None,
) -> list[Candidate]:
    """List the model's dense layers, each once. A model that is still to be loaded has ``future_ties``."""
    check_model(model)
    if is_dense(model):
        raise ValueError("model is itself one layer, so it cannot be converted in place. Use from_linear.")
    modules, tables = dict(model.named_modules(remove_duplicate=False)), token_embeddings(model) * embeddings
    skipped, adapters = _skipped_names(skip, list(modules)), _adapter_names(modules)
    tensors = dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )
    memories = {name: _memory(tensors[(future_ties or {}).get(name, name)]) for name in tensors}
    holders = collections.defaultdict(set)
    for name, memory in memories.items():
        holders[memory].add((modules[name.rpartition(".")[0]], name.rpartition(".")[2]))
    names: dict[nn.Module, list[str]] = {}
    for name, module in modules.items():
        if name and (is_dense(module) or module in tables or (experts and is_dense_experts(module))):
            names.setdefault(module, []).append(name)
    total = sum(inputs * outputs for inputs, outputs in map(features_of, filter(is_dense, names)))

    def own_objection(layer: nn.Module) -> str | None:
        family = {relative for name in names[layer] for relative in _lineage(name)}
        if family & skipped:
            return "it matches skip"
        return "it is part of an adapter" if family & adapters else _objection(layer, future_ties is not None)

    def candidate(layer: nn.Module) -> Candidate | None:
        own = Candidate(layer, names[layer], own_objection(layer))
        if own.objection:
            return own
        weights = weight_names(layer)
        sharers = {holder for weight in weights for holder in holders[memories[f"{own.names[0]}.{weight}"]]}
        if len(sharers) > len(weights):
            group = [other for other in names if (other, "weight") in sharers and not own_objection(other)]
            if len(group) < len(sharers) or not any(other in tables for other in group):
                return own._replace(objection="its weight is tied")
            # A head leads its group, since the calibration tells only what matters to that.
            leader, *rest = sorted(group, key=lambda other: other in tables)
            tied = tuple(Candidate(other, names[other], None) for other in rest)
            return own._replace(tied=tied) if layer is leader else None
        # Classifier heads and routers: every one of their few directions matters, and they save nothing.
        inputs, outputs = features_of(layer) if is_dense(layer) else (_NARROW, _NARROW)
        if min(inputs, outputs) < _NARROW and inputs * outputs < _NEGLIGIBLE_SHARE * total:
            return own._replace(objection="it is narrow, and holds under 0.1% of the weights")
        return own

    return [found for found in map(candidate, names) if found]
