"""What only the CPU's search has: pruning by the coarse levels, and each processor's product of bytes."""

import numpy as np
import pytest
import torch
from llvmlite import ir

from unmat.lattice import LatticeIndex, quantize
from unmat.lattice._cpu import byte_products, table_scan

from .conftest import force
from .emitted import run_emitted
from .oracle import codebook, integers


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_partial_sums_have_their_stated_share_and_noise(bits):
    codes = quantize(torch.randn(300, 512), bits=bits)._codes
    whole, words = integers(codes).ravel(), 8 * (codebook() - codebook().mean(0))
    for level, stated in enumerate(table_scan.PARTIAL_SUMS[bits], 1):
        partial = sum(2**m * words[codes[:, :, m].numpy()] for m in range(level, bits)).ravel()
        share = partial @ whole / (whole @ whole)
        assert (share, (partial - share * whole).std()) == pytest.approx(stated, rel=0.02)


def vectors_of(kind, count):
    x = torch.randn(count, 96)
    if kind == "clusters":
        return torch.randn(20, 96)[torch.randint(20, (count,))] + 0.05 * x
    if kind == "sparse":
        return x * (torch.rand_like(x) < 0.03)
    if kind == "one large coordinate":
        return x * torch.tensor([30.0] + [1.0] * 95)
    return x * torch.randn(count, 1).exp() if kind == "any length" else x


@pytest.mark.parametrize("kind", ["gaussian", "clusters", "sparse", "one large coordinate", "any length"])
@pytest.mark.parametrize(("metric", "bits"), [("dot", 4), ("sqeuclidean", 3), ("cosine", 2), ("cosine", 4)])
def test_pruning_loses_next_to_nothing(monkeypatch, kind, metric, bits):
    force(monkeypatch, ["plain"])
    (queries, rows), index = (
        vectors_of(kind, 4300).split([100, 4200]),
        LatticeIndex(96, bits=bits, metric=metric),
    )
    index.add(rows)
    pruned = torch.cat([index.search(some, 10)[1] for some in queries.split(2)])
    exact = index.search(queries, 10)[1]
    assert (pruned[:, :, None] == exact[:, None]).any(1).double().mean() >= 0.997


@pytest.mark.parametrize("features", ["avx512vnni", "avxvnni", "avx2", "dotprod", ""])
def test_each_processors_product_of_bytes(features):
    def emit(builder, features, rows, columns, sums, words, stride):
        pointers = [builder.bitcast(own, ir.IntType(32).as_pointer()) for own in (rows, columns, sums)]
        byte_products.emit_tile(builder, features, pointers, words, stride)

    rng, sums = np.random.default_rng(0), np.empty((8, 16), np.int32)
    rows, columns = rng.integers(0, 64, (8, 10, 4), np.uint8), rng.integers(-128, 128, (10, 16, 4), np.int8)
    rows[0], columns[:, 0], columns[:, 1] = 63, 127, -128
    run_emitted(emit, features, rows, columns, sums, 10, 16)
    assert (sums == np.einsum("rwk,wck->rc", rows.astype(int), columns.astype(int))).all()
