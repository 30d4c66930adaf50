import copy
import sys
import threading

import pytest
import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from unmat._core import progress
from unmat.nn import SKLinear, _calibration, sketch_model

from . import models
from .models import dense_weight, mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense", "ignore:.*nested.tensor")


def make_low_rank(model, rank=4):
    """Then conversion loses nothing, and any change of the output is a fault."""
    for layer in model.modules():
        if isinstance(layer, (nn.Linear, Conv1D)):
            u, s, vh = torch.linalg.svd(layer.weight.detach())
            layer.weight.data.copy_(u[:, :rank] * s[:rank] @ vh[:rank])
    return model


def fitted_weights(model, calibration):
    model = copy.deepcopy(model).double()
    report = sketch_model(model, ratio=0.5, calibration=calibration)
    assert report.converted
    return {layer.name: dense_weight(model.get_submodule(layer.name)) for layer in report.converted}


def reasons(report):
    return {layer.name: layer.reason for layer in report.skipped}


@pytest.mark.parametrize("name", models.BUILDERS)
@pytest.mark.parametrize("calibrated", [False, True])
def test_a_transformer_keeps_its_outputs_and_its_tied_head(device, name, calibrated):
    model, batch = make_low_rank(models.build(name)).to(device), models.batch(name)
    on_device = {key: value.to(device) for key, value in batch.items()}
    expected = model(**on_device).logits
    report = sketch_model(model, ratio=0.5, calibration=[batch] if calibrated else None)
    torch.testing.assert_close(model(**on_device).logits, expected, atol=1e-4, rtol=1e-4)
    assert list(reasons(report).values()) == ["its weight is tied"]
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    if name != "bert":
        assert model.generate(on_device["input_ids"][:1], min_new_tokens=2, max_new_tokens=2).numel() > 2


@pytest.mark.parametrize("ratio", [0.1, 0.3, 0.5, 1])
def test_each_layer_keeps_the_ratio_and_the_report_is_true(ratio):
    model, x = mlp(100, 60, 200), torch.randn(300, 100)
    dense = copy.deepcopy(model)
    report = sketch_model(model, ratio=ratio, calibration=iter(x.split(70)))
    assert [line.name for line in report.converted] == ["0", "2"]
    for line, inputs in zip(report.layers, (x, dense[:2](x)), strict=True):
        layer, original = model.get_submodule(line.name), dense.get_submodule(line.name)
        weights = sum(value.numel() for value in layer.parameters() if value.dim() == 2)
        assert 0 <= ratio * original.weight.numel() - weights < sum(original.weight.shape)
        assert (line.weights_before, line.weights_after) == (original.weight.numel(), weights)
        lost = (layer(inputs) - original(inputs)).norm() / (original(inputs) - original.bias).norm()
        assert line.error == pytest.approx(lost.item(), rel=1e-3)
        torch.testing.assert_close(
            layer(inputs), SKLinear.from_linear(original, line.sketch_size, calibration=inputs)(inputs)
        )
        assert f"width {layer.sketch_size}," in str(report)


@pytest.mark.parametrize("name", models.BUILDERS)
def test_padded_batches_fit_as_their_sequences_do_alone(name):
    model, batch = models.build(name), models.batch(name)

    def unpadded(row):
        masks = {
            key: batch["decoder_attention_mask" if "decoder" in key else "attention_mask"] for key in batch
        }
        return {key: value[row][masks[key][row] == 1][None] for key, value in batch.items()}

    alone = fitted_weights(model, [unpadded(row) for row in range(3)])
    torch.testing.assert_close(fitted_weights(model, batch), alone, atol=1e-4, rtol=0)


def test_ignored_labels_mark_a_decoders_padding():
    model, batch = models.build("t5"), models.batch("t5")
    real, labels = batch.pop("decoder_attention_mask"), batch.pop("decoder_input_ids")
    by_mask = fitted_weights(model, [{**batch, "labels": labels, "decoder_attention_mask": real}])
    by_labels = fitted_weights(model, [{**batch, "labels": labels.masked_fill(real == 0, -100)}])
    torch.testing.assert_close(by_labels, by_mask, atol=1e-4, rtol=0)


@pytest.mark.parametrize("batch_first", [False, True])
def test_pytorchs_own_transformer_ignores_padding(batch_first):
    model, lengths = (
        nn.Transformer(16, 2, 2, 2, 32, batch_first=batch_first),
        ([5, 2, 3, 4, 1], [1, 5, 5, 2, 3]),
    )
    source, target = torch.randn(2, 5, 5, 16, dtype=torch.float64)
    source_padding, target_padding = torch.arange(5) >= torch.tensor(lengths)[..., None]
    order = (lambda x: x) if batch_first else (lambda x: x.transpose(0, 1))
    padded = {"src": order(source), "tgt": order(target), "tgt_key_padding_mask": target_padding}
    padded |= dict.fromkeys(("src_key_padding_mask", "memory_key_padding_mask"), source_padding)
    alone = [
        {"src": source[i, :m], "tgt": target[i, :n]} for i, (m, n) in enumerate(zip(*lengths, strict=True))
    ]
    torch.testing.assert_close(fitted_weights(model, [padded]), fitted_weights(model, alone))


@pytest.mark.parametrize("skip", [(), "layers.0"])
def test_parents_that_read_the_weight_keep_working(skip):
    model = make_low_rank(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 64, batch_first=True), 2)
    ).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)[~padding]
    report = sketch_model(model, ratio=0.5, skip=skip)
    assert isinstance(model.layers[1].linear1, SKLinear)
    assert reasons(report)["layers.1.self_attn.out_proj"] == "its parent multiplies by its weight"
    for recording in (True, False):
        with torch.set_grad_enabled(recording):
            torch.testing.assert_close(model(x, src_key_padding_mask=padding)[~padding], expected)


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read = nn.Linear(32, 32), Conv1D(20, 32)

    def forward(self, x):
        return self.called(input=x) @ self.read.weight + self.read.bias


@pytest.mark.parametrize("calibrated", [False, True])
def test_a_layer_that_is_only_read_keeps_working(calibrated):
    model, x = make_low_rank(Reader()), torch.randn(40, 32)
    expected = model(x)
    report = sketch_model(model, ratio=0.5, calibration=x if calibrated else None)
    assert reasons(report) == ({"read": "calibration never reached it"} if calibrated else {})
    torch.testing.assert_close(model(x), expected)


def test_a_shared_layer_stays_shared():
    shared = nn.Linear(32, 32)
    model = nn.Sequential(shared, nn.Tanh(), shared)
    assert len(sketch_model(model, ratio=0.5, calibration=torch.randn(9, 32)).layers) == 1
    assert isinstance(model[0], SKLinear)
    assert model[0] is model[2]
    assert model[0].bias is shared.bias


def test_layers_that_a_product_cannot_replace_are_left_with_a_reason():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        {
            "wide": nn.Linear(1000, 300),
            "head": nn.Linear(40, 4),
            "gate": nn.Linear(1000, 1),
            "scaled": Scaled(40, 40),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(40, 40)),
            "hooked": nn.Linear(40, 40),
            "lazy": nn.LazyLinear(40),
            "hollow": nn.Linear(40, 40, device="meta"),
            "first": nn.Linear(40, 40),
            "alias": nn.Linear(40, 40),
        }
    )
    model.hooked.register_forward_hook(lambda *_: None)
    model.alias.weight = nn.Parameter(model.first.weight.data)
    before = dict(model)
    found = reasons(sketch_model(model, ratio=0.25))
    assert [name for name in model if model[name] is not before[name]] == ["wide"]
    words = ["narrow", "too small", "more than", "more than", "hooks", "hooks", "ordinary", "tied", "tied"]
    assert [word in reason for word, reason in zip(words, found.values(), strict=True)] == [True] * 9


@pytest.mark.parametrize(("skip", "left"), [("0", 2), (["*.2"], 2), (["0.*", "1.0"], 3), ("[01]", 4)])
def test_skip_takes_globs_and_covers_what_is_inside(skip, left):
    model = nn.Sequential(mlp(32, 32, 32), mlp(32, 32, 32))
    assert list(reasons(sketch_model(model, ratio=0.5, skip=skip)).values()) == ["it matches skip"] * left
    assert sum(isinstance(layer, nn.Linear) for layer in model.modules()) == left


def test_several_passes_give_the_same_fit(monkeypatch):
    model, batches = mlp(32, 48, 32, 40), torch.randn(3, 20, 32, dtype=torch.float64).unbind()
    at_once = fitted_weights(model, batches)
    monkeypatch.setattr(_calibration, "_PASS_BYTES", 1)
    monkeypatch.setattr("unmat._core.gram._CHUNK_VALUES", 300)
    torch.testing.assert_close(fitted_weights(model, iter(batches)), at_once)


def test_calibration_leaves_no_trace():
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 32).eval())
    x, dense = torch.randn(9, 32), model[0]
    state = torch.get_rng_state()
    sketch_model(model, ratio=0.5, calibration=[x])
    assert [layer.training for layer in model] == [True, True, True, False]
    assert model[1].num_batches_tracked == 0
    assert not dense._forward_hooks
    assert torch.equal(torch.get_rng_state(), state)


def test_it_warns_when_most_weights_stay_dense(recwarn):
    sketch_model(nn.Sequential(nn.Embedding(9000, 32), nn.Linear(32, 32)), ratio=0.5)
    assert not recwarn
    model = mlp(32, 32)
    model.experts = nn.Parameter(torch.ones(3, 32, 32))
    with pytest.warns(UserWarning, match="75% .* the largest being experts") as caught:
        sketch_model(model, ratio=0.5)
    assert caught[0].filename == __file__


def test_a_long_conversion_shows_its_progress(monkeypatch):
    shown, calls = threading.Event(), []

    class Terminal:
        def isatty(self):
            return True

        def flush(self):
            pass

        def write(self, text):
            if "0 of 2 layers" in text:
                shown.set()

    model = mlp(32, 32, 32)
    model[1].register_forward_hook(lambda *_: calls.append(shown.wait(60)))
    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    sketch_model(model, ratio=0.5, calibration=torch.ones(2, 32))
    assert calls == [True]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"ratio": 0}, ValueError, "ratio"),
        ({"ratio": 1.01}, ValueError, "ratio"),
        ({"ratio": "half"}, TypeError, "ratio"),
        ({"skip": ["0", "head"]}, ValueError, "'head', which matches no module"),
        ({"skip": [0]}, TypeError, "skip must"),
        ({"calibration": []}, ValueError, "no batch"),
        ({"calibration": [(torch.ones(2, 32), 1)]}, TypeError, "got tuple"),
        ({"calibration": [torch.ones(2, 32), torch.ones(2, 31)]}, RuntimeError, "shapes"),
        ({"calibration": [torch.full((2, 32), torch.nan)]}, ValueError, "calibration gives 0 an input"),
        ({}, ValueError, "weight of 2 holds NaN"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(options, error, message):
    model = mlp(32, 32, 32)
    model[2].weight.data[0, 0] = torch.nan
    layers = list(model)
    with pytest.raises(error, match=message):
        sketch_model(model, **{"ratio": 0.5, **options})
    assert list(model) == layers
    assert all(layer.training and not layer._forward_hooks for layer in layers)


def test_the_model_must_hold_layers():
    with pytest.raises(ValueError, match="from_linear"):
        sketch_model(nn.Linear(8, 8), ratio=0.5)
    with pytest.raises(TypeError, match="model must"):
        sketch_model({}, ratio=0.5)
