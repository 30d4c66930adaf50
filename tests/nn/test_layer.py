"""A fresh ``SKLinear``, as a drop-in for ``nn.Linear``."""

import copy
import io
import weakref

import pytest
import safetensors.torch
import torch
from torch import func, nn
from torch.utils.flop_counter import FlopCounterMode

from unmat.nn import SKLinear

from .models import dense_weight


def by_formula(layer, x):
    y = x.double() @ dense_weight(layer).T
    return y if layer.bias is None else y + layer.bias.double()


def assert_follows_formula(layer, x):
    expected = by_formula(layer, x)
    tolerance = 8 * torch.finfo(x.dtype).eps
    for recording in (True, False):
        with torch.set_grad_enabled(recording):
            found = layer(x)
        assert found.dtype == x.dtype
        torch.testing.assert_close(found.double(), expected, rtol=tolerance, atol=tolerance)


def copies_its_factors(layer):
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(layer.s1.new_ones(layer.in_features))
    return any(event.name == "aten::cat" for event in profile.events())


@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (7, 3, 2), (100, 50, 25), (256, 10, 64), (129, 65, 33), (40, 40, None)]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_output_follows_the_formula(device, sizes, dtype):
    for bias, shape in ((True, (65,)), (False, (2, 3)), (True, ()), (True, (0,))):
        layer = SKLinear(*sizes, bias=bias, dtype=dtype, device=device)
        assert_follows_formula(layer, torch.randn(*shape, sizes[0], dtype=dtype, device=device))
    assert_follows_formula(layer, torch.randn(sizes[0] + 1, 6, dtype=dtype, device=device)[1:, ::2].T)


@pytest.mark.parametrize("width", [1, 5, 64, 600])
def test_it_starts_with_the_variance_of_a_dense_layer(width):
    x = torch.randn(2000, 512)
    found = sum(SKLinear(512, 512, width, bias=False)(x).var() for _ in range(10)) / 10
    assert found.item() == pytest.approx(nn.Linear(512, 512, bias=False)(x).var().item(), rel=0.08)


@pytest.mark.parametrize("sizes", [(512, 256), (768, 3072), (1000, 500), (64, 32)])
def test_the_default_width_halves_the_weights(sizes):
    weights = sum(parameter.numel() for parameter in SKLinear(*sizes, bias=False).parameters())
    assert weights / (sizes[0] * sizes[1]) == pytest.approx(0.5, abs=0.03)


def test_training_moves_the_sketches_and_never_the_signs(device):
    layer, x = SKLinear(30, 20, 9, device=device), torch.randn(64, 30, device=device)
    before, optimizer = copy.deepcopy(layer), torch.optim.AdamW(layer.parameters(), 0.01, weight_decay=0.1)
    for _ in range(3):
        layer(x).square().mean().backward()
        optimizer.step()
    assert {name for name, old in before.named_parameters() if torch.equal(old, getattr(layer, name))} == {
        "u1",
        "u2",
    }
    for signs in (layer.u1, layer.u2):
        assert signs.unique().tolist() == [-signs.max().item(), signs.max().item()]
    assert_follows_formula(layer, x)


def test_gradients_follow_the_formula(device):
    layer = SKLinear(13, 11, 5, dtype=torch.float64, device=device).requires_grad_()
    x = torch.randn(4, 13, dtype=torch.float64, device=device, requires_grad=True)
    for inputs in ([x, *layer.parameters()], [x]):
        found, expected = (
            torch.autograd.grad(y.sin().sum(), inputs) for y in (layer(x), by_formula(layer, x))
        )
        torch.testing.assert_close(found, expected)
        layer.requires_grad_(False)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_with_a_gradient_scaler_learns_as_float64_does(device, dtype):
    layer, x = SKLinear(24, 8, 16, device=device), torch.randn(128, 24, device=device)
    target = x @ torch.randn(24, 8, device=device) / 5
    exact = copy.deepcopy(layer).double()
    optimizer, exact_optimizer = (torch.optim.Adam(model.parameters(), 0.03) for model in (layer, exact))
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    for _ in range(200):
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype):
            y = layer(x)
            loss = nn.functional.mse_loss(y, target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        exact_optimizer.zero_grad()
        (by_formula(exact, x) - target).square().mean().backward()
        exact_optimizer.step()
    assert (y.dtype, layer.s1.dtype) == (dtype, torch.float32)
    # Both are scored in float64: a loss this small is partly the rounding of a bfloat16 output.
    learnt, exact_loss = ((by_formula(model, x) - target).square().mean().item() for model in (layer, exact))
    assert learnt == pytest.approx(exact_loss, rel=0.05)
    assert loss < target.var() / 10


@pytest.mark.parametrize("stored", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("autocast", [torch.float16, torch.bfloat16])
def test_autocast_takes_a_layer_of_any_type(device, stored, autocast):
    layer, x = SKLinear(24, 8, 5, dtype=stored, device=device), torch.randn(3, 24, device=device)
    with torch.autocast(device.type, autocast):
        y, weight = layer(x), layer.weight.clone()
    assert (y.dtype, weight.dtype) == (autocast, stored)
    torch.testing.assert_close(y.double(), by_formula(layer, x), rtol=0.03, atol=0.03)


def test_per_sample_gradients_match_a_loop(device):
    layer, x = SKLinear(13, 11, 5, device=device), torch.randn(4, 13, device=device)
    trained = {name: value for name, value in layer.named_parameters() if value.requires_grad}
    gradients = func.grad(lambda values, row: func.functional_call(layer, values, row).sin().sum())
    found = func.vmap(gradients, (None, 0))(trained, x)
    for index, row in enumerate(x):
        expected = torch.autograd.grad(by_formula(layer, row).sin().sum(), list(trained.values()))
        torch.testing.assert_close([part[index] for part in found.values()], list(expected))


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(device, dynamic):
    layer = SKLinear(13, 11, 5, device=device)
    torch.compiler.reset()

    def model(x):
        return layer(x.to(layer.weight.dtype)) + x @ layer.weight.T

    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in (3, 9):
        x = torch.randn(rows, 13, device=device)
        torch.testing.assert_close(compiled(x), model(x))
        torch.testing.assert_close(
            *(torch.autograd.grad(run(x).sum(), layer.s2) for run in (compiled, model))
        )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_inference_copies_no_factor(backend):
    layer, x = SKLinear(13, 11, 5), torch.randn(3, 13)
    torch.compiler.reset()
    layer.compile(fullgraph=True, backend=backend)
    copies_its_factors(layer)  # compiles
    assert not copies_its_factors(layer)
    with torch.no_grad():
        layer.u2.neg_()
        torch.testing.assert_close(layer(x).double(), by_formula(layer, x), rtol=1e-5, atol=1e-5)


def test_a_moved_layer_lets_go_of_its_old_memory():
    layer = SKLinear(13, 11, 5).requires_grad_(False)
    layer(torch.ones(13))
    old = weakref.ref(layer.s1.untyped_storage())
    layer.double()
    assert old() is None


def test_it_can_be_traced_and_exported():
    model, x = nn.Sequential(SKLinear(13, 11, 5)), torch.randn(3, 13)
    with torch.no_grad():
        for traced in (torch.fx.symbolic_trace(model), torch.export.export(model, (x,)).module()):
            torch.testing.assert_close(traced(x), model(x))


def _pickled(layer):
    torch.save(layer, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def _reloaded(layer):
    fresh = SKLinear(20, 12, layer.sketch_size, device="meta").to_empty(device="cpu")
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(layer.state_dict())))
    return fresh


@pytest.mark.parametrize("width", [1, 11, 16])
@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        _pickled,
        _reloaded,
        lambda layer: layer.double().float(),
        lambda layer: layer.share_memory(),
    ],
)
def test_copies_give_the_same_output_and_still_copy_nothing_per_call(change, width):
    layer, x = SKLinear(20, 12, width), torch.randn(3, 20)
    expected = layer(x)
    layer = change(layer)
    assert torch.equal(layer(x), expected)
    assert_follows_formula(layer, x)
    assert not copies_its_factors(layer)


def test_any_way_of_changing_a_parameter_is_seen():
    layer, x = SKLinear(20, 12, 11), torch.randn(3, 20)
    changes = [
        lambda: layer.state_dict()["s2"].neg_(),
        lambda: layer.u2.data.neg_(),
        lambda: setattr(layer.s1, "data", -layer.s1.data),
        lambda: setattr(layer, "u1", nn.Parameter(-layer.u1)),
        lambda: layer.load_state_dict(SKLinear(20, 12, 11).state_dict(), assign=True),
        lambda: nn.utils.vector_to_parameters(torch.randn(11 * 32 + 12) / 5, layer.parameters()),
    ]
    for change in changes:
        before = torch.no_grad()(layer)(x)
        change()
        assert not torch.equal(layer(x), before)
        assert_follows_formula(layer, x)
    assert copies_its_factors(layer)


def test_safetensors_saves_the_module(tmp_path):
    saved, fresh, x = SKLinear(20, 12, 11), SKLinear(20, 12, 11), torch.randn(3, 20)
    safetensors.torch.save_model(saved, tmp_path / "layer")
    safetensors.torch.load_model(fresh, tmp_path / "layer")
    assert torch.equal(fresh(x), saved(x))


def test_it_can_be_built_and_cast_in_inference_mode():
    outside = SKLinear(20, 12, 11)
    with torch.inference_mode():
        for layer in (outside.double(), SKLinear(20, 12, 11).double()):
            assert_follows_formula(layer, torch.randn(3, 20).double())
            assert layer.state_dict().keys() == {"s1", "u2", "u1", "s2", "bias"}


def test_the_weight_acts_as_the_dense_matrix():
    layer, x = SKLinear(20, 12, 11), torch.randn(3, 20)
    for weight in (layer.weight, layer.weight.data, torch.cat([layer.weight]), copy.deepcopy(layer.weight)):
        torch.testing.assert_close(weight.double(), dense_weight(layer))
    assert layer.weight.detach().numpy().shape == (12, 20)
    through_weight = nn.functional.linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), layer.s1) for y in (through_weight, layer(x))))


def test_the_weights_metadata_costs_no_product():
    layer = SKLinear(20, 12, 11, dtype=torch.float16)
    with FlopCounterMode(display=False) as counter:
        weight = layer.weight
        facts = weight.shape, weight.size(1), weight.dtype, weight.data.device.type, weight.requires_grad
    assert facts == ((12, 20), 20, torch.float16, "cpu", True)
    assert counter.get_total_flops() == 0


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.zero_(),
        lambda weight: weight.data.normal_(),
        lambda weight: weight.__setitem__(0, 1),
        lambda weight: weight.__imul__(2),
        lambda weight: setattr(weight, "data", torch.ones(12, 20)),
        lambda weight: torch.add(torch.ones(12, 20), 1, out=weight),
        nn.init.kaiming_uniform_,
        nn.init.zeros_,
    ],
)
def test_writing_the_weight_raises_rather_than_doing_nothing(write):
    with torch.no_grad(), pytest.raises(RuntimeError, match="cannot be changed"):
        write(SKLinear(20, 12, 11).weight)


def test_tensor_core_compatibility_needs_a_half_type_and_aligned_features():
    assert SKLinear(1024, 512, 250, dtype=torch.float16).tensor_core_compatible
    assert SKLinear(1000, 504, 8).bfloat16().tensor_core_compatible
    assert not SKLinear(1024, 512, 256).tensor_core_compatible
    assert not SKLinear(1000, 500, 256).half().tensor_core_compatible


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: SKLinear(0, 4), ValueError, "in_features"),
        (lambda: SKLinear(4, 4.0), TypeError, "out_features"),
        (lambda: SKLinear(4, 4, 0), ValueError, "sketch_size"),
        (lambda: SKLinear(4, 4, False), TypeError, "sketch_size"),
        (lambda: SKLinear(4, 4, dtype=torch.int8), TypeError, "dtype"),
        (lambda: SKLinear(4, 4, backend="fast"), ValueError, "backend"),
        (lambda: SKLinear(4, 4)(torch.ones(2, 5)), ValueError, r"input must be \[..., 4\]"),
        (lambda: SKLinear(4, 4)(torch.ones(())), ValueError, r"input must be \[..., 4\]"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
