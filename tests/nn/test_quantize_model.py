"""``quantize_model`` and its files. test_sketch_model.py covers what both conversions share."""

import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

from tests.lattice.oracle import dense
from unmat._core import progress
from unmat.nn import LatticeLinear, SKLinear, load_model, quantize_model, save_model, sketch_model

from . import models
from .models import mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def with_twin(name, device, **options):
    """Return a quantised model, and a dense one with the matrices that its codes stand for."""
    twin = models.build(name).to(device)
    model = copy.deepcopy(twin)
    report = quantize_model(model, **options)
    assert [layer.reason for layer in report.skipped] == ["its weight is tied"]
    for line in report.converted:
        layer, matrix = twin.get_submodule(line.name), dense(model.get_submodule(line.name).matrix)
        weight = layer.weight.data if isinstance(layer, nn.Linear) else layer.weight.data.T
        assert (matrix - weight).norm() < 0.3 * weight.norm()
        weight.copy_(matrix)
    return model, twin


def batch_on(name, device):
    return {key: value.to(device) for key, value in models.batch(name).items()}


@pytest.mark.parametrize("name", models.BUILDERS)
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_transformer_runs_and_generates_as_its_dense_twin(device, name, calibrated):
    batch = batch_on(name, device)
    model, twin = with_twin(name, device, calibration=[batch] if calibrated else None)
    torch.testing.assert_close(model(**batch).logits, twin(**batch).logits, atol=1e-4, rtol=1e-4)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if name != "bert":
        prompt, options = batch["input_ids"][:1], {"min_new_tokens": 5, "max_new_tokens": 5}
        assert torch.equal(model.generate(prompt, **options), twin.generate(prompt, **options))


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_transformer_compiles_whole_and_runs_in_half_precision(device, name):
    (model, twin), tokens = with_twin(name, device), batch_on(name, device)["input_ids"]
    torch.compiler.reset()
    compiled, expected = torch.compile(model, fullgraph=True, backend="aot_eager"), twin(tokens).logits
    torch.testing.assert_close(compiled(tokens).logits, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(model.half()(tokens).logits.float(), expected, atol=5e-3, rtol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_generate_compiles_it_with_a_static_cache(name):
    (model, twin), prompt = with_twin(name, "cuda"), batch_on(name, "cuda")["input_ids"][:1]
    torch.compiler.reset()
    options = {"min_new_tokens": 8, "max_new_tokens": 8}
    found = model.generate(prompt, cache_implementation="static", **options)
    assert torch.equal(found, twin.generate(prompt, **options))


@pytest.mark.parametrize("calibrated", [False, True])
def test_the_report_is_true(calibrated):
    model, x = mlp(128, 64, 200), torch.randn(300, 128)
    original = copy.deepcopy(model)
    report = quantize_model(model, bits=3, calibration=x.split(70) if calibrated else None, seed=4)
    for line, inputs in zip(report.layers, (x, original[:2](x)), strict=True):
        layer, weight = model.get_submodule(line.name), original.get_submodule(line.name).weight.double()
        probes = inputs.double() if calibrated else torch.eye(line.in_features).double()
        lost = (probes @ (dense(layer.matrix) - weight).T).norm() / (probes @ weight.T).norm()
        assert line.error == pytest.approx(lost.item(), rel=1e-4)
        assert line.bytes_after == weight.numel() * 3 // 8 + 4 * len(weight)
    assert str(report).endswith("2 of 2 layers converted; their bytes 83,968 -> 8,928")
    assert "3-bit, error 0.1" in str(report)


def test_layers_that_would_grow_or_match_skip_stay():
    report = quantize_model(mlp(8, 64, 64, 64), skip="4")
    assert [layer.reason for layer in report.layers] == [
        "its codes would be no smaller",
        None,
        "it matches skip",
    ]


def test_a_failure_names_the_layer_and_changes_nothing():
    model = mlp(64, 64, 64)
    model[2].weight.data[0, 0] = float("inf")
    with pytest.raises(ValueError, match=r"2\.weight holds NaN, an infinity"):
        quantize_model(model)
    with pytest.raises(ValueError, match="bits must be"):
        quantize_model(model, bits=8)
    assert type(model[0]) is nn.Linear


def test_progress_counts_layers_and_not_their_rows(monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    quantize_model(mlp(256, 256, 256))
    shown = capsys.readouterr().err
    assert "converting" in shown
    assert "encoding" not in shown


@pytest.mark.parametrize("name", models.BUILDERS)
@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_a_transformer_round_trips(device, path, name, start):
    saved, batch = with_twin(name, device, seed=77)[0], batch_on(name, device)
    save_model(saved, path)
    with torch.device(start):
        fresh = models.build(name)
    load_model(fresh, path, device=device)
    assert torch.equal(fresh(**batch).logits, saved(**batch).logits)
    assert repr(fresh) == repr(saved)


def test_a_model_with_both_kinds_of_layer_keeps_the_files_type(path):
    saved, x = mlp(64, 64, 64).bfloat16(), torch.randn(3, 64).bfloat16()
    sketch_model(saved, ratio=0.5, skip="2")
    quantize_model(saved, bits=2)
    save_model(saved, path)
    with torch.device("meta"):
        fresh = load_model(mlp(64, 64, 64), path)
    assert (type(fresh[0]), type(fresh[2]), fresh[2].weight.dtype) == (
        SKLinear,
        LatticeLinear,
        torch.bfloat16,
    )
    assert torch.equal(fresh(x), saved(x))


def test_a_quantised_model_takes_a_file_whole_or_not_at_all(path):
    saved, x = mlp(64, 64, 64), torch.randn(3, 64)
    quantize_model(saved, seed=1)
    save_model(saved, path)
    same, longer, coarser = mlp(64, 64, 64), mlp(64, 64, 64, 64), mlp(64, 64, 64)
    for model, bits in ((same, 4), (longer, 4), (coarser, 3)):
        quantize_model(model, bits=bits, seed=2)
    assert torch.equal(load_model(same, path)(x), saved(x))
    for model, message in ((longer, "Missing"), (coarser, "bits=4.*bits=3")):
        before = model(x)
        with pytest.raises(ValueError, match=message):
            load_model(model, path)
        assert torch.equal(model(x), before)


def _with_every_kind():
    """The logits that it gave when it was saved are a buffer."""
    config = transformers.MixtralConfig(**models.SMALL | {"num_hidden_layers": 1}, num_local_experts=2)
    config.tie_word_embeddings = True
    model = transformers.MixtralForCausalLM(config).eval()
    model.register_buffer("expected", torch.zeros(1, 5, 50))
    return model


@pytest.mark.parametrize("kind", ["file", "folder"])
def test_what_was_saved_with_experts_and_embeddings_loads(kind):
    stored = Path(__file__).with_name("version_2.safetensors")
    expected = safetensors.torch.load_file(stored)["expected"]
    if kind == "file":
        model = load_model(_with_every_kind(), stored)
    else:
        model = transformers.MixtralForCausalLM.from_pretrained(stored.with_name("pretrained_version_1"))
    torch.testing.assert_close(model(torch.arange(5)[None]).logits, expected, atol=1e-4, rtol=1e-4)


def test_a_file_of_version_1_loads():
    """The file holds the dense weight too, as a buffer."""
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(70, 3, bias=False))
        model.register_buffer("expected", torch.empty(3, 70))
    load_model(model, Path(__file__).with_name("version_1_quantized.safetensors"))
    torch.testing.assert_close(model(torch.eye(70)).T, model.expected)
