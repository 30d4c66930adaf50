"""The code in the manual and in the docstrings runs, and the manual's links lead somewhere."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers

import unmat

from .attention import test_generate as language
from .detectors import build as detector
from .distributed.world import torchrun

ROOT = Path(__file__).parents[1]
PAGES = {str(page.relative_to(ROOT / "docs")): page for page in sorted((ROOT / "docs").rglob("*.md"))}
PAGES["README.md"] = ROOT / "README.md"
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
    model.save_pretrained("HuggingFaceTB/SmolLM2-135M")  # A folder of that name comes before the Hub.
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda name: lambda *_, **__: inputs)
    monkeypatch.setattr(
        transformers.DetrForObjectDetection,
        "from_pretrained",
        lambda name: detector("DetrForObjectDetection"),
    )
    return {
        "nn.md": {"model": model, "batches": [inputs], "config": model.config},
        "quantized-models.md": {"batches": [inputs]},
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


def test_every_public_module_is_in_the_api_reference():
    pages = "".join(page.read_text("utf-8") for page in (ROOT / "docs" / "api").glob("*.rst"))
    assert set(re.findall(r"automodule:: unmat\.(\w+)", pages)) == set(unmat.__all__)
