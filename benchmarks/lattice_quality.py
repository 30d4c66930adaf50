"""Perplexity of a quantised language model, beside bitsandbytes' NF4."""

import argparse
import copy
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from unmat.nn import dequantize_model, quantize_model

CALIBRATING, TESTING, LENGTH = 32, 60, 512


@torch.no_grad()
def perplexity(model: nn.Module, runs: Tensor) -> float:
    return torch.stack([model(run, labels=run).loss for run in runs.split(2)]).mean().exp().item()


@torch.no_grad()
def rounded_to_nf4(model: nn.Module) -> nn.Module:
    """With bitsandbytes' defaults, which take 4.5 bits a weight."""
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    for layer in model.model.modules():
        if isinstance(layer, nn.Linear):
            layer.weight.copy_(dequantize_4bit(*quantize_4bit(layer.weight, quant_type="nf4")))
    return model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lattice_quality", description=__doc__)
    parser.add_argument("test", type=Path, help="the text to measure on")
    parser.add_argument("calibration", type=Path, help="an unrelated text")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--bits", type=int, nargs="+", default=[4, 3, 2])
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)

    def runs(path: Path, count: int) -> Tensor:
        tokens = tokenizer(path.read_text("utf-8"), truncation=True, max_length=count * LENGTH).input_ids
        return torch.tensor(tokens, device=device).view(count, LENGTH)

    tests, calibration = runs(arguments.test, TESTING), runs(arguments.calibration, CALIBRATING)
    dense = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    print(f"dense: {perplexity(dense, tests):.2f}", flush=True)
    print(f"NF4: {perplexity(rounded_to_nf4(copy.deepcopy(dense)), tests):.2f}", flush=True)
    for bits in arguments.bits:
        for batches in (calibration.split(4), None):
            layers = quantize_model(model := copy.deepcopy(dense), bits=bits, calibration=batches).converted
            rate = 8 * sum(one.bytes_after for one in layers) / sum(one.weights_after for one in layers)
            found = perplexity(model if device == "cuda" else dequantize_model(model), tests)
            print(f"{rate:.2f} bits{', calibrated' if batches else ''}: {found:.2f}", flush=True)


if __name__ == "__main__":
    main()
