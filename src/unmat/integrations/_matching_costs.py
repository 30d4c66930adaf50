"""The terms that detectors' and segmenters' matching costs are made of.

Each is [..., images, targets, queries]: the solver reads fastest along the long side.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, softplus
from torch.nn.utils.rnn import pad_sequence

# The stock matchers fix these, but for RT-DETR's; a config's focal_alpha applies to the loss alone.
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0


def of_labels(scores: Tensor, labels: Tensor) -> Tensor:
    """Pick from [..., images, queries, classes] by ``labels`` [images, targets], of which −1 is padding."""
    return scores.mT.gather(
        -2, labels.clamp(min=0)[..., None].expand(*scores.shape[:-2], -1, scores.shape[-2])
    )


def focal_cost(logits: Tensor, alpha: float, gamma: float) -> Tensor:
    """Return the focal loss as an object, less that as background."""
    p = logits.sigmoid()
    rest = 1 - p
    return (1 - alpha) * p**gamma * (rest + 1e-8).log() - alpha * rest**gamma * (p + 1e-8).log()


def box_costs(predicted: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the L1 distances and the generalised IoUs of boxes, which are centres and sizes."""

    def corners(some: Tensor) -> tuple[Tensor, Tensor]:
        centres, sizes = some.chunk(2, -1)
        return centres.sub(sizes, alpha=0.5), centres.add(sizes, alpha=0.5)

    def area(sides: Tensor) -> Tensor:
        return torch.mul(*sides.unbind(-1))

    predicted, boxes = predicted.unsqueeze(-3), boxes.unsqueeze(-2)
    (a_low, a_high), (b_low, b_high) = corners(predicted), corners(boxes)
    overlap = area((torch.minimum(a_high, b_high) - torch.maximum(a_low, b_low)).clamp_(min=0))
    union = area(a_high - a_low) + area(b_high - b_low) - overlap
    hull = area(torch.maximum(a_high, b_high) - torch.minimum(a_low, b_low))
    return (predicted - boxes).abs_().sum(-1), overlap / union - (hull - union) / hull


def sampled_masks(
    logits: Tensor, masks: Sequence[Tensor], points: Tensor, mode: str
) -> tuple[Tensor, Tensor]:
    """Read predictions [images, queries, H, W] and each image's masks at ``points`` [images, P, 2]."""
    grids = (2.0 * points - 1.0).to(logits.dtype)[:, None]
    truth = [
        grid_sample(own.to(logits)[None], grid, mode, align_corners=False).view(len(own), -1)
        if len(own)
        else logits.new_empty(0, points.shape[1])
        for own, grid in zip(masks, grids.split(1), strict=True)
    ]
    return grid_sample(logits, grids, align_corners=False).flatten(2), pad_sequence(truth, True)


def cross_entropy_cost(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the mean binary cross-entropy of [images, queries, P] against [images, targets, P]."""
    return torch.baddbmm(softplus(logits).sum(2)[:, None], truth, logits.mT, alpha=-1) / max(
        truth.shape[2], 1
    )


def mask_focal_cost(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the mean focal loss, likewise."""
    p = logits.sigmoid()
    as_background = (1 - FOCAL_ALPHA) * p**FOCAL_GAMMA * softplus(logits)
    as_object = FOCAL_ALPHA * (1 - p) ** FOCAL_GAMMA * softplus(-logits)
    return (
        torch.baddbmm(as_background.sum(2)[:, None], truth, (as_object - as_background).mT) / truth.shape[2]
    )


def dice_cost(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the Dice loss, likewise."""
    p = logits.sigmoid()
    return 1 - (2 * (truth @ p.mT) + 1) / (p.sum(2)[:, None] + truth.sum(2, keepdim=True) + 1)
