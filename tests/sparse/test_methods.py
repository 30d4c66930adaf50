"""Reading, changing and building an accumulator, and the arguments that it refuses."""

import math

import numpy as np
import pytest
import scipy.sparse
import torch

from unmat.sparse import (
    SparseAccumulator,
    accumulate_sparse_updates,
    build_sparse_accumulator,
    export_coo,
)

from .oracle import DTYPES, Both, contents, random_indices, small_integers

pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")


@pytest.mark.parametrize("dense_shape", [(), (0,), (2,)], ids=str)
def test_lookup_refuses_an_index_out_of_range_or_unchecked_gives_zero(place, dense_shape):
    acc = SparseAccumulator((3, 3), dense_shape=dense_shape, device=place)
    acc.add(torch.tensor([[1, 0], [0, 2]], device=place), torch.ones(2, *dense_shape, device=place))
    queries = torch.tensor([[1, 0, 1, 2], [0, 3, -1, 2]], device=place)
    with pytest.raises(ValueError, match=r"indices\[1, 1\] is 3"):
        acc.lookup(queries)
    expected = torch.zeros(4, *dense_shape)
    expected[0] = 1
    assert torch.equal(acc.lookup(queries, check=False).cpu(), expected)
    assert acc.nnz == 2


def test_an_export_is_a_copy(place):
    both = Both((5,), place, (2,))
    both.add_random(9)
    both.acc.to_coo().values().fill_(99)
    both.acc.lookup(torch.arange(5, device=place)).fill_(99)
    both.assert_match()


def test_csr_matches_scipy(place):
    indices, values = random_indices((40, 30), 200), small_integers(200, dtype=torch.float64)
    acc = build_sparse_accumulator(indices.to(place), values.to(place), (45, 30))
    csr, expected = acc.to_csr(), scipy.sparse.coo_array((values.numpy(), indices.numpy()), (45, 30)).tocsr()
    assert csr.crow_indices().tolist() == expected.indptr.tolist()
    assert csr.col_indices().tolist() == expected.indices.tolist()
    assert csr.values().tolist() == expected.data.tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_csr_takes_every_dtype_rows_and_no_entries(place, dtype):
    both = Both((4, 6), place, (2,), dtype)
    for length in (0, 12):
        both.add_random(length)
        assert torch.equal(both.acc.to_csr().cpu().to_dense(), both.acc.to_coo().cpu().to_dense())


@pytest.mark.parametrize("dense_shape", [(), (2, 2)], ids=str)
def test_from_coo_takes_an_uncoalesced_tensor(place, dense_shape):
    indices, values = random_indices((50, 60), 1500), small_integers(1500, dense_shape).requires_grad_()
    tensor = torch.sparse_coo_tensor(indices, values, (50, 60, *dense_shape), check_invariants=True)
    acc = SparseAccumulator.from_coo(tensor.to(place), deterministic=True)
    assert (acc.shape, acc.dense_shape, acc.device.type, acc.deterministic) == (
        (50, 60),
        dense_shape,
        place,
        True,
    )
    assert torch.equal(acc.to_coo().cpu().to_dense(), tensor.to_dense())
    assert acc.stats == (0, 0, 0, 0)
    moved = SparseAccumulator.from_coo(tensor, device=place, dtype=torch.float64)
    assert torch.equal(moved.to_coo().cpu().to_dense(), tensor.to_dense().double())


def test_the_three_functions(place):
    indices, ones = torch.tensor([[0, 1, 0], [1, 1, 1]], device=place), torch.ones(3, device=place)
    acc = build_sparse_accumulator(indices, ones, (2, 2))
    assert accumulate_sparse_updates(acc, indices, 5 * ones, reduce="max") is acc
    accumulate_sparse_updates(acc, indices, ones)
    assert export_coo(acc).to_dense().tolist() == [[0, 7], [0, 6]]


@pytest.mark.parametrize("dense_shape", [(), (2,)], ids=["numbers", "rows"])
def test_scaling_and_clamping_leave_absent_entries_absent(place, dense_shape):
    both = Both((300,), place, dense_shape)
    for change, modelled in (
        (lambda acc: acc.clamp_(min=2), lambda x: np.maximum(x, 2)),
        (lambda acc: acc.clamp_(max=-1), lambda x: np.minimum(x, -1)),
        (lambda acc: acc.clamp_(-1e300, 1e300), lambda x: x),
        (lambda acc: acc.scale_(math.inf), lambda x: x * math.inf),
        (lambda acc: acc.scale_(0), lambda x: x * 0),
        (lambda acc: acc.clamp_(0, 1), lambda x: np.clip(x, 0, 1)),
    ):
        both.add_random(30)
        assert change(both.acc) is both.acc
        both.model.map(modelled)
        both.assert_match()


def test_prune_goes_by_magnitude_in_the_held_dtype(place):
    values = torch.tensor([[0.1, -0.1], [0, 0.11], [-0.2, 0], [math.nan, 0], [0, 0]], device=place)
    acc = build_sparse_accumulator(torch.arange(5, device=place), values, (5,))
    acc.prune(0.1)
    assert [*contents(acc)] == [(1,), (2,), (3,)]
    acc.prune(math.inf)
    assert [*contents(acc)] == [(3,)]


def test_prune_compares_integers_exactly(place):
    values = torch.tensor([-(2**63), 2**62 + 1, 2**62, -2, 1], device=place)
    acc = build_sparse_accumulator(torch.arange(5, device=place), values, (5,))
    for threshold, left in ((1.5, 4), (np.int64(2**62), 2), (2**63 - 1, 1), (math.inf, 0)):
        acc.prune(threshold)
        assert [*contents(acc).values()] == values[:left].tolist()


def test_stats_count_the_applied_batches(place):
    acc = SparseAccumulator((100,), device=place, capacity=4)
    assert acc.stats == (0, 0, 0, 0)
    acc.add(torch.tensor([1, 2, 2, 3], device=place), torch.ones(4, device=place))
    with pytest.raises(ValueError, match="out of range"):
        acc.add(torch.tensor([4, 100], device=place), torch.ones(2, device=place))
    acc.add(torch.tensor([1, 2, 4, 5], device=place), torch.ones(4, device=place))
    acc.clear()
    stats = acc.stats
    assert (stats.hit_rate, stats.overflow_count, stats.rebuild_count) == (3 / 8, 5, 1)
    assert stats.mean_update_seconds > 0
    assert (acc.nnz, acc.capacity) == (0, 10)


def test_repr_shows_the_settings():
    assert repr(SparseAccumulator(7, dense_shape=2, capacity=3)) == (
        "SparseAccumulator((7,), dense_shape=(2,), dtype=torch.float32, device='cpu', capacity=3, "
        "deterministic=False)"
    )


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((), {}, ValueError, "1 to 8 sparse dimensions; got 0"),
        ((2,) * 9, {}, ValueError, "1 to 8 sparse dimensions; got 9"),
        ((2**32, 2**31), {}, ValueError, "63-bit key"),
        ((2**62,), {"dense_shape": (2,)}, ValueError, "63-bit key"),
        ((2**63,), {}, ValueError, "Each size in shape"),
        ((3, -1), {}, ValueError, "Each size in shape"),
        ((3.0,), {}, TypeError, "Each size in shape"),
        (None, {}, TypeError, "shape must be a sequence"),
        ((3,), {"dense_shape": (-1,)}, ValueError, "dense_shape"),
        ((3,), {"dtype": torch.bool}, TypeError, "dtype must be"),
        ((3,), {"dtype": torch.complex64}, TypeError, "dtype must be"),
        ((3,), {"dtype": "float32"}, TypeError, "dtype must be"),
        ((3,), {"capacity": -1}, ValueError, "capacity"),
        ((3,), {"capacity": 2**40}, ValueError, "3,000,000,000"),
        ((3,), {"device": "meta"}, ValueError, "device"),
        ((3,), {"backend": "fast"}, ValueError, "backend"),
    ],
)
def test_the_constructor_refuses(shape, options, error, message):
    with pytest.raises(error, match=message):
        SparseAccumulator(shape, **options)


INDICES, VALUES = torch.zeros(3, 2, dtype=torch.int64), torch.ones(2, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda acc: acc.add(INDICES.tolist(), VALUES), TypeError, "indices must be a torch.Tensor"),
        (lambda acc: acc.add(INDICES.float(), VALUES), TypeError, "indices must hold integers"),
        (lambda acc: acc.add(INDICES.bool(), VALUES), TypeError, "indices must hold integers"),
        (lambda acc: acc.add(INDICES.T, VALUES), ValueError, r"\[3, U\].*Transpose"),
        (lambda acc: acc.add(INDICES[0], VALUES), ValueError, r"\[3, U\]"),
        (lambda acc: acc.add(INDICES.to("meta"), VALUES), ValueError, "indices must be on the same device"),
        (lambda acc: acc.add(INDICES, VALUES.to("meta")), ValueError, "values must be on the same device"),
        (lambda acc: acc.add(INDICES, VALUES.long()), TypeError, "torch.int32; got torch.int64"),
        (lambda acc: acc.add(INDICES, VALUES.half()), TypeError, "torch.int32; got torch.float16"),
        (lambda acc: acc.add(INDICES, VALUES.to_sparse()), TypeError, "values must be a dense tensor"),
        (lambda acc: acc.add(INDICES, VALUES[:1]), ValueError, r"values must have shape \(2,\)"),
        (lambda acc: acc.add(INDICES, VALUES[:, None]), ValueError, r"values must have shape \(2,\)"),
        (lambda acc: acc.add(INDICES, VALUES, reduce="mean"), ValueError, "reduce must be"),
        (lambda acc: acc.add(INDICES, VALUES, clamp_min=0.5), ValueError, "clamp_min must be an integer"),
        (lambda acc: acc.add(INDICES, VALUES, clamp_min=2**31), ValueError, "clamp_min must be an integer"),
        (lambda acc: acc.add(INDICES, VALUES, clamp_min=math.nan), ValueError, "clamp_min must not be NaN"),
        (lambda acc: acc.lookup(INDICES[:2]), ValueError, r"\[3, U\]"),
        (lambda acc: acc.to_csr(), ValueError, "2 sparse dimensions"),
        (lambda acc: acc.resize((4, 4)), ValueError, "must have 3 dimensions"),
        (lambda acc: acc.resize((9, 9, 3)), ValueError, "none smaller"),
        (lambda acc: acc.resize((2**21,) * 3), ValueError, "63-bit key"),
        (lambda acc: acc.reserve(-1), ValueError, "n must be"),
        (lambda acc: acc.reserve(1e3), TypeError, "n must be"),
        (lambda acc: acc.scale_(0.5), ValueError, "factor must be an integer"),
        (lambda acc: acc.scale_(math.nan), ValueError, "factor must be an integer"),
        (lambda acc: acc.scale_(torch.tensor(2)), TypeError, "factor must be a number"),
        (lambda acc: acc.clamp_(), ValueError, "needs min, max or both"),
        (lambda acc: acc.clamp_(2, 1), ValueError, "must not exceed"),
        (lambda acc: acc.prune(-1), ValueError, "threshold must not be negative"),
        (lambda acc: acc.prune(math.nan), ValueError, "threshold must not be NaN"),
        (lambda acc: acc.save(3), TypeError, "path must be"),
        (lambda acc: acc.from_coo(torch.eye(2)), TypeError, "sparse COO"),
        (lambda acc: acc.from_coo(torch.eye(2).bool().to_sparse()), TypeError, "dtype must be"),
        (lambda acc: build_sparse_accumulator(INDICES, [1, 1], (4, 4, 4)), TypeError, "values must be"),
        (lambda acc: export_coo(acc.to_coo()), TypeError, "acc must be a SparseAccumulator"),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(call, error, message):
    acc = build_sparse_accumulator(INDICES, VALUES, (4, 4, 4))
    with pytest.raises(error, match=message):
        call(acc)
    assert (contents(acc), acc.shape) == ({(0, 0, 0): 2}, (4, 4, 4))


@pytest.mark.cuda
def test_a_tensor_on_the_other_device_is_refused():
    with pytest.raises(ValueError, match="same device"):
        SparseAccumulator((4, 4, 4), dtype=torch.int32, device="cuda").add(INDICES, VALUES.cuda())
    with pytest.raises(ValueError, match="same device"):
        SparseAccumulator((4, 4, 4), dtype=torch.int32).add(INDICES, VALUES.cuda())
