"""Converted models in Transformers: ``from_pretrained``, ``save_pretrained`` and what builds on them."""

import copy
import gc
import json
import subprocess
import sys
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

from unmat.integrations.transformers import LatticeConfig
from unmat.nn import LatticeLinear, SKLinear, _quantizer, load_model, quantize_model, save_model, sketch_model

from . import models

pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense", "ignore:.*offloaded modules")
EVERY = [*models.BUILDERS, *models.MIXTURES, *models.OTHERS]


def logits(model, name="llama"):
    torch.manual_seed(1)
    with torch.no_grad():
        return model(**{key: value.to(model.device) for key, value in models.batch(name).items()}).logits


def assert_same(found, expected, name="llama"):
    ours, theirs = found.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    assert all(ours[key].dtype == theirs[key].dtype and torch.equal(ours[key], theirs[key]) for key in ours)
    assert torch.equal(logits(found, name), logits(expected, name))


def reloaded(model, folder, saving=None, **loading):
    model.save_pretrained(folder, **saving or {})
    fresh, notes = type(model).from_pretrained(folder, output_loading_info=True, **loading)
    assert not any(notes.values()), notes
    return fresh


@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("name", EVERY)
def test_coding_while_loading_is_quantize_model_and_round_trips(device, tmp_path, name, embeddings):
    options, model = {"bits": 3, "seed": 2**63 + 5, "embeddings": embeddings}, models.build(name).to(device)
    loaded = reloaded(
        model, tmp_path / "dense", quantization_config=LatticeConfig(**options), device_map=device
    )
    model = type(model).from_pretrained(tmp_path / "dense", device_map=device)
    quantize_model(model, **options)
    assert_same(loaded, model, name)
    for at, (source, shard) in enumerate(((loaded, "5KB"), (copy.deepcopy(model), "1GB"))):
        again = reloaded(source, tmp_path / str(at), {"max_shard_size": shard}, device_map=device)
        assert_same(again, model, name)
    again.tie_weights()
    assert_same(reloaded(again, tmp_path / "twice", device_map=device), model, name)


def test_a_dense_weight_is_dropped_before_the_next_is_coded(tmp_path, monkeypatch):
    seen, code = [], _quantizer.code

    def watching(candidate, *rest):
        gc.collect()
        assert not any(weight() is not None for weight in seen)
        seen.append(weakref.ref(candidate.layer.weight))
        return code(candidate, *rest)

    monkeypatch.setattr(_quantizer, "code", watching)
    reloaded(models.build("gpt2"), tmp_path, quantization_config=LatticeConfig(skip="*.attn"))
    assert len(seen) == 4


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_a_sketched_and_quantised_model_round_trips_with_its_generation_config(tmp_path, name):
    model = models.build(name).bfloat16()
    model.generation_config.max_new_tokens = 3
    sketch_model(model, ratio=0.5, skip=["*.1"])
    quantize_model(model)
    next(layer for layer in model.modules() if isinstance(layer, SKLinear)).u2.requires_grad_(False)
    fresh = reloaded(model, tmp_path)
    assert_same(fresh, model, name)
    assert fresh.generation_config.max_new_tokens == 3
    assert [one.requires_grad for one in fresh.parameters()] == [
        one.requires_grad for one in model.parameters()
    ]


@pytest.mark.parametrize("embeddings", [False, True])
def test_a_body_and_a_whole_model_load_each_others_checkpoints(tmp_path, embeddings):
    quantize_model(model := models.build("llama"), embeddings=embeddings)
    model.model.save_pretrained(tmp_path / "body")
    assert_same(transformers.LlamaForCausalLM.from_pretrained(tmp_path / "body"), model)
    model.save_pretrained(tmp_path / "whole")
    tokens, body = torch.arange(9)[None], transformers.AutoModel.from_pretrained(tmp_path / "whole")
    assert torch.equal(body(tokens)[0], model.model(tokens)[0])


def test_a_model_from_load_model_saves_itself_too(tmp_path):
    quantize_model(model := models.build("mixtral"), embeddings=True)
    save_model(model, tmp_path / "file")
    with torch.device("meta"):
        fresh = models.build("mixtral")
    assert_same(reloaded(load_model(fresh, tmp_path / "file"), tmp_path / "folder"), model)


_STRANGER = """
import sys, transformers
for folder in sys.argv[1:]:
    for options in ({}, {"ignore_mismatched_sizes": True}):
        try:
            transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
        except (RuntimeError, ValueError):
            print("refused")
assert "unmat" not in sys.modules
import unmat
print(type(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1]).model.layers[0].mlp.up_proj).__name__)
"""


def test_a_process_without_unmat_refuses_our_checkpoints_until_it_is_imported(tmp_path):
    quantize_model(coded := models.build("llama"))
    sketch_model(sketched := models.build("gpt2"), ratio=0.5)
    quantize_model(experts := models.build("mixtral"), skip=["*attn", "lm_head"])
    for at, model in enumerate((coded, sketched, experts)):
        model.save_pretrained(tmp_path / str(at))
    models.build("llama").config.save_pretrained(tmp_path / "3")
    save_model(coded, tmp_path / "3" / "model.safetensors")
    command = [sys.executable, "-c", _STRANGER, *sorted(tmp_path.iterdir())]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["refused"] * 8 + ["LatticeLinear"]


@pytest.mark.parametrize("fault", ["missing", "shape", "newer", "no layers"])
def test_a_damaged_checkpoint_is_refused(tmp_path, fault):
    quantize_model(model := models.build("llama"))
    model.save_pretrained(tmp_path)
    tensors, key = (
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
        "model.layers.1.mlp.up_proj.codes",
    )
    config = json.loads((tmp_path / "config.json").read_text())
    if fault == "missing":
        del tensors[key]
    if fault == "shape":
        tensors[key] = tensors[key][1:]
    config["quantization_config"] |= {"newer": {"version": 2}, "no layers": {"layers": None}}.get(fault, {})
    safetensors.torch.save_file(
        {name: value.clone() for name, value in tensors.items()}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=f"{key}|Upgrade unmat|no layers"):
        type(model).from_pretrained(tmp_path)


def test_bad_options_are_named(tmp_path):
    for option, error in (
        ("bits", ValueError),
        ("seed", ValueError),
        ("skip", TypeError),
        ("embeddings", TypeError),
    ):
        with pytest.raises(error, match=option):
            LatticeConfig(**{option: -(2**70)})
    with pytest.raises(ValueError, match="matches no module"):
        reloaded(models.build("gpt2"), tmp_path, quantization_config=LatticeConfig(skip="mlp"))


@pytest.mark.parametrize("how", ["while loading", "from a checkpoint", "afterwards", "calibrated"])
def test_a_model_that_is_spread_over_devices(device, tmp_path, how):
    model, batches = models.build("opt").to(device), [models.batch("opt")] if how == "calibrated" else None
    places = {
        name: str(device)
        for name, part in model.named_modules()
        if "layers" not in name and not [*part.children()]
    }
    places |= {"model.decoder.layers.0": "disk", "model.decoder.layers.1": "cpu"}
    places = {name: 0 if place == "cuda" else place for name, place in places.items()}
    loading = {"device_map": places, "offload_folder": tmp_path / "offload"}
    if how == "while loading":
        spread = reloaded(model, tmp_path / "dense", quantization_config=LatticeConfig(seed=3), **loading)
    elif how != "from a checkpoint":
        spread = reloaded(model, tmp_path / "dense", **loading)
        assert len(quantize_model(spread, seed=3, calibration=batches).converted) == 12
    quantize_model(model, seed=3, calibration=batches)
    if how == "from a checkpoint":
        spread = reloaded(model, tmp_path / "coded", **loading)
    torch.testing.assert_close(logits(spread), logits(model))
    torch.testing.assert_close(logits(reloaded(spread, tmp_path / "again", device_map=device)), logits(model))


def test_a_pipeline_generates_from_a_checkpoint(tmp_path):
    quantize_model(model := models.build("llama"))
    for part in (model, tokenizer := models.tokenizer()):
        part.save_pretrained(tmp_path)
    options, generator = (
        {"max_new_tokens": 4, "do_sample": False},
        transformers.pipeline("text-generation", str(tmp_path)),
    )
    expected = model.generate(**tokenizer("7 8 9", return_tensors="pt"), **options)
    assert (
        generator("7 8 9", return_tensors=True, **options)[0]["generated_token_ids"] == expected[0].tolist()
    )


@pytest.mark.parametrize("convert", [quantize_model, lambda model: sketch_model(model, ratio=0.5)])
def test_a_trainer_writes_checkpoints_and_resumes_from_them(tmp_path, convert):
    convert(start := models.build("opt"))
    data = [{"input_ids": run, "labels": run} for run in torch.randint(3, 50, (8, 6))]
    options = {"max_steps": 2, "save_steps": 1, "per_device_train_batch_size": 4, "use_cpu": True}
    whole, resumed = (
        transformers.Trainer(
            copy.deepcopy(start), transformers.TrainingArguments(tmp_path / name, **options), None, data
        )
        for name in ("whole", "resumed")
    )
    whole.train()
    resumed.train(str(tmp_path / "whole" / "checkpoint-1"))
    assert not torch.equal(logits(whole.model.eval()), logits(start))
    assert_same(resumed.model.eval(), whole.model)
    assert_same(type(start).from_pretrained(tmp_path / "whole" / "checkpoint-2"), whole.model)


def test_dequantize_gives_a_checkpoint_that_needs_no_unmat(tmp_path):
    model = reloaded(
        models.build("mixtral"), tmp_path / "first", quantization_config=LatticeConfig(embeddings=True)
    )
    expected, fresh = logits(model), reloaded(model.dequantize(), tmp_path / "second")
    assert "quantization_config" not in (tmp_path / "second" / "config.json").read_text()
    assert type(fresh.lm_head) is nn.Linear
    assert not any(isinstance(layer, LatticeLinear) for layer in model.modules())
    torch.testing.assert_close(logits(fresh), expected, atol=1e-4, rtol=1e-4)
