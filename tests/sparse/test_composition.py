"""The accumulator beside the rest of PyTorch: compilation, graphs, streams, threads and global modes."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from unmat._runtime import source
from unmat.sparse import SparseAccumulator, _header
from unmat.sparse._store import SCALE, SUM, Counters

from .oracle import Both, contents, random_indices, small_integers

LAYOUTS = pytest.mark.parametrize("dense_shape", [(), (3,)], ids=["numbers", "rows"])


def test_python_mirrors_the_header():
    body = re.search(r"struct Header {(.*?)\n};", source.expanded("sparse/_cuda/table.cuh"), re.DOTALL)[1]
    offsets, words = {}, 0
    for name, length in re.findall(r"^  [iu]64 (\w+)(?:\[(\w+)\])?;", body, re.MULTILINE):
        offsets[name] = words
        words += int(length.replace("MAX_DIMENSIONS", "8") or 1)
    assert words == _header.WORDS
    assert [name for name, at in offsets.items() if at in range(words)[_header.COUNTERS]] == [
        *Counters._fields
    ]
    for name in ("home", "slots", "rows", "buckets", "capacity", *Counters._fields, "sizes", "strides"):
        assert getattr(_header, name.upper()) == offsets[name]


@LAYOUTS
def test_operators_pass_opcheck(device, dense_shape):
    both = Both((6, 6), device, dense_shape)
    both.add_random(10)
    store, ops = both.acc._store, torch.ops.unmat
    table, indices = (store.header, store.slots, store.rows), random_indices((6, 6), 20).to(device)
    values = small_integers(20, dense_shape).to(device)
    torch.library.opcheck(ops._sparse_add, (*table, indices, values, SUM, 0.5, False))
    torch.library.opcheck(ops._sparse_lookup, (*table, indices))
    torch.library.opcheck(ops._sparse_rewrite, (*table, SCALE, 2.0, 0))
    both.assert_match()  # It ran on copies, which must not lead back to the table.


def _step(acc, indices, values):
    before = acc.lookup(indices, check=False)
    acc.scale_(2).add(indices, values, clamp_min=-4, check=False)
    acc.clamp_(max=50)
    return before, acc.lookup(indices, check=False)


def _model_step(model, indices, values):
    before = model.values_at(indices.T.tolist())
    model.map(lambda x: x * 2)
    model.add(indices, values, clamp_min=-4)
    model.map(lambda x: x.clip(max=50))
    return before, model.values_at(indices.T.tolist())


@LAYOUTS
@pytest.mark.parametrize(
    ("device", "backend"),
    [
        ("cpu", "aot_eager"),
        *(pytest.param("cuda", name, marks=pytest.mark.cuda) for name in ("aot_eager", "inductor")),
    ],
)
def test_unchecked_calls_compile_into_one_graph_that_outlives_rebuilds(device, backend, dense_shape):
    torch.compiler.reset()
    compiled, both = (
        torch.compile(_step, fullgraph=True, backend=backend),
        Both((20, 20), device, dense_shape, capacity=0),
    )
    for length in range(10, 22):  # more than the limit on recompiling
        both.acc.reserve(both.acc.capacity + length)
        both.acc.resize(shape := (20, length * 1000))
        both.model.shape = shape
        indices, values = random_indices((20, 5), length), small_integers(length, dense_shape)
        got = compiled(both.acc, indices.to(device), values.to(device))
        torch.testing.assert_close(got, _model_step(both.model, indices, values), check_device=False)
        both.assert_match()


def test_checked_calls_work_in_a_compiled_function(device):
    def count(acc, indices):
        acc.add(indices * 2, torch.ones(len(indices), device=device))
        return acc.lookup(indices * 2) + acc.nnz

    torch.compiler.reset()
    compiled, acc = (
        torch.compile(count, backend="aot_eager"),
        SparseAccumulator((9,), device=device, capacity=1),
    )
    assert compiled(acc, torch.tensor([1, 2, 2], device=device)).tolist() == [3, 4, 4]
    with pytest.raises(ValueError, match="out of range"):
        compiled(acc, torch.tensor([1, 2, 5], device=device))
    assert contents(acc) == {(2,): 1, (4,): 2}


@pytest.mark.cuda
@LAYOUTS
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("length", [50, 5000])
def test_a_captured_graph_follows_the_table_as_it_changes(length, deterministic, dense_shape):
    both = Both((99, 99), "cuda", dense_shape, capacity=length, deterministic=deterministic)
    indices, values = random_indices((99, 99), length).cuda(), small_integers(length, dense_shape).cuda()
    graph, clearing = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = _step(both.acc, indices, values)
    with torch.cuda.graph(clearing):
        both.acc.clear()
    for shape in ((99, 99), (200, 99), (200, 2**45), (200, 2**45)):
        both.acc.resize(shape)
        both.model.shape = shape
        both.acc.reserve(length)
        litter = [torch.full((size,), -1, device="cuda") for size in (1 << 8, 1 << 12, 1 << 14) * 8]
        indices.copy_(random_indices(shape, length))
        graph.replay()
        torch.testing.assert_close(got, _model_step(both.model, indices, values), check_device=False)
        both.assert_match()
        assert all((tensor == -1).all() for tensor in litter)
    clearing.replay()
    indices[0, -1] = 200
    graph.replay()
    with pytest.raises(ValueError, match="200 in dimension 0"):
        both.acc.to_coo()
    assert both.acc.nnz == 0


@pytest.mark.cuda
@pytest.mark.parametrize("deterministic", [False, True])
def test_unchecked_calls_and_most_resizes_make_no_sync(deterministic):
    acc = SparseAccumulator((99, 99), device="cuda", capacity=10_000, deterministic=deterministic)
    batch = random_indices((99, 99), 5000).cuda(), small_integers(5000).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        acc.clear()
        acc.resize((200, 200))
        _step(acc, *batch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert acc.nnz == batch[0].unique(dim=1).shape[1]


@pytest.mark.cuda
def test_a_call_that_cannot_be_captured_says_so():
    acc, index = SparseAccumulator((9,), dtype=torch.int64, device="cuda"), torch.arange(3, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in (lambda: acc.add(index, index), lambda: acc.nnz, lambda: acc.resize((10,))):
            with pytest.raises(RuntimeError, match="cannot be captured"):
                call()
        acc.add(index, index, check=False)
    graph.replay()
    assert contents(acc) == {(0,): 0, (1,): 1, (2,): 2}


@pytest.mark.cuda
def test_calls_on_different_streams_keep_their_order():
    acc = SparseAccumulator((10**5,), dtype=torch.int64, device="cuda", capacity=10**5)
    index = torch.arange(10**5, device="cuda")
    torch.cuda.synchronize()
    for turn in range(6):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(2_000_000 * (6 - turn))
            acc.scale_(3).add(index, index, check=False)
    assert torch.equal(acc.lookup(index), index * (3**6 - 1) // 2)


@pytest.mark.cuda
def test_a_gpu_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    both = Both((99, 99), "cuda:1", capacity=1)
    both.add_random(5000)
    both.assert_match()


def test_threads_can_share_an_accumulator_while_it_grows(device):
    acc = SparseAccumulator((20_000,), dtype=torch.int64, device=device, capacity=1)
    batches = torch.randint(20_000, (64, 1500), device=device)
    with ThreadPoolExecutor(4) as pool:
        [*pool.map(lambda batch: acc.add(batch, torch.ones_like(batch)), batches)]
    assert torch.equal(acc.to_coo().to_dense(), batches.flatten().bincount(minlength=20_000))


@LAYOUTS
def test_inference_mode_autocast_and_the_default_device_do_not_matter(device, dense_shape):
    with torch.inference_mode(), torch.autocast(device.type):
        both = Both((99, 99), device, dense_shape, capacity=1)
        both.add_random(100)
    both.acc.resize((100, 99))
    both.model.shape = (100, 99)
    both.acc.scale_(1)
    batch = random_indices((99, 99), 500), small_integers(500, dense_shape)
    with torch.device("meta"):
        both.add(*batch)
        both.acc.resize((100, 99))
        exported = both.acc.to_coo()
    assert exported.device.type == device.type
    both.assert_match()
    with device:
        assert SparseAccumulator((3,)).device.type == device.type


def _count(words):
    acc = SparseAccumulator((50,), dtype=torch.int64, capacity=1)
    acc.add(torch.tensor(words), torch.ones(len(words), dtype=torch.int64))
    return acc.to_coo().to_dense()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_it_works_in_a_forked_data_loader():
    words = torch.randint(50, (200,))
    expected = _count(words.tolist())
    loader = torch.utils.data.DataLoader(
        words.tolist(), 100, num_workers=1, collate_fn=_count, multiprocessing_context="fork", timeout=60
    )
    assert torch.equal(sum(loader), expected)
    assert torch.equal(expected, words.bincount(minlength=50))
