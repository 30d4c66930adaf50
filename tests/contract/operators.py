"""One small call of every public operator.

A case's ``prepare(device, backend)`` builds any state and returns the call. Its inputs are random tensors of
``shapes``, in which ``B`` marks the dimension that may be empty.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from unmat import assignment, attention, lattice, nn, sketch, sparse, transport

B = -1
FIXED = {"epsilon": 2.0, "max_iterations": 30, "tolerance": None, "check": False}


class Case(NamedTuple):
    names: tuple[str, ...]  # the public names that it covers
    prepare: Callable
    shapes: tuple[tuple[int, ...], ...]
    is_hot: bool  # It never waits, and so can be captured and compiled whole.
    follows_autocast: bool

    def inputs(self, device, batch=3, seed=1):
        generator = torch.Generator().manual_seed(seed)
        shapes = [[batch if size == B else size for size in shape] for shape in self.shapes]
        return [torch.randn(shape, generator=generator).to(device) for shape in shapes]

    def call(self, device, backend=None):
        torch.manual_seed(0)
        return self.prepare(device, backend)


CASES = {}


def case(names, *shapes, is_hot=True, follows_autocast=False, stateless=False):
    def register(function):
        def bound(device, backend):
            return lambda *inputs: function(*inputs, backend=backend)

        prepare = bound if stateless else function
        CASES[function.__name__] = Case(tuple(names.split()), prepare, shapes, is_hot, follows_autocast)
        return function

    return register


def _matched(result):
    return result.columns, result.rows, result.total, result.status


@case("assignment.solve", (B, 9, 12), stateless=True)
def solve(cost, backend):
    return _matched(assignment.solve(cost, check=False, backend=backend))


@case("assignment.solve_implicit", (B, 9, 5), (B, 12, 5), stateless=True)
def solve_implicit(q, k, backend):
    return _matched(assignment.solve_implicit(q, k, check=False, backend=backend))


@case("assignment.linear_sum_assignment", (B, 7), is_hot=False, stateless=True)
def linear_sum_assignment(cost, backend):
    return assignment.linear_sum_assignment(cost, backend=backend)


@case("assignment.permutation", (B, 6, 6), stateless=True)
def permutation(cost, backend):
    return assignment.permutation(cost, check=False, backend=backend)


@case("assignment.min_weight_full_bipartite_matching", (B, 7), is_hot=False, stateless=True)
def full_bipartite_matching(cost, backend):
    graph = cost.to_dense() if cost.is_sparse else cost.to_sparse()  # Here a dense one is the wrong kind.
    return assignment.min_weight_full_bipartite_matching(graph, backend=backend)


@case("assignment.allocate", (B, 9, 4), stateless=True)
def allocate(cost, backend):
    result = assignment.allocate(cost, capacity=5, per_row=2, check=False, backend=backend)
    return result.columns, result.total, result.status


@case("assignment.allocate_implicit", (B, 9, 5), (4, 5), stateless=True)
def allocate_implicit(q, k, backend):
    result = assignment.allocate_implicit(q, k, capacity=3, check=False, backend=backend)
    return result.columns, result.total, result.status


@case("transport.emd", (B, 9, 12), (12, 2), stateless=True)
def emd(cost, v, backend):
    result = transport.emd(cost, b=v[:, 0].softmax(0).detach(), check=False, backend=backend)
    return result.cost, result.plan(), result.apply(v), result.sample(seed=1), result.status


@case("transport.emd_implicit", (B, 9, 5), (12, 5), stateless=True)
def emd_implicit(q, k, backend):
    result = transport.emd_implicit(q, k, check=False, backend=backend)
    return result.cost, result.apply(k, normalize=True), result.status


def _transported(result, v):
    return result.objective, result.cost, result.plan(), result.apply(v), result.sample(seed=1)


@case("transport.sinkhorn", (B, 9, 12), (12, 2), stateless=True)
def sinkhorn(cost, v, backend):
    return _transported(transport.sinkhorn(cost, backend=backend, **FIXED), v)


@case("transport.dual_ascent", (B, 9, 12), (12, 2), stateless=True)
def dual_ascent(cost, v, backend):
    return _transported(transport.dual_ascent(cost, backend=backend, **FIXED), v)


@case("transport.sinkhorn_implicit", (B, 9, 5), (12, 5), stateless=True)
def sinkhorn_implicit(q, k, backend):
    return _transported(transport.sinkhorn_implicit(q, k, backend=backend, **FIXED), k)


@case("transport.dual_ascent_implicit", (B, 9, 5), (12, 5), stateless=True)
def dual_ascent_implicit(q, k, backend):
    return _transported(transport.dual_ascent_implicit(q, k, metric="cosine", backend=backend, **FIXED), k)


@case("transport.sinkhorn_divergence", (B, 9, 5), (12, 5), stateless=True)
def sinkhorn_divergence(x, y, backend):
    return transport.sinkhorn_divergence(x, y, backend=backend, **FIXED)


@case("transport.gromov_wasserstein", (B, 9, 2), (12, 3), is_hot=False, stateless=True)
def gromov_wasserstein(x, y, backend):
    result = transport.gromov_wasserstein(x / 3, y / 3, max_steps=8, backend=backend, **FIXED)
    return result.objective, result.cost.detach(), result.plan().detach()


@case("transport.barycenter", (B, 3, 9), (9, 9), stateless=True)
def barycenter(logits, cost, backend):
    histograms = logits.softmax(-1) if logits.is_floating_point() and not logits.is_sparse else logits
    return transport.barycenter(cost, histograms, backend=backend, **FIXED)


@case("transport.route", (B, 20, 4), stateless=True)
def route(logits, backend):
    return tuple(transport.route(logits, top_k=2, backend=backend))


@case("attention.PQIndex", (B, 2, 40, 16), (B, 4, 16), is_hot=False, stateless=True)
def build_index(keys, query, backend):
    return attention.PQIndex.build(keys, subvectors=4, bits=2, backend=backend).scores(query)


@case("attention.sparse_attention", (3, 4, 16), (3, 2, 40, 16), (3, 2, 40, 16))
def select_and_attend(device, backend):
    index = attention.PQIndex.build(
        torch.randn(3, 2, 40, 16).to(device), subvectors=4, bits=2, backend=backend
    )

    def call(query, keys, values):
        selection = index.select(query, top_k=7, sink=2, window=3, rerank_keys=keys)
        return *selection, attention.sparse_attention(query, keys, values, selection, backend=backend)

    return call


@case(
    "attention.indexer_first attention.indexer_next",
    (B, 4, 1, 16),
    (B, 2, 40, 16),
    is_hot=False,
    stateless=True,
)
def indexer(query, key, backend):
    options = torch.float32, 2, 3, 7, 4, 2, 3, 2, "euclidean"
    state = attention.indexer_first(query, key, *options, backend=backend)[3:]
    return attention.indexer_next(query, key, *options, *state, backend=backend)[:3]


def _sketch_case(name):
    def prepare(device, backend):
        module = getattr(sketch, name)(100, 24, device=device, backend=backend)
        return lambda x, y: (module(x), module(x[:, 7:60], offset=7), module.transpose(y))

    prepare.__name__ = name
    case(f"sketch.{name}", (B, 100), (B, 24))(prepare)


for _name in ("GaussianSketch", "RademacherSketch", "SRHTSketch", "SparseSignSketch"):
    _sketch_case(_name)


@case("sketch.hadamard", (B, 2, 64), stateless=True)
def hadamard(x, backend):
    return sketch.hadamard(x, backend=backend)


@case("sketch.randomized_svd", (B, 20, 12), is_hot=False, stateless=True)
def randomized_svd(a, backend):
    u, s, vh = sketch.randomized_svd(a, 3, backend=backend)
    return (u[..., None] * s[..., None, :, None] * vh[..., None, :, :]).sum(-2)


@case("lattice.quantize lattice.LatticeMatrix", (B, 70), (9, 70), is_hot=False, stateless=True)
def quantize(weight, calibration, backend):
    return lattice.quantize(weight, calibration=calibration, backend=backend).dequantize(backend=backend)


@case("lattice.matmul lattice.search lattice.inner_products", (B, 70))
def lattice_products(device, backend):
    w = lattice.quantize(torch.randn(20, 70)).to(device)
    return lambda x: (
        lattice.matmul(x, w, backend=backend),
        *lattice.search(x, w, 3, metric="cosine", backend=backend),
        lattice.inner_products(w, w, backend=backend),
    )


@case("lattice.LatticeIndex", (B, 70))
def lattice_index(device, backend):
    index, allowed = lattice.LatticeIndex(70, metric="cosine"), torch.arange(0, 99, 2, device=device)
    index.add(torch.randn(40, 70), torch.randperm(40))
    index.to(device).remove([4, 7])
    return lambda x: (
        *index.search(x, 3, backend=backend),
        *index.search(x, 19, allowed=allowed, backend=backend)[1:],
    )


@case("lattice.nearest_point", (B, 16), stateless=True)
def nearest_point(x, backend):
    return lattice.nearest_point(x, backend=backend)


@case("lattice.HierarchicalQuantizer", (B, 16), (16,))
def hierarchical_quantizer(device, backend):
    quantizer = lattice.HierarchicalQuantizer(q=3, levels=2, scale=0.8)

    def call(x, y):
        codes = quantizer.encode(x, check=False, backend=backend)
        products = (
            quantizer.dot(y, codes, backend=backend),
            quantizer.coded_dot(codes, codes, backend=backend),
        )
        return codes, quantizer.decode(codes, backend=backend), *products

    return call


def _cells(device, count):
    return (torch.arange(2 * count, device=device) // 3 % 2).view(2, count)


@case("sparse.SparseAccumulator", (B, 4))
def accumulate(device, backend):
    table = sparse.SparseAccumulator(
        (2, 2), dense_shape=(4,), deterministic=True, device=device, backend=backend
    )

    def call(values):
        table.clear()
        table.add(cells := _cells(device, len(values)), values, check=False)
        return table.scale_(2).clamp_(max=1).lookup(cells, check=False)

    return call


@case(
    "sparse.build_sparse_accumulator sparse.accumulate_sparse_updates sparse.export_coo", (B,), is_hot=False
)
def accumulate_by_functions(device, backend):
    def call(values):
        cells = _cells(device, len(values))
        table = sparse.build_sparse_accumulator(cells, values, (2, 2), deterministic=True, backend=backend)
        sparse.accumulate_sparse_updates(table, cells, values)
        return sparse.export_coo(table).to_dense()

    return call


@case("nn.SKLinear", (B, 2, 24), follows_autocast=True)
def sketched_layer(device, backend):
    return nn.SKLinear(24, 16, 8, backend=backend).to(device).requires_grad_(False)


@case("nn.LatticeLinear", (B, 2, 70), follows_autocast=True)
def quantised_layer(device, backend):
    return (
        nn.LatticeLinear.from_linear(torch.nn.Linear(70, 16), backend=backend)
        .to(device)
        .requires_grad_(False)
    )
