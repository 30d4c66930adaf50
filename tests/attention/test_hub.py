"""``indexer_first`` and ``indexer_next``."""

import inspect

import pytest
import torch

from unmat.attention import indexer_first, indexer_next

from .oracle import assert_nearest, decoded, dots, expected_lists


def options(
    sink=4, window=8, heavy=10, subvectors=2, bits=6, offset=4, metric="euclidean", dtype=torch.float32
):
    return dtype, sink, window, heavy, subvectors, bits, 5, offset, metric


def assert_step(query, key, settings, step):
    (dtype, sink, window, heavy, subvectors, _, _, offset, _), tokens = settings, key.shape[2]
    listed, lengths, weights, centroids, book, phi = step
    assert (book.shape, book.dtype) == (
        (len(key), max(0, tokens - offset), key.shape[1], subvectors),
        torch.int64,
    )
    scores = dots(query[:, :, 0], decoded(centroids, book.transpose(1, 2), key.shape[3]))
    scores = torch.nn.functional.pad(scores, (tokens - book.shape[1], 0))
    assert listed.tolist() == expected_lists(scores, None, heavy, sink, window, first=offset)
    assert lengths.tolist() == [[listed.shape[2]] * query.shape[1]] * len(key)
    assert weights.dtype == dtype
    assert torch.equal(weights.cpu().float(), torch.zeros(scores.shape).scatter_(2, listed.cpu(), 1))
    return centroids, book.transpose(1, 2), phi


@pytest.mark.parametrize(
    "settings",
    [
        options(),
        options(offset=0, dtype=torch.bool),
        options(offset=31, sink=2, dtype=torch.float64),
        options(subvectors=16, bits=4, metric="ip", dtype=torch.bfloat16),
        options(subvectors=16, bits=5, dtype=torch.int16),
        options(subvectors=1, bits=8, offset=3),
    ],
    ids=["plain", "no offset", "offset past the sink", "ip", "two words", "one byte"],
)
def test_steps_extend_the_codebook_and_select_by_it(quick_selector, settings):
    key, query = torch.randn(2, 2, 800, 16).to(quick_selector), torch.randn(2, 4, 1, 16).to(quick_selector)
    step = indexer_first(query, key[:, :, :701], *settings)
    assert step[3].shape == (2, 2, settings[4], 2 ** settings[5], 16 // settings[4] + (settings[-1] == "ip"))
    assert (step[5] is None) == (settings[-1] != "ip")
    for tokens in (701, 702, 703, 800):
        before, kept = step[4], step[4].clone()
        step = indexer_next(query, key[:, :, :tokens], *settings, *step[3:])
        assert_nearest(
            *assert_step(query, key[:, :, :tokens], settings, step), key[:, :, settings[7] : tokens]
        )
        assert torch.equal(before, kept)


def test_a_context_that_starts_under_the_offset_and_grows_past_the_budget(place):
    key, query, settings = torch.randn(1, 1, 26, 16).to(place), torch.randn(1, 1, 1, 16).to(place), options()
    step = indexer_first(query, key[:, :, :2], *settings)
    for tokens in range(2, 27):
        step = indexer_next(query, key[:, :, :tokens], *settings, *step[3:])
        assert step[0].shape[2] == min(tokens, 22)
        assert_step(query, key[:, :, :tokens], settings, step)


def test_it_takes_the_callers_own_half_centroids_and_permuted_codebook(place):
    key, query = (torch.randn(size).to(place, torch.bfloat16) for size in ((1, 3, 500, 16), (1, 3, 1, 16)))
    centroids = torch.randn(1, 3, 2, 64, 8).to(place, torch.bfloat16)
    book = torch.randint(64, (1, 3, 2, 495)).to(place).permute(0, 3, 1, 2)
    step = indexer_next(query, key, *options(), centroids, book, None)
    assert step[3] is centroids
    assert torch.equal(step[4][:, :-1], book)
    _, codes, _ = assert_step(query, key, options(), step)
    assert_nearest(centroids, codes[:, :, -1:], None, key[:, :, -1:])
    assert torch.equal(indexer_next(query, key, *options(), centroids, book - 64 * 999, None)[0], step[0])


@pytest.mark.parametrize("form", ["by name", "by position", "None"])
def test_the_first_step_needs_no_query(place, form):
    key, query = torch.randn(2, 2, 90, 16).to(place), torch.randn(2, 4, 1, 16).to(place)
    arguments = key, *options(metric="ip")
    named = dict(zip(list(inspect.signature(indexer_first).parameters)[1:], arguments, strict=False))
    step = (
        indexer_first(**named) if form == "by name" else indexer_first(*[None] * (form == "None"), *arguments)
    )
    assert step[0].tolist() == [[list(range(90))] * 2] * 2
    assert (step[1].tolist(), step[2].tolist()) == ([[90] * 2] * 2, [[[1] * 90] * 2] * 2)
    torch.testing.assert_close(step[3:], indexer_first(query, *arguments)[3:], rtol=0, atol=0)


def test_no_codebook_is_an_empty_one(place):
    key, query = torch.randn(2, 2, 90, 16).to(place), torch.randn(2, 4, 1, 16).to(place)
    step = indexer_next(query, key, *options(), torch.randn(2, 2, 2, 64, 8).to(place), None, None)
    assert_nearest(*assert_step(query, key, options(), step), key[:, :, 4:])


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (0, lambda query: query[:, :, 0], ValueError, r"query must be \[B, H, 1, D\]"),
        (1, lambda key: key[:, :, :20], ValueError, r"pq_codebook must be .* at most 16"),
        (2, lambda _: "float32", TypeError, "weight_list_dtype"),
        (5, lambda _: -1, ValueError, "heavy_size"),
        (6, lambda _: 3, ValueError, "pq_group_factor"),
        (7, lambda _: 5, ValueError, "pq_centroids must be"),
        (10, lambda _: "cosine", ValueError, "metric"),
        (11, lambda _: None, TypeError, "pq_centroids"),
        (12, lambda book: book.int(), TypeError, "pq_codebook must be int64"),
        (13, lambda _: None, TypeError, "pq_ip2l2_phi"),
        (13, lambda phi: phi[:1], ValueError, "pq_ip2l2_phi"),
    ],
)
def test_a_bad_argument_is_named(position, change, error, message):
    arguments = [torch.randn(1, 2, 1, 16), torch.randn(1, 2, 50, 16), *options(metric="ip")]
    arguments += indexer_first(*arguments)[3:]
    indexer_next(*arguments)  # whose checks are remembered
    arguments[position] = change(arguments[position])
    with pytest.raises(error, match=message):
        indexer_next(*arguments)
