"""``sparse_cache`` with ``kv_bits`` and ``offload``, against dense generation."""

import copy
import gc
import pickle

import pytest
import torch
import transformers

from unmat._kv import _host_memory
from unmat.attention import PQIndex
from unmat.integrations import _chunks, _prompt_attention
from unmat.integrations.transformers import sparse_cache

from .test_generate import _phi3, assert_same, build, generate, prompts

FULL = {"top_k": 300, "sink": 2, "window": 4, "subvectors": 2, "bits": 1}
STATIC = pytest.mark.parametrize("length", [None, 260], ids=["dynamic", "static"])
MODES = {"offloaded": {"offload": True}, "coded": {"kv_bits": 4}, "both": {"kv_bits": 4, "offload": True}}
EACH = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


@torch.no_grad()
def forced(model, cache, inputs, steps):
    """Return the logits at the end of each step of so many tokens."""
    start, found, mask = int(cache.get_seq_length()), [], inputs["attention_mask"]
    for size in steps:
        tokens, start = inputs["input_ids"][:, start : start + size], start + size
        found.append(model(tokens, attention_mask=mask[:, :start], past_key_values=cache).logits[:, -1])
    return torch.stack(found)


def assert_near(found, expected, mode):
    """At 4 bits a vector is off by 9%, and a random model's logits by about as much."""
    assert (found - expected).norm() <= (0.12 if "kv_bits" in mode else 1e-4) * expected.norm()


def gentle(device, **settings):
    return build(device, initializer_range=0.1, **settings)


@STATIC
@EACH
def test_steps_of_any_size_follow_dense_decoding(device, mode, length):
    model, inputs, steps = gentle(device), prompts(device, (200, 130)), [80, 40, 8, 1, 1, 1, 1, 1, 66, 1]
    expected = forced(model, transformers.DynamicCache(), inputs, steps)
    found = forced(model, sparse_cache(model, **FULL, **mode, max_cache_len=length), inputs, steps)
    assert_near(found, expected, mode)
    assert "kv_bits" not in mode or not torch.allclose(found, expected, atol=1e-4)


@STATIC
@pytest.mark.parametrize("bits", [2, 4])
def test_a_coded_step_is_a_dense_one_over_the_decoded_cache(device, bits, length):
    """A segment is coded at 132 tokens, before that step attends. A long step has its own exact."""
    model, inputs = build(device), prompts(device, (200, 130))
    forced(model, cache := sparse_cache(model, **FULL, kv_bits=bits, max_cache_len=length), inputs, [130])
    for size in (1, 1, 1, 60, 2):
        start, earlier = int(cache.get_seq_length()), copy.deepcopy(cache)
        found, dense = forced(model, cache, inputs, [size]), transformers.DynamicCache()
        for number, layer in enumerate((earlier if size == 60 else cache).layers):
            dense.update(layer.keys[:, :, :start], layer.values[:, :, :start], number)
        torch.testing.assert_close(found, forced(model, dense, inputs, [size]), atol=1e-3, rtol=1e-3)


def test_fewer_bits_err_more(device):
    model, inputs, steps = gentle(device), prompts(device, (150, 150)), [146, 1, 1, 1, 1]
    expected = forced(model, transformers.DynamicCache(), inputs, steps)
    errors = [
        (forced(model, sparse_cache(model, **FULL, kv_bits=bits), inputs, steps) - expected).norm()
        for bits in (4, 3, 2)
    ]
    assert 0 < 1.4 * errors[0] < errors[1] < errors[2] / 1.4


@STATIC
@EACH
def test_rows_can_be_moved_cropped_copied_and_reset(device, mode, length):
    model, inputs = gentle(device), prompts(device, (240, 200, 239))
    cache, dense = sparse_cache(model, **FULL, **mode, max_cache_len=length), transformers.DynamicCache()
    for one in (cache, dense):
        forced(model, one, inputs, [235, 1])
        one.reorder_cache(torch.tensor([2, 2, 1], device=device))
        one.batch_select_indices(torch.tensor([2, 0], device=device))
        one.crop(-130)
    inputs = {name: part[1:] for name, part in inputs.items()}
    expected = forced(model, dense, inputs, steps := [1, 30, 1])
    for one in (copy.deepcopy(cache), pickle.loads(pickle.dumps(cache)), cache):
        assert_near(forced(model, one, inputs, steps), expected, mode)
    cache.reset()
    inputs = prompts(device, (90, 3))
    assert_near(*(forced(model, one, inputs, [89, 1]) for one in (cache, transformers.DynamicCache())), mode)


@STATIC
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_a_long_prompt_goes_in_chunks(device, monkeypatch, options, implementation, length):
    monkeypatch.setattr(_chunks, "CHUNK_TOKENS", 1)
    monkeypatch.setattr(_prompt_attention, "_MOST_LOGITS", 50_000)
    model, inputs, sizes = build(device, implementation=implementation), prompts(device, (200, 90)), []
    expected = generate(model, inputs, None, 3, **options)
    model.model.embed_tokens.register_forward_hook(lambda _, __, output: sizes.append(output.shape[1]))
    cache = sparse_cache(model, **FULL, offload=True, max_cache_len=length)
    assert_same(generate(model, inputs, cache, 3, **options), expected)
    assert sizes[:6] == [50, 50, 50, 50, 1, 1]


@STATIC
@EACH
def test_a_prompt_in_chunks_retrains_only_at_its_end(device, monkeypatch, mode, length):
    monkeypatch.setattr(_chunks, "CHUNK_TOKENS", 1)
    model, inputs, lengths, retrain = build(device), prompts(device, (250, 90)), [], PQIndex.retrain
    monkeypatch.setattr(
        PQIndex, "retrain", lambda index, keys: (lengths.append(index.length), retrain(index, keys))
    )
    cache = sparse_cache(model, **FULL | {"top_k": 8}, **mode, max_cache_len=length)
    generate(model, inputs, cache, 2)
    assert lengths == [250] * len(cache.layers)


def test_embeddings_go_in_chunks_and_a_call_that_wants_every_state_does_not(monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK_TOKENS", 1)
    model, inputs = build(), prompts("cpu", (140, 90))
    inputs["inputs_embeds"] = model.model.embed_tokens(inputs.pop("input_ids")).detach()
    expected = generate(model, inputs, None, 2)
    assert_same(generate(model, inputs, sparse_cache(model, **FULL, offload=True), 2), expected)
    options = {"max_new_tokens": 1, "output_hidden_states": True, "return_dict_in_generate": True}
    result = model.generate(**inputs, past_key_values=sparse_cache(model, **FULL, offload=True), **options)
    assert result.hidden_states[0][0].shape[1] == 140


def test_phi3_has_its_long_embedding_in_every_chunk(monkeypatch):
    monkeypatch.setattr(_chunks, "CHUNK_TOKENS", 1)
    model, inputs = _phi3("cpu"), prompts("cpu", (200, 90))
    model.config.original_max_position_embeddings = 70
    model.config.rope_parameters["original_max_position_embeddings"] = 70
    expected = generate(model, inputs, None, 2, use_cache=False)
    for _ in range(2):
        cache = sparse_cache(model, **FULL, offload=True)
    assert_same(generate(pickle.loads(pickle.dumps(model)), inputs, cache, 2), expected)


@EACH
def test_generate_compiles_one_graph_that_codes_as_it_goes(device, mode):
    torch.compiler.reset()
    model, inputs = gentle(device), prompts(device, (128, 100))
    options = {**FULL, **mode, "top_k": 20, "max_cache_len": 150}
    expected = generate(model, inputs, sparse_cache(model, **options), 8)
    settings = {} if device.type == "cuda" else {"backend": "aot_eager", "mode": None}
    config = transformers.CompileConfig(fullgraph=True, **settings)
    config._compile_all_devices = True
    (counters := torch._dynamo.utils.counters).clear()
    cache = sparse_cache(model, **options)
    found = generate(model, inputs, cache, 8, disable_compile=False, compile_config=config)
    assert torch.equal(found[0], expected[0])
    assert_near(found[1], expected[1], mode)
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)


@pytest.mark.parametrize("length", [None, 33_000], ids=["dynamic", "static"])
@pytest.mark.parametrize(("mode", "saving"), zip(MODES.values(), (15, 3.2, 15), strict=True), ids=MODES)
def test_the_cache_is_as_much_smaller_as_promised(mode, saving, length):
    cache = sparse_cache(build(head_dim=128, num_hidden_layers=1), top_k=8, **mode, max_cache_len=length)
    cache.layers[0].expected_length = 33_000
    cache.layers[0].store(*torch.randn(2, 1, 2, 20, 128).bfloat16(), None)
    assert saving * cache.nbytes < 33_000 * 2 * 2 * 128 * 2


@pytest.mark.cuda
@EACH
@pytest.mark.parametrize("padding", [0, 9000])
@pytest.mark.usefixtures("gpu_memory_lock")
def test_the_saving_holds_at_the_peak(mode, padding):
    sizes = {"num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    model, tokens = build("cuda", initializer_range=0.05, **sizes).bfloat16(), 40_000
    inputs, peaks, logits = prompts("cuda", (tokens, tokens - padding)), [], []
    for options in ({}, mode):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        logits.append(generate(model, inputs, sparse_cache(model, top_k=2048, **options), 2)[1][0].float())
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[1] < (0.25 if "offload" in mode else 0.45) * (2 * tokens * 24 * 2 * 8 * 128 * 2) < peaks[0]
    assert (logits[1] - logits[0]).norm() < 0.1 * logits[0].norm()


def test_running_out_of_host_memory_is_said_and_loses_nothing(device, monkeypatch):
    model, inputs = build(device), prompts(device, (400, 300))
    cache = sparse_cache(model, **FULL, offload=True)
    forced(model, cache, inputs, [110])
    with monkeypatch.context() as patch:
        patch.setattr(_host_memory, "_available_bytes", lambda: 1000)
        with pytest.raises(MemoryError, match=r"offload=True needs another .* of pinned host memory"):
            forced(model, cache, inputs, [290])
    expected = forced(model, transformers.DynamicCache(), inputs, [400])
    torch.testing.assert_close(forced(model, cache, inputs, [290]), expected, atol=1e-3, rtol=1e-3)


def test_more_than_the_host_has_is_refused_at_once(device):
    with pytest.raises(MemoryError, match="GiB are free"):
        _host_memory.empty_on_host((2**44,), torch.float32, device)


@pytest.mark.parametrize(
    ("settings", "options", "error", "message"),
    [
        ({}, {"kv_bits": 1}, ValueError, "kv_bits must be 2, 3, 4 or None"),
        ({}, {"kv_bits": True}, TypeError, "kv_bits"),
        ({}, {"kv_bits": 4, "rerank_keys": True}, ValueError, "only one of the two"),
        ({}, {"offload": "cpu"}, TypeError, "offload"),
        ({"head_dim": 20}, {"kv_bits": 4}, ValueError, "16 divides, up to 256; got 20"),
    ],
)
def test_a_bad_option_is_named(settings, options, error, message):
    with pytest.raises(error, match=message):
        sparse_cache(build(**settings), top_k=8, subvectors=2, **options)
