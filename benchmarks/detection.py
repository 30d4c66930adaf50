"""Detectors' training steps with ``use_matcher`` and without, and a tracker's ``lapjv`` beside lapx."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from unmat.assignment import lapjv
from unmat.integrations.transformers import use_matcher

from .harness import Row, wall_time, wall_times

PACKAGES = ("numba", "transformers", "scipy", "lapx")
CLASSES, MEAN_TARGETS, STEPS = 80, 7.3, 7  # COCO's, but for the last
# The model, its batch, and its images' side
MODELS = {"DETR": (16, 640), "RT-DETR": (16, 640), "Mask2Former": (8, 512)}
CALLS = {"gated": {"extend_cost": True, "cost_limit": 0.8}, "no limit": {"extend_cost": True}}


def _model(name: str) -> nn.Module:
    """Return the usual size, with random weights and a loss on every decoder layer."""
    import transformers as hf

    if name == "DETR":
        backbone = hf.ResNetConfig(out_indices=[4])
        return hf.DetrForObjectDetection(
            hf.DetrConfig(backbone_config=backbone, num_labels=CLASSES, auxiliary_loss=True)
        )
    if name == "RT-DETR":
        return hf.RTDetrForObjectDetection(hf.RTDetrConfig(num_labels=CLASSES))
    return hf.Mask2FormerForUniversalSegmentation(hf.Mask2FormerConfig(num_labels=CLASSES))


def _batch(has_masks: bool, images: int, side: int) -> dict[str, Any]:
    counts = np.random.default_rng(0).geometric(1 / MEAN_TARGETS, images).tolist()
    labels = [torch.randint(CLASSES, (count,)) for count in counts]
    boxes = [torch.rand(count, 4) * 0.4 + torch.tensor([0.3, 0.3, 0.05, 0.05]) for count in counts]
    inputs = {"pixel_values": torch.randn(images, 3, side, side)}
    if not has_masks:
        return inputs | {
            "labels": [{"class_labels": a, "boxes": b} for a, b in zip(labels, boxes, strict=True)]
        }
    inside = [(torch.linspace(0, 1, side) - own[:, :2, None]).abs() < own[:, 2:, None] / 2 for own in boxes]
    masks = [(own[:, 0, None] & own[:, 1, :, None]).float() for own in inside]
    return inputs | {"class_labels": labels, "mask_labels": masks}


def _matching_time(step: Callable[[], object], device: torch.device) -> float:
    """Return the time that a step spends in its matchers, from an idle device to an idle device."""
    ticks: list[float] = []

    def tick(module: nn.Module, *_: object) -> None:
        if type(module).__name__.endswith("Matcher"):
            torch.get_device_module(device).synchronize()
            ticks.append(time.perf_counter())

    hooks = nn.modules.module
    with hooks.register_module_forward_pre_hook(tick), hooks.register_module_forward_hook(tick):
        step()
    return sum(ticks[1::2]) - sum(ticks[::2])


def _training(name: str, device: torch.device) -> list[Row]:
    stock = _model(name).to(device).train()
    with device:
        inputs = _batch(name == "Mask2Former", *MODELS[name])

    def step(model: nn.Module, optimiser: torch.optim.Optimizer) -> Tensor:
        optimiser.zero_grad()
        (loss := model(**inputs).loss).backward()
        optimiser.step()
        return loss.detach()

    models = use_matcher(copy.deepcopy(stock)), stock
    steps = [
        partial(step, model, torch.optim.AdamW(model.parameters(), 1e-5, fused=True)) for model in models
    ]
    torch.testing.assert_close(*[(torch.manual_seed(0), one())[1] for one in steps], rtol=1e-4, atol=0)
    rows, title = [], f"{name}, {MODELS[name][0]} images of {MODELS[name][1]}²"
    for group, measure in (
        ("Training step", lambda one: wall_time([one], device, 0)),
        ("Matching alone", partial(_matching_time, device=device)),
    ):
        turns = [[measure(one) for one in steps] for _ in range(STEPS)]
        ours, theirs = map(statistics.median, zip(*turns, strict=True))
        rows.append(Row(title, group, ours, {"stock matcher": theirs}, target=5 if rows else None))
    return rows


def tracks(n: int, random: np.random.Generator) -> np.ndarray:
    """Return 1 − IoU of a crowd's boxes and the next frame's, in which a tenth are new."""
    corners, sizes = random.random((2, n, 2)) * [[[140 * n**0.5]], [[60]]] + [[[0]], [[30]]]
    moved = corners + random.normal(0, 5, (n, 2))
    moved[: n // 10] = random.random((n // 10, 2)) * 140 * n**0.5
    ends = np.minimum((corners + sizes)[:, None], moved + sizes)
    overlaps, areas = (ends - np.maximum(corners[:, None], moved)).clip(0).prod(2), sizes.prod(1)
    return np.ascontiguousarray(
        (1 - overlaps / (areas[:, None] + areas - overlaps))[:, random.permutation(n)]
    )


COSTS = {  # how to draw each kind, and its sizes
    "boxes": (tracks, (5, 30, 200, 1000, 2000)),
    "uniform": (lambda n, random: random.random((n, n)), (30, 200, 1000)),
    "uniform with an eighth more rows": (lambda n, random: random.random((n + n // 8, n)), (200, 1000)),
    "uniform to two decimals": (lambda n, random: random.random((n, n)).round(2), (200, 1000)),
}


def _tracking(kind: str, n: int, call: str, device: torch.device) -> Row:
    import lap

    random, options = np.random.default_rng(0), CALLS[call]
    costs = [COSTS[kind][0](n, random) for _ in range(5)]
    for cost in costs:
        assert abs(lapjv(cost, **options)[0] - lap.lapjv(cost, **options)[0]) < 1e-9
    solvers = {"unmat": lapjv, "lapx": lap.lapjv}
    times = wall_times(
        {name: ([partial(one, cost, **options) for cost in costs], device) for name, one in solvers.items()}
    )
    return Row(
        f"{kind}, {n:,} columns, {call}",
        f"`lapjv`, {call}",
        times.pop("unmat"),
        dict(times),
        target=3 if n >= 200 else 1,
    )


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
        rows = [row for name in MODELS if wanted(name) for row in _training(name, device)]
        yield from (*rows[::2], *rows[1::2])
        return
    for call in CALLS:
        for kind, (_, sizes) in COSTS.items():
            yield from (
                _tracking(kind, n, call, device) for n in sizes if wanted(f"{kind}, {n:,} columns, {call}")
            )
