"""Sizes that fill a GPU with racing threads, against dense scatters."""

import pytest
import torch

from unmat.sparse import SparseAccumulator

SPREAD = 1_000_003


def _cells(kind, length, cells, device):
    uniform = torch.rand(length, device=device, dtype=torch.float64)
    share = {
        "uniform": uniform,
        "sorted": uniform.sort().values,
        "few": uniform * 20 / cells,
        "one": uniform * 0,
    }
    return (cells**uniform - 1 if kind == "zipf" else share[kind] * cells).long()


@pytest.mark.parametrize("dense_shape", [(), (5,)], ids=["numbers", "rows"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("reduce", ["sum", "min", "max"])
def test_long_batches_of_every_distribution(device, reduce, dtype, dense_shape):
    length = 10**6 if device.type == "cuda" else 20_000
    acc = SparseAccumulator((2 * length * SPREAD,), dense_shape=dense_shape, dtype=dtype, device=device)
    expected = torch.zeros(2 * length, *dense_shape, dtype=dtype, device=device)
    seen = torch.zeros(2 * length, dtype=torch.bool, device=device)
    for kind in ("one", "few", "zipf", "uniform", "zipf", "sorted", "uniform"):
        cells = _cells(kind, length, 2 * length, device)
        values = torch.randint(-99, 100, (length, *dense_shape), device=device).to(dtype)
        acc.add(cells * SPREAD, values, reduce=reduce)
        where = cells.view(-1, *[1] * len(dense_shape)).expand_as(values)
        if reduce == "sum":
            expected.scatter_add_(0, where, values)
        else:
            fresh = expected.scatter_reduce(0, where, values, f"a{reduce}", include_self=False)
            expected.scatter_reduce_(0, where, values, f"a{reduce}")
            expected[~seen] = fresh[~seen]
        seen[cells] = True
    coo = acc.to_coo()
    assert torch.equal(coo.indices()[0], seen.nonzero()[:, 0] * SPREAD)
    assert torch.equal(coo.values(), expected[seen])
    assert torch.equal(acc.lookup(torch.arange(2 * length, device=device) * SPREAD), expected)


@pytest.mark.cuda
@pytest.mark.parametrize("dense_shape", [(), (40,)], ids=["numbers", "rows"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_deterministic_sums_have_the_cpus_bits(dtype, dense_shape):
    options = {"dense_shape": dense_shape, "dtype": dtype, "deterministic": True}
    on_cpu, on_gpu = (SparseAccumulator((10**5,), device=device, **options) for device in ("cpu", "cuda"))
    for kind in ("zipf", "uniform", "few", "one", "sorted"):
        cells, values = _cells(kind, 200_001, 10**5, "cpu"), torch.randn(200_001, *dense_shape, dtype=dtype)
        on_cpu.add(cells, values, clamp_min=-3)
        on_gpu.add(cells.cuda(), values.cuda(), clamp_min=-3)
    assert torch.equal(on_gpu.to_coo().values().cpu(), on_cpu.to_coo().values())


@pytest.mark.cuda
def test_rejections_of_long_batches_leave_no_trace():
    keys = torch.randperm(4 * 10**6, device="cuda")
    acc = SparseAccumulator((len(keys),), dtype=torch.int64, device="cuda", capacity=10**6)
    acc.add(keys[:900_000], keys[:900_000])
    slots = acc._store.slots.clone()
    for batch in (keys, keys[:1_000_001], torch.cat([keys[: 10**6], keys[:1] - len(keys)])):
        for reduce in ("sum", "min"):
            acc.add(batch, batch, reduce=reduce, check=False)
            with pytest.raises(ValueError, match="rejected"):
                acc.to_coo()
            assert torch.equal(acc._store.slots, slots)
    acc.add(keys[: 10**6], keys[: 10**6], check=False)
    assert acc.nnz == 10**6


@pytest.mark.cuda
def test_a_batch_of_more_than_2_to_the_31_updates(require_memory):
    require_memory(30)
    length = 2**31 + 77
    indices = torch.zeros(length, dtype=torch.int32, device="cuda")
    indices[-5:] = 2
    acc = SparseAccumulator((3,), dtype=torch.int64, device="cuda")
    acc.add(indices, torch.ones((), dtype=torch.int64, device="cuda").expand(length))
    assert acc.to_coo().to_dense().tolist() == [length - 5, 0, 5]


@pytest.mark.cuda
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_table_of_more_than_2_to_the_31_slots(deterministic, require_memory):
    require_memory(36)
    acc = SparseAccumulator((2**40,), device="cuda", capacity=1_700_000_000, deterministic=deterministic)
    keys, values = torch.arange(10**6, device="cuda") * SPREAD, torch.rand(10**6, device="cuda")
    acc.add(keys.repeat(2), values.repeat(2), clamp_min=1)
    assert torch.equal(acc.lookup(keys), (2 * values).clamp(min=1))
    assert torch.equal(acc.scale_(2).to_coo().values(), (4 * values).clamp(min=2))


@pytest.mark.cuda
def test_rows_of_more_than_2_to_the_31_numbers(require_memory):
    require_memory(30)
    count, width = 2**18 + 9, 2**13
    acc = SparseAccumulator((count,), dense_shape=(width,), dtype=torch.int32, device="cuda", capacity=count)
    keys = torch.arange(count, device="cuda")
    acc.add(keys, keys.int()[:, None].expand(count, width))
    found = acc.scale_(2).lookup(keys)
    assert torch.equal(found.amin(1), 2 * keys.int())
    assert torch.equal(found.amax(1), 2 * keys.int())


@pytest.mark.cuda
def test_the_contents_stand_when_the_gpu_is_really_full():
    torch.cuda.empty_cache()
    keys = torch.arange(8 * 10**6, device="cuda")
    acc = SparseAccumulator((len(keys),), dtype=torch.int64, device="cuda")
    acc.add(keys[: 10**6], keys[: 10**6])
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + (150 << 20)  # for the batch's notes, but not for its table
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            acc.add(keys, keys)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.equal(acc.to_coo().values(), keys[: 10**6])
