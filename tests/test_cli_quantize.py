"""``unmat quantize``."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from unmat.cli import main
from unmat.nn import LatticeLinear

from .nn import models

WORDS = torch.randint(3, 50, (2000,), generator=torch.Generator().manual_seed(0))
TEXT = "\n".join(map(str, WORDS.tolist()))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (models.build("llama"), models.tokenizer()):
        part.save_pretrained("dense")
    Path("text").write_text(TEXT, "utf-8-sig", newline="\r\n")


def test_it_prints_the_perplexities_of_both_models_on_text_that_it_held_out(capsys):
    assert main(["quantize", "dense", "new/coded", "--bits", "2", "--calibration", "text"]) == 0
    printed, held_out = capsys.readouterr().out, WORDS[None, 1500:]
    assert "14 of 15 at 2 bits, calibrated on 1,500 tokens" in printed
    for folder, found in zip(
        ("dense", "new/coded"), re.search(r"perplexity +(\S+) -> (\S+),", printed).groups(), strict=True
    ):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert float(found) == pytest.approx(model(held_out, labels=held_out).loss.exp().item(), abs=0.006)
    assert model.model.layers[0].mlp.up_proj.bits == 2
    assert transformers.AutoTokenizer.from_pretrained("new/coded")("7 8").input_ids == [7, 8]
    assert [path.name for path in Path("new").iterdir()] == ["coded"]


def test_it_needs_no_text_but_refuses_to_quantise_twice(capsys):
    Path("coded").mkdir()
    assert main(["quantize", "dense", "coded"]) == 0
    assert isinstance(transformers.AutoModel.from_pretrained("coded").layers[0].mlp.up_proj, LatticeLinear)
    assert main(["quantize", "coded", "again"]) == 2
    assert "quantised already" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dense", "dense"], "not empty"),
        (["dense", "text"], "Cannot write text"),
        (["./absent/", "out"], "Cannot load ./absent/"),
        (["dense", "out", "--calibration", "absent"], "Cannot read absent"),
        (["dense", "out", "--calibration", "wide"], "UTF-8"),
        (["dense", "out", "--calibration", "short"], "at least 256 tokens; it has 2"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(capsys, arguments, message):
    Path("wide").write_text(TEXT, "utf-16")
    Path("short").write_text("7 8")
    before = sorted(Path().rglob("*"))
    assert main(["quantize", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert sorted(Path().rglob("*")) == before
