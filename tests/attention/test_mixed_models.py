"""``sparse_cache`` on models with other layers than full attention, or with soft-capping or sinks."""

import pytest
import torch
import transformers

from unmat.integrations import _chunks
from unmat.integrations.transformers import sparse_cache

from .test_every_model import SIZES, _tiny, has_static_masks
from .test_generate import STATIC, assert_same, generate, prompts

SLIDING = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
MODELS = {
    "gemma2": SLIDING | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4},
    "gemma3_text": SLIDING,
    "gpt_oss": SLIDING,
    "olmo3": SLIDING,
    "llama4_text": {"attention_chunk_size": 8, "no_rope_layers": [1, 0], "moe_layers": [1], "floor_scale": 8}
    | {"layer_types": ["chunked_attention", "full_attention"]},
    "qwen3_next": LINEAR,
    "qwen3_5_text": LINEAR,
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "phi3": {"sliding_window": 8192, "max_position_embeddings": 4096},
}
EACH = pytest.mark.parametrize("kind", MODELS)


def build(kind, device):
    config = transformers.CONFIG_MAPPING[kind]
    config = config(**_tiny(config().to_dict(), {}) | MODELS[kind] | {"eos_token_id": None})
    implementation = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **implementation)
    for name, sinks in model.named_parameters():
        if name.endswith("sinks"):
            sinks.data.normal_(2, 1)
    return model.to(device).eval()


@STATIC
@EACH
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_a_full_budget_generates_as_dense_does(device, kind, options, length):
    model, inputs = build(kind, device), prompts(device, (30, 17))
    if length and not has_static_masks(model):
        pytest.skip(has_static_masks.__doc__)
    expected = generate(model, inputs, None, 5, **options)
    cache = sparse_cache(model, top_k=32, sink=1, window=1, subvectors=2, bits=1, max_cache_len=length)
    assert_same(generate(model, inputs, cache, 5, **options), expected)
    assert [layer.index.length for layer in cache.sparse_layers] == [34] * (2 if kind == "phi3" else 1)
    cache.reset()
    assert_same(generate(model, inputs, cache, 5, **options), expected)


@EACH
def test_a_prompt_in_chunks_and_a_second_turn_generate_as_dense_does(device, kind, monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK_TOKENS", 1)
    model, inputs = build(kind, device), prompts(device, (150, 60))
    cache = sparse_cache(model, top_k=200, subvectors=2, bits=1, offload=True)
    assert_same(first := generate(model, inputs, cache, 3), generate(model, inputs, None, 3))
    more = torch.cat([first[0], torch.randint(2, SIZES["vocab_size"], (2, 6), device=device)], 1)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)
    inputs = {"input_ids": more, "attention_mask": mask}
    assert_same(generate(model, inputs, cache, 3), generate(model, inputs, None, 3))


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss"])
def test_a_small_budget_is_sparse_and_compiles_whole(device, kind):
    torch.compiler.reset()
    model, inputs = build(kind, device), prompts(device, (30, 17))
    options = {"top_k": 2, "sink": 1, "window": 1, "subvectors": 2, "bits": 1, "max_cache_len": 40}
    expected = generate(model, inputs, sparse_cache(model, **options), 4)
    assert not torch.allclose(expected[1], generate(model, inputs, None, 4)[1], atol=1e-2)
    config = transformers.CompileConfig(fullgraph=True, backend="aot_eager", mode=None)
    config._compile_all_devices = True
    cache = sparse_cache(model, **options)
    assert_same(generate(model, inputs, cache, 4, disable_compile=False, compile_config=config), expected)


def test_a_model_that_capped_its_logits_in_another_implementation_keeps_doing_so():
    model, inputs = build("gemma2", "cpu"), prompts("cpu")
    expected = generate(model, inputs, None, 2)
    model.set_attn_implementation("flex_attention")
    assert_same(generate(model, inputs, sparse_cache(model, top_k=60, subvectors=2), 2), expected)
