"""``ShardedAccumulator`` and ``all_reduce`` against one accumulator, and against dense sums."""

import copy
from unittest import mock

import pytest
import torch

from unmat.distributed import ShardedAccumulator, all_reduce
from unmat.distributed._ranks import Ranks
from unmat.sparse import SparseAccumulator

from .conftest import GROUPS

SHAPE = (30, 40)
KINDS = [(torch.float32, ()), (torch.bfloat16, (3,)), (torch.int64, (2, 2)), (torch.float64, (0,))]


def batch(here, count, dtype=torch.float32, dense_shape=(), shape=SHAPE):
    indices = torch.stack([torch.randint(size, (count,)) for size in shape])
    return indices.to(here.device), (100 * torch.randn(count, *dense_shape)).to(here.device, dtype)


def assert_equal(found, expected):
    assert found.is_coalesced()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def _methods(here, dtype, dense_shape, how):
    options = {
        "dense_shape": dense_shape,
        "dtype": dtype,
        "device": here.device,
        "deterministic": True,
        "capacity": 4,
    }
    one, ours = SparseAccumulator(SHAPE, **options), ShardedAccumulator(SHAPE, group=here.group, **options)

    def add(count, **settings):
        (indices, values), own = batch(here, count, dtype, dense_shape, one.shape), here.cut(count, how)
        one.add(indices, values, **settings)
        ours.add(indices[:, own].int() if here.is_last else indices[:, own], values[own], **settings)

    for step in (
        lambda: add(0),
        lambda: add(2000),
        lambda: add(300, reduce="max"),
        lambda: add(500, clamp_min=-20),
        lambda: [table.resize((2**31, 2**29)) for table in (one, ours)],
        lambda: add(100),
        lambda: [table.scale_(3).clamp_(-400, 500).reserve(1000) for table in (one, ours)],
        lambda: [table.prune(150) for table in (one, ours)],
    ):
        step()
        assert_equal(ours.to_coo(), one.to_coo())
        wanted = torch.cat((one.to_coo().indices(), batch(here, 50)[0]), 1)
        wanted = wanted[:, here.cut(wanted.shape[1], how)].flip(1)
        assert torch.equal(ours.lookup(wanted), one.lookup(wanted))
        assert (ours.nnz, ours.stats[:2], ours.shape) == (one.nnz, one.stats[:2], one.shape)
    ours.clear()
    assert ours.nnz == 0


@pytest.mark.parametrize("how", ["uneven", "empty"])
@pytest.mark.parametrize(("dtype", "dense_shape"), KINDS, ids=str)
def test_the_methods_give_the_bits_of_one_accumulator(on_ranks, dtype, dense_shape, how):
    on_ranks(_methods, dtype, dense_shape, how)


def _spread(here):
    count = 6000
    for step in (1, 3, 2**20):
        indices, own = step * torch.arange(count, device=here.device), here.cut(count)
        table = ShardedAccumulator(2**40, device=here.device, group=here.group)
        table.add(indices[own], torch.ones(count, device=here.device)[own])
        assert abs(table.to_coo(gather=False)._nnz() * here.size / count - 1) < 0.1
        assert table.capacity <= 2 * count / here.size


def test_regular_keys_are_spread_evenly(on_ranks):
    on_ranks(_spread)


def _files(here, path):
    (indices, values), own = batch(here, 900, torch.float16, (2,)), here.cut(900, "empty")
    expected = SparseAccumulator.from_coo(
        torch.sparse_coo_tensor(indices, values, (*SHAPE, 2)), deterministic=True
    )
    part = torch.sparse_coo_tensor(indices[:, own], values[own], (*SHAPE, 2))
    ours = ShardedAccumulator.from_coo(part, deterministic=True, group=here.group)
    assert ours.stats == (0, 0, 0, 0)
    ours.save(path)
    assert_equal(SparseAccumulator.load(path, here.device).to_coo(), expected.to_coo())
    loaded = ShardedAccumulator.load(path, here.device, group=here.group)
    assert_equal(loaded.to_coo(gather=False), ours.to_coo(gather=False))
    assert torch.equal(loaded.to_csr().to_dense(), expected.to_coo().to_dense())
    with pytest.raises(FileNotFoundError, match="no folder"):
        ours.save(path / "missing" / "file")
    with pytest.raises(FileNotFoundError, match="missing"):
        ShardedAccumulator.load(
            path.with_name("missing") if here.is_last else path, here.device, group=here.group
        )
    with pytest.raises(TypeError, match="Use save"):
        copy.deepcopy(ours)


def test_its_file_is_an_ordinary_accumulators(on_ranks, tmp_path):
    on_ranks(_files, tmp_path / "table.safetensors")


def _refusals(here):
    table, (indices, values) = (
        ShardedAccumulator(SHAPE, device=here.device, capacity=4, group=here.group),
        batch(here, 40),
    )
    table.add(indices, values)
    before, outside, large = table.to_coo(), indices + 30 * here.is_last, batch(here, 3000)
    calls = [
        (lambda: table.add(outside, values), ValueError, "out of range.*No part"),
        (lambda: table.add(outside, values, check=False), ValueError, "out of range"),
        (
            lambda: table.add(indices, values.double() if here.is_last else values),
            TypeError,
            "values must have",
        ),
        (lambda: table.lookup(outside), ValueError, "out of range"),
        (lambda: table.resize((1, 1)), ValueError, "none smaller"),
        (lambda: table.reserve(-here.is_last), ValueError, "n must be"),
        (lambda: all_reduce(table, here.group), TypeError, "must be a SparseAccumulator"),
    ]
    for differing in (
        lambda: table.add(indices, values, reduce="max" if here.is_last else "sum"),
        lambda: table.scale_(2 + here.rank),
        lambda: table.resize((50, 50 + here.rank)),
        lambda: table.clear() if here.is_last else table.nnz,
        lambda: ShardedAccumulator(5 + here.rank, device=here.device, group=here.group),
        lambda: all_reduce(SparseAccumulator(5 + here.rank, device=here.device), here.group),
    ):
        calls += [(differing, ValueError, "must be the same on every rank")] * (here.size > 1)
    for call, error, message in calls:
        with pytest.raises(error, match=message):
            call()
    with out_of_memory_on_the_last(here, table._part), pytest.raises(RuntimeError, match="no memory"):
        table.add(*large)
    assert_equal(table.to_coo(), before)
    assert not table.lookup(indices + 40, check=False).any()


def out_of_memory_on_the_last(here, accumulator):
    failure = torch.OutOfMemoryError("no memory") if here.is_last else None
    return mock.patch.object(
        accumulator._store, "rebuild", wraps=accumulator._store.rebuild, side_effect=failure
    )


def test_a_refusal_on_one_rank_is_raised_on_all_and_changes_nothing(on_ranks):
    on_ranks(_refusals)


def _interrupted_resize(here):
    table = ShardedAccumulator(SHAPE, device=here.device, group=here.group)
    table.add(*batch(here, 40))
    before = table.to_coo()
    with out_of_memory_on_the_last(here, table._part), pytest.raises(RuntimeError, match="no memory"):
        table.resize((2**40, 40))
    if here.size > 1:
        with pytest.raises(ValueError, match="shape must be the same"):
            table.to_coo()
    table.resize((2**40, 50))
    after = table.to_coo()
    torch.testing.assert_close((after.indices(), after.values()), (before.indices(), before.values()))


def test_a_resize_that_fails_on_one_rank_loses_nothing_and_can_be_repeated(on_ranks):
    on_ranks(_interrupted_resize)


def _all_reduce(here, dtype, dense_shape, how, backend):
    (indices, values), own = batch(here, 1500, dtype, dense_shape), here.cut(1500, how)
    # Each rank comes to the shape by its own way, and so has its own keys.
    table = SparseAccumulator(
        (1, 1) if here.is_last else SHAPE,
        dense_shape=dense_shape,
        dtype=dtype,
        device=here.device,
        backend=backend,
    )
    table.resize(SHAPE)
    table.add(indices[:, own], values[own])
    before = table.to_coo()
    with out_of_memory_on_the_last(here, table), pytest.raises(RuntimeError, match="no memory"):
        all_reduce(table, here.group)
    assert_equal(table.to_coo(), before)

    all_reduce(table, here.group)
    expected = torch.zeros(*SHAPE, *dense_shape, dtype=torch.float64, device=here.device)
    expected.index_put_(tuple(indices), values.double(), accumulate=True)
    found = table.to_coo()
    assert torch.equal(found.indices(), indices.unique(dim=1))
    torch.testing.assert_close(
        found.values(),
        expected[*found.indices()].to(dtype),
        rtol=2**-7 * (dtype == torch.bfloat16),
        atol=1e-3,
    )
    here.assert_same_everywhere(found.values().double())
    table.add(indices[:, :1], values[:1])
    assert table.nnz == found._nnz()


@pytest.mark.parametrize(("how", "backend"), [("uneven", None), ("empty", None), ("empty", "reference")])
@pytest.mark.parametrize(("dtype", "dense_shape"), KINDS, ids=str)
def test_all_reduce_leaves_the_sum_on_every_rank_or_changes_none(on_ranks, dtype, dense_shape, how, backend):
    on_ranks(_all_reduce, dtype, dense_shape, how, backend)


def _nothing_to_reduce(here):
    for shape in ((5,), (0, 3)):
        all_reduce(table := SparseAccumulator(shape, device=here.device), here.group)
        assert table.nnz == 0


def test_empty_accumulators_reduce_to_nothing(on_ranks):
    on_ranks(_nothing_to_reduce)


def _first_messages(here, path):
    """Only a group of GPUs has several devices of one type, so the ranks are told that the CPU has."""
    table = ShardedAccumulator(SHAPE, group=here.group)
    table.save(path)
    named, gathered, devices = torch.device("cpu", 1), Ranks.gathered, []
    with (
        mock.patch("unmat.distributed._accumulator.checked_device", torch.device),
        mock.patch.object(Ranks, "gathered", lambda *call: devices.append(call[0].device) or gathered(*call)),
    ):
        ShardedAccumulator(SHAPE, device=named, group=here.group)
        ShardedAccumulator.from_coo(torch.eye(3).to_sparse(), device=named, group=here.group)
        ShardedAccumulator.load(path, named, group=here.group)
    assert set(devices) == {named}
    with pytest.raises(RuntimeError, match="nonsense"):
        ShardedAccumulator(SHAPE, device="nonsense" if here.is_last else None, group=here.group)


@pytest.mark.parametrize("on_ranks", GROUPS[:1], indirect=True)
def test_the_first_message_goes_by_the_tables_device(on_ranks, tmp_path):
    on_ranks(_first_messages, tmp_path / "saved")
