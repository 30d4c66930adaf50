"""The bipartite matching in the losses of DETR-style detectors."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..assignment import solve

Model = TypeVar("Model", bound=nn.Module)

# The stock focal matcher fixes these; the config's focal_alpha applies to the loss alone.
_FOCAL_ALPHA, _FOCAL_GAMMA = 0.25, 2.0


def _corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    centres, sizes = boxes[..., :2], boxes[..., 2:]
    return centres - 0.5 * sizes, centres + 0.5 * sizes


def _generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    def area(sides: Tensor) -> Tensor:
        return sides[..., 0] * sides[..., 1]

    (a_low, a_high), (b_low, b_high) = _corners(a), _corners(b)
    overlap = area((torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)).clamp(min=0))
    union = area(a_high - a_low) + area(b_high - b_low) - overlap
    hull = area(torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low))
    return overlap / union - (hull - union) / hull


class _SoftmaxMatcher(nn.Module):
    """Has the stock matcher's interface, but pairs each image's queries only with its own targets."""

    def __init__(self, class_cost: float, bbox_cost: float, giou_cost: float) -> None:
        super().__init__()
        if not (class_cost or bbox_cost or giou_cost):
            raise ValueError("The config's class_cost, bbox_cost and giou_cost cannot all be 0.")
        self.class_cost, self.bbox_cost, self.giou_cost = class_cost, bbox_cost, giou_cost

    @staticmethod
    def class_costs(logits: Tensor, labels: Tensor) -> Tensor:
        return -logits.softmax(1).gather(1, labels)

    @torch.no_grad()
    def forward(
        self, outputs: Mapping[str, Tensor], targets: Sequence[Mapping[str, Tensor]]
    ) -> list[tuple[Tensor, Tensor]]:
        dtype = torch.promote_types(outputs["logits"].dtype, torch.float32)
        logits, predicted = outputs["logits"].to(dtype), outputs["pred_boxes"].to(dtype)[:, None]
        queries, device = logits.shape[1], logits.device
        # An image without targets may give them any shape and dtype.
        labels = pad_sequence([t["class_labels"].long() for t in targets], True, -1).to(device)
        boxes = pad_sequence([t["boxes"].reshape(-1, 4).to(dtype) for t in targets], True)
        boxes = boxes.to(device)[:, :, None]

        # [images, targets, queries]: the solver reads fastest along the long side.
        cost = (
            self.bbox_cost * (predicted - boxes).abs().sum(-1)
            + self.class_cost
            * self.class_costs(logits.mT, labels.clamp(min=0)[..., None].expand(-1, -1, queries))
            - self.giou_cost * _generalized_iou(predicted, boxes)
        )
        if cost.numel():
            # A broken prediction costs more than any set of sound ones, so it is matched last. The
            # dtype's maximum would do that too, but would round the sound costs away in the duals.
            worst = cost.nan_to_num(0, 0, 0).abs().amax() * (2 * labels.shape[1]) + 1
            cost = torch.where(cost.isfinite(), cost, worst.clamp(max=torch.finfo(dtype).max))
        chosen = solve(cost, row_mask=labels >= 0, check=False).columns

        # The number of pairs is known on the host, so sorting the unmatched to the end needs no wait.
        sources, order = torch.where(chosen >= 0, chosen, queries).sort(dim=1)
        counts = [min(queries, len(t["class_labels"])) for t in targets]
        return [(sources[image, :count], order[image, :count]) for image, count in enumerate(counts)]


class _FocalMatcher(_SoftmaxMatcher):
    @staticmethod
    def class_costs(logits: Tensor, labels: Tensor) -> Tensor:
        p = logits.gather(1, labels).sigmoid()
        as_object = -_FOCAL_ALPHA * (1 - p) ** _FOCAL_GAMMA * (p + 1e-8).log()
        as_background = -(1 - _FOCAL_ALPHA) * p**_FOCAL_GAMMA * (1 - p + 1e-8).log()
        return as_object - as_background


# By the stock loss: the class that it builds its matcher from, and the replacement.
_LOSSES = {
    "ForObjectDetectionLoss": ("HungarianMatcher", _SoftmaxMatcher),
    "ForSegmentationLoss": ("HungarianMatcher", _SoftmaxMatcher),
    "DeformableDetrForObjectDetectionLoss": ("DeformableDetrHungarianMatcher", _FocalMatcher),
    "DeformableDetrForSegmentationLoss": ("HungarianMatcher", _SoftmaxMatcher),
}


class _LossWithMatcher:
    """Runs a stock loss with the name of its matcher bound to ours.

    The stock losses build their matcher inside, with no hook. Rebinding a copy of the function
    changes one model only, and keeps the rest of the loss that of the installed release.
    """

    def __init__(self, stock: Callable[..., Any]) -> None:
        self.stock = stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        stock = self.stock
        name, matcher = _LOSSES[stock.__name__]
        names = {**stock.__globals__, name: matcher}
        loss = types.FunctionType(stock.__code__, names, None, stock.__defaults__, stock.__closure__)
        loss.__kwdefaults__ = stock.__kwdefaults__
        return loss(*args, **kwargs)


def use_matcher(model: Model) -> Model:
    """Make a Transformers detector's loss match predictions to targets on the model's device.

    A whole batch is one solve, with the cost weights of the model's config, and no costs are copied
    to the host. The loss is the stock one. A NaN or infinite prediction is matched only when no
    other is left. The model is changed in place and returned; ``save_pretrained`` is unaffected, so
    call this again after loading.

    It covers the losses of DETR, YOLOS and Table Transformer (softmax costs), and of Deformable,
    Conditional and DAB-DETR (focal costs).

    Raises:
        ValueError: If the model has another loss, which the message names.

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
    stock = detector.loss_function if detector.loss_type or hasattr(detector, "_loss_function") else None
    if isinstance(stock, _LossWithMatcher):
        return model
    name = getattr(stock, "__name__", repr(stock))
    if not (
        isinstance(stock, types.FunctionType)
        and stock.__module__.startswith("transformers.")
        and name in _LOSSES
        and _LOSSES[name][0] in stock.__code__.co_names
    ):
        raise ValueError(
            f"use_matcher does not support the loss of {type(detector).__name__}, {name}. "
            f"It supports the stock {', '.join(_LOSSES)}."
        )
    detector.loss_function = _LossWithMatcher(stock)
    return model
