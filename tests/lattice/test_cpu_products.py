"""What only the CPU's product has: the circuit that decodes, and vectors in fixed point."""

import numpy as np
import pytest
import torch

from unmat.lattice import _cpu, matmul
from unmat.lattice._cpu import bit_slices, coded_tiles

from .emitted import run_emitted
from .oracle import assert_near, codebook, dense, random_matrix


def digits_of(codes):
    words = 2 * (codebook() - codebook().min(0))
    return sum(2**level * words[codes[..., level]] for level in range(codes.shape[-1]))


@pytest.mark.parametrize(
    ("features", "bits"),
    [("avx2", 3), ("avx2", 4), ("avx2 gfni", 3), *(("avx512bw", b) for b in (2, 3, 4)), ("avx512bw gfni", 4)],
)
def test_the_circuit_gives_the_codebooks_sums_at_each_width_of_vector(features, bits):
    def emit(builder, features, codes, digits, blocks):
        return bit_slices.emit_decoding(builder, features, codes, digits, blocks, bits)

    every = np.tile(np.arange(256, dtype=np.uint8)[:, None], (8, bits))
    codes = np.concatenate([every, np.random.default_rng(0).permuted(every, axis=0), every[:63]])
    digits = np.full((len(codes), 8), 255, np.uint8)
    assert run_emitted(emit, features, codes, digits, len(codes), is_portable="gfni" not in features) == 4096
    assert (digits[:4096] == digits_of(codes[:4096])).all()
    assert (digits[4096:] == 255).all()


@pytest.mark.parametrize("bits", [1, 3, 4])
@pytest.mark.parametrize("features", ["avx512vnni gfni", "avx512vnni", "avxvnni gfni", "avx2", "dotprod", ""])
def test_each_processors_product_with_a_tile_of_codes(features, bits):
    def emit(builder, features, codes, runs, sums, length, count):
        coded_tiles.emit_products(builder, features, [codes, runs, sums], length, count, bits)

    rng, sums = np.random.default_rng(0), np.ones((6, 16), np.int32)
    codes, columns = (
        rng.integers(0, 256, (16, 72, bits), np.uint8),
        rng.integers(-128, 128, (6, 576), np.int8),
    )
    codes[0], columns[0], columns[1] = codebook().sum(1).argmax(), 127, -128
    runs = np.empty((9, 6, 64), np.int8)
    for column, digits in enumerate(columns):
        coded_tiles.lay_column(digits, runs, column)
    run_emitted(emit, features, codes, runs, sums, 9, 6)
    assert (sums == 1 + columns.astype(int) @ digits_of(codes).reshape(16, -1).T).all()


@pytest.mark.parametrize("rows", [1, 15, 16, 17, 47])
def test_rows_that_do_not_fill_their_tiles(rows):
    w, x = random_matrix(rows, 200, 4, "cpu"), torch.randn(3, 200)
    assert_near(matmul(x, w), x.double() @ dense(w).T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_vectors_sums_are_the_same_alone_and_in_a_batch(dtype):
    w, x = random_matrix(150, 700, 4, "cpu"), torch.randn(8, 700, dtype=dtype)
    assert torch.equal(matmul(x, w), torch.cat([matmul(one, w) for one in x.split(1)]))


@pytest.mark.parametrize("bytes_beat_floats", [False, True])
def test_many_halves_on_either_kind_of_processor(monkeypatch, bytes_beat_floats):
    monkeypatch.setattr(_cpu, "bytes_beat_floats", lambda: bytes_beat_floats)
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
