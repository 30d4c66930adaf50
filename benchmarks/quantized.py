"""A 4-bit model's products against Humming, and its experts and ``generate`` against bfloat16."""

import copy
import functools
import statistics
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from unmat.nn import quantize_model

from .generation import SIZES, Clock
from .harness import Row, graph_times, optional, wall_times
from .lattice import GROUP, Layer, Wanted, coded_layers, copies_of, graph_calls, random_weight, verify

PACKAGES = ("transformers", "humming-kernels")
LAYERS = ((4096, 6144), (4096, 4096), (4096, 28_672), (14_336, 4096))  # Llama 3 8B's inputs and outputs
BATCHES = (1, 8, 16, 32, 64, 256)
EXPERT_CASES = [
    (f"experts, batch {tokens:,}{', eager' * is_eager}", tokens, is_eager)
    for tokens, is_eager in ((1, False), (16, False), (2048, False), (1, True), (16, True))
]
PROMPT, STEPS, WARM_STEPS = 128, 32, 4


def _humming(weight: Tensor) -> list[Layer]:
    from humming.layer import HummingLayer

    options = {"weight_config": {"dtype": "int4", "group_size": GROUP}, "torch_dtype": weight.dtype}

    def make() -> Layer:
        layer = HummingLayer(shape_n=len(weight), shape_k=weight.shape[1], **options).to(weight.device)
        layer.load_from_unquantized(weight)
        layer.transform()
        return layer

    return copies_of(make, weight.numel() / 2)


def _products(device: torch.device, wanted: Wanted) -> Iterator[Row]:
    rows: dict[int, list[Row]] = {batch: [] for batch in BATCHES if wanted(f"products, batch {batch}")}
    for features, outputs in LAYERS if rows else ():
        weight = random_weight(outputs, features, device)
        (w, ours), theirs = coded_layers(weight, 4), optional("humming") and _humming(weight)
        for batch, found in rows.items():
            x = torch.randn(batch, features, device=device).bfloat16()
            verify(ours[0](x), x.double() @ w.dequantize(torch.float64).T, 5e-3)
            calls = {"": graph_calls(ours, x)}
            if theirs:
                verify(theirs[0](x), x.double() @ weight.double().T, 0.15)
                calls["Humming"] = graph_calls(theirs, x)
            times = graph_times(calls)
            name = f"{features}→{outputs}, batch {batch}"
            found.append(Row(name, "Each product", times.pop(""), dict(times) or {"Humming": "missing"}))
    for batch, found in rows.items():
        peer = [row.peers["Humming"] for row in found]
        yield Row(
            f"Batch {batch}",
            "Products at 4 bits: the geometric mean of four layers",
            statistics.geometric_mean(row.ours for row in found),
            {"Humming": "missing" if "missing" in peer else statistics.geometric_mean(peer)},
            1.2 if batch == 1 else 1,
        )
    yield from (row for found in rows.values() for row in found)


def _experts(device: torch.device, wanted: Wanted) -> Iterator[Row]:
    from transformers import Qwen3MoeConfig
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

    if not (cases := [case for case in EXPERT_CASES if wanted(case[0])]):
        return
    config = Qwen3MoeConfig(hidden_size=2048, moe_intermediate_size=768, num_experts=128)
    with device:
        dense = Qwen3MoeExperts(config).bfloat16().requires_grad_(False)
    for stack in dense.parameters():
        stack.normal_(0, 0.02)
    quantize_model(holder := torch.nn.Sequential(copy.deepcopy(dense)))

    def in_bf16(implementation: str, *inputs: Tensor) -> Tensor:
        config._experts_implementation_internal = implementation
        return dense(*inputs)

    for name, tokens, is_eager in cases:
        x = torch.randn(tokens, config.hidden_size, device=device).bfloat16()
        scores = torch.rand(32 if tokens < 100 else 4, tokens, config.num_experts, device=device).topk(8)
        routings = list(zip(scores.indices, scores.values.softmax(2).bfloat16(), strict=True))
        kinds = ("grouped_mm", "batched_mm")[: 1 + (tokens < 100)]  # The second copies each token's experts.
        layers = {"": holder[0]} | {f"bf16 {kind}": functools.partial(in_bf16, kind) for kind in kinds}
        verify(holder[0](x, *routings[0]), in_bf16("grouped_mm", x, *routings[0]).double(), 0.2)
        calls = {kind: [functools.partial(one, x, *own) for own in routings] for kind, one in layers.items()}
        times = (
            wall_times({kind: (own, device) for kind, own in calls.items()})
            if is_eager
            else graph_times(calls)
        )
        yield Row(name, "Qwen3-30B-A3B's experts", times.pop(""), dict(times), 2 if tokens < 100 else None)


@functools.cache
def language_models(device: torch.device, **sizes: int) -> tuple[Any, Any]:
    """Return a random model at 4 bits, and in bfloat16."""
    import transformers

    with device:
        config = transformers.LlamaConfig(**SIZES | sizes, eos_token_id=None, pad_token_id=0)
        dense = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    quantize_model(coded := copy.deepcopy(dense))
    return coded, dense


def step_time(model: Any, compiled: bool) -> float:
    """Return the median time between two tokens."""
    prompt, clock = torch.randint(model.config.vocab_size, (1, PROMPT), device=model.device), Clock()
    options = {"cache_implementation": "static"} if compiled else {}
    model.generate(prompt, max_new_tokens=WARM_STEPS + STEPS, do_sample=False, streamer=clock, **options)
    return statistics.median(later - earlier for earlier, later in pairwise(clock.times[-STEPS - 1 :]))


def _generation(device: torch.device, wanted: Wanted) -> Iterator[Row]:
    for compiled, target in ((False, 1), (True, 1.9)):
        if wanted(name := f"generate, {'static and compiled' if compiled else 'eager'}"):
            turns = [[step_time(model, compiled) for model in language_models(device)] for _ in range(5)]
            ours, theirs = map(statistics.median, zip(*turns, strict=True))
            note = f"{1 / ours:.0f} tokens/s against {1 / theirs:.0f}"
            yield Row(name, "A step of Llama 3 8B's shape", ours, {"bf16": theirs}, target, note=note)


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    if device.type != "cuda":
        raise SystemExit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    for part in (_products, _experts, _generation):
        yield from part(device, wanted)
