"""Experts, embeddings, shared inputs and the calibration of whole models."""

import copy
import io
import threading

import pytest
import torch
from torch import nn

from tests.lattice.oracle import dense
from unmat.lattice import _layer_ops
from unmat.nn import LatticeLinear, _energies, dequantize_model, quantize_model

from . import models

pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense")
TOKENS = torch.arange(3, 21).view(2, 9)


def with_twin(name, device, **options):
    """Return a quantised model, its report, and a dense one with the matrices that its codes stand for."""
    twin = models.build(name).to(device)
    for path, bias in twin.named_parameters():
        if path.endswith("proj_bias"):
            bias.data.normal_(0, 0.1)
    report = quantize_model(model := copy.deepcopy(twin), **options)
    for line in report.converted:
        path, _, stack = line.name.rpartition(".")
        if path.endswith("experts"):
            weight, layer = twin.get_parameter(line.name).data, model.get_submodule(path).tables[stack]
            weight = weight.mT if name == "gpt-oss" else weight
        else:
            weight, layer = twin.get_submodule(line.name).weight.data, model.get_submodule(line.name)
        matrix = dense(getattr(layer, "table", layer).matrix).view(weight.shape)
        assert (matrix - weight).norm() < 0.3 * weight.norm()
        weight.copy_(matrix)
    return model, report, twin


@pytest.mark.parametrize("calibrated", [False, True])
@pytest.mark.parametrize("name", [*models.MIXTURES, *models.OTHERS, "llama", "bert"])
def test_every_matrix_is_coded_and_the_model_is_its_dense_twin(device, name, calibrated):
    tokens = TOKENS.to(device)
    model, _, twin = with_twin(name, device, embeddings=True, calibration=tokens if calibrated else None)
    left = [path for path, one in model.named_parameters() if one.dim() > 1]
    assert all(any(word in path for word in ("gate.", "router", "bias", "position", "type")) for path in left)
    pickled = io.BytesIO()
    torch.save(model, pickled)
    pickled.seek(0)
    restored = dequantize_model(copy.deepcopy(model))
    for one in (model, torch.load(pickled, weights_only=False), restored):
        with torch.no_grad():
            torch.testing.assert_close(one(tokens).logits, twin(tokens).logits, atol=1e-4, rtol=1e-4)
    assert [path for path, _ in restored.named_modules()] == [path for path, _ in twin.named_modules()]
    assert sorted(dict(restored.named_parameters())) == sorted(dict(twin.named_parameters()))


@pytest.mark.parametrize("name", ["qwen3-moe", "gemma"])
def test_such_a_model_compiles_whole_and_follows_casts(device, name):
    (model, _, twin), tokens = with_twin(name, device, embeddings=True), TOKENS.to(device)
    torch.compiler.reset()
    with torch.no_grad():
        compiled, expected = torch.compile(model, fullgraph=True, backend="aot_eager"), twin(tokens).logits
        for _ in range(2):
            torch.testing.assert_close(compiled(tokens).logits, expected, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(model.double()(tokens).logits.float(), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_repeated_calls_of_experts_follow_their_inputs_and_their_codes(device):
    pairs = [with_twin("qwen3-moe", device, seed=seed) for seed in (0, 1)]
    (ours, theirs), (other, its_twin) = (
        [one.model.layers[0].mlp.experts for one in (model, twin)] for model, _, twin in pairs
    )
    for step, tokens in enumerate((1, 1, 1, 1, 3, 3, 3, 3, 3)):
        if step == 3:
            ours.load_state_dict(other.state_dict(), assign=True)
            theirs = its_twin
        weights, chosen = torch.rand(tokens, theirs.num_experts, device=device).topk(2)
        x = torch.randn(tokens, theirs.hidden_dim, device=device)
        found = ours(x, chosen.int() if step == 7 else chosen, weights)
        torch.testing.assert_close(found, theirs(x, chosen, weights), atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match=r"top_k_weights must be \[3, 2\]"):
        ours(x, chosen, weights[:, :1])


@torch.no_grad()
@pytest.mark.parametrize("change", ["activation", "hook", "gate"])
def test_experts_keep_a_gate_that_the_user_has_changed(device, change):
    model, _, twin = with_twin("qwen3-moe", device)
    for experts in (one.model.layers[0].mlp.experts for one in (model, twin)):
        if change == "activation":
            experts.act_fn = nn.Softplus()
        elif change == "hook":
            experts.act_fn.register_forward_hook(lambda module, inputs, output: output + 9)
        else:
            experts._apply_gate = lambda both: both.chunk(2, -1)[1]
    tokens = TOKENS.to(device)
    torch.testing.assert_close(model(tokens).logits, twin(tokens).logits, atol=1e-4, rtol=1e-4)


def test_a_tied_head_stores_nothing_and_a_bad_token_is_refused():
    quantize_model(model := models.build("llama"), embeddings=True)
    assert not model.lm_head.state_dict()
    for token in (-1, 50):
        with pytest.raises(IndexError):
            model(torch.tensor([[token]]))
    report = quantize_model(models.build("llama"), embeddings=True, skip="lm_head")
    assert [line.reason for line in report.skipped] == ["its weight is tied", "it matches skip"]


def test_calibrated_experts_err_less_on_their_tokens():
    model, tokens = models.build("mixtral"), torch.randint(3, 8, (4, 20))
    errors = []
    for calibration in (tokens, None):
        quantize_model(
            coded := copy.deepcopy(model), bits=2, calibration=calibration, skip=["*attn", "lm_head"]
        )
        errors.append((coded(tokens).logits - model(tokens).logits).norm())
    assert errors[0] < 0.7 * errors[1]


@pytest.fixture
def products(monkeypatch):
    """How many matrices each product had."""
    counts, at_once = [], _layer_ops._at_once
    monkeypatch.setattr(
        _layer_ops, "_at_once", lambda x, some, *rest: counts.append(len(some)) or at_once(x, some, *rest)
    )
    return counts


def test_layers_that_read_one_input_share_a_product(device, products):
    quantize_model(model := models.build("llama").to(device))
    expected = model(TOKENS.to(device)).logits
    products.clear()
    with torch.inference_mode():
        assert torch.equal(model(TOKENS.to(device)).logits, expected)
    assert products == [3, 1, 2, 1] * 2


@torch.inference_mode()
def test_sharing_never_gives_a_stale_product():
    quantize_model(model := models.build("llama"))
    attention, x = model.model.layers[0].self_attn, torch.randn(3, 32)
    attention.q_proj(x)
    torch.testing.assert_close(attention.k_proj(x.neg_()), x @ attention.k_proj.weight.T)
    twin = dequantize_model(copy.deepcopy(model))
    for one in (model, twin):
        one.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].mul_(3))
        one.model.layers[1].mlp.up_proj = twin.model.layers[0].mlp.up_proj
    torch.testing.assert_close(model(TOKENS).logits, twin(TOKENS).logits, atol=1e-4, rtol=1e-4)


class Mixer(nn.Module):
    """What it does between its blocks depends on all that came before."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(models.mlp(64, 64) for _ in range(3))
        self.head = nn.Linear(64, 64)

    def forward(self, x):
        total = 0
        for block in self.blocks:
            total = total + block(x)
            x = (x * total).tanh()
        return self.head(x)


@pytest.mark.parametrize("lent", [False, True])
def test_each_block_is_calibrated_on_the_quantised_ones_before_it(device, lent):
    home = "cpu" if lent else device
    original, x = Mixer().to(home), torch.randn(90, 64, device=home)
    model, inputs = copy.deepcopy(original), {}
    report = quantize_model(model, bits=2, calibration=x.split(40), device=device if lent else None)
    for line in report.layers:
        model.get_submodule(line.name).register_forward_pre_hook(
            lambda _, x, name=line.name: inputs.update({name: x[0]})
        )
    model(x)
    for line in report.layers:
        probes, weight = inputs[line.name].double(), original.get_submodule(line.name).weight.double()
        lost = probes @ (dense(model.get_submodule(line.name).matrix) - weight).T
        assert line.error == pytest.approx((lost.norm() / (probes @ weight.T).norm()).item(), rel=1e-4)
    assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {
        torch.device(home).type
    }


@pytest.mark.cuda
def test_the_gpu_holds_one_block_at_a_time():
    model = nn.Sequential(
        *(models.mlp(256, 16_384, 256)[:1].append(nn.AdaptiveAvgPool1d(256)) for _ in range(24))
    )
    size, peaks = sum(one.nbytes for one in model.parameters()), []
    for part in (copy.deepcopy(model[:2]), model):
        torch.cuda.reset_peak_memory_stats()
        quantize_model(part, calibration=torch.randn(64, 256), device="cuda")
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] - peaks[0] < size / 100


@pytest.mark.parametrize("fault", ["weight", "batch"])
def test_a_failure_in_a_late_block_changes_nothing_and_leaves_no_thread(fault):
    model, batches = Mixer(), [torch.randn(5, 64), torch.randn(5, 64 - (fault == "batch"))]
    model.blocks[2][0].weight.data[0, 0] = torch.inf if fault == "weight" else 0
    before, threads = repr(model), threading.active_count()
    with pytest.raises(ValueError if fault == "weight" else RuntimeError, match=r"blocks\.2|shapes"):
        quantize_model(model, calibration=batches)
    assert (repr(model), threading.active_count(), model.training) == (before, threads, True)
    assert torch.is_grad_enabled()
    assert not any("forward" in vars(part) or part._forward_hooks for part in model.modules())


@pytest.mark.parametrize("calibrated", [False, True])
def test_the_column_of_one_huge_weight_is_spared_though_no_sample_used_it(calibrated):
    model = models.mlp(1024, 512)
    model[0].weight.data[7, 300] = 20 * model[0].weight.std()
    weight, plain = model[0].weight.double(), LatticeLinear.from_linear(model[0])
    quantize_model(model, calibration=torch.randn(4096, 1024) if calibrated else None)
    ours, theirs = ((dense(layer.matrix) - weight).square().mean(0) for layer in (model[0], plain))
    assert ours[300] < 0.1 * theirs[300]
    assert ours.mean() < 1.1 * theirs.mean()


@pytest.mark.parametrize("features", [192, 2048 + 70])
def test_without_a_calibration_unusual_columns_are_spared(features):
    model = models.mlp(features, 128)
    model[0].weight.data[:, 5] *= 0.2
    model[0].weight.data[:, -9] *= 5
    model[0].weight.data[:, 20:60] = 0
    weight, plain = model[0].weight.double(), LatticeLinear.from_linear(model[0])
    quantize_model(model)
    ours, theirs = ((dense(layer.matrix) - weight).square().mean(0) for layer in (model[0], plain))
    assert (ours[[5, -9]] < 0.2 * theirs[[5, -9]]).all()
    assert ours.mean() < 1.3 * theirs.mean()
    assert _energies.guessed_energies(torch.randn(512, 64)) is None
    assert _energies.guessed_energies(torch.randn(1024, 2048)) is None
    assert _energies.guessed_energies(torch.zeros(4, 64)) is None
