"""The encoder: its quality, its agreement between devices, and the weights that have broken others."""

import itertools

import pytest
import torch

from unmat.lattice import _backend, _beam, _encoding, _format, matmul, quantize, reference

from . import oracle
from .oracle import assert_near, decibels, dense


def test_the_codebook_is_the_formats():
    assert _format.codewords().tolist() == (8 * oracle.codebook()).tolist()


@pytest.mark.parametrize(("bits", "bar"), [(1, 4.7), (2, 9.9), (3, 15.2), (4, 20.6)])
def test_gaussian_weights_reach_the_bar(fast, bits, bar):
    weight = torch.randn(128, 4096, device=fast)
    w = quantize(weight, bits=bits)
    assert decibels(weight, dense(w)) >= bar
    assert (w.shape, w.bits, w.nbytes) == (weight.shape, bits, 128 * (512 * bits + 4))


@pytest.mark.parametrize("features", [576, 4096, 10_944])
def test_the_rotation_tames_heavy_tails(fast, features):
    weight = torch.distributions.StudentT(4.0).sample((2**18 // features, features)).to(fast)
    assert decibels(weight, dense(quantize(weight))) >= 19.8
    assert decibels(weight, dense(quantize(weight, rotate=False))) < 18


def test_one_weight_as_large_as_the_rest_of_its_row_is_not_clipped(fast):
    weight = torch.randn(16, 8192, device=fast)
    weight[:, 100] = 8192**0.5
    found = dense(quantize(weight))
    assert (found[:, 100] / weight[:, 100]).min() > 0.95
    assert decibels(weight, found) > 16


@pytest.mark.parametrize("bits", [1, 2, 3, 4])
def test_every_implementation_finds_the_same_codes(place, bits):
    blocks = torch.randn(60, 8, device=place) * 2**bits * 1.7
    blocks[:10] *= 100
    blocks[10:20] = blocks[10:20].sign() * 8  # with many ties
    targets = _beam.targets(blocks, _beam.shift(bits, blocks.device))
    found = _backend.backend_for(None, targets.device).encode(targets, bits)
    assert torch.equal(found.cpu(), reference.encode(targets.cpu(), bits))


@pytest.mark.parametrize(("bits", "loss"), [(1, 1.002), (2, 1.02)])
def test_the_search_is_close_to_trying_every_code(fast, bits, loss):
    every = torch.cartesian_prod(*[torch.arange(256)] * bits).view(-1, 1, bits)
    points, blocks = torch.tensor(oracle.integers(every)), torch.randn(300, 8).double() * 2**bits * 2.2
    targets = _beam.targets(blocks.to(fast), _beam.shift(bits, fast))
    codes = _backend.backend_for(None, targets.device).encode(targets, bits)
    error = (blocks - torch.tensor(oracle.integers(codes[:, None]))).square().sum()
    assert error <= loss * torch.cdist(blocks, points).amin(1).square().sum()


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("rotate", [False, True])
def test_rows_of_zeros_and_of_any_size(place, calibrated, rotate):
    sizes = torch.tensor([0, 1e-20, 125_000, 1e-35, 1e37], device=place)
    weight = torch.randn(5, 120, device=place) * sizes[:, None]
    inputs = torch.randn(2000, 120, device=place) if calibrated else None
    w = quantize(weight, calibration=inputs, rotate=rotate)
    assert not w.dequantize()[0].any()
    assert not matmul(torch.ones(120, device=place), w)[0]
    assert min(map(decibels, weight[1:], w.dequantize()[1:])) > 17


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("size", [1.7e38, -1.1e37])
def test_a_row_too_long_for_float32_is_refused(fast, dtype, size):
    weight = torch.ones(3, 256, device=fast, dtype=dtype)
    weight[1] = size
    with pytest.raises(ValueError, match=r"Row 1 of weight has a Euclidean length .* limit is 1\.7e\+38"):
        quantize(weight)


@pytest.mark.parametrize(
    ("bits", "rotate", "calibrated"), [(1, True, True), (4, True, False), (2, False, False)]
)
def test_the_longest_rows_stay_in_range(batched, bits, rotate, calibrated):
    # The last row is the one that the rotation gathers in a single number.
    shapes = torch.eye(128)[0], torch.ones(128), torch.randn(128), _format.Rotation(128, 0, True).signs("cpu")
    weight = (torch.nn.functional.normalize(torch.stack(shapes)) * 1.7e38).to(batched)
    inputs = torch.randn(50, 128, device=batched) if calibrated else None
    w = quantize(weight, bits=bits, rotate=rotate, calibration=inputs)
    assert_near(w.dequantize(), dense(w))
    for dtype, vectors in itertools.product((torch.bfloat16, torch.float32), (1, 100)):
        x, upstream = ((torch.rand(vectors, n, device=batched) / 64).to(dtype) for n in (128, 4))
        y = matmul(x.requires_grad_(), w)
        assert_near(y, x.double() @ dense(w).T)
        assert_near(torch.autograd.grad(y, x, upstream)[0], upstream.double() @ dense(w))


@pytest.mark.parametrize(("rows", "features"), [(40, 1), (40, 12), (1, 13_696), (9, 100)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_any_size_type_and_layout(fast, rows, features, dtype):
    weight = torch.randn(features, rows, device=fast, dtype=dtype, requires_grad=True).T
    before = weight.detach().clone()
    assert decibels(before, dense(quantize(weight))) > 19.5
    assert torch.equal(weight, before)


def test_a_seed_repeats_and_leaves_the_global_generator_alone(fast, monkeypatch):
    weight, state = torch.randn(30, 128, device=fast), torch.get_rng_state()
    first = quantize(weight, seed=2**64 - 1)
    monkeypatch.setattr(_encoding, "_PIECE_VALUES", 1000)
    assert torch.equal(first.dequantize(), quantize(weight, seed=-1).dequantize())
    assert not torch.equal(first.dequantize(), quantize(weight, seed=1).dequantize())
    assert torch.equal(state, torch.get_rng_state())


def _correlated(count, features, device):
    mixing = torch.randn(features, features, generator=torch.Generator().manual_seed(1))
    return (torch.randn(count, features) * 0.97 ** torch.arange(features) @ mixing).to(device)


@pytest.mark.parametrize("bits", [2, 4])
def test_calibration_lowers_the_error_on_new_inputs(fast, bits):
    weight, inputs = torch.randn(64, 300, device=fast), _correlated(2000, 300, fast)
    plain, fitted = (quantize(weight, bits=bits, calibration=some) for some in (None, inputs[:1000]))
    exact = inputs[1000:] @ weight.T
    assert decibels(exact, matmul(inputs[1000:], fitted)) > decibels(exact, matmul(inputs[1000:], plain)) + 6


def test_calibration_works_in_every_implementation(place):
    weight, inputs = torch.randn(6, 190, device=place), _correlated(500, 190, place)
    assert decibels(inputs @ weight.T, inputs.double() @ dense(quantize(weight, calibration=inputs)).T) > 26


@pytest.mark.parametrize("kind", ["one", "zeros", "dead", "huge", "tiny"])
def test_a_singular_or_extreme_calibration_is_harmless(fast, kind):
    weight, inputs = torch.randn(32, 128, device=fast), torch.randn(500, 128, device=fast)
    inputs = {
        "one": inputs[:1],
        "zeros": inputs * 0,
        "dead": inputs * (torch.arange(128, device=fast) % 2),
        "huge": inputs * 1e30,
        "tiny": inputs * 1e-30,
    }[kind]
    assert decibels(weight, dense(quantize(weight, calibration=inputs))) > 15


@pytest.mark.parametrize("bad", [float("nan"), float("inf"), -float("inf"), 1e300])
def test_weights_that_are_not_finite_are_refused(fast, bad):
    weight = torch.randn(8, 64, device=fast, dtype=torch.float64)
    weight[3, 9] = bad
    with pytest.raises(ValueError, match="weight holds NaN"):
        quantize(weight)
    with pytest.raises(ValueError, match="calibration holds NaN"):
        quantize(weight[:3], calibration=weight)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bits": 5}, ValueError, "bits must be an integer from 1 to 4"),
        ({"bits": 2.0}, TypeError, "bits must be"),
        ({"seed": 2**64}, ValueError, "seed must be"),
        ({"rotate": "no"}, TypeError, "rotate must be"),
        ({"calibration": torch.ones(5, 9)}, ValueError, r"calibration must be inputs \[T, 8\]"),
        ({"weight": torch.ones(8)}, ValueError, r"weight must be a matrix \[N, K\]"),
        ({"weight": torch.ones(2, 8).long()}, TypeError, "weight must be float16"),
        ({"weight": torch.ones(2, 8, device="meta")}, ValueError, "meta device"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        quantize(**{"weight": torch.ones(2, 8), **options})
