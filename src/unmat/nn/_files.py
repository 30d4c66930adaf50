"""``save_model`` and ``load_model``.

Version 1 holds the state dict and the buffers outside it. Its settings are ``layers`` (for each converted
layer's name: ``kind``, ``in_features``, ``out_features``, and ``bits`` or else ``sketch_size`` and the
``frozen`` factors), ``aliases`` (from a tied tensor's name to the one under which it is stored) and
``unlisted`` (the names of those buffers).
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core import saving
from .._core.checks import Device, checked_device
from .._core.saving import FilePath
from .._runtime.torch_compat import members_of
from . import _dense, _pretrained
from ._converted import ConvertedLinear
from ._quantized import LatticeLinear
from ._restoring import check_fit, materialise
from ._sketched import SKLinear

_FORMAT = saving.Format("model", 1)
_KINDS: dict[str, type[ConvertedLinear]] = {"SKLinear": SKLinear, "LatticeLinear": LatticeLinear}

_Model = TypeVar("_Model", bound=nn.Module)


def _described(layer: ConvertedLinear) -> dict[str, Any]:
    kind = next(name for name, kind in _KINDS.items() if isinstance(layer, kind))
    sizes = {"in_features": layer.in_features, "out_features": layer.out_features}
    return {"kind": kind, **sizes, **layer._settings()}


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
    modules = model.named_modules(remove_duplicate=False)
    layers = {name: _described(layer) for name, layer in modules if isinstance(layer, ConvertedLinear)}
    saving.save(path, _FORMAT, {"layers": layers, "aliases": aliases, "unlisted": list(unlisted)}, tensors)


def _empty_layers(model: nn.Module, described: Mapping[str, Any]) -> dict[str, nn.Module]:
    """Build the converted layers that the model lacks, with no values yet."""
    modules = dict(model.named_modules(remove_duplicate=False))
    built: dict[nn.Module, nn.Module] = {}
    for name, wanted in described.items():
        if wanted["kind"] not in _KINDS:
            raise ValueError(f"it holds a {wanted['kind']}, which this release does not know. Upgrade unmat")
        old, features = modules.get(name), (wanted["in_features"], wanted["out_features"])
        sizes = {key: value for key, value in wanted.items() if key != "frozen"}
        if isinstance(old, ConvertedLinear) and sizes.items() <= _described(old).items():
            continue
        if not name or old is None or not _dense.is_dense(old) or _dense.features_of(old) != features:
            found = "nothing" if old is None else f"{type(old).__name__}({old.extra_repr()})"
            stored = ", ".join(f"{key}={value}" for key, value in sizes.items() if key != "kind")
            raise ValueError(f"it has {wanted['kind']}({stored}) at {name!r}, where the model has {found}")
        weight = _dense.weight_of(old)
        layer = _KINDS[wanted["kind"]]._hollow(wanted, weight.dtype).to_empty(device=weight.device)
        layer.register_parameter("bias", members_of(old).parameters["bias"])
        layer._weight_is_transposed = _dense.is_transposed(old)
        built[old] = layer.train(old.training)
    return {name: built[module] for name, module in modules.items() if module in built}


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
            stored |= {name: stored[first] for name, first in settings["aliases"].items()}
            state = {name: tensor for name, tensor in stored.items() if name not in settings["unlisted"]}
            layers = _empty_layers(model, settings["layers"])
            check_fit(model, layers, state, stored)
        _dense.replace(model, layers)
        materialise(model, stored, torch.device("cpu") if target.type == "meta" else target)
        if device is not None:
            model.to(target)
    model.load_state_dict(state)
    _pretrained.guard(model, ConvertedLinear)
    return model
