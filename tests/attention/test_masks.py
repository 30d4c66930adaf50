"""``sparse_cache`` under attention masks that change from step to step, against a dense cache."""

import pytest
import torch
import transformers

from unmat.integrations.transformers import sparse_cache

from .test_generate import _oracle_attention, assert_same, build, generate

PROMPT, ROOM = 30, 60
CACHES = pytest.mark.parametrize("length", [None, ROOM], ids=["dynamic", "static"])


@torch.no_grad()
def logits_of(model, cache, tokens, masks):
    """Each mask is of one step, and its width says where that ends."""
    start, found = 0, []
    for mask in masks:
        end = mask.shape[-1]
        if mask.dim() == 4 and cache.is_compileable:
            mask = torch.nn.functional.pad(
                mask, (0, ROOM - end), value=0 if mask.dtype is torch.bool else -1e30
            )
        found.append(
            model(tokens[:, start:end], attention_mask=mask.to(tokens.device), past_key_values=cache).logits
        )
        start = end
    return torch.cat(found[1:], 1)


def hiding(width, *hidden):
    mask = torch.ones(2, width, dtype=torch.int64)
    for place in hidden:
        mask[place] = 0
    return mask


def tree():
    """Two branches of two tokens are tried at once, and the first is kept."""
    step = torch.ones(2, 1, 4, PROMPT + 4, dtype=torch.bool).tril(PROMPT)
    step[:, :, 2:, PROMPT : PROMPT + 2] = False
    rejected = slice(None), slice(PROMPT + 2, PROMPT + 4)
    return [hiding(PROMPT), step, *(hiding(PROMPT + more, rejected)[:, None, None].bool() for more in (5, 6))]


SPAN, START = (0, slice(10, 20)), (1, slice(5))
MASKS = {
    "hides cached tokens": lambda: [
        hiding(PROMPT),
        hiding(31, SPAN),
        hiding(32, SPAN),
        hiding(33, SPAN, START),
    ],
    "shows them again": lambda: [hiding(PROMPT, SPAN, START), hiding(31, START), hiding(32), hiding(33)],
    "hides them in a longer step": lambda: [hiding(PROMPT), hiding(34, SPAN), hiding(35, SPAN)],
    "a tree": tree,
    "biases": lambda: [hiding(PROMPT), torch.randn(2, 1, 1, 31), hiding(32)],
    "each head's own": lambda: [hiding(PROMPT), torch.rand(2, 4, 1, 31) < 0.7, hiding(32)],
}


@CACHES
@pytest.mark.parametrize("kind", MASKS)
def test_a_budget_that_covers_the_context_follows_any_mask(device, kind, length):
    model, tokens, masks = build(device), torch.randint(2, 200, (2, 40), device=device), MASKS[kind]()
    expected = logits_of(model, transformers.DynamicCache(), tokens, masks)
    cache = sparse_cache(model, top_k=60, max_cache_len=length)
    for layer in cache.layers:  # or a dynamic cache would be dense while the budget covers it
        layer.is_sparse_for = lambda count, layer=layer: count == 1 and layer.index is not None
    torch.testing.assert_close(logits_of(model, cache, tokens, masks), expected, rtol=1e-3, atol=1e-3)


@CACHES
def test_hidden_tokens_take_none_of_a_small_budget(device, length):
    transformers.AttentionInterface.register("oracle", _oracle_attention)
    transformers.AttentionMaskInterface.register("oracle", transformers.masking_utils.sdpa_mask)
    model, tokens = build(device), torch.randint(2, 200, (2, 60), device=device)
    masks = [hiding(50), hiding(51, SPAN), hiding(52, SPAN, START), hiding(53)]
    model.set_attn_implementation("oracle")
    expected = logits_of(model, transformers.DynamicCache(), tokens, masks)
    cache = sparse_cache(model, top_k=30, sink=2, window=4, rerank_keys=True, max_cache_len=length)
    torch.testing.assert_close(logits_of(model, cache, tokens, masks), expected, rtol=1e-3, atol=1e-3)


def test_compiled_generation_follows_a_mask_that_hides_cached_tokens(device):
    torch.compiler.reset()
    model, tokens = build(device), torch.randint(2, 200, (2, PROMPT + 1), device=device)
    inputs = {"input_ids": tokens, "attention_mask": hiding(PROMPT + 1, SPAN).to(device)}
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    found = []
    for cache in (transformers.DynamicCache(), sparse_cache(model, top_k=60, max_cache_len=ROOM)):
        with torch.no_grad():
            model(tokens[:, :PROMPT], past_key_values=cache)
        found.append(generate(model, inputs, cache, 4, disable_compile=not found, compile_config=config))
    assert_same(*found)


def test_a_compiled_step_refuses_a_mask_that_it_cannot_follow():
    torch.compiler.reset()
    model, tokens = build(), torch.randint(2, 200, (2, 40))
    cache = sparse_cache(model, top_k=60, max_cache_len=ROOM)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="sparse_cache cannot follow this attention mask"):
        logits_of(
            lambda part, **rest: (compiled if part.shape[1] == 1 else model)(part, **rest),
            *(cache, tokens, [hiding(PROMPT), hiding(31, SPAN)[:, None, None].bool()]),
        )
