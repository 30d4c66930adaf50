"""The family beside the rest of PyTorch, and at sizes that fill a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from unmat.attention import PQIndex, indexer_first, indexer_next, sparse_attention

from .oracle import assert_codes, attention


def test_operators_pass_opcheck(device):
    keys, query = torch.randn(2, 2, 90, 16, device=device), torch.randn(2, 4, 16, device=device)
    index, ops = PQIndex.build(keys, metric="ip"), torch.ops.unmat
    centroids, _, *tokens = index._state
    torch.library.opcheck(ops._attention_append, (*index._state, keys[:, :, :3], keys[:, 0, :3, 0] > 0, None))
    torch.library.opcheck(ops._attention_select, (centroids, *tokens, query, keys, 5, 1, 2, True, None))
    selection = index.select(query, top_k=5)
    torch.library.opcheck(ops._attention_attend, (query, keys, keys, *selection, None, 0.5, None))


def decode(index, key, query, keys):
    index.append(key, check=False)
    selection = index.select(query, top_k=10, window=4, rerank_keys=keys)
    return selection, sparse_attention(query, keys, keys, selection)


def test_one_compiled_graph_serves_a_growing_context(device):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    compiled = torch.compile(
        decode, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    keys = torch.randn(2, 2, 60, 16, device=device)
    index, twin = (PQIndex.build(keys[:, :, :45]) for _ in range(2))
    for key in keys[:, :, 45:].split(1, 2):
        inputs = key.clone(), torch.randn(2, 4, 16, device=device), keys
        torch.testing.assert_close(compiled(index, *inputs), decode(twin, *inputs))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert_codes(index, keys)


def test_checked_calls_work_in_a_compiled_function(device):
    def grow(index, keys):
        index.append(keys * 2)
        return index.scores(keys[:, :, 0]) + 1

    torch.compiler.reset()
    keys = torch.randn(1, 2, 20, 16, device=device)
    index, twin = (PQIndex.build(keys, capacity=20) for _ in range(2))
    for _ in range(3):
        torch.testing.assert_close(torch.compile(grow, backend="aot_eager")(index, keys), grow(twin, keys))


@pytest.mark.cuda
@pytest.mark.parametrize("capacity", [100, 100_000])
def test_one_captured_graph_serves_appends_retraining_reordering_and_cropping(capacity):
    keys = torch.randn(2, 2, 100, 16, device="cuda")
    index, twin = (PQIndex.build(keys[:, :, :10], capacity=capacity) for _ in range(2))
    key, query, graph = keys[:, :, :1].clone(), torch.randn(2, 4, 16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="check=False"):
            index.append(key)
        got = decode(index, key, query, keys)
    changes = {
        30: lambda each: each.retrain(keys),
        50: lambda each: each.reorder([1, 1]),
        70: lambda each: each.crop(40),
    }
    for step in range(10, 100):
        for each in (index, twin):
            changes.get(step, id)(each)
        key.copy_(keys[:, :, step : step + 1])
        query.normal_()
        graph.replay()
        torch.testing.assert_close(got, decode(twin, key, query, keys), rtol=0, atol=0)
    assert index.length == 70


@pytest.mark.cuda
def test_a_graph_captured_before_growth_keeps_the_index_as_it_was():
    keys, query = torch.randn(1, 2, 5000, 16, device="cuda"), torch.randn(1, 2, 16, device="cuda")
    index, graph = PQIndex.build(keys, capacity=5000), torch.cuda.CUDAGraph()
    expected = index.select(query, top_k=50)
    with torch.cuda.graph(graph):
        got = index.select(query, top_k=50)
    index.append(keys)
    litter = [torch.full((size,), -1, device="cuda") for size in (4, 512, 2500, 10_000) * 8]
    graph.replay()
    torch.testing.assert_close(got, expected)
    assert all((tensor == -1).all() for tensor in litter)


@pytest.mark.cuda
def test_a_step_makes_no_sync_and_runs_on_the_current_stream():
    keys, query = torch.randn(1, 2, 50_000, 16, device="cuda"), torch.randn(1, 4, 16, device="cuda")
    index, twin = (PQIndex.build(keys[:, :, :-2]) for _ in range(2))
    options, stream = (torch.float32, 4, 8, 10, 16, 4, 2, 4, "ip"), torch.cuda.Stream()
    late = torch.zeros_like(query)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)
            late.copy_(query)
            index.append(keys[:, :, -2:-1])
            got = decode(index, keys[:, :, -1:], late, keys)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    twin.append(keys[:, :, -2:-1])
    torch.testing.assert_close(got, decode(twin, keys[:, :, -1:], query, keys), rtol=0, atol=0)
    state = indexer_first(query[:, :, None], keys[:, :, :-1], *options)[3:]
    torch.cuda.set_sync_debug_mode("error")
    try:
        indexer_next(query[:, :, None], keys, *options, *state)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_threads_autocast_and_gradients_change_nothing(device):
    keys, queries = torch.randn(1, 2, 3000, 16, device=device), torch.randn(8, 1, 4, 16, device=device)
    index = PQIndex.build(keys.requires_grad_())

    def attend(query):
        return sparse_attention(query, keys, keys, index.select(query, top_k=40))

    def under_autocast(query):
        with torch.autocast(device.type):
            return attend(query.clone().requires_grad_())

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(
            [*pool.map(under_autocast, queries)], [*map(attend, queries)], rtol=0, atol=0
        )


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("tokens", "subvectors", "bits", "top_k"),
    [
        (32_000, 2, 6, 128),
        (131_072, 16, 4, 2048),
        (131_075, 8, 8, 40_000),
        (2_000_003, 1, 2, 3),
        (2_000_003, 32, 4, 20_000),
        (50_000, 64, 8, 500),
    ],
)
def test_long_contexts_against_a_stable_sort(tokens, subvectors, bits, top_k):
    keys, query = (
        torch.randn(2, 2, tokens, 64, device="cuda").half(),
        torch.randn(2, 8, 64, device="cuda").half(),
    )
    index = PQIndex.build(keys, subvectors=subvectors, bits=bits)
    scores, selection = index.scores(query), index.select(query, top_k=top_k, sink=1000, window=77)
    torch.testing.assert_close(scores, index.scores(query, backend="reference"), rtol=0, atol=1e-4)
    best = scores[..., 1000:-77].argsort(dim=2, descending=True, stable=True)[..., :top_k].sort().values
    assert torch.equal(selection.indices[..., 1000:-77], best + 1000)
    if tokens < 200_000:
        got = sparse_attention(query, keys, keys, selection).cpu().double()
        torch.testing.assert_close(got, attention(query, keys, keys, selection), rtol=2e-3, atol=1e-4)


@pytest.mark.cuda
def test_a_cache_of_more_than_2_to_the_31_elements(require_memory):
    require_memory(12)
    keys = torch.empty(2, 9, 2**20, 128, dtype=torch.bfloat16, device="cuda").normal_()
    query, index = torch.randn(2, 9, 128, device="cuda").bfloat16(), PQIndex.build(keys)
    alone = PQIndex.build(keys[1:, 8:].clone())
    selection = index.select(query, top_k=100, rerank_keys=keys)
    last = alone.select(query[1:, 8:], top_k=100, rerank_keys=keys[1:, 8:])
    assert torch.equal(selection.indices[1:, 8:], last.indices)
    expected = attention(query[1:, 8:], keys[1:, 8:], keys[1:, 8:], last)
    got = sparse_attention(query, keys, keys, selection)[1:, 8:].cpu().double()
    torch.testing.assert_close(got, expected, rtol=8e-3, atol=8e-3)
