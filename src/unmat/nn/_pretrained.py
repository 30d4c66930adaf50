"""Stops Transformers from saving layers that were put in by hand, which it would reload as random ones."""

import inspect
from typing import NoReturn

METHOD = "unmat"  # our quantiser's name in Transformers


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    """The first release's pickles have it in place of ``save_pretrained``."""
    raise RuntimeError(
        "from_pretrained could not rebuild this model's converted layers, and would leave them random. "
        "Convert the whole model with quantize_model or sketch_model, or use "
        "unmat.nn.save_model(model, path) and unmat.nn.load_model(model, path)."
    )


def has_our_quantizer(model: object) -> bool:
    """Say whether ``save_pretrained`` will describe its layers."""
    config = getattr(getattr(model, "hf_quantizer", None), "quantization_config", None)
    return getattr(config, "quant_method", None) == METHOD


def refuse_if_unprepared() -> None:
    """Raise inside the ``save_pretrained`` of a model that has not."""
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "save_pretrained" and module == "transformers.modeling_utils":
            model = frame.f_locals["self"]
            if not (has_our_quantizer(model) or getattr(model, "_hf_peft_config_loaded", False)):
                _refuse()
        frame = frame.f_back
