"""LoRA on converted layers, against LoRA on their dense twins."""

import copy
import subprocess
import sys

import peft
import pytest
import torch
from torch import nn

from unmat.nn import LatticeLinear, SKLinear, dequantize_model, quantize_model, sketch_model

from . import models

pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense", "ignore:fan_in_fan_out")
CONVERSIONS = {"quantised": quantize_model, "sketched": lambda model: sketch_model(model, ratio=0.5)}


def adapted(model, targets="all-linear", **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, **options))


def trained(model, tokens):
    optimiser = torch.optim.SGD([one for one in model.parameters() if one.requires_grad], 0.3)
    for _ in range(3):
        optimiser.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimiser.step()
    return model


def dense_twin(model, name):
    twin = models.build(name).to(model.device)
    twin.load_state_dict(model.state_dict(), strict=False)
    for path, layer in model.named_modules():
        if isinstance(layer, (LatticeLinear, SKLinear)):
            twin.get_submodule(path).weight.data.copy_(layer.weight)
    return twin


@pytest.mark.parametrize("kind", CONVERSIONS)
@pytest.mark.parametrize(
    ("name", "targets", "options"),
    [("llama", "all-linear", {}), ("gpt2", "all-linear", {}), ("llama", None, {"use_dora": True})],
)
def test_adapters_train_save_reload_and_merge(device, tmp_path, kind, name, targets, options):
    CONVERSIONS[kind](base := models.build(name).to(device))
    tokens = torch.randint(3, 50, (2, 7), device=device)
    ours, twin = (
        trained(adapted(one, targets, **options), tokens)
        for one in (copy.deepcopy(base), dense_twin(base, name))
    )
    expected = twin(tokens).logits
    assert (expected - base(tokens).logits).abs().max() > 1e-3
    ours.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(copy.deepcopy(base), tmp_path / "adapter")
    merged = copy.deepcopy(again).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    with torch.no_grad():
        for model in (
            ours,
            again,
            merged,
            type(base).from_pretrained(tmp_path / "merged", device_map=device),
        ):
            torch.testing.assert_close(model(tokens).logits, expected, atol=1e-4, rtol=1e-4)
        assert repr(again.unload()) == repr(base)
        assert torch.equal(again.get_base_model()(tokens).logits, base(tokens).logits)


def test_quantize_model_leaves_adapters_alone():
    tokens = torch.randint(3, 50, (2, 7))
    model = trained(adapted(models.build("llama"), modules_to_save=["lm_head"]), tokens)
    before = {name: one for name, one in model.named_parameters() if one.requires_grad}
    report = quantize_model(model, calibration=tokens)
    assert [line.name.rpartition(".")[2] for line in report.converted] == ["base_layer"] * 14
    assert sum(line.reason == "it is part of an adapter" for line in report.skipped) == 29
    after = dict(model.named_parameters())
    assert all(after[name] is one and one.requires_grad for name, one in before.items())
    expected = model(tokens).logits
    torch.testing.assert_close(dequantize_model(model)(tokens).logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", models.MIXTURES)
def test_a_mixture_trains_adapters_through_its_coded_experts(name):
    quantize_model(base := models.build(name), embeddings=True)
    tokens = torch.randint(3, 50, (2, 7))
    ours, twin = (
        trained(adapted(one, ["q_proj", "v_proj"]), tokens)
        for one in (dequantize_model(copy.deepcopy(base)), base)
    )
    torch.testing.assert_close(ours(tokens).logits, twin(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", models.MIXTURES)
def test_all_linear_on_a_mixture(name):
    quantize_model(model := models.build(name))
    tokens = torch.randint(3, 50, (2, 7))
    before, model = model(tokens).logits, trained(adapted(model), tokens)
    after = model(tokens).logits
    assert (after - before).abs().max() > 1e-3
    torch.testing.assert_close(model.merge_and_unload()(tokens).logits, after, atol=1e-4, rtol=1e-4)


def test_a_coded_head_that_is_trained_in_full_and_an_adapted_embedding_merge_too():
    quantize_model(base := models.build("llama"), embeddings=True)
    tokens = torch.randint(3, 50, (2, 7))
    for targets, options in ((["q_proj"], {"modules_to_save": ["lm_head"]}), (["embed_tokens"], {})):
        ours, twin = (
            trained(adapted(one, targets, **options), tokens).merge_and_unload()
            for one in (copy.deepcopy(base), dequantize_model(copy.deepcopy(base)))
        )
        torch.testing.assert_close(ours(tokens).logits, twin(tokens).logits, atol=1e-4, rtol=1e-4)


def test_a_plain_model_may_be_converted_before_peft_is_imported():
    program = (
        "import torch, unmat; model = torch.nn.Sequential(torch.nn.Linear(64, 64)); "
        "unmat.nn.quantize_model(model); import peft; "
        "model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules='all-linear')); "
        "print(model.get_nb_trainable_parameters()[0])"
    )
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip()
        == b"256"
    )


def test_our_layers_are_not_linear_layers_afterwards():
    quantize_model(model := models.mlp(64, 64, 64))
    with pytest.raises(ValueError, match="not found"):
        adapted(model, ["nothing"])
    assert not isinstance(adapted(model, ["0"]).get_base_model()[2], nn.Linear)
