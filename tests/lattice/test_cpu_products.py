"""What only the CPU's product has: the circuit that decodes, and vectors in fixed point."""

import ctypes

import numpy as np
import pytest
import torch
from llvmlite import binding, ir

from unmat.lattice import _cpu, matmul
from unmat.lattice._cpu import bit_slices

from .oracle import assert_near, codebook, dense, random_matrix


@pytest.mark.parametrize(
    ("feature", "bits"), [("avx2", 3), ("avx2", 4), *(("avx512bw", b) for b in (2, 3, 4))]
)
def test_the_circuit_gives_the_codebooks_sums_at_each_width_of_vector(feature, bits):
    module, pointer, long = ir.Module(), ir.IntType(8).as_pointer(), ir.IntType(64)
    function = ir.Function(module, ir.FunctionType(long, [pointer, pointer, long]), "decode")
    builder = ir.IRBuilder(function.append_basic_block())
    builder.ret(bit_slices.emit_decoding(builder, {f"+{feature}"}, *function.args, bits))
    machine = binding.Target.from_default_triple().create_target_machine()  # Its vectors are portable.
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    kind = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)

    every = np.tile(np.arange(256, dtype=np.uint8)[:, None], (8, bits))
    codes = np.concatenate([every, np.random.default_rng(0).permuted(every, axis=0), every[:63]])
    digits = np.full((len(codes), 8), 255, np.uint8)
    assert (
        kind(engine.get_function_address("decode"))(codes.ctypes.data, digits.ctypes.data, len(codes)) == 4096
    )
    words = 2 * (codebook() - codebook().min(0))
    assert (digits[:4096] == sum(2**level * words[codes[:4096, level]] for level in range(bits))).all()
    assert (digits[4096:] == 255).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_vectors_sums_are_the_same_alone_and_in_a_group(dtype):
    w, x = random_matrix(150, 700, 4, "cpu"), torch.randn(8, 700, dtype=dtype)
    assert torch.equal(matmul(x, w), torch.cat([matmul(one, w) for one in x.split(1)]))


@pytest.mark.parametrize("has_byte_dots", [False, True])
def test_many_halves_on_either_kind_of_processor(monkeypatch, has_byte_dots):
    monkeypatch.setattr(_cpu, "has_byte_dots", lambda: has_byte_dots)
    w, x = random_matrix(150, 700, 3, "cpu"), torch.randn(75, 700).half()
    assert_near(matmul(x, w), x.double() @ dense(w).T)


@pytest.mark.parametrize("size", [5e-324, 1e-310, 1e-200, 1e200, 1e305])
def test_float64_keeps_its_range(size):
    w, x = random_matrix(9, 64, 4, "cpu", rotate=False), torch.randint(-9, 9, (2, 64)).double()
    expected = x @ dense(w).T * size
    torch.testing.assert_close(matmul(x * size, w), expected, rtol=1e-12, atol=1e-13 * size + 1e-323)


@pytest.mark.parametrize("features", [2**18, 2**19])
def test_the_longest_rows_do_not_overflow_their_sums(features):
    w = random_matrix(3, features, 4, "cpu", rotate=False)
    w._codes.fill_(int(codebook().sum(1).argmax()))
    x = torch.full((1, features), -1e-3).half()
    assert_near(matmul(x, w), x.double() @ dense(w).T)
