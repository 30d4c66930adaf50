"""Finds each text's nearest by word mover's distance (Kusner et al. 2015): how far its words must travel.

All pairs of texts are one batch. Short texts are padded with words of weight 0.

    pip install ".[examples]"
    python examples/word_movers_distance.py
"""

import re

import torch
from torch.nn.utils.rnn import pad_sequence

from unmat.transport import ExactTransport, emd_implicit

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
FILLERS = {"a", "an", "at", "in", "of", "on", "the", "to", "with"}
TEXTS = [
    "The doctor prescribed medicine to a sick child.",
    "A physician gave pills to an ill boy.",
    "The band played a concert at the stadium.",
    "Musicians performed songs in a packed arena.",
    "A storm flooded the streets of the town.",
    "Heavy rain drenched village roads.",
]


def between_all(texts: list[torch.Tensor]) -> ExactTransport:
    """Take each text's word vectors [words, D], and solve a batch [texts, texts]."""
    vectors = pad_sequence(texts, batch_first=True)
    weights = pad_sequence([text.new_full((len(text),), 1 / len(text)) for text in texts], batch_first=True)
    return emd_implicit(vectors[:, None], vectors, weights[:, None], weights, metric="euclidean")


@torch.no_grad()
def main() -> None:
    from transformers import AutoModel, AutoTokenizer

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL).to(device)

    def embed(words: list[str]) -> torch.Tensor:
        tokens = tokenizer(words, padding=True, return_tensors="pt").to(device)
        summed = (model(**tokens).last_hidden_state * tokens["attention_mask"][..., None]).sum(1)
        return torch.nn.functional.normalize(summed)

    words = [[word for word in re.findall(r"\w+", text.lower()) if word not in FILLERS] for text in TEXTS]
    result = between_all([embed(some) for some in words])
    distances, nearest = result.cost.fill_diagonal_(torch.inf).min(1)
    partners = result.plan().argmax(-1)
    for at, other in enumerate(nearest.tolist()):
        moves = zip(words[at], partners[at, other].tolist(), strict=False)
        print(f"{TEXTS[at]}\n  {distances[at]:.2f} from: {TEXTS[other]}")
        print("  " + ", ".join(f"{word} > {words[other][partner]}" for word, partner in moves))


if __name__ == "__main__":
    main()
