"""``unmat quantize``."""

import argparse
import importlib.util
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from .._core import progress
from ..nn import quantize_model

_RUN, _TEST_RUNS, _LEAST_TOKENS = 512, 8, 256
_CALIBRATION_RUNS = {"cuda": 128, "cpu": 32}
_MOST_CHARACTERS = 2**21  # far more than those runs take


def _read_text(path: str) -> str:
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            return file.read(_MOST_CHARACTERS)
    except (OSError, UnicodeError) as error:
        raise ValueError(f"Cannot read {path} as UTF-8 text: {error}") from error


def _load(name: str) -> tuple[Any, Any]:
    if not importlib.util.find_spec("transformers"):
        raise ValueError("quantize needs Transformers: install unmat with its extra, 'transformers'.")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    try:
        model, loaded = AutoModelForCausalLM.from_pretrained(name, output_loading_info=True)
        tokenizer = AutoTokenizer.from_pretrained(name)
    except Exception as error:  # Each kind of damage has its own.
        raise ValueError(f"Cannot load {name} as a language model with its tokenizer: {error}") from error
    if getattr(model, "is_quantized", False):
        raise ValueError(f"{name} is quantised already. Start from the original.")
    if loaded["missing_keys"]:
        raise ValueError(f"{name} is not a whole language model: it has no {min(loaded['missing_keys'])}.")
    return model, tokenizer


def _runs(model: Any, tokenizer: Any, text: str, name: str) -> Tensor:
    tokens = torch.tensor(tokenizer(text, add_special_tokens=False, verbose=False).input_ids)
    if len(tokens) < _LEAST_TOKENS:
        raise ValueError(f"{name} must hold at least {_LEAST_TOKENS} tokens; it has {len(tokens)}.")
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _RUN
    start = tokenizer("").input_ids[:1]  # Some models only work after their first token.
    length = min(_RUN, longest - len(start), len(tokens) // 4)
    runs = tokens[: len(tokens) // length * length].view(-1, length)
    return torch.cat([runs.new_tensor(start).expand(len(runs), -1), runs], 1)


@torch.no_grad()
def _perplexity(model: Any, runs: Tensor) -> float:
    losses: list[Tensor] = []
    with progress.showing_progress("measuring perplexity", "runs"):
        for run in runs.to(model.device).split(1):
            progress.report(len(losses), len(runs))
            losses.append(model(run, labels=run, use_cache=False).loss)
    return float(torch.stack(losses).double().mean().exp())


def _size(model: Any) -> int:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def _save(model: Any, tokenizer: Any, folder: Path, out: Path) -> None:
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    folder.rename(out)


def run_quantize(arguments: argparse.Namespace) -> int:
    """Quantise a language model, and write it only once it is whole."""
    out, path = Path(arguments.out).resolve(), arguments.calibration
    text = "\n".join(topics.values()) if path is None else _read_text(path)
    try:
        if out.exists() and any(out.iterdir()):
            raise ValueError(f"{arguments.out} is not empty. Name a new folder.")
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".unmat-") as drafts:
            model, tokenizer = _load(arguments.model)
            _quantize(model, _runs(model, tokenizer, text, path or "The text"), arguments.bits, path)
            _save(model, tokenizer, Path(drafts) / "model", out)
    except OSError as error:
        raise ValueError(f"Cannot write {arguments.out}: {error}") from error
    print(f"saved       {arguments.out}; from_pretrained loads it after `import unmat`")
    return 0


def _quantize(model: Any, runs: Tensor, bits: int, path: str | None) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and 2 * _size(model) < torch.cuda.mem_get_info()[0]:
        model.to(device)
    held_out = min(_TEST_RUNS, len(runs) // 4)
    tests, rest = runs[-held_out:], runs[:-held_out]
    chosen = rest[:: max(1, len(rest) // _CALIBRATION_RUNS[device])][: _CALIBRATION_RUNS[device]]
    size, perplexity = _size(model), _perplexity(model, tests)
    report = quantize_model(model, bits=bits, calibration=chosen.split(4) if path else None, device=device)
    if not report.converted:
        raise ValueError("The model has no layer that can be quantised.")
    how = (
        f"calibrated on {chosen.numel():,} tokens" if path else "not calibrated; --calibration loses far less"
    )
    where = f"other tokens of {path}" if path else "tokens of Python's manual"
    print(f"layers      {len(report.converted)} of {len(report.layers)} at {bits} bits, {how}")
    print(f"size        {size / 2**20:,.1f} MiB -> {_size(model) / 2**20:,.1f} MiB")
    print(f"perplexity  {perplexity:.2f} -> {_perplexity(model, tests):.2f}, on {tests.numel():,} {where}")
