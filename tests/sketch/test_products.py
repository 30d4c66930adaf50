"""Products with a sketch, against its matrix in float64."""

import itertools
import subprocess
import sys

import pytest
import torch

from unmat.sketch import GaussianSketch, RademacherSketch, SparseSignSketch, SRHTSketch, _cpu

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def assert_rounded_from(found, exact):
    """Allow one rounding of the result, and the error of sums in float32 or float64."""
    sums = 30 * torch.finfo(torch.promote_types(found.dtype, torch.float32)).eps * exact.abs().max().item()
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(found.dtype).eps, atol=sums)


@pytest.mark.parametrize(
    ("batch", "n", "k"),
    [
        (1, 1, 1),
        (3, 2, 9),
        (5, 100, 7),
        (65, 1000, 130),
        (2, 4097, 64),
        (3, 8193, 3),
        (2, 513, 1025),
        (2, 40, 4099),
    ],
)
def test_products_and_adjoints_match_the_matrix(kind, place, batch, n, k):
    sketch = kind(n, k, seed=n, dtype=torch.float64, device=place)
    matrix = sketch.matrix()
    for dtype in DTYPES:
        x, y = torch.randn(batch, n, device=place).to(dtype), torch.randn(batch, k, device=place).to(dtype)
        projected, lifted = sketch(x), sketch.transpose(y)
        assert projected.dtype == lifted.dtype == dtype
        assert_rounded_from(projected, x.double() @ matrix.T)
        assert_rounded_from(lifted, y.double() @ matrix)


def test_a_batch_larger_than_a_piece_is_covered(kind, monkeypatch):
    monkeypatch.setattr(_cpu, "_PIECE_VALUES", 4096)
    sketch, x, y = kind(5000, 70, dtype=torch.float64), torch.randn(9, 5000), torch.randn(9, 70)
    assert_rounded_from(sketch(x), x.double() @ sketch.matrix().T)
    assert_rounded_from(sketch.transpose(y), y.double() @ sketch.matrix())


def test_parts_sum_to_the_whole(kind, place):
    sketch, x = kind(20_000, 50, device=place), torch.randn(3, 20_000, dtype=torch.float64, device=place)
    cuts = [0, 0, 1, 8, 63, 4095, 4096, 4097, 12_289, 19_999, 20_000, 20_000]
    parts = [sketch(x[:, start:stop], offset=start) for start, stop in itertools.pairwise(cuts)]
    torch.testing.assert_close(sum(parts), sketch(x))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (2, 1, 3)])
def test_any_batch_shape_works(kind, place, shape):
    sketch = kind(37, 11, device=place)
    x, y = torch.randn(*shape, 37, device=place), torch.randn(*shape, 11, device=place)
    torch.testing.assert_close(sketch(x), x @ sketch.matrix().T)
    torch.testing.assert_close(sketch.transpose(y), y @ sketch.matrix())


def test_any_layout_works_and_is_left_unchanged(kind, place):
    sketch, store = kind(64, 64, device=place), torch.randn(130, 130, device=place)
    before = store.clone()
    flat = store.view(-1)
    for x in (store[:64, :64].T, store[1:9:2, 1:129:2], store[0, :1].expand(3, 64), flat[1:129].view(2, 64)):
        torch.testing.assert_close(sketch(x), x @ sketch.matrix().T)
        torch.testing.assert_close(sketch.transpose(x), x @ sketch.matrix())
    assert torch.equal(store, before)


def test_half_precision_sums_do_not_overflow_or_stall(kind, place):
    sketch = kind(8192, 1024, dtype=torch.float64, device=place)
    x = torch.full((8192,), 2000.0, dtype=torch.float16, device=place)
    assert_rounded_from(sketch(x), sketch.matrix() @ x.double())


def test_a_nan_stays_in_its_own_vector(kind, place):
    sketch, x = kind(300, 20, device=place), torch.randn(3, 300, device=place)
    clean = sketch(x)
    x[1, 7] = torch.nan
    assert sketch(x)[1].isnan().any()
    assert torch.equal(sketch(x)[::2], clean[::2])


def test_global_precision_switches_change_nothing(kind, place, request):
    sketch, x = kind(3000, 64, dtype=torch.float64, device=place), torch.randn(40, 3000, device=place)
    exact = x.double() @ sketch.matrix().T
    with torch.autocast(place, torch.bfloat16):
        found = sketch(x)
    assert found.dtype == torch.float32
    assert_rounded_from(found, exact)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("medium")
    assert_rounded_from(sketch(x), exact)


def test_calls_repeat_and_leave_the_global_generator_alone(kind, place):
    x = torch.randn(4, 5000, device=place)
    state = torch.get_rng_state()
    assert torch.equal(kind(5000, 99, seed=4, device=place)(x), kind(5000, 99, seed=4, device=place)(x))
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_matrix_is_never_held():
    program = f"""
import re, torch, unmat
def peak(): return int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) // 1024
names = {[kind.__name__ for kind in (GaussianSketch, RademacherSketch, SRHTSketch, SparseSignSketch)]}
sketches, x = [getattr(unmat.sketch, name)(2**17, 2048) for name in names], torch.ones(4, 2**17)
for sketch in sketches: sketch(x[:, :8], offset=0)
before = peak()
for sketch in sketches: sketch(x)
print(peak() - before)
"""
    mebibytes = int(subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout)
    assert mebibytes < 64  # The matrix would take 1,024.


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda kind: kind(0, 4), ValueError, "input_dim"),
        (lambda kind: kind(2**48 + 1, 4), ValueError, "input_dim"),
        (lambda kind: kind(4, 2**30 + 1), ValueError, "sketch_dim"),
        (lambda kind: kind(4.0, 4), TypeError, "input_dim"),
        (lambda kind: kind(4, 4, seed=2**64), ValueError, "seed"),
        (lambda kind: kind(4, 4, seed=None), TypeError, "seed"),
        (lambda kind: kind(4, 4, dtype=torch.int32), TypeError, "dtype"),
        (lambda kind: kind(4, 4, backend="fast"), ValueError, "backend"),
        (lambda kind: kind(4, 2)(torch.ones(4), backend="fast"), ValueError, "backend"),
        (lambda kind: kind(4, 2)(torch.ones(3)), ValueError, "pass offset"),
        (lambda kind: kind(4, 2)(torch.ones(())), ValueError, "scalar"),
        (lambda kind: kind(4, 2)([1.0] * 4), TypeError, "x must"),
        (lambda kind: kind(4, 2)(torch.ones(4).long()), TypeError, "x must"),
        (lambda kind: kind(4, 2)(torch.ones(4).to_sparse()), TypeError, "x must"),
        (lambda kind: kind(4, 2)(torch.ones(3), offset=2), ValueError, "from offset 2"),
        (lambda kind: kind(4, 2)(torch.ones(3), offset=-1), ValueError, "from offset -1"),
        (lambda kind: kind(4, 2)(torch.ones(3), offset=1.0), TypeError, "offset"),
        (lambda kind: kind(4, 2)(torch.ones(4, device="meta")), ValueError, "device"),
        (lambda kind: kind(4, 2).transpose(torch.ones(4)), ValueError, r"y must be \[..., 2\]"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(SRHTSketch)
