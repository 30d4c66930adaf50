"""Quantises a small language model, saves and reloads it, and lets it answer beside the original.

Takes any text file, of which the first 8,192 tokens calibrate the codes.

    python examples/quantized_generation.py tinyshakespeare.txt
"""

import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from unmat.nn import quantize_model

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
RUNS, LENGTH = 16, 512


def answer(model: torch.nn.Module, tokenizer: AutoTokenizer) -> str:
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt.to(model.device), max_new_tokens=48, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main(path: Path) -> None:
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    tokenizer, text = AutoTokenizer.from_pretrained(NAME), path.read_text("utf-8", "replace")
    tokens = tokenizer(text, truncation=True, max_length=RUNS * LENGTH, return_tensors="pt").input_ids
    if tokens.numel() < LENGTH:
        sys.exit(f"{path} must hold at least {LENGTH} tokens; it has {tokens.numel()}.")
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype).to(device)
    print(f"{QUESTION}\n\nDense: {answer(model, tokenizer)}\n")

    report = quantize_model(
        model, bits=4, calibration=[{"input_ids": run} for run in tokens.split(LENGTH, 1)]
    )
    print(str(report).splitlines()[-1])
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        reloaded = AutoModelForCausalLM.from_pretrained(folder, device_map=device)
    print(f"\n4 bits: {answer(reloaded, tokenizer)}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
