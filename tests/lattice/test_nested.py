"""``nearest_point`` and ``HierarchicalQuantizer``, against brute force and the paper's formulas."""

import functools
import itertools
import math
import pickle

import numpy as np
import pytest
import torch

from unmat._runtime import gpu
from unmat.lattice import HierarchicalQuantizer, nearest_point
from unmat.lattice._nested._cuda import dot_nested

from .oracle import BASES, TOLERANCES, decibels

CODES = [("E8", 3, 2), ("E8", 4, 1), ("D4", 4, 3), ("Z", 7, 2)]
BOXES = {size: np.array(list(itertools.product((-1, 0, 1), repeat=size))) for size in (1, 4, 8)}


def nearest_by_search(x, lattice):
    """Try all the points of the boxes around x. Of the nearest, take the first in lexicographic order."""
    return _searched(tuple(x), lattice)


@functools.cache  # Each place asks about the same points.
def _searched(point, lattice):
    x = np.array(point)
    steps = BOXES[len(x)]
    shifts = (0, 0.5) if lattice == "E8" else (0,)
    points = np.vstack([np.rint(x - shift) + shift + steps for shift in shifts])
    points = points if lattice == "Z" else points[points.sum(1) % 2 == 0]
    distances = ((points - x) ** 2).sum(1)
    return np.array(min(map(tuple, points[distances < distances.min() + 1e-11])))


def by_the_paper(x, lattice, q, levels, scale):
    """Return one block's codes and value."""
    basis = BASES[lattice]
    for retries in itertools.count():
        unit = scale * 2 ** (retries / 3)
        g, indices, total = x / unit, [], 0
        for level in range(levels):
            g = nearest_by_search(g, lattice)
            digits = np.rint(g @ np.linalg.inv(basis)).astype(int) % q
            indices.append(digits @ q ** np.arange(len(x)))
            total += q**level * (digits @ basis - q * nearest_by_search(digits @ basis / q, lattice))
            g = g / q
        if not nearest_by_search(g, lattice).any():
            return [*indices, retries], unit * total


def make(lattice="E8", q=3, levels=2):
    return HierarchicalQuantizer(lattice, q=q, levels=levels, scale=5 / q**levels)


def random_codes(quantizer, *shape, device):
    entries = quantizer.q ** len(BASES[quantizer.lattice])
    codes = torch.randint(entries, (*shape, quantizer.levels + 1), device=device)
    codes[..., -1] = torch.randint(-4, 5, shape, device=device).clamp(min=0)
    return codes.to(torch.int16 if entries <= 2**15 else torch.int32)


def assert_products(found, left, right):
    expected, size = (left.double() * right).sum(-1), (left.double() * right).abs().sum(-1)
    assert found.shape == expected.shape
    rounding = TOLERANCES[found.dtype] * expected.abs() + 1e-7 * (found.dtype == torch.float16)
    summing = 1e-13 if found.dtype == torch.float64 else 2e-6
    assert ((found - expected).abs() <= rounding + summing * (size + size.mean())).all()


def exactly(quantizer, codes):
    return quantizer.decode(codes, torch.float64, backend="reference")


@pytest.mark.parametrize("lattice", BASES)
def test_the_nearest_point_is_that_of_a_search(place, lattice):
    x = torch.randn(120, len(BASES[lattice])) * 3
    x[:40], x[40:80] = (x[:40] * 2).round() / 2, (x[40:80] * 4).round() / 4  # nearly all of them ties
    expected = [nearest_by_search(block, lattice).tolist() for block in x.double().numpy()]
    assert nearest_point(x.to(place), lattice).tolist() == expected


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_nearest_points_of_any_type_and_layout_are_on_the_lattice(place, dtype):
    x = (torch.randn(33, 5, device=place) * 1000).to(dtype)[1:].T.requires_grad_()
    points = nearest_point(x)
    assert points.dtype == torch.promote_types(dtype, torch.float32)
    coefficients = points.cpu().double().reshape(-1, 8) @ torch.tensor(np.linalg.inv(BASES["E8"]))
    assert (coefficients - coefficients.round()).abs().max() < 1e-9
    assert (points - x).reshape(-1, 8).norm(dim=1).max() <= 1  # the covering radius


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
def test_a_block_that_is_not_finite_is_refused_or_gives_nan(place, bad):
    x, quantizer = torch.ones(2, 16, device=place), make()
    x[0, 3] = bad
    is_bad = [[True] * 8 + [False] * 8, [False] * 16]
    assert nearest_point(x).isnan().tolist() == is_bad
    assert quantizer.decode(quantizer.encode(x, check=False)).isnan().tolist() == is_bad
    with pytest.raises(ValueError, match="x holds NaN"):
        quantizer.encode(x)


@pytest.mark.parametrize(("lattice", "q", "levels"), [*CODES, ("E8", 2, 3)])
def test_codes_and_values_are_the_papers(place, lattice, q, levels):
    quantizer, x = make(lattice, q, levels), torch.randn(24, len(BASES[lattice])).double()
    x[:4] *= 10
    codes, values = zip(
        *(by_the_paper(block, lattice, q, levels, quantizer.scale) for block in x.numpy()), strict=True
    )
    found = quantizer.encode(x.flatten().to(place))
    assert found.tolist() == list(codes)
    assert found[:, -1].any()
    assert np.allclose(
        quantizer.decode(found, torch.float64).cpu(), np.concatenate(values), rtol=1e-13, atol=0
    )


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_the_least_and_greatest_scales_work(fast, scale):
    quantizer, x = HierarchicalQuantizer(q=4, levels=2, scale=scale), 2 * scale * torch.randn(8).double()
    code, values = by_the_paper(x.numpy(), "E8", 4, 2, scale)
    found = quantizer.encode(x.to(fast))
    assert found.tolist() == [code]
    assert np.allclose(quantizer.decode(found).cpu(), values, rtol=1e-6, atol=0)


def test_two_levels_of_four_give_about_seventeen_decibels(fast):
    quantizer, x = HierarchicalQuantizer(q=4, levels=2, scale=0.5), torch.randn(100_000, device=fast)
    codes = quantizer.encode(x)
    assert 17 < decibels(x, quantizer.decode(codes)) < 17.7
    assert (codes[:, -1] > 0).float().mean() < 0.01


@pytest.mark.parametrize(("lattice", "q", "levels"), [*CODES, ("E8", 2, 22), ("Z", 2**20, 1)])
def test_a_block_decodes_to_its_nearest_point_whatever_its_size(place, lattice, q, levels):
    quantizer, dimension = HierarchicalQuantizer(lattice, q=q, levels=levels, scale=0.25), len(BASES[lattice])
    x = torch.randn(64, dimension, device=place) * torch.logspace(-3, 36, 64, device=place)[:, None]
    x = torch.cat((x, torch.randint(-8, 9, (200, dimension), device=place) / 16))  # with ties
    codes = quantizer.encode(x)
    # On a GPU, PyTorch's powers of two are inexact, which would move the ties.
    units = (0.25 * 2 ** (codes[:, :, -1].cpu().double() / 3)).to(place)
    points = quantizer.decode(codes, torch.float64) / units
    assert (points - nearest_point(x / units, lattice)).abs().max() < 1e-6
    assert torch.equal(codes.cpu(), quantizer.encode(x.cpu(), backend="reference"))


@pytest.mark.parametrize(("lattice", "q", "levels"), CODES)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (300, 1), (37, 5), (9, 70), (2, 700)])
def test_products_are_those_of_the_decoded_vectors(place, lattice, q, levels, rows, blocks):
    quantizer = make(lattice, q, levels)
    a, b = (random_codes(quantizer, rows, blocks, device=place) for _ in range(2))
    left, right = exactly(quantizer, a), exactly(quantizer, b)
    y = torch.randn_like(left).float()
    assert_products(quantizer.dot(y[0], b), y[0], right)
    assert_products(quantizer.dot(y, b), y, right)
    assert_products(quantizer.coded_dot(a, b), left, right)
    assert_products(quantizer.coded_dot(a, b[0]), left, right[0])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_any_float_type_and_layout(place, dtype):
    quantizer, pool = make(), torch.randn(40, 50, device=place, dtype=dtype)
    for x in (pool.T[:, :24], pool.flatten()[1:241].view(10, 24), pool[0, :24].expand(7, 24)):
        codes = quantizer.encode(x)
        assert torch.equal(codes, quantizer.encode(x.double().contiguous()))
        codes = codes.transpose(0, 1).contiguous().transpose(0, 1)
        vectors = exactly(quantizer, codes)
        assert torch.allclose(quantizer.decode(codes, dtype).double(), vectors, rtol=TOLERANCES[dtype])
        assert quantizer.dot(x, codes).dtype == dtype
        assert_products(quantizer.dot(x, codes), x, vectors)


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((), ()),
        ((4, 1), (9,)),
        ((9,), (4, 1)),
        ((2, 3, 1), (2, 1, 5)),
        ((2, 1, 3, 1), (4, 1, 2)),
        ((2, 3), (2, 3)),
        ((0, 1), (3,)),
    ],
)
def test_batches_broadcast(place, left, right):
    quantizer = make()
    a, b = (random_codes(quantizer, *batch, 3, device=place) for batch in (left, right))
    assert_products(quantizer.coded_dot(a, b), exactly(quantizer, a), exactly(quantizer, b))
    assert_products(quantizer.dot(quantizer.decode(a), b), exactly(quantizer, a), exactly(quantizer, b))


@pytest.mark.parametrize(
    ("code", "rows", "blocks", "way"),
    [
        (("E8", 2, 2), 30_000, 1, ("TABLED", "4", False)),
        (("D4", 3, 2), 9000, 6, ("TABLED", "1", False)),
        (("E8", 2, 2), 600, 130, ("COPIED", "1", False)),
        (("E8", 3, 2), 1800, 100, ("COPIED", "4", False)),
        (("E8", 4, 2), 6500, 20, ("READ", "1", False)),
        (("E8", 2, 2), 3, 20_000, ("COPIED", "1", True)),
    ],
)
@pytest.mark.parametrize("coded", [False, True])
def test_each_way_of_sharing_out_large_products(kernels, monkeypatch, code, rows, blocks, way, coded):
    limits = gpu.limits(torch.empty(0, device=kernels).device)
    monkeypatch.setattr(gpu, "limits", lambda _: limits._replace(multiprocessors=3))
    launches, bind = [], dot_nested.bind
    monkeypatch.setattr(dot_nested, "bind", lambda *key: launches.append(bind(*key)) or launches[-1])
    quantizer = make(*code)
    a, b = (random_codes(quantizer, *batch, blocks, device=kernels) for batch in ((), (rows,)))
    found = quantizer.coded_dot(a, b) if coded else quantizer.dot(quantizer.decode(a), b)
    assert_products(found, exactly(quantizer, a), exactly(quantizer, b))
    assert torch.allclose(quantizer.decode(b).double(), exactly(quantizer, b))
    assert (
        launches[0].kernel.defines["LOOKUP"],
        launches[0].kernel.defines["ROWS"],
        launches[0].fields["parts"] > 1,
    ) == way


@pytest.mark.parametrize("rows", [4, 30_000])
def test_codes_that_no_encoder_gives_decode_to_nan(place, rows):
    quantizer = make(q=2)
    codes = random_codes(quantizer, rows, 1, device=place)
    codes[0, 0, 0], codes[1, 0, 1], codes[2, 0, 2] = 256, -1, -(2**15)
    for result in (
        quantizer.decode(codes)[:, 0],
        quantizer.dot(torch.ones(8, device=place), codes),
        quantizer.coded_dot(codes[-1], codes),
    ):
        assert result.isnan().tolist() == [True] * 3 + [False] * (rows - 3)


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_any_count_of_retries_scales_a_product_or_overflows_it(scale):
    quantizer, retries = HierarchicalQuantizer("Z", q=3, levels=1, scale=scale), torch.arange(2**15)
    codes = torch.stack((torch.ones_like(retries), retries), 1).short()[:, None]
    expected = torch.exp2(retries.double() / 3 + math.log2(scale))
    torch.testing.assert_close(quantizer.dot(torch.ones(1).double(), codes), expected, rtol=1e-11, atol=0)
    torch.testing.assert_close(quantizer.decode(codes, torch.float64)[:, 0], expected, rtol=1e-11, atol=0)


def test_empty_inputs(place):
    quantizer = make()
    for shape in ((0, 16), (3, 0)):
        x = torch.ones(shape, device=place)
        codes = quantizer.encode(x)
        assert quantizer.decode(codes).shape == nearest_point(x).shape == shape
        assert (
            quantizer.dot(x, codes).tolist() == quantizer.coded_dot(codes, codes).tolist() == [0] * shape[0]
        )


def test_the_product_is_differentiable_in_y(fast):
    quantizer, y = make(), torch.randn(16, device=fast, requires_grad=True)
    codes = random_codes(quantizer, 5, 2, device=fast)
    vectors = quantizer.decode(codes)
    assert torch.allclose(torch.autograd.grad(quantizer.dot(y, codes).sum(), y)[0], vectors.sum(0))
    for jacobian in (torch.func.jacrev, torch.func.jacfwd):
        assert torch.allclose(jacobian(quantizer.dot)(y, codes), vectors)


def test_a_quantizer_survives_pickling(fast):
    quantizer, x = make("D4"), torch.randn(12, device=fast)
    codes = quantizer.encode(x)
    assert torch.equal(pickle.loads(pickle.dumps(quantizer)).decode(codes), quantizer.decode(codes))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lattice": "A2"}, ValueError, "lattice must be 'E8', 'D4' or 'Z'"),
        ({"q": 1}, ValueError, "q must be an integer from 2"),
        ({"q": 16}, ValueError, "a table of 4,294,967,296 entries"),
        ({"q": 4, "levels": 12}, ValueError, r"q\^levels must be at most"),
        ({"levels": 1.0}, TypeError, "levels must be"),
        ({"scale": 1.1e30}, ValueError, "scale must be a number from 1e-30 to 1e30"),
        ({"scale": 0}, ValueError, "scale must be"),
        ({"scale": float("nan")}, ValueError, "scale must be"),
    ],
)
def test_bad_settings_are_named(options, error, message):
    with pytest.raises(error, match=message):
        HierarchicalQuantizer(**{"q": 2, "levels": 2, "scale": 1, **options})


def test_bad_arguments_are_named():
    quantizer = make()
    codes = quantizer.encode(torch.ones(3, 16))
    for call, error, message in (
        (lambda: quantizer.encode(torch.ones(12)), ValueError, "multiple of the lattice's dimension, 8"),
        (lambda: nearest_point(torch.ones(8).long()), TypeError, "x must be float16"),
        (lambda: quantizer.decode(codes.long()), TypeError, "codes must be this quantizer's codes"),
        (lambda: quantizer.decode(codes[..., :2]), ValueError, r"codes must be \[\.\.\., blocks, 3\]"),
        (lambda: quantizer.dot(torch.ones(8), codes), ValueError, r"y must be \[\.\.\., 16\]"),
        (lambda: quantizer.dot(torch.ones(2, 16), codes), ValueError, "must broadcast"),
        (lambda: quantizer.dot(torch.ones(16, device="meta"), codes), ValueError, "same device"),
        (lambda: quantizer.coded_dot(codes, codes[:, :1]), ValueError, "as many blocks"),
    ):
        with pytest.raises(error, match=message):
            call()
