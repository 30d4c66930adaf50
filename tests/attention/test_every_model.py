"""``sparse_cache`` on every causal model of the installed Transformers: right, or refused by name."""

import warnings
from unittest import mock

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from unmat.attention import PQIndex
from unmat.integrations import _chunks
from unmat.integrations.transformers import sparse_cache

from .test_generate import assert_same, generate, prompts

TINY = {
    200: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim embedding_size hidden_size_per_layer_input",
    32: "intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim ffn_hidden_size moe_intermediate_size "
    "shared_expert_intermediate_size intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size",
    16: "head_dim kv_channels global_head_dim v_head_dim",
    8: "rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
    "num_local_experts num_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_key_value_heads "
    "num_experts_per_tok moe_k",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
    0.2: "initializer_range init_std",
}
SIZES = {name: size for size, names in TINY.items() for name in names.split()}
MOST_PARAMETERS = 2 * 10**7
# Published checkpoints of a class often have none of these, though its default config has.
PLAIN = {
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "num_kv_shared_layers": 0,
    "is_decoder": True,
}


def _tiny(defaults, changes):
    settings = {name: value for name, value in (SIZES | changes).items() if name in defaults}
    for name, value in defaults.items():
        if name == "layer_types" and value and changes:
            settings[name] = ["full_attention"] * 2
        elif name == "sliding_window" and changes and not defaults.get("layer_types"):
            settings[name] = None
        elif name == "per_layer_config":
            settings[name] = {}
        elif isinstance(value, list) and len(value) == defaults.get("num_hidden_layers"):
            settings[name] = value[:1] + value[-1:]
        elif isinstance(value, dict) and name.endswith("_config"):
            settings[name] = value | _tiny(value, changes)
    return settings


def build(kind, changes, device):
    """Return the model, or None for one that these sizes do not suit."""
    kind = transformers.CONFIG_MAPPING[kind]
    try:
        with warnings.catch_warnings(action="ignore"), torch.device(device):
            config = kind(**_tiny(kind().to_dict(), changes))
            return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    except Exception:
        return None


def has_static_masks(model):
    """Transformers 5.17 cannot make a chunked mask for any static cache, not even its own."""
    layers = getattr(model.config.get_text_config(), "layer_types", None) or ()
    return "chunked_attention" not in layers or not transformers.__version__.startswith("5.17.")


def outcome(kind, changes):
    if (model := build(kind, changes, "meta")) is None:
        return "does not build"
    name, options = type(model).__name__, {"top_k": 60, "sink": 1, "window": 1, "subvectors": 2, "bits": 1}
    try:
        sparse_cache(model, **options)
        if sum(part.numel() for part in model.parameters()) > MOST_PARAMETERS:
            return "does not build"
        model, inputs = build(kind, changes, "cpu"), prompts("cpu", (12, 7))
        try:
            expected = generate(model, inputs, tokens=4, eos_token_id=None)
        except Exception:
            return "does not build"
        if has_static_masks(model):  # A static cache is sparse at any length.
            cache = sparse_cache(model, **options, max_cache_len=20)
            with mock.patch.object(PQIndex, "select", autospec=True, side_effect=PQIndex.select) as select:
                assert_same(generate(model, inputs, cache, 4, eos_token_id=None), expected)
            assert select.call_count >= 3
        else:
            with pytest.raises(TypeError, match="create_chunked_causal_mask"):
                model.generate(**inputs, max_new_tokens=2, cache_implementation="static")
        # Some of Transformers' own layers might not go on from a prompt's first chunk.
        cache = sparse_cache(model, **options, offload=True)
        with (
            mock.patch.object(_chunks.Chunking, "_ends", return_value=[0, 8, 12]),
            mock.patch.object(_chunks, "FEW_TOKENS", 2),
        ):
            assert_same(generate(model, inputs, cache, 4, eos_token_id=None), expected)
        assert_same(generate(model, inputs, sparse_cache(model, **options), 4, eos_token_id=None), expected)
    except ValueError as error:
        is_ours = str(error).startswith("sparse_cache needs") and name in str(error)
        if not is_ours and "uses cache of its own" not in str(error):
            raise
        return "refused"
    return "right"


@pytest.mark.parametrize("kind", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_a_model_generates_as_dense_does_or_is_refused_by_name(kind):
    found = outcome(kind, {})
    if found != "right":
        found = {found, outcome(kind, PLAIN)}
    if found == {"does not build"}:
        pytest.skip("it does not build at a tiny size")


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "phi3", "gpt_neox"])
def test_the_usual_models_are_among_the_right_ones(kind):
    assert outcome(kind, {}) == "right"


@pytest.mark.parametrize("kind", ["diffllama", "jetmoe", "doge"])
def test_what_shows_only_in_a_models_code_is_refused_by_the_first_step(kind):
    model = build(kind, {}, "cpu")
    with pytest.raises(ValueError, match=f"{type(model).__name__} has attention code of its own"):
        generate(model, prompts("cpu"), sparse_cache(model, top_k=8))
