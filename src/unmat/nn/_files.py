"""``save_model`` and ``load_model``.

The file holds the state dict, the buffers outside it and, from version 2 on, the tripwires. Its settings are
``layers`` (see ``_description.py``), ``aliases`` (from a tied tensor's name to the one under which it is
stored) and ``unlisted`` (the names of those buffers).
"""

from typing import TypeVar

import torch
from torch import Tensor, nn

from .._core import saving
from .._core.checks import Device, checked_device
from .._core.saving import FilePath
from . import _dense, _tripwires
from ._description import converted_modules, describe, hollow_modules
from ._restoring import check_fit, materialise
from ._settling import settle

_FORMAT = saving.Format("model", 2)

_Model = TypeVar("_Model", bound=nn.Module)


def save_model(model: nn.Module, path: FilePath) -> None:
    """Write a model's tensors, and which of its layers are converted, to one safetensors file.

    Whatever was at ``path`` stays whole until the new file is.
    """
    _dense.check_model(model)
    state = model.state_dict()
    unlisted = {
        name: buffer for name, buffer in model.named_buffers(remove_duplicate=False) if name not in state
    }
    tensors: dict[str, Tensor] = {}
    aliases: dict[str, str] = {}
    first_names: dict[object, str] = {}
    storages = set()
    for name, tensor in {**state, **unlisted}.items():
        if type(tensor) is not Tensor or tensor.layout != torch.strided or tensor.is_meta:
            raise ValueError(f"Cannot save {name}: it is not an ordinary dense tensor with values.")
        view = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if (first := first_names.setdefault(view if tensor.numel() else name, name)) != name:
            aliases[name] = first
            continue
        storage = tensor.untyped_storage().data_ptr()  # safetensors refuses views that overlap
        tensors[name] = tensor.detach().clone() if storage in storages else tensor.detach()
        storages.add(storage)
    settings = {"layers": describe(model), "aliases": aliases, "unlisted": list(unlisted)}
    saving.save(path, _FORMAT, settings, tensors | _tripwires.tripwires(converted_modules(model)))


def load_model(model: _Model, path: FilePath, *, device: Device = None) -> _Model:
    """Convert a freshly built model as the saved one was, load the values into it, and return it.

    Tensors on the meta device take the file's types, and go to ``device`` or else PyTorch's default one.
    Others keep their types, and their devices unless ``device`` is given. A file that does not fit raises a
    ``ValueError`` and leaves the model as it was.
    """
    _dense.check_model(model)
    target = checked_device(device)
    if target.type == "meta" and device is not None:
        raise ValueError("device must be able to hold values; got the meta device.")
    with torch.inference_mode(False):
        settings, stored = saving.load(path, _FORMAT)
        with saving.blaming(path):
            stored = {name: tensor for name, tensor in stored.items() if not _tripwires.is_tripwire(tensor)}
            stored |= {name: stored[first] for name, first in settings["aliases"].items()}
            state = {name: tensor for name, tensor in stored.items() if name not in settings["unlisted"]}
            layers = hollow_modules(model, settings["layers"])
            check_fit(model, layers, state, stored)
        _dense.replace(model, layers)
        materialise(model, stored, torch.device("cpu") if target.type == "meta" else target)
        if device is not None:
            model.to(target)
    model.load_state_dict(state)
    settle(model)
    return model
