"""Puts our matchers into the losses of Transformers' detectors and segmenters."""

import inspect
import itertools
import types
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from torch import nn

from ._matchers import BoxAndMaskMatcher, BoxMatcher, MaskMatcher, Matcher

Model = TypeVar("Model", bound=nn.Module)

_FOCAL = partial(BoxMatcher, use_focal_loss=True)
# By the stock matcher that a detector's loss builds at each step
_BOX_MATCHERS: dict[str, Callable[..., Matcher]] = {
    "HungarianMatcher": BoxMatcher,
    "DeformableDetrHungarianMatcher": _FOCAL,
    "GroundingDinoHungarianMatcher": _FOCAL,
    "LwDetrHungarianMatcher": _FOCAL,
    "RfDetrHungarianMatcher": BoxAndMaskMatcher,
}
# These build RT-DETR's matcher by themselves.
_RT_DETR_CRITERIA = {"RTDetrLoss", "DFineLoss", "Deimv2Loss"}
_RT_DETR_OPTIONS = "class_cost", "bbox_cost", "giou_cost", "use_focal_loss", "alpha", "gamma"
_MASK_MATCHERS = {
    f"{family}HungarianMatcher"
    for family in ("MaskFormer", "Mask2Former", "OneFormer", "Eomt", "EomtDinov3", "Videomt")
}


def _expect_box_layers(criterion: Any, arguments: tuple[Any, ...]) -> None:
    outputs = arguments[0]
    encoder = [outputs["enc_outputs"]] if "enc_outputs" in outputs else []
    criterion.matcher.expect([*outputs.get("auxiliary_outputs", ()), *encoder])


def _expect_mask_layers(criterion: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    given = inspect.signature(criterion.forward).bind(*arguments, **options).arguments
    criterion.matcher.expect(list(given.get("auxiliary_predictions") or ()))


def _criterion_with_matcher(kind: Any, *arguments: Any, **options: Any) -> Any:
    criterion = kind(*arguments, **options)
    if kind.__name__ in _RT_DETR_CRITERIA:
        criterion.matcher = BoxMatcher(*(getattr(criterion.matcher, name) for name in _RT_DETR_OPTIONS))
        criterion.matcher.on_host = getattr(criterion, "use_dense_one_to_one", False)
    criterion.register_forward_pre_hook(_expect_box_layers)
    return criterion


class _LossWithMatcher:
    """Runs a stock loss with the names of its matcher and its criterion bound to ours.

    The stock losses build both inside, with no hook. Rebinding a copy of the function
    changes one model only, and keeps the rest of the loss that of the installed release.
    """

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stock, names = self.stock, self.stock.__globals__ | _BOX_MATCHERS
        for name in stock.__code__.co_names:
            if name in _RT_DETR_CRITERIA or name.endswith("ImageLoss"):
                names[name] = partial(_criterion_with_matcher, names[name])
        loss = types.FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
        loss.__kwdefaults__ = stock.__kwdefaults__
        return loss(*args, **kwargs)


def _calls_its_loss(detector: nn.Module, base: type) -> bool:
    """Transformers gives every class named ...ForObjectDetection a loss, even one that never calls it."""
    classes = itertools.takewhile(lambda kind: kind is not base, type(detector).__mro__)
    methods = (member for kind in classes for member in vars(kind).values() if inspect.isfunction(member))
    return any("loss_function" in inspect.unwrap(method).__code__.co_names for method in methods)


def use_matcher(model: Model) -> Model:
    """Make a Transformers detector's or segmenter's loss match predictions to targets on the model's device.

    No costs are copied to the host. A whole batch is one solve, and so are all decoder layers unless the
    matcher draws random points. The loss is the stock one, under the same seed. A NaN or infinite
    prediction is matched only when no other is left. The model is changed in place and returned;
    ``save_pretrained`` is unaffected, so call this again after loading.

    It covers DETR and its successors, such as RT-DETR, D-FINE, RF-DETR and Grounding DINO; and
    MaskFormer, Mask2Former, OneFormer and EoMT.

    Raises:
        ValueError: If the model computes no loss, or another one, which the message names.

    Example:
        >>> from transformers import DetrForObjectDetection
        >>> model = DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")  # doctest: +SKIP
        >>> model = use_matcher(model)  # doctest: +SKIP
    """
    from transformers import PreTrainedModel

    # A wrapper, such as DistributedDataParallel or an adapter, holds the model that computes the loss.
    modules = model.modules() if isinstance(model, nn.Module) else ()
    detector: Any = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if detector is None:
        raise TypeError(f"model must be a Transformers model, or hold one; got {type(model).__name__}.")
    refusal = f"use_matcher does not support the loss of {type(detector).__name__}"

    matcher = getattr(getattr(detector, "criterion", None), "matcher", None)
    if isinstance(matcher, MaskMatcher):
        return model
    if type(matcher).__name__ in _MASK_MATCHERS and type(matcher).__module__.startswith("transformers."):
        detector.criterion.matcher = MaskMatcher(matcher)
        detector.criterion.register_forward_pre_hook(_expect_mask_layers, with_kwargs=True)
        return model
    if matcher is not None:
        raise ValueError(f"{refusal}, whose matcher is {type(matcher).__name__}.")

    if not _calls_its_loss(detector, PreTrainedModel):
        raise ValueError(f"{refusal}: it computes none that matches predictions to targets.")
    if isinstance(stock := detector.loss_function, _LossWithMatcher):
        return model
    if not (
        isinstance(stock, types.FunctionType)
        and stock.__module__.startswith("transformers.")
        and {*_BOX_MATCHERS, *_RT_DETR_CRITERIA}.intersection(stock.__code__.co_names)
    ):
        raise ValueError(
            f"{refusal}, {getattr(stock, '__name__', repr(stock))}, which has no matcher that it knows."
        )
    detector.loss_function = _LossWithMatcher(stock)
    return model
