"""``sparse_attention`` against masked dense attention in float64."""

import math

import pytest
import torch

from unmat.attention import PQIndex, Selection, sparse_attention

from .oracle import attention, softmax_attention

TOLERANCES = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def problem(device, dimensions=16, size=300, dtype=torch.float32, tokens=400):
    query, (keys, values) = torch.randn(2, 3, dimensions), torch.randn(2, 2, 1, tokens, dimensions)
    indices = torch.rand(2, 3, tokens).argsort()[..., :size].sort().values
    lengths = torch.tensor([[size, size // 2, min(size, 1)], [0, max(size - 1, 0), size]])
    return *(part.to(device, dtype) for part in (query, keys, values)), Selection(
        indices.to(device), lengths.to(device)
    )


def assert_attends(query, keys, values, selection, **options):
    got, tolerance = sparse_attention(query, keys, values, selection, **options), TOLERANCES[query.dtype]
    assert (got.dtype, got.device) == (query.dtype, query.device)
    expected = attention(query, keys, values, selection, **options)
    torch.testing.assert_close(got.cpu().double(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("dimensions", "dtype"),
    [
        *((128, dtype) for dtype in TOLERANCES),
        *((size, torch.float32) for size in (1, 3, 16, 33, 300)),
        *((size, torch.bfloat16) for size in (8, 64, 80, 1024)),
    ],
    ids=str,
)
def test_every_head_size_and_length_of_list(place, dimensions, dtype):
    for size in (0, 1, 37, 300):
        assert_attends(*problem(place, dimensions, size, dtype))


@pytest.mark.parametrize("size", [37, 390], ids=["one block", "several"])
@pytest.mark.parametrize(("softcap", "with_sinks"), [(1.5, False), (None, True), (30, True)])
def test_logits_are_capped_and_sinks_take_their_share(place, softcap, with_sinks, size):
    query, keys, values, selection = problem(place, 128, size)
    sinks = torch.tensor([-torch.inf, 6, 200], device=place, dtype=torch.bfloat16) if with_sinks else None
    found = sparse_attention(query, keys, values, selection, scale=0.2, softcap=softcap, sinks=sinks)
    used = torch.arange(size) < selection.lengths.cpu()[..., None]
    listed = torch.zeros(2, 3, 400, dtype=torch.bool).scatter_(2, selection.indices.cpu(), used)
    expected = softmax_attention(query, keys, values, listed, 0.2, softcap, sinks).nan_to_num(0)
    torch.testing.assert_close(found.cpu().double(), expected, rtol=1e-5, atol=1e-5)
    for bad, error in (({"softcap": 0}, "softcap must be"), ({"sinks": query[0]}, r"sinks must be \[H\]")):
        with pytest.raises(ValueError, match=error):
            sparse_attention(query, keys, values, selection, **bad)


def test_grouped_heads_read_their_own_keys(place):
    query, keys, values = (
        torch.randn(size).to(place) for size in ((1, 6, 16), (1, 3, 50, 16), (1, 3, 50, 16))
    )
    selection = PQIndex.build(keys).select(query, top_k=50)
    dense = torch.nn.functional.scaled_dot_product_attention(query[:, :, None], keys, values, enable_gqa=True)
    torch.testing.assert_close(sparse_attention(query, keys, values, selection), dense[:, :, 0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
def test_weights_multiply_the_probabilities(place, dtype):
    weights = (torch.rand(2, 3, 400) * (torch.rand(2, 3, 400) < 0.7)).to(place, dtype)
    assert_attends(*problem(place), weights=weights, scale=0.4)


def test_a_large_logit_neither_overflows_nor_drowns_others_when_its_weight_is_zero(place):
    query, keys, values, selection = problem(place, size=400)
    keys[:, 0, 7], weights = 1e4 * query[:, 0], torch.ones(2, 3, 400, device=place)
    weights[..., 7] = 0
    torch.testing.assert_close(sparse_attention(query, keys, values, selection)[0, 0], values[0, 0, 7])
    assert_attends(query, keys, values, selection, weights=weights)


def test_only_the_listed_tokens_of_a_longer_cache_are_read(place):
    query, keys, values, selection = problem(place, size=20)
    selection.indices[0, 0, 3] = -1
    expected = attention(query, keys, values, selection)
    unlisted = ~torch.isin(torch.arange(500, device=place), selection.indices)
    caches = [
        torch.cat([part, part[:, :, :100]], 2).masked_fill(unlisted[:, None], math.nan)
        for part in (keys, values)
    ]
    for weights in (None, torch.ones(2, 3, 400, device=place)):
        got = sparse_attention(query, *caches, selection, weights=weights)
        torch.testing.assert_close(got.cpu(), expected.float())


def test_a_position_past_the_keys_or_a_nan_query_gives_nan_in_that_head_alone(place):
    query, keys, values, selection = problem(place)
    selection.indices[0, 0, 5], selection.indices[0, 1, -1], query[1, 2, 0] = 2**40, 2**40, math.nan
    selection.lengths[1, 1], selection.lengths[1, 0] = 2**50, -5
    got = sparse_attention(query, keys, values, selection)
    assert (
        got.isnan().all(2).tolist()
        == got.isnan().any(2).tolist()
        == [[True, False, False], [False, False, True]]
    )


def test_strided_misaligned_and_expanded_inputs(place):
    query, keys, values, (indices, lengths) = problem(place, 32)
    shifted = torch.cat([keys.new_zeros(1), keys.flatten()])[1:].view_as(keys)
    selection = Selection(indices.int()[..., ::2], lengths.int().T.contiguous().T // 2)
    assert_attends(query[..., ::2], shifted[..., :16], values[..., :16], selection)
    assert_attends(query[..., 16:], keys[..., ::2], values[..., :16], selection)
    assert_attends(
        query[:1, :, 16:].expand(2, 3, 16),
        keys[..., 16:],
        values[:1, ..., 16:].expand(2, 1, 400, 16),
        selection,
    )


def test_an_empty_batch_or_cache(place):
    query, keys, values, (indices, lengths) = problem(place)
    assert sparse_attention(query[:0], keys[:0], values[:0], Selection(indices[:0], lengths[:0])).shape == (
        0,
        3,
        16,
    )
    assert not sparse_attention(
        query, keys[:, :, :0], values[:, :, :0], Selection(indices, 0 * lengths)
    ).any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda q, k, v, s: (q[:, :, None], k, v, s), ValueError, r"query must be \[B, H, D\]"),
        (lambda q, k, v, s: (q, k[..., :8], v, s), ValueError, r"keys must be .* = \[2, any, any, 16\]"),
        (lambda q, k, v, s: (q, k, v[:, :, :5], s), ValueError, "values must be"),
        (
            lambda q, k, v, s: (q, *(x.repeat(1, 2, 1, 1) for x in (k, v)), s),
            ValueError,
            "multiple of the 2 KV",
        ),
        (lambda q, k, v, s: (q.half(), k, v, s), TypeError, "must all be"),
        (lambda q, k, v, s: (q.double(), k.double(), v.double(), s), TypeError, "must all be"),
        (lambda q, k, v, s: (q, k, v.to("meta"), s), ValueError, "values must be on the same device"),
        (lambda q, k, v, s: (q, k, v, s.indices), TypeError, "must be a Selection"),
        (
            lambda q, k, v, s: (q, k, v, (s.indices.float(), s.lengths)),
            TypeError,
            "selection.indices must be",
        ),
        (lambda q, k, v, s: (q, k, v, (s.indices, s.lengths[:1])), ValueError, "selection.lengths must have"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        sparse_attention(*change(*problem("cpu")))
