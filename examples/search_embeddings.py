"""Searches sentence embeddings at 1 to 4 bits a number, beside FAISS's RaBitQ and product quantiser (PQ).

Takes a text file, and perhaps a model. 500 of the file's longer lines are the queries, and up to 20,000
others are searched. Recall is the share of each query's true 10 nearest that are among the 10 found.

    python examples/search_embeddings.py tinyshakespeare.txt [intfloat/e5-small-v2]
"""

import importlib.util
import random
import sys
from pathlib import Path

import torch
from transformers import AutoModel, AutoTokenizer

from unmat.lattice import LatticeIndex

NAME = "sentence-transformers/all-MiniLM-L6-v2"
QUERIES, MOST_ROWS, K = 500, 20_000, 10


@torch.no_grad()
def embed(sentences: list[str], name: str, device: str) -> torch.Tensor:
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).to(device)
    sums = []
    for at in range(0, len(sentences), 128):
        batch = tokenizer(sentences[at : at + 128], padding=True, truncation=True, return_tensors="pt").to(
            device
        )
        sums.append((model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))
    return torch.nn.functional.normalize(torch.cat(sums))


def recall(found: torch.Tensor, expected: torch.Tensor) -> float:
    return (found.cpu()[:, :, None] == expected.cpu()[:, None]).any(1).float().mean().item()


def by_faiss(description: str, metric: str, queries: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    import faiss

    index = faiss.index_factory(rows.shape[1], description, getattr(faiss, f"METRIC_{metric}"))
    index.train(rows.cpu().numpy())
    index.add(rows.cpu().numpy())
    return torch.from_numpy(index.search(queries.cpu().numpy(), K)[1])


def by_pq(queries: torch.Tensor, rows: torch.Tensor, size: int) -> torch.Tensor:
    """One byte codes each of ``size`` subvectors. Zeros pad them, spread evenly, to one length."""
    features = rows.shape[1]
    padded = -(-features // size) * size
    spread = torch.eye(padded, device=rows.device)[torch.arange(features) * padded // features]
    # Distances rank unit vectors as products do, and a common part does not spoil them.
    return by_faiss(f"PQ{size}np", "L2", queries @ spread, rows @ spread)


def main(path: Path, name: str = NAME) -> None:
    lines = sorted({line.strip() for line in path.read_text("utf-8", "replace").splitlines()})
    lines = [line for line in lines if len(line.split()) >= 5]
    if len(lines) < 2 * QUERIES:
        sys.exit(f"{path} must hold {2 * QUERIES} different lines of 5 words or more; it has {len(lines)}.")
    random.Random(0).shuffle(lines)
    vectors = embed(lines[: QUERIES + MOST_ROWS], name, "cuda" if torch.cuda.is_available() else "cpu")
    queries, rows = vectors[:QUERIES], vectors[QUERIES:]
    expected = (queries @ rows.T).topk(K).indices
    print(f"{len(rows):,} rows of {rows[0].nbytes:,} bytes")
    for bits in (1, 2, 3, 4):
        index = LatticeIndex(rows.shape[1], bits=bits, device=rows.device)
        index.add(rows)
        found = {"unmat": index.search(queries, K)[1], "reranked": index.search(queries, K, rerank=rows)[1]}
        if importlib.util.find_spec("faiss"):
            found["RaBitQ"] = by_faiss(f"RaBitQfs{bits}", "INNER_PRODUCT", queries, rows)
            found["PQ"] = by_pq(queries, rows, bits * rows.shape[1] // 8)
        recalls = ", ".join(f"{way} {recall(ids, expected):.1%}" for way, ids in found.items())
        print(f"{bits}-bit, {index.nbytes // len(index)} bytes a row: {recalls}")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), *sys.argv[2:])
