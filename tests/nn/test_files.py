import copy
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

from unmat.nn import SKLinear, _files, load_model, save_model, sketch_model
from unmat.sketch import GaussianSketch, SRHTSketch

from . import models
from .models import mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*stay dense")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def converted(model):
    sketch_model(model, ratio=0.5)
    return model


def trainable(model):
    return {name: parameter.requires_grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("name", models.BUILDERS)
@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_a_transformer_round_trips(device, path, name, start):
    saved = converted(models.build(name)).to(device)
    save_model(saved, path)
    with torch.device(start):
        fresh = models.build(name)
    assert load_model(fresh, path, device=device) is fresh
    batch = {key: value.to(device) for key, value in models.batch(name).items()}
    assert torch.equal(fresh(**batch).logits, saved(**batch).logits)
    assert fresh.get_output_embeddings().weight is fresh.get_input_embeddings().weight
    assert trainable(fresh) == trainable(saved)
    assert repr(fresh) == repr(saved)
    for one, other in zip(fresh.modules(), saved.modules(), strict=True):
        if isinstance(one, SKLinear):
            assert one.weight.shape == other.weight.shape
            assert one._is_joined()


def test_real_tensors_keep_their_type_and_meta_ones_take_the_files(path):
    save_model(converted(mlp(32, 32, 32)).bfloat16(), path)
    assert {value.dtype for value in load_model(mlp(32, 32, 32), path).parameters()} == {torch.float32}
    with torch.device("meta"):
        loaded = load_model(mlp(32, 32, 32), path)
    assert {(value.dtype, value.device.type) for value in loaded.parameters()} == {(torch.bfloat16, "cpu")}


def _mixed():
    shared = nn.Linear(32, 32)
    model = nn.Sequential(
        GaussianSketch(50, 32), shared, nn.BatchNorm1d(32), shared, SKLinear(32, 8, 1), nn.GRU(8, 4)
    )
    table = torch.randn(6)
    model.register_buffer("table", table, persistent=False)
    model.register_buffer("part", table[2:])
    return model


@pytest.mark.parametrize("start", ["cpu", "meta"])
def test_shared_layers_buffers_and_sketches_round_trip_and_train(path, start):
    saved, x = converted(_mixed()), torch.randn(5, 50)
    saved[0] = GaussianSketch(50, 32, seed=9)
    saved(x)
    save_model(saved, path)
    with torch.device(start):
        fresh = _mixed()
    with torch.inference_mode():
        load_model(fresh, path)
    path.write_bytes(b"")
    assert torch.equal(fresh.eval()(x)[0], saved.eval()(x)[0])
    assert fresh[1] is fresh[3]
    assert torch.equal(fresh.part, saved.part)
    fresh(x)[0].sum().backward()
    assert trainable(saved) == {name: value.grad is not None for name, value in fresh.named_parameters()}


def test_loading_into_a_converted_model_keeps_its_parameters(path):
    saved, resumed, x = converted(mlp(32, 32)), converted(mlp(32, 32)), torch.randn(3, 32)
    save_model(saved, path)
    held_by_an_optimizer = list(map(id, resumed.parameters()))
    assert torch.equal(load_model(resumed, path)(x), saved(x))
    assert list(map(id, resumed.parameters())) == held_by_an_optimizer


def test_a_fresh_layers_signs_stay_frozen(path):
    save_model(nn.Sequential(SKLinear(32, 32, 6)), path)
    assert [name for name, flag in trainable(load_model(mlp(32, 32), path)).items() if not flag] == [
        "0.u2",
        "0.u1",
    ]


def _version_1_model():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 4), nn.Linear(4, 3, bias=False))
    model[2].weight = model[0].weight
    model.register_buffer("scale", torch.tensor(2.0), persistent=False)
    return model


def test_a_file_of_version_1_loads():
    with torch.device("meta"):
        model = _version_1_model()
    load_model(model, Path(__file__).with_name("version_1.safetensors"))
    table = torch.arange(12.0).view(3, 4)
    # The file's layer has A = the first three columns of I, B = 2 Aᵀ and b = 1.
    assert torch.equal(model(torch.arange(3)), (table * torch.tensor([2, 2, 2, 0]) + 1) @ table.T)
    assert model.scale == 2
    assert [name for name, flag in trainable(model).items() if not flag] == ["1.u2", "1.u1"]


def _tied():
    model = nn.Sequential(nn.Linear(32, 40), nn.LayerNorm(40), SRHTSketch(40, 8))
    model[1].bias = model[1].weight
    return model


@pytest.mark.parametrize(
    ("fresh", "message"),
    [
        (lambda: nn.Sequential(nn.Linear(32, 41), nn.LayerNorm(40), SRHTSketch(40, 8)), "out_features=41"),
        (lambda: nn.Sequential(SKLinear(32, 40, 3), nn.LayerNorm(40), SRHTSketch(40, 8)), "sketch_size=3"),
        (lambda: nn.Sequential(nn.Linear(32, 40, False), nn.LayerNorm(40), SRHTSketch(40, 8)), '"0.bias"'),
        (lambda: nn.Sequential(nn.Linear(32, 40), nn.LayerNorm(41), SRHTSketch(40, 8)), "size mismatch"),
        (lambda: nn.Sequential(nn.Linear(32, 40), nn.LayerNorm(40), SRHTSketch(40, 9)), "this is a SRHT"),
        (lambda: nn.Sequential(nn.Linear(32, 40), nn.LayerNorm(40)), "Unexpected"),
        (lambda: nn.ModuleDict({"first": nn.Linear(32, 40)}), "the model has nothing"),
        (_tied, "ties 1.bias to 1.weight"),
    ],
)
def test_a_model_that_does_not_fit_is_left_as_it_was(path, fresh, message):
    save_model(converted(nn.Sequential(nn.Linear(32, 40), nn.LayerNorm(40), SRHTSketch(40, 8))), path)
    model = fresh()
    parts, state = [*model.modules(), *model.parameters()], copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=rf"(?s)model\.safetensors: .*{message}"):
        load_model(model, path)
    assert list(map(id, parts)) == list(map(id, [*model.modules(), *model.parameters()]))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_damaged_foreign_and_newer_files_are_refused(path, monkeypatch):
    model = mlp(32, 32)
    save_model(model, path)
    whole = path.read_bytes()
    for content, message in (
        (whole[:-9], ""),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
        (safetensors.torch.save(model.state_dict()), "not a saved model"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"model\.safetensors: .*{message}"):
            load_model(model, path)
    with monkeypatch.context() as patch:
        patch.setattr(_files, "_FORMAT", _files._FORMAT._replace(version=3))
        save_model(model, path)
    with pytest.raises(ValueError, match="Upgrade unmat"):
        load_model(model, path)


def test_a_failed_save_keeps_the_old_file(path):
    save_model(mlp(32, 32), path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=r"Cannot save 0\.weight"):
        save_model(mlp(32, 32).to("meta"), path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("how", ["in part", "by hand"])
def test_save_pretrained_refuses_layers_that_the_model_was_not_told_of(tmp_path, how):
    model = models.build("gpt2")
    if how == "by hand":
        model.transformer.h[0].mlp.c_fc = SKLinear.from_linear(model.transformer.h[0].mlp.c_fc, 8)
    else:
        converted(model.transformer.h)
    for part in (model, model.transformer):
        with pytest.raises(RuntimeError, match=r"unmat\.nn\.save_model"):
            part.save_pretrained(tmp_path / "checkpoint")
    assert not list(tmp_path.glob("checkpoint/*.safetensors"))
