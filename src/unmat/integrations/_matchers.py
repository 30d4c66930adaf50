"""Stand-ins for Transformers' Hungarian matchers. They pair an image's queries with its own targets."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils.rnn import pad_sequence

from .._runtime import without_autocast
from . import _matching_costs as terms
from ._ragged_matching import Pairs, Targets, best_pairs

Layer = Mapping[str, Any]  # one decoder layer's predictions


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype.itemsize < 4 else tensor


class Matcher(nn.Module):
    """A loss asks for one layer at a time. Those that it was told to ``expect`` are solved with the first."""

    logits_key: str
    draws_points = False  # The loss draws between two layers, so the same seed needs the same order.
    on_host = False  # whether the loss reads the pairs one by one

    def __init__(self) -> None:
        super().__init__()
        self.expect([])

    def expect(self, layers: list[Layer]) -> None:
        self.expected, self.calls_left = [] if self.draws_points else layers, len(layers)
        self.found: list[tuple[Tensor, Pairs]] = []
        self.targets: Targets | None = None

    def match(
        self, layer: Layer, labels: Sequence[Tensor], costs: Callable[..., Tensor], groups: int = 1
    ) -> Pairs:
        """``costs`` takes layers and the targets."""
        logits = layer[self.logits_key]
        pairs = next((pairs for other, pairs in self.found if other is logits), None)
        pairs = pairs or self._solve(layer, labels, costs, groups)
        self.calls_left -= 1
        if self.calls_left < 0:
            self.expect([])
        return pairs

    def _solve(
        self, layer: Layer, labels: Sequence[Tensor], costs: Callable[..., Tensor], groups: int
    ) -> Pairs:
        logits = layer[self.logits_key]
        others = [(other, other[self.logits_key]) for other in self.expected]
        layers = [layer, *(other for other, own in others if own is not logits and own.shape == logits.shape)]
        self.expected = [other for other, own in others if own.shape != logits.shape]
        self.targets = targets = self.targets or Targets(labels, logits.device)
        with torch.no_grad(), without_autocast(logits.device):
            first, *rest = best_pairs(costs(layers, targets), targets, groups, self.on_host)
        self.found += [(other[self.logits_key], pairs) for other, pairs in zip(layers[1:], rest, strict=True)]
        return first


class BoxMatcher(Matcher):
    """DETR's. ``use_focal_loss`` gives that of its successors, and label maps that of Grounding DINO."""

    logits_key = "logits"

    def __init__(
        self,
        class_cost: float,
        bbox_cost: float,
        giou_cost: float,
        use_focal_loss: bool = False,
        alpha: float = terms.FOCAL_ALPHA,
        gamma: float = terms.FOCAL_GAMMA,
    ) -> None:
        super().__init__()
        if not (class_cost or bbox_cost or giou_cost):
            raise ValueError("The config's class_cost, bbox_cost and giou_cost cannot all be 0.")
        self.weights = class_cost, bbox_cost, giou_cost
        self.focal = (alpha, gamma) if use_focal_loss else None

    def forward(self, outputs: Layer, targets: Sequence[Layer], group_detr: int = 1) -> Pairs:
        labels = [target["class_labels"] for target in targets]
        return self.match(outputs, labels, partial(self.costs, targets=targets), group_detr)

    def costs(self, layers: list[Layer], batch: Targets, targets: Sequence[Layer]) -> Tensor:
        logits, predicted = (
            _widened(torch.stack([layer[key] for layer in layers])) for key in ("logits", "pred_boxes")
        )
        if self.focal is None:
            of_classes = -terms.of_labels(logits.softmax(-1), batch.labels)
        elif "label_maps" in layers[0]:
            # A class is a phrase of the prompt, and costs the mean of its tokens.
            maps = zip(layers[0]["label_maps"], targets, strict=True)
            phrases = [own[target["class_labels"].long()] for own, target in maps]
            tokens = pad_sequence(phrases, True).to(logits)
            of_classes = tokens @ terms.focal_cost(logits, *self.focal).mT / tokens.sum(2, keepdim=True)
        else:
            of_classes = terms.focal_cost(terms.of_labels(logits, batch.labels), *self.focal)
        boxes = batch.padded([target["boxes"] for target in targets], 4)
        distances, overlaps = terms.box_costs(predicted, boxes.to(predicted.dtype))
        class_cost, bbox_cost, giou_cost = self.weights
        return (bbox_cost * distances).add_(of_classes, alpha=class_cost).sub_(overlaps, alpha=giou_cost)


class BoxAndMaskMatcher(BoxMatcher):
    """RF-DETR's for segmentation."""

    draws_points = True

    def __init__(
        self,
        mask_point_sample_ratio: int,
        cost_mask_class_cost: float,
        cost_mask_dice_cost: float,
        **weights: float,
    ) -> None:
        super().__init__(**weights, use_focal_loss=True)
        self.sample_ratio = mask_point_sample_ratio
        self.mask_weights = cost_mask_class_cost, cost_mask_dice_cost

    def costs(self, layers: list[Layer], batch: Targets, targets: Sequence[Layer]) -> Tensor:
        logits = _widened(layers[0]["pred_masks"])
        # The stock matcher takes this count from the boxes' size, and not from the masks'.
        count = layers[0]["pred_boxes"].numel() // self.sample_ratio
        points = torch.empty(1, count, 2, device=logits.device).uniform_(-1, 1)
        batch.masks = batch.masks or terms.stacked_masks([target["masks"] for target in targets], logits)
        samples = terms.sampled_masks(logits, batch.masks, points.expand(len(logits), -1, -1), "nearest")
        cost = super().costs(layers, batch, targets)
        cost.add_(terms.cross_entropy_cost(*samples), alpha=self.mask_weights[0])
        return cost.add_(terms.dice_cost(*samples), alpha=self.mask_weights[1])


class MaskMatcher(Matcher):
    """Mask2Former's, which compares masks at random points; or, without ``num_points``, MaskFormer's."""

    logits_key = "class_queries_logits"

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.cost_class, self.cost_mask, self.cost_dice = stock.cost_class, stock.cost_mask, stock.cost_dice
        self.num_points = getattr(stock, "num_points", None)
        self.draws_points = self.num_points is not None

    def forward(
        self,
        masks_queries_logits: Tensor,
        class_queries_logits: Tensor,
        mask_labels: Sequence[Tensor],
        class_labels: Sequence[Tensor],
    ) -> Pairs:
        def costs(layers: list[Layer], batch: Targets) -> Tensor:
            each = [self._costs(layer, batch, mask_labels) for layer in layers]
            return torch.stack(each) if len(each) > 1 else each[0][None]

        layer = {"masks_queries_logits": masks_queries_logits, "class_queries_logits": class_queries_logits}
        return self.match(layer, class_labels, costs)

    def _costs(self, layer: Layer, batch: Targets, masks: Sequence[Tensor]) -> Tensor:
        logits = _widened(layer["masks_queries_logits"])
        if self.num_points is None:
            resized = (interpolate(own[:, None].to(logits), logits.shape[2:]).flatten(1) for own in masks)
            batch.masks = batch.masks or [pad_sequence([*resized], True)]
            samples = logits.flatten(2), batch.masks[0]
            cost = terms.mask_focal_cost(*samples)
        else:
            batch.masks = batch.masks or terms.stacked_masks(masks, logits)
            points = torch.empty(len(logits), self.num_points, 2, device=logits.device)
            for own in points.unbind():  # One draw for all would give other numbers than the stock matcher's.
                own.uniform_(-1, 1)
            samples = terms.sampled_masks(logits, batch.masks, points, "bilinear")
            cost = terms.cross_entropy_cost(*samples)
        scores = terms.of_labels(_widened(layer[self.logits_key]).softmax(-1), batch.labels)
        cost.mul_(self.cost_mask).sub_(scores, alpha=self.cost_class)
        return cost.add_(terms.dice_cost(*samples), alpha=self.cost_dice)
