"""``generate`` with ``sparse_cache`` and with dense attention, on a random model shaped like Llama 3 8B."""

import copy
import functools
import gc
import os
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

from unmat.integrations.transformers import sparse_cache

from .harness import Row

PACKAGES = ("transformers",)
TOP_K, STEPS, WARM_STEPS = 2048, 64, 6  # Codes are written in one step of 64.
LONG, LONGEST = 131_072, 1_000_000
SIZES = {"vocab_size": 128_256, "hidden_size": 4096, "intermediate_size": 14_336, "num_hidden_layers": 32}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 2**20}
MODES = {
    "": {},
    ", 4 bits": {"kv_bits": 4},
    ", offloaded": {"offload": True},
    ", offloaded, shared heads": {"offload": True, "share_heads": True},
    ", 4 bits, offloaded": {"kv_bits": 4, "offload": True},
}


class Clock:
    """A streamer that notes when each token reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def filled_cache(model: Any, batch: int, tokens: int, compiled: bool, sparse: dict[str, Any] | None) -> Any:
    """Return one of random keys and values, the same in every layer."""
    config, length = model.config, tokens + 128 if compiled else None
    model.set_attn_implementation("sdpa")
    size = 2, batch, config.num_key_value_heads, tokens, config.head_dim
    if sparse is not None:
        cache = sparse_cache(model, top_k=TOP_K, max_cache_len=length, **sparse)
        first, *others = cache.layers
        first.store(*torch.randn(size, device=model.device, dtype=model.dtype), None)
        cache.layers[1:] = [copy.deepcopy(first) for _ in others]
        return cache
    cache = transformers.StaticCache(config, length) if compiled else transformers.DynamicCache(config=config)
    keys, values = torch.randn(size, device=model.device, dtype=model.dtype)
    for layer in cache.layers:
        layer.update(keys, values)
    return cache


def forget() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()


def step_time(
    model: Any, batch: int, tokens: int, compiled: bool, sparse: dict[str, Any] | None = None
) -> tuple[float, int]:
    """Return the mean time of a step, and the bytes that the cache takes on the GPU."""
    forget()
    before = torch.cuda.memory_allocated()
    cache = filled_cache(model, batch, tokens, compiled, sparse)
    size = torch.cuda.memory_allocated() - before
    prompt, clock = torch.randint(model.config.vocab_size, (batch, tokens + 1), device=model.device), Clock()
    gc.disable()  # Collecting the compiler's objects would swamp the mean.
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        past_key_values=cache,
        max_new_tokens=WARM_STEPS + STEPS,
        do_sample=False,
        streamer=clock,
    )
    gc.enable()
    assert int(cache.get_seq_length()) == tokens + WARM_STEPS + STEPS
    return (clock.times[-1] - clock.times[-STEPS - 1]) / STEPS, size


@functools.cache
def dense_time(model: Any, batch: int, tokens: int, compiled: bool) -> float:
    """Each has the setting that makes it quickest, which is not the default."""
    if compiled:  # Under a mask, the keys would be repeated for each query head.
        with mock.patch.dict(os.environ, TRANSFORMERS_SDPA_FORCE_GQA="1"):
            return step_time(model, batch, tokens, True)[0]
    # cuDNN plans each length anew.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):
        return step_time(model, batch, tokens, False)[0]


def dense_peers(model: Any, batch: int) -> dict[str, Any]:
    """Return the time of a token."""
    kinds = {"dense, eager": False, "dense, compiled": True}
    return {name: dense_time(model, batch, LONG, compiled) / batch for name, compiled in kinds.items()}


def largest_batch(model: Any, sparse: dict[str, Any] | None) -> int:
    """Leave room for a copy of one layer's keys and values, which both kinds of cache need now and then."""
    config = model.config
    layer = 2 * config.num_key_value_heads * LONG * config.head_dim * model.dtype.itemsize
    each = (
        layer * config.num_hidden_layers
        if sparse is None
        else filled_cache(model, 1, LONG, True, sparse).nbytes
    )
    forget()
    return (torch.cuda.mem_get_info()[0] - 2**31) // (each + layer)


def prompt_time(model: Any, sparse: dict[str, Any] | None) -> tuple[float, int]:
    """Return the time to the first token, and the most memory beside the model's own."""
    for tokens in (LONG // 8, LONG):  # The first warms up.
        forget()
        model.set_attn_implementation("sdpa")
        options = {} if sparse is None else {"past_key_values": sparse_cache(model, top_k=TOP_K, **sparse)}
        prompt = torch.randint(model.config.vocab_size, (1, tokens), device=model.device)
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=1, **options).tolist()
        del options
    return time.perf_counter() - start, torch.cuda.max_memory_allocated() - before


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    if device.type != "cuda":
        raise SystemExit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    with device:
        config = transformers.LlamaConfig(**SIZES, eos_token_id=None, pad_token_id=0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    group = "A decoding step"
    for tokens in (32_768, LONG):
        if wanted(name := f"{tokens:,} tokens, eager"):
            (ours, size), peer = step_time(model, 1, tokens, False, {}), dense_time(model, 1, tokens, False)
            yield Row(name, group, ours, {"dense, eager": peer}, note=_gib(size))
    for words, options in MODES.items():
        if wanted(name := f"{LONG:,} tokens, compiled{words}"):
            ours, size = step_time(model, 1, LONG, True, options)
            yield Row(name, group, ours, dense_peers(model, 1), None if options else 3.2, note=_gib(size))
    if wanted(name := f"{LONGEST:,} tokens, compiled, 4 bits"):
        ours, size = step_time(model, 1, LONGEST, True, {"kv_bits": 4})
        yield Row(name, group, ours, {}, note=f"{_gib(size)}; {1 / ours:.0f} tokens/s; dense does not fit")
    if wanted(name := f"The largest batch of {LONG:,} tokens, 4 bits"):
        batch, theirs = largest_batch(model, {"kv_bits": 4}), largest_batch(model, None)
        ours, peers = (
            step_time(model, batch, LONG, True, {"kv_bits": 4})[0] / batch,
            dense_peers(model, theirs),
        )
        note = f"{1 / ours:.0f} tokens/s at batch {batch}, against {1 / min(peers.values()):.0f} at {theirs}"
        yield Row(name, "A token", ours, peers, 6, note=note)
    names = {f"A prompt of {LONG:,} tokens{words}": options for words, options in MODES.items()}
    if prompts := {name: options for name, options in names.items() if len(options) == 1 and wanted(name)}:
        peer, peer_peak = prompt_time(model, None)
        for name, options in prompts.items():
            ours, peak = prompt_time(model, options)
            note = f"at most {_gib(peak)} against {_gib(peer_peak)}"
            yield Row(name, "The first token", ours, {"dense": peer}, note=note)
