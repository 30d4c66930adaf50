"""The whole jobs that lead the performance page. The README's plot shows those on real data."""

from typing import NamedTuple


class Headline(NamedTuple):
    """What to call a stored row."""

    job: str
    data: str
    results: str
    row: str


ON_REAL_DATA = [
    Headline("Match 3,000 vectors", "Image patches", "matching-cpu", "patches 3,000 × 3,000"),
    Headline("Match 30,000 vectors", "Image patches", "matching-cuda", "patches 30,000 × 30,000"),
    Headline("Exact transport, 4,096 × 3,000", "Image patches", "exact-cuda", "4,096 × 3,000 patches"),
    Headline("Exact transport, 4,096 × 3,000", "Image patches", "exact-cpu", "4,096 × 3,000 patches"),
    Headline("2,000 exact transports, 40 × 60", "Image patches", "exact-cuda", "2,000 × 40 × 60 patches"),
    Headline("Wasserstein distance of 64 × 64 images", "Photographs", "exact-cuda", "histograms of 64 × 64"),
    Headline("Sinkhorn, 2,000 points, ε = 0.001", "Colours", "convergence-cpu", "2,000 colours, ε = 0.001"),
    Headline(
        "Sinkhorn, 10,000 points, ε = 0.001", "Colours", "convergence-cuda", "10,000 colours, ε = 0.001"
    ),
    Headline(
        "Sinkhorn divergence, 2,000 points",
        "Colours",
        "convergence-cpu",
        "divergence of 2,000 colours, ε = 0.0002",
    ),
    Headline(
        "Sinkhorn divergence, 100,000 points",
        "Colours",
        "convergence-cuda",
        "divergence of 100,000 colours, ε = 0.0002",
    ),
    Headline("Search 30,000 rows, 200 queries", "Embeddings", "search-cpu", "30,000 × 384, 200 queries"),
    Headline("Search 30,000 rows, 1 query", "Embeddings", "search-cpu", "30,000 × 384, 1 query"),
]
ON_GENERATED_DATA = [
    Headline(
        "Search 1,000,000 rows, 64 queries",
        "Noisy copies of embeddings",
        "search-cuda",
        "1,000,000 × 384, 64 queries",
    ),
    Headline("Match 1,000,000 points", "Shapes", "matching-cuda", "cube and ellipsoid 1,000,000 × 1,000,000"),
    Headline(
        "Track 200 boxes for a frame", "A simulated crowd", "detection-cpu", "boxes, 200 columns, gated"
    ),
    Headline(
        "Train Mask2Former for a step", "Random weights", "detection-cuda", "Mask2Former, 8 images of 512²"
    ),
    Headline(
        "A token of an 8B model at 4 bits",
        "Random weights",
        "quantized-cuda",
        "generate, static and compiled",
    ),
    Headline(
        "A token after 131,072 others",
        "Random weights",
        "generation-cuda",
        "131,072 tokens, compiled, 4 bits",
    ),
    Headline(
        "Add 1,000 batches to a sparse tensor", "Random keys", "sparse-cuda", "From 10⁶, 1,000 batches of 10⁴"
    ),
]
