import pytest
import torch

from unmat import distributed, lattice, sketch
from unmat.distributed import _sketch


def _search(here, metric, how):
    rows, queries = torch.randn(60, 100, device=here.device), torch.randn(2, 3, 100, device=here.device)
    w = lattice.quantize(rows, bits=3)
    shard = w[here.cut(60, how)]
    for k, some in ((0, queries), (4, queries), (25, queries[0, 0]), (60, queries), (4, queries[:0])):
        found = distributed.search(some, shard, k, metric=metric, group=here.group)
        torch.testing.assert_close(found, lattice.search(some, w, k, metric=metric))
    here.assert_same_everywhere(distributed.search(0 * queries, shard, 9, group=here.group)[1])
    with pytest.raises(ValueError, match="the 60 rows of all shards"):
        distributed.search(queries, shard, 61, group=here.group)
    with pytest.raises(TypeError, match="w_shard must be a LatticeMatrix"):
        distributed.search(queries, rows if here.is_last else shard, 1, group=here.group)
    if here.size > 1:
        with pytest.raises(ValueError, match="queries must be the same on every rank"):
            distributed.search(queries + here.rank, shard, 1, group=here.group)


@pytest.mark.parametrize("how", ["uneven", "empty"])
@pytest.mark.parametrize("metric", ["dot", "sqeuclidean", "cosine"])
def test_search_finds_what_one_process_finds(on_ranks, metric, how):
    on_ranks(_search, metric, how)


def _search_indexes(here, metric, how):
    rows, queries = torch.randn(60, 100, device=here.device), torch.randn(2, 3, 100, device=here.device)
    ids, own = torch.randperm(60, device=here.device), here.cut(60, how)
    whole, shard, unnamed = (lattice.LatticeIndex(100, metric=metric, device=here.device) for _ in range(3))
    whole.add(rows[ids], ids), shard.add(rows[ids[own]], ids[own]), unnamed.add(rows)
    for k, allowed in ((0, None), (20, None), (70, None), (9, ids[:5])):
        found = distributed.search(queries, shard, k, allowed=allowed, rerank=rows, group=here.group)
        torch.testing.assert_close(found, whole.search(queries, k, allowed=allowed, rerank=rows))
    assert distributed.search(rows, shard, 2, group=here.group)[1][:, 0].tolist() == list(range(60))
    with pytest.raises(ValueError, match="by its own metric"):
        distributed.search(queries, shard, 1, metric="l2", group=here.group)
    with pytest.raises(ValueError, match="need w_shard to be a LatticeIndex"):
        distributed.search(queries, lattice.quantize(rows), 1, allowed=ids, group=here.group)
    if here.size > 1:
        with pytest.raises(ValueError, match="Several ranks hold the id 0"):
            distributed.search(queries, unnamed, 1, group=here.group)
        with pytest.raises(ValueError, match="must be the same on every rank"):
            distributed.search(
                queries, lattice.quantize(rows) if here.is_last else shard, 1, group=here.group
            )


@pytest.mark.parametrize(
    ("metric", "how"), [("dot", "uneven"), ("sqeuclidean", "empty"), ("cosine", "uneven")]
)
def test_a_sharded_index_finds_what_one_index_finds(on_ranks, metric, how):
    on_ranks(_search_indexes, metric, how)


def _sketch_and_gradient(here, kind, how):
    module, own = kind(1001, 40, seed=3, dtype=torch.float64, device=here.device), here.cut(1001, how)
    x, upstream = (torch.randn(2, 3, n, dtype=torch.float64, device=here.device) for n in (1001, 40))
    shard = x[..., own].requires_grad_()
    y = distributed.sketch(module, shard, group=here.group)
    torch.testing.assert_close(y, x @ module.matrix().T)
    torch.testing.assert_close(
        torch.autograd.grad(y, shard, upstream)[0], (upstream @ module.matrix())[..., own]
    )
    with pytest.raises(ValueError, match="must add up to input_dim, 1001"):
        distributed.sketch(module, shard[..., int(here.is_last) :], group=here.group)
    if here.size > 1:
        with pytest.raises(ValueError, match=r"module must be the same.*seed=0.*seed=1"):
            distributed.sketch(kind(1001, 40, seed=here.rank, device=here.device), shard, group=here.group)


@pytest.mark.parametrize("how", ["uneven", "empty"])
@pytest.mark.parametrize("kind", ["GaussianSketch", "RademacherSketch", "SRHTSketch", "SparseSignSketch"])
def test_the_sketch_is_that_of_the_whole_vector(on_ranks, kind, how):
    on_ranks(_sketch_and_gradient, getattr(sketch, kind), how)


def _cancelling_halves(here):
    module = sketch.RademacherSketch(600, 1, device=here.device)
    x = (module.matrix()[0] * 1000 * (1 - 2 * (torch.arange(600, device=here.device) > 300))).half()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_sketch, "_WIDENED_VALUES", 64)
        patch.setattr(_sketch, "_RUN", 32)
        found = distributed.sketch(module, x[here.cut(600)], group=here.group)
    assert (found.dtype, found.tolist()) == (torch.float16, [2000])


def test_a_ranks_part_may_pass_the_range_of_float16(on_ranks):
    on_ranks(_cancelling_halves)


def _gradient_penalty(here):
    module, own = sketch.GaussianSketch(50, 7, device=here.device), here.cut(50)
    x = torch.randn(50, dtype=torch.float64).to(here.device)
    found = []
    for part, project in (
        (x[own], lambda part: distributed.sketch(module, part, group=here.group)),
        (x, module),
    ):
        part = part.clone().requires_grad_()
        (gradient,) = torch.autograd.grad(project(part).sin().sum(), part, create_graph=True)
        found += torch.autograd.grad(gradient.square().sum(), part)
    torch.testing.assert_close(found[0], found[1][own])


def test_a_second_derivative_is_that_of_the_sum_of_the_ranks_penalties(on_ranks):
    on_ranks(_gradient_penalty)
