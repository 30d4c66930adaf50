"""What only the CPU's search has: pruning by the coarse levels, and each processor's product of bytes."""

import ctypes

import numpy as np
import pytest
import torch
from llvmlite import binding, ir

from unmat.lattice import LatticeIndex, quantize
from unmat.lattice._cpu import byte_products, table_scan

from .conftest import force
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


def tile_module(feature, words):
    module, pointer, long = ir.Module(), ir.IntType(32).as_pointer(), ir.IntType(64)
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [pointer] * 3), "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    byte_products.emit_tile(builder, {f"+{feature}"}, function.args, long(words), long(16))
    builder.ret_void()
    return binding.parse_assembly(str(module))


@pytest.mark.parametrize("feature", ["avx512vnni", "avxvnni", "avx2", "dotprod", "none"])
def test_each_processors_product_of_bytes(feature):
    features = binding.get_host_cpu_features()
    if feature != "none" and not features.get(feature):
        pytest.skip(f"this processor has no {feature}")
    machine = binding.Target.from_default_triple().create_target_machine(features=features.flatten())
    engine = binding.create_mcjit_compiler(tile_module(feature, 9), machine)
    engine.finalize_object()
    rng, sums = np.random.default_rng(0), np.empty((8, 16), np.int32)
    rows, columns = rng.integers(0, 61, (8, 9, 4), np.uint8), rng.integers(-127, 128, (9, 16, 4), np.int8)
    rows[0], columns[:, 0], columns[:, 1] = 60, 127, -127
    tile = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(engine.get_function_address("tile"))
    tile(rows.ctypes.data, columns.ctypes.data, sums.ctypes.data)
    assert (sums == np.einsum("rwk,wck->rc", rows.astype(int), columns.astype(int))).all()
