"""``matmul``, ``dequantize`` and ``inner_products`` against the format's dense matrix."""

from unittest import mock

import pytest
import torch

from tests.cards import require_hopper
from unmat._runtime import gpu
from unmat.lattice import LatticeMatrix, _cpu, _ops, inner_products, matmul, quantize
from unmat.lattice._cuda import cublas, gemm_int8, gemm_sm90

from .oracle import assert_near, codebook, dense, random_matrix

HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32, torch.float64]


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
@pytest.mark.parametrize(("features", "rotate"), [(12, True), (100, False), (1024 + 960 - 3, True)])
def test_dequantize_follows_the_format(place, bits, features, rotate):
    w = random_matrix(5, features, bits, place, seed=-(2**63) + bits, rotate=rotate)
    assert_near(w.dequantize(), dense(w))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dequantize_gives_any_float_type(place, dtype):
    w = random_matrix(3, 200, 4, place)
    assert w.dequantize(dtype).dtype == dtype
    assert_near(w.dequantize(dtype), dense(w))


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
@pytest.mark.parametrize("vectors", [1, 3, 7, 19])
def test_every_rate_and_small_batch(batched, bits, vectors):
    w, x = random_matrix(70, 330, bits, batched), torch.randn(vectors, 330, device=batched).bfloat16()
    assert_near(matmul(x, w), x.double() @ dense(w).T)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("vectors", [1, 2, 9, 50, 101])
def test_every_type_and_its_gradient(batched, dtype, vectors):
    w = random_matrix(67, 150, 4, batched)
    x = torch.randn(vectors, 150, device=batched, dtype=dtype, requires_grad=True)
    y, upstream = matmul(x, w), torch.randn(vectors, 67, device=batched, dtype=dtype)
    assert y.dtype == dtype
    assert_near(y, x.double() @ dense(w).T)
    assert_near(torch.autograd.grad(y, x, upstream)[0], upstream.double() @ dense(w))


@pytest.mark.parametrize("features", [1, 12, 63, 64, 65, 576, 1024, 10_944, 13_696, 70_000])
@pytest.mark.parametrize("vectors", [1, 4])
def test_any_number_of_features(place, features, vectors):
    w, x = random_matrix(20, features, 4, place), torch.randn(vectors, features, device=place)
    assert_near(matmul(x, w), x.double() @ dense(w).T)


@pytest.mark.parametrize("shape", gemm_sm90.SHAPES, ids=str)
def test_every_shape_on_hopper_gives_the_same_bits(kernels, monkeypatch, shape):
    """The tiles fill rounds in every way: half of one, a whole one, and several with a half to end."""
    require_hopper()
    bits, blocks = 1 + gemm_sm90.SHAPES.index(shape) % 4, 4
    limits = gpu.limits(torch.device(kernels, 0))._replace(multiprocessors=blocks)
    monkeypatch.setattr(gpu, "limits", lambda device: limits)
    monkeypatch.setattr(gemm_int8, "is_one_launch", lambda sizes: False)
    monkeypatch.setattr(gemm_sm90, "SHAPES", [shape])
    for tiles, batches, features in ((1, 1, 120), (1, 2, 2300), (3, 1, 640), (5, 2, 760))[
        : 3 + (shape.teams == 1)
    ]:
        w = random_matrix(tiles * shape.rows - 3 * batches, features, bits, kernels)
        x = torch.randn(batches * shape.vectors - 3, features, device=kernels).half()
        y = matmul(x, w)
        assert_near(y, x.double() @ dense(w).T)
        with mock.patch.object(gemm_sm90, "bind", return_value=None):
            assert torch.equal(y[-1:], matmul(x[-1:], w))


@pytest.mark.parametrize("largest", [1e-39, 1e-37, 3e38])
@pytest.mark.parametrize("vectors", [3, 40, 100])
def test_many_vectors_at_the_ends_of_their_range(batched, vectors, largest):
    w, x = random_matrix(64, 128, 4, batched), (torch.rand(vectors, 128, device=batched) * largest).bfloat16()
    w = LatticeMatrix(w._codes, w._scales * (1e-9 if largest > 1 else 1e9), w._rotation)
    assert_near(matmul(x, w), x.double() @ dense(w).T)


@pytest.mark.parametrize("vectors", [3, 40])
def test_a_vector_that_rotates_onto_one_axis_does_not_overflow(batched, vectors):
    w = random_matrix(8, 1024, 4, batched)
    w = LatticeMatrix(w._codes, w._scales * 1e-9, w._rotation)
    x = (w._rotation.signs(w.device) * torch.finfo(torch.bfloat16).max).bfloat16().repeat(vectors, 1)
    assert_near(matmul(x, w), x.double() @ dense(w).T, torch.bfloat16)


@pytest.mark.parametrize("features", [120_000, 200_000])
def test_the_largest_sums_do_not_overflow_their_integers(batched, features):
    w = random_matrix(16, features, 4, batched, rotate=False)
    w._codes.fill_(int(codebook().sum(1).argmax()))
    x = torch.full((1, features), -1e-3, device=batched).half()
    assert_near(matmul(x, w), x.double() @ dense(w).T)


@pytest.mark.parametrize("vectors", [1, 16, 100])
def test_one_row(batched, vectors):
    w, x = random_matrix(1, 256, 2, batched), torch.randn(vectors, 256, device=batched).half()
    assert_near(matmul(x, w).T, dense(w) @ x.double().T, torch.bfloat16 if vectors == 1 else None)


@pytest.mark.parametrize(("rows", "vectors"), [(97, 1), (1000, 2), (3001, 16)])
def test_many_short_rows(place, rows, vectors):
    w, x = random_matrix(rows, 64, 2, place), torch.randn(vectors, 64, device=place).bfloat16()
    assert_near(matmul(x, w), x.double() @ dense(w).T)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
def test_a_product_of_several_tiles(batched, monkeypatch, dtype):
    monkeypatch.setattr(cublas, "_TILE_BYTES", 10_000)
    for module in (_cpu, _ops):
        monkeypatch.setattr(module, "_TILE_VALUES", 5000)
    w = random_matrix(139, 190, 4, batched)
    x = torch.randn(99, 190, device=batched, dtype=dtype, requires_grad=True)
    y, upstream = matmul(x, w), torch.randn(99, 139, device=batched, dtype=dtype)
    assert_near(y, x.double() @ dense(w).T)
    assert_near(torch.autograd.grad(y, x, upstream)[0], upstream.double() @ dense(w))
    assert_near(w.dequantize(), dense(w))
    assert_near(inner_products(w, w[:70]), dense(w) @ dense(w)[:70].T)


@pytest.mark.parametrize("vectors", [2, 6, 100])
@pytest.mark.parametrize("layout", ["transposed", "stepped", "misaligned", "expanded", "batched", "negated"])
def test_any_layout_of_x(batched, layout, vectors):
    w, pool = random_matrix(66, 128, 4, batched), torch.randn(300, 300, device=batched).half()
    x = {
        "transposed": pool.T[:vectors, :128],
        "stepped": pool[: 2 * vectors : 2, :256:2],
        "misaligned": pool[:vectors, 1:129],
        "expanded": pool[0, :128].expand(vectors, 128),
        "batched": pool[:vectors, :128].unflatten(0, (2, 1, -1)).transpose(0, 2),
        "negated": pool[:vectors, :128]._neg_view(),
    }[layout]
    before = pool.clone()
    assert_near(matmul(x, w), x.double() @ dense(w).T)
    assert torch.equal(pool, before)


def test_one_vector_and_empty_sides(place):
    w, x = random_matrix(9, 64, 4, place), torch.randn(64, device=place)
    assert_near(matmul(x, w), dense(w) @ x.double())
    assert matmul(x.expand(0, 3, 64), w).shape == (0, 3, 9)
    assert matmul(x, w[:0]).shape == (0,)
    hollow = quantize(torch.ones(4, 0, device=place))
    assert matmul(x[:0], hollow).tolist() == [0] * 4
    assert hollow.dequantize().shape == (4, 0)
    assert inner_products(hollow, hollow).count_nonzero() == 0
    assert inner_products(w, w[:0]).shape == (9, 0)


@pytest.mark.parametrize("vectors", [1, 5, 100])
@pytest.mark.parametrize(
    ("dtype", "weights", "inputs"),
    [
        (torch.float16, 125_000, 1e-3),
        (torch.float16, 1e-7, 12_000),
        (torch.bfloat16, 1e-20, 1e-12),
        (torch.float32, 1e-20, 1e30),
        (torch.float32, 1e30, 1e-33),
    ],
)
def test_extreme_sizes_whose_product_is_in_range(batched, vectors, dtype, weights, inputs):
    w = random_matrix(64, 256, 4, batched)
    w = LatticeMatrix(w._codes, w._scales * weights, w._rotation)
    x, upstream = ((torch.randn(vectors, n, device=batched) * inputs).to(dtype) for n in (256, 64))
    y = matmul(x.requires_grad_(), w)
    assert_near(y, x.double() @ dense(w).T)
    assert_near(torch.autograd.grad(y, x, upstream)[0], upstream.double() @ dense(w))


@pytest.mark.parametrize("vectors", [1, 100])
def test_partial_sums_past_the_range_of_float16(batched, vectors):
    w = random_matrix(64, 1024, 4, batched, rotate=False)
    w = LatticeMatrix(w._codes.repeat(1, 2, 1), w._scales * 100, w._rotation._replace(features=2048))
    half = 1000 * dense(w)[0, :1024].sign()
    x = torch.cat((half, -half)).expand(vectors, -1).half()
    assert half @ dense(w)[0, :1024] > 100 * 65504
    assert matmul(x, w).abs().max() < 1e-3 * 65504


@pytest.mark.parametrize("vectors", [2, 6, 100])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), 0.0])
def test_a_vector_of_nan_infinity_or_zeros_stays_in_its_row(batched, vectors, dtype, bad):
    w, x = random_matrix(64, 128, 4, batched), torch.randn(vectors, 128, device=batched, dtype=dtype)
    x[0] = 0
    x[0, 5] = bad
    y = matmul(x, w)
    assert not (y[0].isfinite() if bad else y[0]).any()
    assert_near(y[1:], x[1:].double() @ dense(w).T)


@pytest.mark.parametrize("rotate", [False, True])
def test_a_huge_channel_or_a_mean_in_x_costs_no_accuracy(place, rotate):
    w, x = random_matrix(64, 4096, 4, place, rotate=rotate), torch.randn(2, 4096, device=place)
    x[0, 77], x[1] = 20_000, x[1] + 50
    for dtype in (torch.float16, torch.float32):
        assert_near(matmul(x.to(dtype), w), x.to(dtype).double() @ dense(w).T)


@pytest.mark.parametrize(
    ("dtype", "features"), [(torch.float16, 8192 - 70), (torch.float32, 10_944), (torch.bfloat16, 119_000)]
)
def test_the_warps_that_share_a_vector_agree_on_its_range(kernels, dtype, features):
    w, x = random_matrix(9, features, 4, kernels), torch.randn(4, features, device=kernels, dtype=dtype)
    x[0, 0], x[1, -1], x[3, -1] = 300, 300, torch.nan  # which only one warp sees
    y = matmul(x, w)
    assert_near(y[:3], x[:3].double() @ dense(w).T)
    assert torch.equal(y[1], matmul(x[1], w))
    assert y[3].isnan().all()


def test_a_vectors_product_does_not_depend_on_its_batch(kernels):
    w, x = random_matrix(100, 1100, 4, kernels), torch.randn(32, 1100, device=kernels).bfloat16()
    whole = matmul(x, w)
    for count in (1, 3, 8, 20):
        assert torch.equal(matmul(x[:count], w), whole[:count])


@pytest.mark.parametrize(("rows", "others"), [(1, 70), (40, 3), (35, 37)])
@pytest.mark.parametrize(("features", "rotate"), [(128, True), (12, True), (100, False), (1100, True)])
def test_inner_products_are_those_of_the_dense_matrices(place, rows, others, features, rotate):
    a, b = (random_matrix(n, features, bits, place, rotate=rotate) for n, bits in ((rows, 4), (others, 2)))
    assert_near(inner_products(a, b).flatten(), (dense(a) @ dense(b).T).flatten())


@pytest.mark.parametrize("vectors", [1, 100])
def test_autocast_and_tf32_change_nothing(place, request, vectors):
    w, x = random_matrix(64, 200, 4, place), torch.randn(vectors, 200, device=place, requires_grad=True)
    torch.set_float32_matmul_precision("medium")
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    with torch.autocast(place, torch.bfloat16):
        y, products = matmul(x, w), inner_products(w, w)
        (gradient,) = torch.autograd.grad(y, x, y)
    assert y.dtype == products.dtype == torch.float32
    assert_near(y, x.double() @ dense(w).T)
    assert_near(gradient, y.double() @ dense(w))
    assert_near(products, dense(w) @ dense(w).T)


def test_bad_arguments_are_named():
    w, other = random_matrix(4, 64, 4, "cpu"), random_matrix(4, 64, 4, "cpu", seed=6)
    with pytest.raises(ValueError, match=r"x must be \[\.\.\., 64\].*\(3, 63\)"):
        matmul(torch.ones(3, 63), w)
    with pytest.raises(TypeError, match="x must be float16"):
        matmul(torch.ones(64, dtype=torch.int64), w)
    with pytest.raises(TypeError, match="w must be a LatticeMatrix"):
        matmul(torch.ones(64), torch.ones(4, 64))
    with pytest.raises(ValueError, match="same device"):
        matmul(torch.ones(64, device="meta"), w)
    with pytest.raises(ValueError, match="backend must be"):
        matmul(torch.ones(64), w, backend="fast")
    with pytest.raises(ValueError, match="same K, seed and rotate"):
        inner_products(w, other)
    with pytest.raises(TypeError, match="device must be a device"):
        w.to(torch.float16)
