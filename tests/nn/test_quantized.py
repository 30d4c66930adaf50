"""``LatticeLinear`` against ``nn.Linear`` with the format's dense matrix."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from torch import func, nn
from transformers.pytorch_utils import Conv1D

from tests.lattice.conftest import batched, kernels  # noqa: F401
from tests.lattice.oracle import assert_near, decibels, dense
from unmat.lattice import quantize
from unmat.nn import LatticeLinear


def coded(inputs, outputs, device="cpu", **options):
    return LatticeLinear.from_linear(nn.Linear(inputs, outputs, device=device), **options)


def expected_of(layer, x):
    return x.double() @ dense(layer.matrix).T + layer.bias.double()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize("vectors", [1, 6, 50])
def test_it_is_the_product_plus_the_bias(batched, dtype, vectors):  # noqa: F811
    layer, x = (
        coded(70, 33, batched, bits=1).to(dtype),
        torch.randn(2, vectors, 70, device=batched, dtype=dtype),
    )
    for records in (False, True):
        with torch.set_grad_enabled(records):
            y = layer(x)
        assert (y.dtype, y.requires_grad) == (dtype, records)
        assert_near(y, expected_of(layer, x))


@pytest.mark.parametrize("calibrated", [False, True])
def test_it_holds_what_quantize_gives_and_leaves_the_layer_alone(device, calibrated):
    linear, x = nn.Linear(128, 40, device=device).eval(), torch.randn(200, 128, device=device)
    before, random_state = copy.deepcopy(linear.state_dict()), torch.get_rng_state()
    options = {"bits": 3, "seed": 2**64 - 2, "calibration": x if calibrated else None}
    layer = LatticeLinear.from_linear(linear, **options)
    assert torch.equal(layer.weight, quantize(linear.weight, **options).dequantize())
    assert decibels(linear.weight.detach(), layer.weight) > 13
    layer.bias.data.zero_()
    torch.testing.assert_close(linear.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not layer.training


def test_the_weight_keeps_a_conv1ds_layout_and_is_read_only():
    layer, x = LatticeLinear.from_linear(Conv1D(20, 64)), torch.randn(3, 64)
    assert (layer.weight.shape, layer.half().weight.dtype) == ((64, 20), torch.float16)
    assert_near(x @ layer.float().weight, x.double() @ dense(layer.matrix).T)
    with pytest.raises(RuntimeError, match="cannot be changed"):
        layer.weight.data.zero_()


def _pickled(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        _pickled,
        lambda layer: layer.half(),
        lambda layer: layer.to(torch.bfloat16),
        lambda layer: layer.type(torch.float16),
        lambda layer: layer.double().cpu(),
    ],
)
@pytest.mark.parametrize("size", [1e-20, 125_000])
def test_copies_and_casts_keep_the_matrix(device, change, size):
    linear = nn.Linear(64, 8, bias=False, device=device)
    linear.weight.data *= 8 * size
    model, x = nn.Sequential(LatticeLinear.from_linear(linear, seed=9)), torch.randn(64, device=device)
    expected = model(x)
    assert torch.equal(change(model).to(device)(x), expected)


def test_a_state_dict_loads_into_a_fresh_layer_even_once_compiled(device):
    saved, x = coded(100, 9, device, bits=2, seed=2**63 + 5), torch.randn(4, 100, device=device)
    state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
    fresh = LatticeLinear(100, 9, bits=2, device=device)
    torch.compiler.reset()
    compiled = torch.compile(fresh, backend="aot_eager", fullgraph=True)
    assert not compiled(x).any()
    fresh.load_state_dict(state)
    assert torch.equal(fresh(x), saved(x))
    assert torch.equal(compiled(x), saved(x))


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        (lambda: coded(101, 9).state_dict(), "with 100 inputs"),
        (lambda: coded(100, 9, bits=3).state_dict(), r"needs torch.uint8 \(9, 16, 4\)"),
        (
            lambda: {key: value.half() for key, value in coded(100, 9).state_dict().items()},
            "got torch.float16",
        ),
        (lambda: dict(coded(100, 9).named_buffers()), "together"),
        (lambda: coded(100, 9).state_dict() | {"_extra_state": torch.tensor([2, 0])}, "Upgrade unmat"),
    ],
)
def test_a_state_dict_that_does_not_fit_changes_nothing(spoilt, message):
    layer = coded(100, 9, seed=3)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(spoilt(), strict=False)
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)


def test_an_adapter_trains_through_a_layer_made_in_inference_mode(device):
    with torch.inference_mode():
        layer = coded(16, 64, device)
    adapter, x = nn.Linear(16, 16, device=device), torch.randn(64, 16, device=device)
    optimizer, target = torch.optim.Adam(adapter.parameters(), 0.05), expected_of(layer, x).detach().float()
    for _ in range(150):
        optimizer.zero_grad()
        (layer(adapter(x)) - target).square().mean().backward()
        optimizer.step()
    torch.testing.assert_close(adapter.weight.detach(), torch.eye(16, device=device), atol=0.02, rtol=0)
    assert [name for name, _ in layer.named_parameters()] == ["bias"]


def test_autocast_gives_its_type_and_float32_gradients(device):
    layer, x = coded(64, 32, device), torch.randn(5, 64, device=device, requires_grad=True)
    with torch.autocast(device.type, torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert_near(y, expected_of(layer, x))
    assert_near(x.grad, dense(layer.matrix).sum(0).expand(5, -1), torch.bfloat16)
    assert layer.bias.grad.tolist() == [5] * 32


def test_ensembles_per_sample_gradients_and_export(device):
    members, x = [coded(64, 7, device) for _ in range(3)], torch.randn(4, 64, device=device)
    found = func.vmap(lambda state: func.functional_call(members[0], state, x))(
        func.stack_module_state(members)
    )
    assert_near(found, torch.stack([expected_of(member, x) for member in members]))
    gradients = func.vmap(func.grad(lambda vector: members[0](vector).square().sum() / 2))(x)
    assert_near(gradients, expected_of(members[0], x) @ dense(members[0].matrix))
    assert_near(torch.export.export(members[0], (x,)).module()(x), expected_of(members[0], x))


def test_empty_and_meta_inputs_give_shapes():
    with torch.no_grad():
        assert coded(64, 7)(torch.ones(0, 2, 64)).shape == (0, 2, 7)
        assert LatticeLinear(64, 7, device="meta")(torch.ones(3, 64, device="meta")).shape == (3, 7)


def test_bad_arguments_are_named():
    layer, broken = coded(64, 7), nn.Linear(8, 8)
    broken.weight.data[3, 3] = float("nan")
    for call, error, message in (
        (lambda: layer(torch.ones(3, 63)), ValueError, r"input must be \[\.\.\., 64\]"),
        (lambda: layer(torch.ones(64, dtype=torch.int64)), TypeError, "input must be float16"),
        (lambda: layer(torch.ones(64, device="meta")), ValueError, "same device"),
        (lambda: coded(8, 8, bits=5), ValueError, "bits must be"),
        (lambda: coded(8, 8, calibration=torch.ones(3, 9)), ValueError, "calibration must be"),
        (lambda: coded(8, 8, "meta"), ValueError, "no values"),
        (lambda: LatticeLinear.from_linear(nn.ReLU()), TypeError, "linear must be"),
        (lambda: LatticeLinear.from_linear(broken), ValueError, r"linear\.weight holds NaN"),
    ):
        with pytest.raises(error, match=message):
            call()


def test_a_shallow_copy_shares_the_seed_with_the_codes():
    layer, other, x = coded(64, 8, seed=1), coded(64, 8, seed=2), torch.randn(3, 64)
    twin = copy.copy(layer)
    twin.load_state_dict(other.state_dict())
    assert torch.equal(twin(x), other(x))
    assert torch.equal(layer(x), other(x))


@pytest.mark.parametrize("vectors", [1, 12])
@torch.no_grad()
def test_repeated_calls_follow_every_change(kernels, vectors):  # noqa: F811
    """A layer keeps its launches ready for the next call of the same kind."""
    layer, other = (
        LatticeLinear.from_linear(nn.Linear(64, 40).half(), seed=seed).to(kernels) for seed in (1, 2)
    )
    changes = [
        lambda: None,
        lambda: layer.load_state_dict(other.state_dict()),
        lambda: setattr(layer, "codes", layer.codes.flip(0)),
        lambda: setattr(layer.scale_bits, "data", layer.scale_bits.flip(0)),
        lambda: setattr(layer.bias, "data", -layer.bias),
        lambda: layer.float(),
        lambda: setattr(layer, "bias", None),
    ]
    for change in changes:
        change()
        for x in (
            *torch.randn(3, vectors, 64, device=kernels).half(),
            torch.randn(64, vectors).half().to(kernels).T,
        ):
            bias = 0 if layer.bias is None else layer.bias
            assert_near(layer(x), x.double() @ dense(layer.matrix).T + bias)
    assert_near(pickle.loads(pickle.dumps(layer))(x), x.double() @ dense(layer.matrix).T)
