"""The code in the manual and in the docstrings runs, and the manual's links lead somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers

from .attention import test_generate as language
from .detectors import build as detector
from .detectors import targets
from .distributed.world import torchrun

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
BLOCKS = {
    name: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for name, page in PAGES.items()
}
WITH_EXAMPLES = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
    for path in sorted((ROOT / "src").rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_a_modules_examples_hold(name):
    results = doctest.testmod(importlib.import_module(name), extraglobs={"torch": torch})
    assert results.attempted
    assert not results.failed


def _readers_own(name, monkeypatch):
    """Return what a page leaves to its reader. Tiny random models stand in for those that it downloads."""
    model, inputs = language.build(), language.prompts("cpu", (30,))
    if name == "quantized-models.md":
        model.save_pretrained("dense")
        return {"name": "dense", "batches": [inputs]}
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda name: language.build())
    monkeypatch.setattr(
        transformers.DetrForObjectDetection,
        "from_pretrained",
        lambda name: detector("DetrForObjectDetection"),
    )
    return {
        "nn.md": {"model": model, "batches": [inputs], "config": model.config},
        "long-contexts.md": {"inputs": inputs},
        "transformers.md": {"pixel_values": torch.rand(1, 3, 32, 32), "labels": targets([2])},
    }.get(name, {})


@pytest.mark.parametrize("name", [name for name in PAGES if BLOCKS[name] and name != "distributed.md"])
def test_a_pages_code_runs(name, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names = _readers_own(name, monkeypatch)
    for block in BLOCKS[name]:
        exec(compile(block, name, "exec"), names)


def test_the_distributed_pages_code_runs_on_two_ranks(tmp_path):
    (script := tmp_path / "page.py").write_text("".join(BLOCKS["distributed.md"]), "utf-8")
    assert "converged: True" in torchrun(script)


@pytest.mark.parametrize("name", PAGES)
def test_a_pages_links_lead_to_files_and_headings(name):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text("utf-8")):
        target = PAGES[name].parent / path if path else PAGES[name]
        assert target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
