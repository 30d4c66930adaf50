"""Stand-ins for Transformers' Hungarian matchers. They pair an image's queries with its own targets."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.nn.utils.rnn import pad_sequence

from .._runtime import without_autocast
from ..assignment import solve
from . import _matching_costs as terms

Pairs = list[tuple[Tensor, Tensor]]  # for each image: queries in order, and their targets
Layer = Mapping[str, Any]  # one decoder layer's predictions


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _best_pairs(cost: Tensor, labels: Tensor, counts: list[int], groups: int, on_host: bool) -> list[Pairs]:
    """Match within each group of queries, for costs [layers, images, targets, queries]."""
    layers, images, targets, queries = cost.shape
    size = queries // groups
    if cost.numel():
        # A broken prediction costs more than any set of sound ones, so it is matched last. The
        # dtype's maximum would do that too, but would round the sound costs away in the duals.
        worst = cost.nan_to_num(0, 0, 0).abs_().amax() * (2 * targets) + 1
        cost = torch.where(cost - cost == 0, cost, worst.clamp_(max=torch.finfo(cost.dtype).max))
    cost = cost[..., : groups * size].unflatten(3, (groups, size)).transpose(2, 3)
    chosen = solve(cost, row_mask=(labels >= 0)[:, None].expand(cost.shape[:-1]), check=False).columns
    chosen = torch.where(chosen >= 0, chosen, queries)
    if groups > 1:
        chosen += size * torch.arange(groups, device=chosen.device)[:, None]

    # The number of pairs is known on the host, so sorting the unmatched to the end needs no wait.
    sources, order = chosen.flatten(2).sort()
    sides = sources.flatten(), (order % targets if groups > 1 and targets else order).flatten()
    pairs = [groups * min(size, count) for count in counts]
    cuts = [length for count in pairs for length in (count, groups * targets - count)] * layers
    of_queries, of_targets = ((side.cpu() if on_host else side).split(cuts)[::2] for side in sides)
    found = list(zip(of_queries, of_targets, strict=True))
    return [found[first : first + images] for first in range(0, len(found), images)]


class Matcher(nn.Module):
    """A loss asks for one layer at a time. Those that it was told to ``expect`` are solved with the first."""

    logits_key: str
    draws_points = False  # The loss draws between two layers, so the same seed needs the same order.
    on_host = False  # whether the loss reads the pairs one by one

    def __init__(self) -> None:
        super().__init__()
        self.expect([])

    def expect(self, layers: list[Layer]) -> None:
        self.expected = [] if self.draws_points else layers
        self.found: list[tuple[Tensor, Pairs]] = []

    def match(
        self, layer: Layer, labels: Sequence[Tensor], costs: Callable[..., Tensor], groups: int = 1
    ) -> Pairs:
        """``costs`` takes layers and the padded labels."""
        logits = layer[self.logits_key]
        for at, (other, _) in enumerate(self.found):
            if other is logits:
                return self.found.pop(at)[1]
        others = [(other, other[self.logits_key]) for other in self.expected]
        layers = [layer, *(other for other, own in others if own is not logits and own.shape == logits.shape)]
        self.expected = [other for other, own in others if own.shape != logits.shape]
        with torch.no_grad(), without_autocast(logits.device):
            # An image without targets may give them any shape and dtype.
            padded = pad_sequence([own.long() for own in labels], True, -1).to(logits.device)
            counts = [len(own) for own in labels]
            first, *rest = _best_pairs(costs(layers, padded), padded, counts, groups, self.on_host)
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
        self.weights, self.focal = (
            (class_cost, bbox_cost, giou_cost),
            (alpha, gamma) if use_focal_loss else None,
        )

    def forward(self, outputs: Layer, targets: Sequence[Layer], group_detr: int = 1) -> Pairs:
        labels = [target["class_labels"] for target in targets]
        return self.match(outputs, labels, partial(self.costs, targets=targets), group_detr)

    def costs(self, layers: list[Layer], labels: Tensor, targets: Sequence[Layer]) -> Tensor:
        logits, predicted = (
            _widened(torch.stack([layer[key] for layer in layers])) for key in ("logits", "pred_boxes")
        )
        if self.focal is None:
            of_classes = -terms.of_labels(logits.softmax(-1), labels)
        elif (
            "label_maps" in layers[0]
        ):  # A class is a phrase of the prompt, and costs the mean of its tokens.
            maps = zip(layers[0]["label_maps"], targets, strict=True)
            tokens = pad_sequence([own[target["class_labels"].long()] for own, target in maps], True).to(
                logits
            )
            of_classes = tokens @ terms.focal_cost(logits, *self.focal).mT / tokens.sum(2, keepdim=True)
        else:
            of_classes = terms.focal_cost(terms.of_labels(logits, labels), *self.focal)
        boxes = [target["boxes"].reshape(-1, 4).to(predicted.dtype) for target in targets]
        distances, overlaps = terms.box_costs(predicted, pad_sequence(boxes, True).to(predicted.device))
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
        self.sample_ratio, self.mask_weights = (
            mask_point_sample_ratio,
            (cost_mask_class_cost, cost_mask_dice_cost),
        )

    def costs(self, layers: list[Layer], labels: Tensor, targets: Sequence[Layer]) -> Tensor:
        logits = _widened(layers[0]["pred_masks"])
        # The stock matcher takes this count from the boxes' size, and not from the masks'.
        points = torch.rand(1, layers[0]["pred_boxes"].numel() // self.sample_ratio, 2, device=logits.device)
        masks = [target["masks"] for target in targets]
        samples = terms.sampled_masks(logits, masks, points.expand(len(logits), -1, -1), "nearest")
        cost = super().costs(layers, labels, targets)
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
        def costs(layers: list[Layer], labels: Tensor) -> Tensor:
            return torch.stack([self._costs(layer, labels, mask_labels) for layer in layers])

        layer = {"masks_queries_logits": masks_queries_logits, "class_queries_logits": class_queries_logits}
        return self.match(layer, class_labels, costs)

    def _costs(self, layer: Layer, labels: Tensor, masks: Sequence[Tensor]) -> Tensor:
        logits = _widened(layer["masks_queries_logits"])
        if self.num_points is None:
            resized = [interpolate(own[:, None].to(logits), logits.shape[2:]).flatten(1) for own in masks]
            samples = logits.flatten(2), pad_sequence(resized, True)
            cost = terms.mask_focal_cost(*samples)
        else:
            points = torch.empty(len(logits), self.num_points, 2, device=logits.device)
            for own in points:  # One draw for all would give other numbers than the stock matcher's.
                own.uniform_()
            samples = terms.sampled_masks(logits, masks, points, "bilinear")
            cost = terms.cross_entropy_cost(*samples)
        scores = terms.of_labels(_widened(layer[self.logits_key]).softmax(-1), labels)
        cost.mul_(self.cost_mask).sub_(scores, alpha=self.cost_class)
        return cost.add_(terms.dice_cost(*samples), alpha=self.cost_dice)
