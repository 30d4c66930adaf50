"""What ``kv_bits`` and a long context cost in quality. Prints the tables of docs/long-contexts.md.

python -m benchmarks.cache_quality tinyshakespeare.txt
"""

import argparse
import copy
import math
import random
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.functional import cross_entropy, kl_div

from unmat.integrations.transformers import sparse_cache

from .attention_quality import PASS_KEYS, TOP_K, one_by_one, pass_key_prompts

RATES = (None, 4, 3, 2)
SHORT, SHORT_PASSAGES, LONG, LONG_PASSAGES, SCORED = 1024, 8, 8000, 3, 128
OWNERS = ("baker", "sailor", "doctor", "farmer")
LONG_CACHES = [(512, None), (128, None), (512, 4), (512, 3), (512, 2)]


def filled_like(model: Any, dense: Any, top_k: int, kv_bits: int | None) -> Any:
    """A prompt is attended to densely, so all caches can share one pass over it."""
    cache = sparse_cache(model, top_k=top_k, kv_bits=kv_bits)
    for layer, given in zip(cache.layers, dense.layers, strict=True):
        layer.store(given.keys, given.values, None)
    return cache


def recalled(model: Any, cache: Any, questions: Tensor, answer_length: int) -> Tensor:
    """Return which of the last tokens [rows, length] the model expects, given those before."""
    guesses = one_by_one(model, cache, questions[:, :-1])[:, -answer_length:].argmax(2)
    return guesses == questions[:, -answer_length:]


def print_perplexities(model: Any, _: Any, text: Tensor) -> None:
    tokens = text[: SHORT_PASSAGES * SHORT].view(-1, SHORT)
    dense = model(tokens[:, :-1]).logits.log_softmax(2)
    least = cross_entropy(dense.mT, tokens[:, 1:], reduction="none").mean(1)
    print("| `kv_bits` | Perplexity | Rise | Rise in one passage | KL divergence |\n" + "| --- " * 5 + "|")
    print(f"| None | {least.mean().exp():.2f} | | | |", flush=True)
    for bits in RATES[1:]:
        cache = sparse_cache(model, top_k=SHORT, kv_bits=bits)
        found = one_by_one(model, cache, tokens[:, :-1]).log_softmax(2)
        divergence = kl_div(found, dense, reduction="batchmean", log_target=True) / (SHORT - 1)
        losses = cross_entropy(found.mT, tokens[:, 1:], reduction="none").mean(1)
        rise, (low, high) = (losses - least).mean().expm1(), (losses - least).expm1().aminmax()
        cells = f"{losses.mean().exp():.2f} | {rise:.2%} | {low:.1%} to {high:.1%} | {divergence:.4f}"
        print(f"| {bits} | {cells} |", flush=True)


def print_pass_keys(model: Any, tokenizer: Any, text: Tensor) -> None:
    prompts, asked, answered = pass_key_prompts(tokenizer, text.tolist())
    prompts, questions = prompts.to(text.device).tensor_split([-asked - answered], 1)
    dense = model(prompts, logits_to_keep=1).past_key_values
    print("| `kv_bits` | Pass keys found |\n| --- | --- |")
    for bits in RATES:
        found = recalled(model, filled_like(model, dense, TOP_K, bits), questions, answered).all(1).sum()
        print(f"| {bits} | {found} of {PASS_KEYS} |", flush=True)


def long_passage(tokenizer: Any, text: Tensor, number: int) -> tuple[Tensor, list[Tensor]]:
    """Return one that hides five digits for each owner, and the questions with their answers."""
    rng, passage, questions = random.Random(number), text[number * LONG :][:LONG].tolist(), []
    for rank, owner in enumerate(rng.sample(OWNERS, len(OWNERS))):
        sentence = f"The {owner}'s pass key is {rng.randrange(10_000, 100_000)}"
        needle = tokenizer.encode(f"\n{sentence}. Remember it.\n")
        depth = int((rank + (number + 0.5) / LONG_PASSAGES) / len(OWNERS) * (LONG - 4 * SCORED))
        passage[depth : depth + len(needle)] = needle
        questions.append(text.new_tensor([tokenizer.encode(f"\nWhat is the {owner}'s pass key? {sentence}")]))
    return text.new_tensor([passage]), questions


def print_long_contexts(model: Any, tokenizer: Any, text: Tensor) -> None:
    losses, keys = defaultdict(list), defaultdict(list)
    for number in range(LONG_PASSAGES):
        passage, questions = long_passage(tokenizer, text, number)
        dense = model(passage[:, : -SCORED - 1], logits_to_keep=1).past_key_values
        for top_k, bits in [(None, None), *LONG_CACHES]:
            cache = copy.deepcopy(dense) if top_k is None else filled_like(model, dense, top_k, bits)
            logits = one_by_one(model, cache, passage[:, -SCORED - 1 : -1])
            name = f"{top_k or 'Dense'} | {bits}"
            losses[name].append(float(cross_entropy(logits.mT, passage[:, -SCORED:])))
            for question in questions:
                keys[name].append(recalled(model, cache, question, 5))
                cache.crop(1 - question.shape[1])
    print("| `top_k` | `kv_bits` | Perplexity | Pass keys found | Their digits |\n" + "| --- " * 5 + "|")
    for name, own in losses.items():
        digits = torch.cat(keys[name])
        found = " | ".join(f"{right.sum()} of {right.numel()}" for right in (digits.all(1), digits))
        print(f"| {name} | {math.exp(statistics.mean(own)):.2f} | {found} |")


TABLES = {
    "perplexity": ("135M", print_perplexities),
    "pass-keys": ("135M-Instruct", print_pass_keys),
    "long": ("360M", print_long_contexts),
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cache_quality", description=__doc__)
    parser.add_argument("text", type=Path, help="a text file of 35,000 tokens or more")
    parser.add_argument("--only", choices=TABLES)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    for size, print_table in [TABLES[arguments.only]] if arguments.only else TABLES.values():
        name = f"HuggingFaceTB/SmolLM2-{size}"
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        text = tokenizer.encode(arguments.text.read_text("utf-8")[:400_000], verbose=False)
        if len(text) < 35_000:
            parser.error(f"{arguments.text} has only {len(text):,} tokens")
        print(f"\n{name}\n")
        print_table(model.to(arguments.device), tokenizer, torch.tensor(text, device=arguments.device))


if __name__ == "__main__":
    main()
