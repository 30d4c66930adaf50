"""Layers of a model that Accelerate has spread over devices, or offloaded. It hooks their ``forward``."""

import contextlib

import torch
from torch import nn

_ATTRIBUTES = ("_hf_hook", "_old_forward", "forward")


def has_own_forward(layer: nn.Module) -> bool:
    """Say whether something other than Accelerate's mover of tensors has replaced it."""
    is_mover = type(getattr(layer, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    forward = vars(layer).get("_old_forward" if is_mover else "forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(layer).forward


def is_offloaded(layer: nn.Module) -> bool:
    """Say whether its weights are fetched for each call."""
    return getattr(getattr(layer, "_hf_hook", None), "offload", False)


def with_weights(layer: nn.Module) -> contextlib.AbstractContextManager[object]:
    """Fetch them for a while."""
    if not is_offloaded(layer):
        return contextlib.nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(layer)


def forget_hook(copy: nn.Module) -> None:
    """Rid a shallow copy of the hook, which calls the original."""
    for name in _ATTRIBUTES:
        vars(copy).pop(name, None)


def take_over_hook(old: nn.Module, new: nn.Module) -> None:
    """Have the new layer's inputs moved as the old one's were. Its own tensors stay where it runs."""
    if (device := getattr(getattr(old, "_hf_hook", None), "execution_device", None)) is not None:
        from accelerate.hooks import AlignDevicesHook, add_hook_to_module

        add_hook_to_module(new, AlignDevicesHook(torch.device(device)))
