"""``sparse_cache`` inside Transformers, on small random models."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import transformers

from unmat.attention import PQIndex
from unmat.integrations.transformers import sparse_cache, use_sparse_cache

from .oracle import assert_codes, dots, expected_lists

SIZES = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SMALL = {"top_k": 6, "sink": 2, "window": 4}
STATIC = pytest.mark.parametrize("length", [None, 90], ids=["dynamic", "static"])


def build(device="cpu", family="Llama", implementation="sdpa", **settings):
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation)
    return model.to(device).eval()


def prompts(device, lengths=(40, 23, 1)):
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    tokens = torch.randint(2, 200, mask.shape) * mask
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs, cache=None, tokens=12, **options):
    torch.manual_seed(1)
    options = {"disable_compile": True, "output_logits": True, "return_dict_in_generate": True} | options
    options |= {} if cache is None else {"past_key_values": cache}
    result = model.generate(**inputs, max_new_tokens=tokens, **options)
    return result.sequences, torch.stack(result.logits)


def assert_same(got, expected):
    assert torch.equal(got[0], expected[0])
    torch.testing.assert_close(got[1], expected[1], rtol=1e-3, atol=1e-3)


def assert_indices_follow_the_keys(cache):
    for layer in cache.layers:
        assert layer.index.length == int(cache.get_seq_length())
        assert_codes(layer.index, layer.keys[:, :, : layer.index.length])


@STATIC
@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True}, {"num_beams": 3}], ids=["greedy", "sampled", "beams"]
)
@pytest.mark.parametrize(
    ("family", "implementation"), [("Llama", "sdpa"), ("Llama", "eager"), ("Qwen3", "sdpa")]
)
def test_a_budget_that_covers_the_context_generates_as_dense_does(
    device, family, implementation, options, length
):
    model, inputs = build(device, family, implementation), prompts(device)
    expected = generate(model, inputs, **options)
    cache = sparse_cache(model, top_k=60, sink=1, window=1, max_cache_len=length)
    assert_same(generate(model, inputs, cache, **options), expected)


def _oracle_attention(module, query, key, value, attention_mask, scaling, **_):
    """Dense attention under a mask of each head's sink, true best tokens and window."""
    if query.shape[2] == 1:
        real = None if attention_mask is None else attention_mask[:, 0, 0]
        attention_mask = torch.zeros(*query.shape[:3], key.shape[2], dtype=torch.bool, device=query.device)
        for row, heads in enumerate(expected_lists(dots(query[:, :, 0], key), real, 30, 2, 4)):
            for head, tokens in enumerate(heads):
                attention_mask[row, head, 0, tokens] = True
    output = torch.nn.functional.scaled_dot_product_attention(
        query, key, value, attention_mask, is_causal=attention_mask is None, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2), None


@STATIC
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("lengths", [(50,), (50, 41, 3)], ids=["one", "padded"])
def test_decoding_attends_to_the_selected_tokens_alone(device, lengths, options, length):
    """Reranking 60 candidates of at most 56 gives the true best 30, whatever the codes."""
    transformers.AttentionInterface.register("oracle", _oracle_attention)
    transformers.AttentionMaskInterface.register("oracle", transformers.masking_utils.sdpa_mask)
    model, inputs = build(device), prompts(device, lengths)
    dense = generate(model, inputs, **options)
    model.set_attn_implementation("oracle")
    expected = generate(model, inputs, **options)
    assert not torch.allclose(expected[1], dense[1], atol=1e-2)
    cache = sparse_cache(model, top_k=30, sink=2, window=4, rerank_keys=True, max_cache_len=length)
    assert_same(generate(model, inputs, cache, **options), expected)


@STATIC
def test_beams_take_their_codes_with_them(device, length):
    model = build(device)
    cache = sparse_cache(model, **SMALL, max_cache_len=length)
    generate(model, prompts(device), cache, num_beams=3)
    assert_indices_follow_the_keys(cache)


def test_a_padded_row_generates_as_it_does_alone(device):
    model, inputs = build(device), prompts(device, (60, 55))
    together = generate(model, inputs, sparse_cache(model, **SMALL), 6)
    alone = generate(
        model, {name: part[1:, 5:] for name, part in inputs.items()}, sparse_cache(model, **SMALL), 6
    )
    assert_same((together[0][1:, 5:], together[1][:, 1:]), alone)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_the_model_works_as_before_without_the_cache(device, implementation, tmp_path):
    model, inputs = build(device, implementation=implementation), prompts(device)
    before = generate(model, inputs), model(**inputs, output_attentions=implementation == "eager")
    generate(model, inputs, sparse_cache(model, **SMALL))
    after = generate(model, inputs), model(**inputs, output_attentions=implementation == "eager")
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    for name in ("logits", "attentions"):
        torch.testing.assert_close(getattr(after[1], name), getattr(before[1], name), rtol=0, atol=0)
    model.save_pretrained(tmp_path)
    assert "unmat" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("length", [None, 400], ids=["dynamic", "static"])
def test_it_grows_and_retrains_at_amortised_cost(device, length, monkeypatch):
    model, lengths, retrain = build(device, num_hidden_layers=1), [], PQIndex.retrain
    monkeypatch.setattr(
        PQIndex, "retrain", lambda index, keys: (lengths.append(index.length), retrain(index, keys))
    )
    cache = sparse_cache(model, top_k=40, max_cache_len=length)
    generate(model, prompts(device, (1,)), cache, 300)
    assert lengths == [109, 130, 156, 187, 224, 268]
    assert_indices_follow_the_keys(cache)


@STATIC
def test_a_conversation_can_be_continued_cropped_copied_and_reset(device, length):
    model, inputs = build(device), prompts(device, (30, 20))
    cache = sparse_cache(model, top_k=90, max_cache_len=length)
    first = generate(model, inputs, cache)[0]
    more = torch.cat([first[:, :-5], torch.randint(2, 200, (2, 9), device=device)], 1)
    inputs = {
        "input_ids": more,
        "attention_mask": torch.cat([inputs["attention_mask"], torch.ones_like(more[:, 30:])], 1),
    }
    cache.crop(-4)
    expected = generate(model, inputs)
    for continued in (copy.deepcopy(cache), copy.copy(cache), cache):
        assert_same(generate(model, inputs, continued), expected)
        assert_indices_follow_the_keys(continued)
    for lengths in ((17, 5), (8, 8, 3)):
        cache.reset()
        inputs = prompts(device, lengths)
        assert_same(generate(model, inputs, cache), generate(model, inputs))


@STATIC
@torch.no_grad()
def test_the_batch_methods_move_keys_and_codes_together(device, length):
    model, tokens = build(device), prompts(device, (30, 30))["input_ids"]
    caches = [sparse_cache(model, **SMALL, max_cache_len=length) for _ in range(2)]
    model(tokens[:, :-1], past_key_values=caches[0])
    caches[0].batch_repeat_interleave(2)
    caches[0].batch_select_indices(torch.tensor([3, 0, 2], device=device))
    assert_indices_follow_the_keys(caches[0])
    with pytest.raises(ValueError, match="holds a batch of 3"):
        model(tokens[:, -1:], past_key_values=caches[0])
    tokens = tokens[[1, 0, 1]]
    model(tokens[:, :-1], past_key_values=caches[1])
    torch.testing.assert_close(*(model(tokens[:, -1:], past_key_values=cache).logits for cache in caches))


@pytest.mark.parametrize("length", [None, 330], ids=["dynamic", "static"])
def test_steps_agree_with_and_without_gradients_and_under_inference_mode(device, length):
    """On a GPU, only steps without gradients replay a graph. These outgrow it, and change its stream."""
    model, tokens = build(device, num_hidden_layers=1), prompts(device, (330, 330))["input_ids"]
    caches = [sparse_cache(model, **SMALL, max_cache_len=length) for _ in range(2)]
    side = torch.cuda.Stream() if device.type == "cuda" else None
    for step, part in enumerate(tokens.split([40] + [1] * 290, 1)):
        expected = model(part, past_key_values=caches[0]).logits
        if side:
            torch.cuda.synchronize()
        with (
            torch.inference_mode() if step % 3 else torch.no_grad(),
            torch.cuda.stream(side if step > 280 else None),
        ):
            got = model(part, past_key_values=caches[1]).logits
        if side:
            torch.cuda.synchronize()
        torch.testing.assert_close(got, expected.detach())
    assert_indices_follow_the_keys(caches[1])


@STATIC
@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_half_precision_follows_dense_decoding(device, autocast, length):
    model, inputs = build(device, initializer_range=0.05), prompts(device)
    model = model if autocast else model.bfloat16()
    with torch.autocast(device.type, torch.bfloat16, autocast):
        expected = generate(model, inputs, None, 2)
        got = generate(
            model, inputs, sparse_cache(model, top_k=39, sink=0, window=1, max_cache_len=length), 2
        )
    torch.testing.assert_close(got[1], expected[1], rtol=0, atol=0.1)


def test_prompt_lookup_decoding_crops_its_misses(device):
    model, inputs = build(device), {"input_ids": torch.randint(2, 8, (1, 40), device=device)}
    expected, cache = generate(model, inputs)[0], sparse_cache(model, top_k=90)
    assert torch.equal(generate(model, inputs, cache, prompt_lookup_num_tokens=3)[0], expected)


@STATIC
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@torch.no_grad()
def test_a_step_of_a_few_tokens_is_those_tokens_one_by_one(device, implementation, length):
    model, (tokens, mask) = build(device, implementation=implementation), prompts(device, (50, 31)).values()
    found = []
    for ends in ((40, 47, 50), range(40, 51)):
        cache = sparse_cache(model, **SMALL, max_cache_len=length)
        steps = [
            model(tokens[:, start:end], attention_mask=mask[:, :end], past_key_values=cache).logits
            for start, end in zip((0, *ends), ends, strict=False)
        ]
        found.append(torch.cat(steps[1:], 1))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(found[0], model(tokens, attention_mask=mask).logits[:, 40:], atol=1e-2)


def test_assisted_decoding_gives_the_tokens_of_sparse_decoding(device):
    """With a ``top_k`` of 0 nothing depends on the centroids, which drafts could train otherwise."""
    model, inputs = build(device), prompts(device, (5,))
    assistant, options, sizes = copy.deepcopy(model), {"top_k": 0, "sink": 2, "window": 30}, []
    expected = generate(model, inputs, sparse_cache(model, **options), 50)[0]
    assert not torch.equal(expected, generate(model, inputs, None, 50)[0])
    assistant.generation_config.update(num_assistant_tokens=4, assistant_confidence_threshold=0)
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: sizes.append(output.shape[1]))
    found = generate(model, inputs, sparse_cache(model, **options), 50, assistant_model=assistant)[0]
    assert torch.equal(found, expected)
    assert len(sizes) < 40


def test_a_pipeline_gets_a_fresh_cache_for_each_prompt():
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(200)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    model, tokenizer = build(), transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    rows = [torch.randint(2, 200, (1, length)) for length in (30, 20)]
    options = {"max_new_tokens": 6, "do_sample": False}
    dense = [model.generate(row, **options)[0].tolist() for row in rows]
    sparse = [
        model.generate(row, past_key_values=sparse_cache(model, **SMALL), **options)[0].tolist()
        for row in rows
    ]
    assert dense != sparse

    def piped(model):
        pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
        results = pipeline([tokenizer.decode(row[0]) for row in rows], return_tensors=True, **options)
        return [result[0]["generated_token_ids"] for result in results]

    use_sparse_cache(model, top_k=99)
    undo = use_sparse_cache(model, **SMALL)
    assert piped(model) == piped(copy.deepcopy(model)) == sparse
    undo()
    assert piped(model) == dense


@pytest.mark.parametrize("lengths", [(40,), (40, 23)], ids=["one", "padded"])
def test_generate_compiles_one_graph_and_retrains_outside_it(device, lengths):
    torch.compiler.reset()
    model, inputs = build(device), prompts(device, lengths)
    expected = generate(model, inputs, sparse_cache(model, **SMALL, max_cache_len=90), 30)
    settings = {} if device.type == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **settings)
    config._compile_all_devices = True
    counters = torch._dynamo.utils.counters
    counters.clear()
    for _ in range(2):
        cache = sparse_cache(model, **SMALL, max_cache_len=90)
        assert_same(
            generate(model, inputs, cache, 30, disable_compile=False, compile_config=config), expected
        )
        assert [layer.trained_length for layer in cache.layers] == [68, 68]
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


@pytest.mark.parametrize("tokens", [10, 1], ids=["in decoding", "in the prompt"])
def test_a_static_cache_that_is_full_says_so(device, tokens):
    model = build(device)
    with pytest.raises(ValueError, match="max_cache_len is"):
        generate(model, prompts(device), sparse_cache(model, **SMALL, max_cache_len=38 + tokens // 2), tokens)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("Mistral", {"sliding_window": 16}, "MistralForCausalLM has only sliding-window"),
        ("Gemma2", {"layer_types": ["sliding_attention"] * 2}, "Gemma2ForCausalLM has only sliding-window"),
        ("Bloom", {}, "BloomForCausalLM has attention code"),
    ],
)
def test_an_unsupported_model_is_refused_by_name_and_left_alone(family, settings, message):
    model = build(family=family, implementation="eager", **settings)
    with pytest.raises(ValueError, match=message):
        sparse_cache(model, top_k=8)
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"top_k": -1}, ValueError, "top_k"),
        ({"top_k": 0, "sink": 0, "window": 0}, ValueError, "must not all be 0"),
        ({"subvectors": 5}, ValueError, "subvectors"),
        ({"rerank_keys": torch.ones(1)}, TypeError, "rerank_keys"),
        ({"max_cache_len": 0}, ValueError, "max_cache_len"),
        ({"max_cache_len": 9, "capacity": 9}, ValueError, "only one"),
    ],
)
def test_a_bad_option_is_named(options, error, message):
    with pytest.raises(error, match=message):
        sparse_cache(build(), **{"top_k": 8} | options)


def test_a_model_whose_attention_was_changed_back_says_so():
    model = build()
    cache = sparse_cache(model, top_k=8)
    model.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="Call sparse_cache again"):
        generate(model, prompts("cpu"), cache)


def _phi3(device):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "rope_theta": 100.0}
    lengths = {"original_max_position_embeddings": 32, "max_position_embeddings": 128}
    return build(device, "Phi3", rope_parameters=rope, **lengths)


@STATIC
@pytest.mark.parametrize("prompt", [40, 27], ids=["long prompt", "grows long"])
def test_phi3_keeps_the_cache_past_its_original_length(device, prompt, length):
    model, inputs = _phi3(device), prompts(device, (prompt, 20))
    expected = generate(model, inputs, use_cache=False)
    sparse_cache(model, top_k=1)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        cache = sparse_cache(each, top_k=60, max_cache_len=length)
        assert_same(generate(each, inputs, cache), expected)
        assert cache.get_seq_length() == prompt + 11


@pytest.mark.parametrize("name", ["filled", "empty"])
def test_a_cache_that_the_first_release_pickled_goes_on(name):
    saved = torch.load(Path(__file__).with_name("version_1_caches.pt"), weights_only=False)
    model, cache, dense = build(), saved[name], transformers.DynamicCache()
    cache._config = model.config  # The file lacks it, since only its own Transformers could read it.
    sparse_cache(model, top_k=1)
    for number in range(2 * (name == "filled")):
        dense.update(saved["keys"][number], saved["values"][number], number)
    inputs = prompts("cpu", (9,))
    assert_same(generate(model, inputs, cache, 4), generate(model, inputs, dense, 4))
