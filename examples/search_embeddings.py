"""Searches sentence embeddings at 1 to 4 bits a number, beside FAISS's product quantiser at the same size.

Takes a text file. 500 of its longer lines are the queries, and up to 20,000 others are searched.
Recall is the share of each query's true 10 nearest that are among the 10 found.

    python examples/search_embeddings.py tinyshakespeare.txt
"""

import importlib.util
import random
import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from unmat.lattice import quantize, search

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUERIES, MOST_ROWS, K = 500, 20_000, 10


@torch.no_grad()
def embed(sentences: list[str], device: str) -> torch.Tensor:
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME).to(device)
    sums = []
    for at in range(0, len(sentences), 128):
        batch = tokenizer(sentences[at : at + 128], padding=True, truncation=True, return_tensors="pt").to(
            device
        )
        sums.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums))


def recall(found: torch.Tensor, expected: torch.Tensor) -> float:
    return (found.cpu()[:, :, None] == expected.cpu()[:, None]).any(1).float().mean().item()


def by_lattice(queries: torch.Tensor, rows: torch.Tensor, bits: int) -> tuple[torch.Tensor, int]:
    """Return the neighbours, and the bytes of a row."""
    # Without their shared mean, embeddings get finer codes, and a query ranks them the same by dot product.
    coded = quantize(rows - rows.mean(0), bits=bits)
    return search(queries, coded, K)[1], coded.nbytes // len(rows)


def by_faiss(queries: torch.Tensor, rows: torch.Tensor, size: int) -> torch.Tensor:
    """One byte codes each of ``size`` subvectors. Zeros pad them, spread evenly, to one length."""
    import faiss

    features = rows.shape[1]
    padded = -(-features // size) * size
    spread = torch.eye(padded)[torch.arange(features) * padded // features]
    index, rows = faiss.IndexPQ(padded, size, 8, faiss.METRIC_INNER_PRODUCT), (rows.cpu() @ spread).numpy()
    index.train(rows)
    index.add(rows)
    return torch.from_numpy(index.search((queries.cpu() @ spread).numpy(), K)[1])


def main(path: Path) -> None:
    lines = sorted({line.strip() for line in path.read_text("utf-8", "replace").splitlines()})
    lines = [line for line in lines if len(line.split()) >= 5]
    if len(lines) < 2 * QUERIES:
        sys.exit(f"{path} must hold {2 * QUERIES} different lines of 5 words or more; it has {len(lines)}.")
    random.Random(0).shuffle(lines)
    vectors = embed(lines[: QUERIES + MOST_ROWS], "cuda" if torch.cuda.is_available() else "cpu")
    queries, rows = vectors[:QUERIES], vectors[QUERIES:]
    expected = (queries @ rows.T).topk(K).indices
    print(f"{len(rows):,} rows of {rows[0].nbytes:,} bytes")
    for bits in (1, 2, 3, 4):
        found, size = by_lattice(queries, rows, bits)
        peer = "not installed"
        if importlib.util.find_spec("faiss"):
            peer = f"{recall(by_faiss(queries, rows, size), expected):.1%}"
        print(f"{bits}-bit, {size} bytes a row: recall {recall(found, expected):.1%}; FAISS PQ {peer}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
