"""Perplexity of a quantised language model, beside rounding to int4 in groups of 128.

python -m benchmarks.lattice_quality tinyshakespeare.txt
"""

import copy
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from unmat.nn import quantize_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATING, TESTING, LENGTH, GROUP = 16, 16, 512, 128


@torch.no_grad()
def perplexity(model: nn.Module, runs: Tensor) -> float:
    return torch.stack([model(run, labels=run).loss for run in runs.split(1)]).mean().exp().item()


@torch.no_grad()
def rounded_to_int4(model: nn.Module) -> nn.Module:
    """Each group has its own step and least value. A row's last group may be short."""
    for layer in model.model.modules():
        for group in layer.weight.split(GROUP, 1) if isinstance(layer, nn.Linear) else ():
            low, high = group.aminmax(dim=1, keepdim=True)
            step = ((high - low) / 15).clamp(min=1e-30)
            group.copy_(((group - low) / step).round() * step + low)
    return model


def main(path: Path) -> None:
    device, count = "cuda" if torch.cuda.is_available() else "cpu", (CALIBRATING + TESTING) * LENGTH
    tokens = AutoTokenizer.from_pretrained(NAME)(path.read_text("utf-8"), truncation=True, max_length=count)
    calibration, tests = (
        torch.tensor(tokens.input_ids, device=device).view(-1, LENGTH).split((CALIBRATING, TESTING))
    )
    dense = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(device)
    print(f"dense: {perplexity(dense, tests):.2f}")
    print(
        f"int4 in groups of {GROUP}: {perplexity(rounded_to_int4(copy.deepcopy(dense)), tests):.2f}",
        flush=True,
    )
    for bits in (4, 3, 2):
        for batches in (None, calibration.split(1)):
            model = copy.deepcopy(dense)
            layers = quantize_model(model, bits=bits, calibration=batches).converted
            rate = (
                8 * sum(layer.bytes_after for layer in layers) / sum(layer.weights_after for layer in layers)
            )
            print(
                f"{rate:.2f} bits{', calibrated' if batches else ''}: {perplexity(model, tests):.2f}",
                flush=True,
            )


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
