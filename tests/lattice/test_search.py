"""``search`` against sorting the dense matrix's scores."""

import pytest
import torch

from unmat.lattice import LatticeMatrix, quantize, search
from unmat.lattice._cuda import refine_groups, searches

from .conftest import use_small_pieces
from .oracle import dense, random_matrix

METRICS = ["dot", "sqeuclidean", "cosine"]


def all_scores(queries, w, metric):
    queries, rows = queries.double()[..., None, :], dense(w)
    if metric == "cosine":
        return 1 - torch.cosine_similarity(queries, rows, dim=-1, eps=1e-300)
    return (queries * rows if metric == "dot" else (queries - rows).square()).sum(-1)


def assert_best(queries, w, k, metric):
    (scores, indices), expected = search(queries, w, k, metric=metric), all_scores(queries, w, metric)
    best, tolerance = expected.topk(k, largest=metric == "dot").values, 1e-5 * expected.abs().max().item()
    torch.testing.assert_close(scores.double(), best, atol=tolerance, rtol=0)
    torch.testing.assert_close(expected.gather(-1, indices), best, atol=tolerance, rtol=0)
    assert indices.sort().values.diff().all()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("shape", "k"), [((), 1), ((2, 3), 7), ((20,), 90)])
def test_it_finds_the_best_rows_in_order(place, metric, shape, k):
    assert_best(torch.randn(*shape, 100, device=place), random_matrix(90, 100, 3, place), k, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("k", [3, 50])
def test_rows_and_queries_in_several_pieces(place, monkeypatch, metric, k):
    use_small_pieces(monkeypatch)
    assert_best(torch.randn(9, 64, device=place), random_matrix(503, 64, 1, place), k, metric)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_type_of_query_under_autocast(fast, metric, dtype):
    with torch.autocast(fast, torch.bfloat16):
        assert_best(
            300 * torch.randn(4, 64, device=fast, dtype=dtype), random_matrix(70, 64, 4, fast), 5, metric
        )


@pytest.mark.parametrize("metric", METRICS)
def test_rows_and_queries_of_zeros(fast, metric):
    w, queries = random_matrix(10, 64, 4, fast), torch.randn(3, 64, device=fast)
    w._scales[4], queries[1] = 0, 0
    assert_best(queries, w, 10, metric)


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_the_cosine_ignores_lengths_whose_squares_are_out_of_range(fast, size):
    w = random_matrix(30, 64, 4, fast)
    w = LatticeMatrix(w._codes, w._scales * size, w._rotation)
    assert_best(size * torch.randn(3, 64, device=fast), w, 5, "cosine")


@pytest.mark.parametrize("metric", METRICS[1:])
@pytest.mark.parametrize(
    ("features", "bits", "dtype"), [(64, 4, torch.float32), (100, 3, torch.float64), (100, 2, torch.float32)]
)
def test_rows_far_from_the_origin_are_told_apart(place, metric, features, bits, dtype):
    rows = torch.randn(300, features) + 100
    rows[200:] *= -1000  # so that no one centre would do
    w = quantize(rows, bits=bits).to(place)
    queries = dense(w)[::8].to(dtype)
    (scores, indices), expected = search(queries, w, 5, metric=metric), all_scores(queries, w, metric)
    floor = 1e-13 * (queries.double().square().sum(1, keepdim=True) if metric == "sqeuclidean" else 1)
    best = expected.topk(5, largest=False).values
    for found in (scores, expected.gather(1, indices)):
        assert ((found - best).abs() <= 2e-4 * best + floor).all()


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_the_nearest_rows_are_found_when_squared_distances_are_out_of_range(place, size):
    w = random_matrix(30, 64, 4, place)
    w, queries = (
        LatticeMatrix(w._codes, w._scales * size, w._rotation),
        size * torch.randn(3, 64, device=place),
    )
    expected = all_scores(queries, w, "sqeuclidean").topk(5, largest=False).indices
    assert torch.equal(search(queries, w, 5, metric="sqeuclidean")[1], expected)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("rows", [50, 300])
def test_scores_have_the_dense_scores_gradient(fast, monkeypatch, metric, rows):
    use_small_pieces(monkeypatch)
    w, queries, upstream = (
        random_matrix(rows, 64, 4, fast),
        torch.randn(3, 64, device=fast),
        torch.randn(3, 4, device=fast),
    )
    queries[1] *= metric == "cosine"
    scores, indices = search(queries.requires_grad_(), w, 4, metric=metric)
    expected = all_scores(queries, w, metric).gather(1, indices).float()
    torch.testing.assert_close(
        *((found, *torch.autograd.grad(found, queries, upstream)) for found in (scores, expected)),
        atol=1e-4,
        rtol=1e-4,
    )


def assert_same_rows(queries, w, k, metric):
    """To float64's digits."""
    rows, wide = dense(w), queries.double()
    merits = wide @ rows.T - (metric == "sqeuclidean") * rows.square().sum(1) / 2
    merits = merits / rows.norm(dim=1) if metric == "cosine" else merits
    found, best = search(queries, w, k, metric=metric)[1], merits.topk(k).values
    torch.testing.assert_close(merits.gather(1, found), best, rtol=1e-11, atol=1e-300)
    assert found.sort().values.diff().all()


def hard_matrix(kind, rows, features, bits, device):
    w = random_matrix(rows, features, bits, device)
    codes, scales = w._codes, w._scales
    if kind == "near-copies":  # Their scores differ by less than the bounds allow for rounding.
        codes[:, 1:], scales[:] = codes[0, 1:].clone(), 1 + 1e-6 * torch.rand_like(scales)
        codes[:, 0, 1:] = 0
    if kind == "copies":
        codes[::3], scales[::3] = codes[0].clone(), 1
    if kind == "rising":
        codes[:], scales[:] = codes[0].clone(), torch.linspace(-1, 1, rows)
    if kind == "any-size":
        scales *= 10.0 ** torch.randint_like(scales, -36, 36) * torch.randn_like(scales).sign()
    return w


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kind", ["plain", "near-copies", "copies", "rising", "any-size"])
@pytest.mark.parametrize(("count", "bits", "k"), [(1, 4, 10), (6, 3, 1), (19, 1, 40)])
def test_no_bound_rules_out_a_row_that_belongs(searching, metric, kind, count, bits, k):
    w, queries = hard_matrix(kind, 3001, 150, bits, searching), torch.randn(count, 150, device=searching)
    queries[0] = dense(w[:1])[0] if kind != "any-size" else 1e20 * queries[0]
    assert_same_rows(queries, w, k, metric)


@pytest.mark.parametrize(
    ("rows", "features", "k"), [(2500, 64, 1024), (2500, 64, 1025), (70, 2100, 3), (70_000, 8, 5)]
)
@pytest.mark.parametrize("kind", ["plain", "copies"])
def test_long_lists_wide_rows_and_many_groups(place, rows, features, k, kind):
    w = hard_matrix(kind, rows, features, 4, place)
    assert_same_rows(torch.cat([dense(w[:1]), torch.randn(1, features, device=place)]), w, k, "dot")


@pytest.mark.parametrize("kind", ["plain", "near-copies", "copies", "rising", "any-size"])
@pytest.mark.parametrize(("count", "most_groups"), [(1, 2**19), (2, 40)])
def test_a_split_search_finds_the_same_rows(kernels, monkeypatch, kind, count, most_groups):
    monkeypatch.setattr(searches, "_MOST_GROUPS", most_groups)
    w, queries = hard_matrix(kind, 6001, 64, 4, kernels), torch.randn(count, 64, device=kernels)
    assert refine_groups.count_splits(queries.device, count, 70)
    assert_same_rows(queries, w, 70, "sqeuclidean")


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("count", [1, 5, 33, 300])
@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_many_rows_at_every_rate(scanning, metric, count, bits):
    w = random_matrix(200_003 if scanning == "cuda" else 9001, 384, bits, scanning)
    assert_same_rows(torch.randn(count, 384, device=scanning), w, 10, metric)


@pytest.mark.parametrize(
    "features", [64, 1536, *(pytest.param(size, marks=pytest.mark.cuda) for size in (1600, 3072, 6144, 6200))]
)
def test_batches_of_queries_at_widths_that_fill_shared_memory(kernels, features):
    w = random_matrix(5000 if kernels == "cuda" else 500, features, 4, kernels)
    assert_same_rows(torch.randn(70, features, device=kernels), w, 1, "sqeuclidean")


@pytest.mark.parametrize("metric", METRICS)
def test_a_query_that_is_not_finite_spoils_only_its_own_scores(place, metric):
    w, queries = random_matrix(200, 64, 4, place), torch.randn(4, 64, device=place)
    queries[0, 3], queries[1, 5], queries[2] = torch.nan, torch.inf, 0
    scores, indices = search(queries, w, 3, metric=metric)
    assert scores[:2].isnan().all()
    assert ((indices >= 0) & (indices < 200)).all()
    torch.testing.assert_close((scores[2:], indices[2:]), search(queries[2:], w, 3, metric=metric))
    assert_best(queries[2:], w, 3, metric)


@pytest.mark.parametrize("metric", METRICS)
def test_vmap_gives_the_batchs_result(fast, metric):
    w, queries = random_matrix(50, 64, 4, fast), torch.randn(64, 3, device=fast)
    found = torch.vmap(lambda query: search(query, w, 4, metric=metric), 1)(queries)
    torch.testing.assert_close(found, search(queries.T, w, 4, metric=metric))


def test_each_row_is_its_own_nearest(fast):
    rows = torch.randn(300, 96, device=fast)
    for metric in METRICS[1:]:
        assert search(rows, quantize(rows, bits=2), 1, metric=metric)[1].flatten().tolist() == list(
            range(300)
        )


@pytest.mark.parametrize("metric", METRICS)
def test_empty_sides(fast, metric):
    w, queries = random_matrix(5, 64, 4, fast), torch.randn(3, 64, device=fast)
    for some, rows, k in ((queries[:0], w, 2), (queries, w, 0), (queries, w[:0], 0)):
        assert [part.shape for part in search(some, rows, k, metric=metric)] == [(len(some), k)] * 2


def test_bad_arguments_are_named():
    w, queries = random_matrix(5, 64, 4, "cpu"), torch.ones(64)
    with pytest.raises(ValueError, match="k must be an integer from 0 to the 5 rows"):
        search(queries, w, 6)
    with pytest.raises(ValueError, match="metric must be"):
        search(queries, w, 1, metric="l2")
    with pytest.raises(ValueError, match=r"queries must be \[\.\.\., 64\]"):
        search(queries[1:], w, 1)
