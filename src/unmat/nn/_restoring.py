"""Prepares a model for stored values: checks that they fit, and gives its meta tensors memory."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._runtime.torch_compat import members_of
from . import _dense
from ._sketched import SKLinear


class _Slot(NamedTuple):
    """A parameter or buffer, and where it is."""

    name: str
    module: nn.Module
    key: str
    tensor: Tensor


def _slots(model: nn.Module) -> list[_Slot]:
    return [
        _Slot(f"{prefix}.{key}" if prefix else key, module, key, tensor)
        for prefix, module in model.named_modules(remove_duplicate=False)
        for key, tensor in (members_of(module).parameters | members_of(module).buffers).items()
        if tensor is not None
    ]


@contextlib.contextmanager
def _on_trial(model: nn.Module, layers: Mapping[str, nn.Module]) -> Iterator[list[_Slot]]:
    """Put the layers in for a while. Afterwards every module, tensor and extra state is back in its place."""
    originals = {name: model.get_submodule(name) for name in layers}
    _dense.replace(model, layers)
    slots = _slots(model)
    extra_states = {
        module: module.get_extra_state()
        for module in model.modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
        and type(module).set_extra_state is not nn.Module.set_extra_state
    }
    try:
        yield slots
    finally:
        for _, module, key, tensor in slots:
            setattr(module, key, tensor)
        for module, state in extra_states.items():
            module.set_extra_state(state)
        _dense.replace(model, originals)


def check_fit(
    model: nn.Module,
    layers: Mapping[str, nn.Module],
    state: Mapping[str, Tensor],
    stored: Mapping[str, Tensor],
) -> None:
    """Rehearse the load by swapping tensors, which overwrites nothing."""
    with _on_trial(model, layers) as slots:
        first_names: dict[int, str] = {}
        for name, _, _, tensor in slots:
            if tensor.is_meta and name not in stored:
                raise ValueError(f"it has no values for {name}")
            first = first_names.setdefault(id(tensor), name)
            one, other = state.get(first), state.get(name)
            if one is not other and one is not None and other is not None and not torch.equal(one, other):
                raise ValueError(f"the model ties {name} to {first}, and their saved values differ")
        try:
            model.load_state_dict(state, assign=True)
        except RuntimeError as error:
            raise ValueError(f"it does not fit the model. {str(error).strip()}") from error


def materialise(model: nn.Module, stored: Mapping[str, Tensor], device: torch.device) -> None:
    """Give each meta tensor memory and its stored values. Ties in the model or the file are kept."""
    hollow = [layer for layer in model.modules() if isinstance(layer, SKLinear) and layer.s1.is_meta]
    made: dict[int, Tensor] = {}
    for name, module, key, old in _slots(model):
        if old.is_meta:
            new = made.get(id(old), made.get(id(stored[name])))
            if new is None or isinstance(new, nn.Parameter) != isinstance(old, nn.Parameter):
                new = stored[name].to(device, copy=True)  # The file's own memory is mapped from the disk.
                new = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
            made[id(old)] = made[id(stored[name])] = new
            setattr(module, key, new)
    for layer in hollow:
        layer._join()
