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
    """Pick from [..., images, queries, classes] by ``labels`` [images, targets]."""
    return scores.mT.gather(-2, labels[..., None].expand(*scores.shape[:-2], -1, scores.shape[-2]))


def focal_cost(logits: Tensor, alpha: float, gamma: float) -> Tensor:
    """Return the focal loss as an object, less that as background."""
    p = logits.sigmoid()
    rest = 1 - p
    return (1 - alpha) * p**gamma * (rest + 1e-8).log() - alpha * rest**gamma * (p + 1e-8).log()


def box_costs(predicted: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the L1 distances and the generalised IoUs plus 1 of boxes, which are centres and sizes."""

    predicted, boxes = predicted.unsqueeze(-3), boxes.unsqueeze(-2)
    offsets, sizes, own_sizes = (predicted - boxes).abs_(), predicted[..., 2:], boxes[..., 2:]
    shifts, growths = offsets.chunk(2, -1)
    # Along an axis, the overlap and the hull lie equally far on each side of the mean size.
    means, spreads = torch.lerp(sizes, own_sizes, 0.5), torch.maximum(shifts, 0.5 * growths)
    overlap, hull = (means - spreads).clamp_(min=0).prod(-1), (means + spreads).prod(-1)
    union = (sizes.prod(-1) + own_sizes.prod(-1)).sub_(overlap)
    return offsets.sum(-1), (overlap / union).addcdiv_(union, hull)


def stacked_masks(masks: Sequence[Tensor], like: Tensor) -> list[Tensor]:
    """Return the images' masks as one padded [images, targets, H, W]; or, if sizes differ, one each."""
    masks = [own.to(like) for own in masks]
    is_even = len({own.shape[1:] for own in masks}) == 1
    return [pad_sequence(masks, True)] if is_even else [own[None] for own in masks]


def sampled_masks(logits: Tensor, masks: list[Tensor], points: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    """Read predictions [images, queries, H, W] and ``stacked_masks`` at ``points`` [images, P, 2] in ±1."""
    grids = points.to(logits.dtype).unsqueeze(1)
    predicted = grid_sample(logits, grids, align_corners=False).flatten(2)
    truth = [
        grid_sample(some, grid, mode, align_corners=False).flatten(2)
        for some, grid in zip(masks, grids.chunk(len(masks)), strict=True)
    ]
    return predicted, truth[0] if len(truth) == 1 else pad_sequence([own[0] for own in truth], True)


def cross_entropy_cost(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the mean binary cross-entropy of [images, queries, P] against [images, targets, P]."""
    share = 1 / max(truth.shape[2], 1)
    return torch.baddbmm(softplus(logits).mT.sum(1, keepdim=True), truth, logits.mT, beta=share, alpha=-share)


def mask_focal_cost(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the mean focal loss, likewise."""
    p = logits.sigmoid()
    as_background = (1 - FOCAL_ALPHA) * p**FOCAL_GAMMA * softplus(logits)
    as_object = FOCAL_ALPHA * (1 - p) ** FOCAL_GAMMA * softplus(-logits)
    return (
        torch.baddbmm(as_background.sum(2)[:, None], truth, (as_object - as_background).mT) / truth.shape[2]
    )


def dice_cost(logits: Tensor, truth: Tensor) -> Tensor:
    """Return the Dice loss, likewise, less the 1 that all pairs share."""
    p = logits.sigmoid().mT
    sizes = (p.sum(1, keepdim=True) + truth.sum(2, keepdim=True)).add_(1)
    return torch.rsub(torch.bmm(truth, p), -1, alpha=2).div_(sizes)
