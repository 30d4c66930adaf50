"""Our quantiser in Transformers. It is imported when Transformers' quantisers are.

In ``config.json``, ``quantization_config`` has the options, the format's ``version``, and ``layers``: those
of ``_description.py``, with each ``seed`` and with ``float32`` where that is not the model's type.
"""

import copy
import re
from collections.abc import Iterable
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor, nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._core import progress
from .._core.checks import checked_seed
from ..lattice._internal import checked_bits
from . import _dense, _tripwires
from ._candidates import Candidate, checked_patterns, weight_names
from ._coding import candidates_to_code, code, rows_of
from ._dequantize_model import make_dense
from ._description import Description, converted_modules, describe, hollow_modules
from ._pretrained import METHOD, has_our_quantizer
from ._quantized import LatticeLinear
from ._settling import drop_coded_ties, settle
from ._sketched import FACTORS, SKLinear

_VERSION = 1

if int(transformers.__version__.partition(".")[0]) < 5:  # Its save_pretrained would not describe our layers.
    raise ImportError(f"LatticeConfig needs Transformers 5.17 or later; got {transformers.__version__}.")


@register_quantization_config(METHOD)
class LatticeConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """As ``from_pretrained``'s ``quantization_config``, it codes each layer as that is loaded.

    The options are those of ``unmat.nn.quantize_model``, without a calibration.

    Example:
        >>> config = LatticeConfig(bits=4)
        >>> model = AutoModelForCausalLM.from_pretrained("gpt2", quantization_config=config)  # doctest: +SKIP
    """

    def __init__(
        self, bits: int = 4, skip: Iterable[str] | str = (), embeddings: bool = False, seed: int = 0
    ) -> None:
        if not isinstance(embeddings, bool):
            raise TypeError(f"embeddings must be True or False; got {type(embeddings).__name__}.")
        self.quant_method, self.version = METHOD, _VERSION
        self.bits, self.skip, self.seed = checked_bits(bits), checked_patterns(skip), checked_seed(seed)
        self.embeddings = embeddings
        self.layers: dict[str, Description] | None = None

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """Read what ``to_dict`` wrote."""
        if (version := config_dict.get("version", _VERSION)) != _VERSION:
            raise ValueError(
                f"The checkpoint has format version {version}, and this reads {_VERSION}. Upgrade unmat."
            )
        options = {
            name: config_dict[name] for name in ("bits", "skip", "embeddings", "seed") if name in config_dict
        }
        config = cls(**options)
        config.layers = config_dict.get("layers")
        return (config, kwargs) if return_unused_kwargs else config


def _tables(module: nn.Module) -> list[LatticeLinear]:
    return [part for part in module.modules() if isinstance(part, LatticeLinear)]


def _saved_layers(model: Any) -> dict[str, Description]:
    layers = describe(model)
    for name, module in converted_modules(model).items():
        for table in _tables(module):  # Accelerate would leave the seed of an offloaded layer on the disk.
            layers[name]["seed"] = table._seeds[0]
            layers[name] |= {"float32": True} if table._like.dtype == torch.float32 != model.dtype else {}
    return layers


def _own_names(model: Any, names: Iterable[str]) -> dict[str, str]:
    """A model with a head may load the checkpoint of one without, or the reverse."""
    present, prefix = dict(model.named_modules(remove_duplicate=False)), f"{model.base_model_prefix}."
    spellings = {name: (name, prefix + name, name.removeprefix(prefix)) for name in names}
    found = {name: next((one for one in spelt if one in present), None) for name, spelt in spellings.items()}
    return {name: own for name, own in found.items() if own}


def _check_stored(files: Iterable[str], names: dict[str, str], hollow: dict[str, nn.Module]) -> None:
    """Transformers would fill in what is missing."""
    shapes: dict[str, tuple[int, ...]] = {}
    for path in files:
        with safetensors.safe_open(path, "pt") as file:
            shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in file.keys()}  # noqa: SIM118
    for name, own in names.items():
        for key, tensor in hollow[own].state_dict().items():
            if shapes.get(f"{name}.{key}") != tensor.shape and "bias" not in key:
                raise ValueError(f"it has no {name}.{key} of shape {tuple(tensor.shape)}")


@register_quantizer(METHOD)
class Quantizer(HfQuantizer):  # type: ignore[misc]
    """Codes a dense checkpoint as it loads, or builds the layers that a converted one describes."""

    is_trainable = is_qat_trainable = is_compileable = True

    def __init__(self, quantization_config: LatticeConfig, **kwargs: Any) -> None:
        super().__init__(copy.copy(quantization_config), **kwargs)
        self.waiting: dict[str, Candidate] = {}  # by the names of their weights
        self.frozen: dict[str, list[str]] = {}  # the factors of each sketched layer

    def is_serializable(self, *_: object, **__: object) -> bool:
        return True

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: object
    ) -> None:
        config = self.quantization_config
        if self.pre_quantized:
            try:
                return self._build_layers(model, checkpoint_files or ())
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"Cannot load {model.name_or_path}: {error}.") from error
        for found in candidates_to_code(
            model, config.bits, config.skip, config.embeddings, model.all_tied_weights_keys
        ):
            for member in (found, *found.tied) if found.objection is None else ():
                self.waiting |= {
                    f"{name}.{own}": found for name in member.names for own in weight_names(member.layer)
                }

    def _build_layers(self, model: Any, files: Iterable[str]) -> None:
        if (saved := self.quantization_config.layers) is None:
            raise ValueError("its quantization_config lists no layers")
        names = _own_names(model, saved)
        layers = {own: dict(saved[name]) for name, own in names.items()}
        for own, wanted in layers.items():
            wanted |= {"owner": names[wanted["owner"]]} if "owner" in wanted else {}
            if wanted.pop("float32", False):
                model.get_submodule(own).float()
        for tie in model.all_tied_weights_keys.items():  # of a head that the saved model did not have
            head, owner = (name.removesuffix(".weight") for name in tie)
            if head not in layers and owner in layers and isinstance(model.get_submodule(head), nn.Linear):
                layers[head] = {"kind": "TiedLinear", "owner": layers[owner].get("owner", owner)}
        hollow = hollow_modules(model, layers)
        for own, module in hollow.items():
            for table in _tables(module):
                table._seeds[0] = layers[own]["seed"]
        if files:
            _check_stored(files, names, hollow)
        _dense.replace(model, hollow)
        for part in filter(_dense.is_pretrained, model.modules()):
            drop_coded_ties(part)
        unused = [rf"(^|\.){re.escape(name.rpartition('.')[2])}$" for name in _tripwires.tripwires(hollow)]
        model._keys_to_ignore_on_load_unexpected = {
            *(model._keys_to_ignore_on_load_unexpected or ()),
            *unused,
        }
        self.frozen = {own: wanted["frozen"] for own, wanted in layers.items() if "frozen" in wanted}

    def param_needs_quantization(self, model: Any, param_name: str, **_: object) -> bool:
        return param_name in self.waiting

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return self.quantization_config.bits / 8 if param_name in self.waiting else param.element_size()

    def get_quantize_ops(self) -> "Quantizer":
        return self

    def convert(
        self, tensors: dict[str, Any], *, model: Any, missing_keys: set[str], **_: object
    ) -> dict[str, Any]:
        """Take freshly loaded weights, and code the layers that now have all theirs. Returns the others."""
        config, others = self.quantization_config, {}
        for key, loaded in tensors.items():
            if (candidate := self.waiting.get(key)) is None:
                others[key] = loaded
                continue
            layer, name, weight = (
                candidate.layer,
                key.rpartition(".")[2],
                loaded[0] if isinstance(loaded, list) else loaded,
            )
            if key not in missing_keys:  # It is tied to one that is coded.
                continue
            if weight.shape != getattr(layer, name).shape:
                raise ValueError(f"{key} has the shape {tuple(weight.shape)}, which is not the model's.")
            setattr(layer, name, nn.Parameter(weight, False))
            if not any(getattr(layer, own).is_meta for own in weight_names(layer)):
                with progress.silenced():
                    _dense.replace(
                        model, code(candidate, rows_of(candidate, None), config.bits, config.seed)[0]
                    )
                for own in weight_names(layer):
                    setattr(layer, own, nn.Parameter(getattr(layer, own).to("meta"), False))
                missing_keys.difference_update(
                    own for own, found in self.waiting.items() if found is candidate
                )
                for part in filter(_dense.is_pretrained, model.modules() if candidate.tied else ()):
                    drop_coded_ties(part)
        return others

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> Any:
        for name, frozen in self.frozen.items():
            layer: SKLinear = model.get_submodule(name)
            for factor in FACTORS:
                getattr(layer, factor).requires_grad_(factor not in frozen)
            layer._join()
        self.waiting = {}
        settle(model)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        """``save_pretrained`` calls this before it writes the configuration."""
        config = model.config.quantization_config = copy.copy(self.quantization_config)
        config.layers = _saved_layers(model)
        config.embeddings = any(layer["kind"] == "LatticeEmbedding" for layer in config.layers.values())
        for table in _tables(model)[:1]:  # for the reader, since each layer has its own
            config.bits, config.seed = table.bits, table._seeds[0]
        model._weight_conversions = []  # Those would rename our tensors, and try to split them by expert.
        return model.state_dict() | _tripwires.tripwires(converted_modules(model)), {}

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        make_dense(model, converted_modules(model))
        return model


def enlist(model: Any, is_converted: bool) -> None:
    """Give a model our quantiser, or take it away once there is nothing to describe."""
    if is_converted and getattr(model, "hf_quantizer", None) is None:
        model.hf_quantizer = Quantizer(LatticeConfig())
    elif not is_converted and has_our_quantizer(model):
        model.hf_quantizer.remove_quantization_config(model)
