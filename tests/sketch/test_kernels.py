"""The ways in which the CUDA kernels share out a product, against the reference in float64."""

import concurrent.futures

import pytest
import torch

from unmat import tensor_cores
from unmat.nn import SKLinear
from unmat.sketch import GaussianSketch, RademacherSketch, SparseSignSketch, SRHTSketch, hadamard
from unmat.sketch._cuda import entries

from .test_hadamard import by_scipy
from .test_products import DTYPES, assert_rounded_from


def assert_part_and_adjoint_hold(sketch, vectors, offset, width, dtypes=DTYPES):
    device = sketch.recipe.device
    # Multiples of 1/16 up to 8 are exact in every type, so that one reference serves them all.
    x, y = (torch.randint(-127, 128, (vectors, n), device=device) / 16 for n in (width, sketch.sketch_dim))

    def products(dtype, backend):
        part = x.to(dtype, copy=True).requires_grad_()
        result = sketch(part, offset=offset, backend=backend)
        return result.detach(), *torch.autograd.grad(result, part, y.to(dtype))

    exact = products(torch.float64, "reference")
    for dtype in dtypes:
        for found, expected in zip(products(dtype, "kernel"), exact, strict=True):
            assert_rounded_from(found, expected)


@pytest.mark.parametrize(
    ("vectors", "offset", "width", "k"),
    [
        (33, 0, 256, 513),  # one past a tile both ways
        (9, 1021, 135, 72),
        (1, 2**33 + 8, 20_000, 16),  # many pieces
        (2, 5, 3000, 2050),
        (5, 2**40 - 1000, 2000, 9),
    ],
)
def test_any_part_and_its_adjoint_hold(kind, kernels, vectors, offset, width, k):
    # The smaller cases take every type, and the two that the shim is slowest on take half each.
    dtypes = DTYPES[vectors % 2 :: 2] if kernels == "cpu" and width >= 3000 else DTYPES
    assert_part_and_adjoint_hold(kind(2**41, k, seed=k, device=kernels), vectors, offset, width, dtypes)


@pytest.mark.parametrize("k", [4100, 13_000, 70_001])
@pytest.mark.parametrize("kind", [SRHTSketch, SparseSignSketch])
def test_long_sketches_hold(kind, kernels, k):
    sketch = kind(10**6, k, device=kernels)
    assert_part_and_adjoint_hold(sketch, 2, 131_000, 150, [torch.float16, torch.float64])


def test_a_long_vector_is_added_up_through_several_levels(kernels):
    assert_part_and_adjoint_hold(SRHTSketch(2**19, 3, device=kernels), 1, 7, 300_000, [torch.float32])


def test_many_short_vectors_share_a_table_of_signs(kernels):
    vectors, sketch = 600 if kernels == "cuda" else 25, SRHTSketch(2**30, 20, device=kernels)
    assert_part_and_adjoint_hold(sketch, vectors, 2**29 - 9000, 18_000, [torch.float16])


def test_an_infinity_stays_infinite_in_float32(kind, kernels):
    sketch, x = kind(50, 8, device=kernels), torch.ones(50, device=kernels)
    x[3] = torch.inf
    assert torch.equal(sketch(x), sketch.matrix()[:, 3] * torch.inf)


def test_neighbouring_rows_of_a_transform_do_not_mix(kernels):
    x = torch.randn(515, 16, device=kernels)
    x[::2] = torch.nan
    assert_rounded_from(hadamard(x)[1::2], by_scipy(x[1::2]))


@pytest.mark.parametrize("kind", [GaussianSketch, RademacherSketch])
def test_float64_covers_a_matrix_of_many_tiles(kind, kernels, monkeypatch):
    monkeypatch.setattr(entries, "_TILE_ROWS", 24)
    monkeypatch.setattr(entries, "_TILE_BYTES", 24 * 8 * 40)
    assert_part_and_adjoint_hold(kind(1000, 50, device=kernels), 3, 3, 101, [torch.float64])


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("vectors", "offset", "width", "k"),
    [
        (2049, 3, 999, 130),
        (1030, 0, 9000, 2000),
        (1024, 8, 5000, 2500),
        (40_000, 0, 64, 24),
        (32, 0, 2**18, 600),
    ],
)
def test_large_products_hold(kind, vectors, offset, width, k):
    assert_part_and_adjoint_hold(kind(2**20, k, device="cuda"), vectors, offset, width)


@pytest.mark.cuda
@pytest.mark.usefixtures("gpu_memory_lock")
def test_more_than_two_billion_elements_work(kind):
    rows, n = 2**18 + 3, 8192
    x, sketch = torch.randn(rows, n, dtype=torch.float16, device="cuda"), kind(n, 16, device="cuda")
    y = sketch(x)
    for found, exact in (
        (y[-2:], sketch(x[-2:].double(), backend="reference")),
        (sketch.transpose(y)[-2:], sketch.transpose(y[-2:].double(), backend="reference")),
        (hadamard(x)[-2:], by_scipy(x[-2:])),
    ):
        assert_rounded_from(found, exact)
    one, long = x.view(-1), kind(rows * n, 16, device="cuda")
    one[:-100] = 0
    assert_rounded_from(long(one), long(one[-100:].double(), offset=rows * n - 100, backend="reference"))


@pytest.mark.cuda
def test_a_matrix_of_8_gibibytes_takes_under_64_mebibytes_and_repeats(kind):
    sketch, x = kind(2**20, 4096, device="cuda"), torch.randn(32, 2**20, dtype=torch.float16, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    first = sketch(x)
    assert torch.cuda.max_memory_allocated() - before < 2**26
    assert all(torch.equal(sketch(x), first) for _ in range(20))


@pytest.mark.cuda
@pytest.mark.parametrize(("vectors", "n", "k"), [(500, 8192, 1024), (3, 1001, 10), (1, 3_000_001, 5000)])
def test_an_srht_is_one_kernel(vectors, n, k):
    sketch, x = SRHTSketch(n, k, device="cuda"), torch.randn(vectors, n, device="cuda")
    sketch(x)
    assert [use.calls for use in tensor_cores.profile(lambda: sketch(x)).kernels] == [1]


@pytest.mark.cuda
@pytest.mark.parametrize("vectors", [2, 300])
def test_a_captured_product_follows_its_input_and_a_reloaded_seed(kind, vectors):
    sketch, other = (kind(2**16, 100, seed=seed, device="cuda") for seed in (1, 2))
    x = torch.randn(vectors, 2**16, dtype=torch.float16, device="cuda")

    def chain(which):
        return hadamard(which.transpose(which(x)))

    chain(sketch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = chain(sketch)
    sketch.load_state_dict(other.state_dict())
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert torch.equal(result, chain(other))


@pytest.mark.cuda
@torch.no_grad()
def test_the_compiler_can_replay_sketches_and_layers_from_graphs():
    model = torch.nn.Sequential(
        GaussianSketch(2**14, 4096), SRHTSketch(4096, 256), SKLinear(256, 128, 24)
    ).to("cuda", torch.float16)
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randn(5, 2**14, dtype=torch.float16, device="cuda")
        assert torch.equal(compiled(x), model(x))


@pytest.mark.cuda
def test_threads_can_use_one_sketch_on_their_own_streams(kind):
    sketch, inputs = kind(2**17, 300, device="cuda"), torch.randn(4, 2, 2**17, device="cuda")
    expected = [sketch(x) for x in inputs]
    torch.cuda.synchronize()

    def work(x, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            return all(torch.equal(found, wanted) for found in [sketch(x) for _ in range(20)])

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, inputs, expected))
