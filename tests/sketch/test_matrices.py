"""The matrices themselves: their definition, which is stored data, and their statistics."""

import math
import zlib

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch

from unmat.sketch import GaussianSketch, RademacherSketch, SparseSignSketch, SRHTSketch
from unmat.sketch._layout import normal_quantiles

from . import oracle

EXACT = {"rtol": 1e-14, "atol": 0}


@pytest.mark.parametrize(("n", "k"), [(1, 1), (3, 5), (70, 9), (17, 33), (129, 7)])
@pytest.mark.parametrize("seed", [0, -1, 2**63 + 5])
def test_the_matrix_follows_its_definition(kind, device, n, k, seed):
    sketch = kind(n, k, seed=seed, dtype=torch.float64, device=device)
    torch.testing.assert_close(sketch.matrix().cpu(), oracle.columns(sketch), **EXACT)


@pytest.mark.parametrize("offset", [2**31 - 3, 2**32 - 3, 2**40 + 61, 2**48 - 7])
@pytest.mark.parametrize("k", [21, 2051])
def test_far_columns_follow_the_definition(kind, place, offset, k):
    sketch = kind(2**48, k, seed=3, device=place)
    found = sketch(torch.eye(7, dtype=torch.float64, device=place), offset=offset)
    torch.testing.assert_close(found.T.cpu(), oracle.columns(sketch, range(offset, offset + 7)), **EXACT)


def test_every_gaussian_value_follows_the_definition():
    assert normal_quantiles(torch.device("cpu")).tolist() == [
        oracle.quantile(field) for field in range(2**16)
    ]


@pytest.mark.parametrize(
    ("kind", "checksum"),
    [
        (GaussianSketch, 2688370509),
        (RademacherSketch, 2773668623),
        (SRHTSketch, 2662761572),
        (SparseSignSketch, 2955942050),
    ],
)
def test_a_seed_keeps_its_matrix(kind, checksum, place):
    """Users store sketches of their data, so these checksums may never change."""
    sketch = kind(10**6, 1100, seed=2026, device=place)
    entries = sketch(torch.eye(24, dtype=torch.float64, device=place), offset=777_777).cpu().numpy()
    assert zlib.crc32(np.rint(entries * 2**30).astype("<i8").tobytes()) == checksum


@pytest.mark.parametrize("shape", ["flat", "spike", "alternating"])
def test_squared_lengths_are_unbiased_and_concentrate(kind, shape):
    n, k, trials = 300, 24, 600
    x = {"flat": torch.ones(n), "spike": torch.eye(n)[5], "alternating": (-1.0) ** torch.arange(n)}[shape]
    ratios = (
        torch.stack([kind(n, k, seed=seed)(x).square().sum() for seed in range(trials)]) / x.square().sum()
    )
    assert abs(ratios.mean() - 1) < 4 * math.sqrt(2 / k / trials)
    assert ratios.var() < 1.3 * 2 / k  # 2 / k is a Gaussian matrix's


@pytest.mark.parametrize("basis", ["neighbours", "strided", "random"])
@pytest.mark.parametrize(
    ("kind", "k"),
    [
        *((kind, 1024) for kind in (GaussianSketch, RademacherSketch, SparseSignSketch)),
        *((SRHTSketch, k) for k in (600, 1024, 2100)),  # some of its strata, all of them, and several bands
    ],
)
def test_a_subspace_keeps_its_shape(kind, basis, k):
    n, d = 8192, 32
    vectors = torch.zeros(d, n)
    if basis == "random":
        vectors = torch.linalg.qr(torch.randn(n, d)).Q.T
    else:
        vectors[range(d), range(0, d * 256, 256) if basis == "strided" else range(d)] = 1
    for seed in range(5):
        stretches = torch.linalg.svdvals(kind(n, k, seed=seed)(vectors))
        # A Gaussian matrix reaches √(d / k). SRHT's sampling adds a factor that grows with log d.
        assert (stretches - 1).abs().max() < (2 if kind is SRHTSketch else 1.4) * math.sqrt(d / k)


def test_gaussian_entries_are_normal():
    entries = GaussianSketch(1000, 256).matrix().flatten() * 16
    assert scipy.stats.kstest(entries, "norm").pvalue > 0.01
    assert normal_quantiles(entries.device).double().square().mean() == pytest.approx(1, abs=1e-4)


def test_rows_and_related_seeds_are_uncorrelated(kind):
    n = 20_000
    rows = torch.cat([kind(n, 16, seed=seed).matrix() for seed in (0, 1, 2, 2**32, 2**63, -1)])
    assert (torch.corrcoef(rows).fill_diagonal_(0).abs().max()) < 5 / math.sqrt(n)


@pytest.mark.parametrize("n", [1, 2, 8, 32, 512, 2048])
def test_a_square_srht_is_orthogonal(n):
    matrix = SRHTSketch(n, n, seed=n).matrix()
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(n))


def test_an_srht_is_signed_rows_of_sylvesters_matrix():
    rows = SRHTSketch(4096, 1500, seed=1).matrix().sign()
    overlaps = (rows * rows[0]) @ torch.tensor(scipy.linalg.hadamard(4096), dtype=rows.dtype)
    assert (overlaps.amax(1) == 4096).all()
    assert len(overlaps.argmax(1).unique()) == 1500


@pytest.mark.parametrize("k", [1, 7, 8, 9, 100])
def test_a_sparse_column_has_eight_entries_and_unit_length(k):
    matrix = SparseSignSketch(2000, k).matrix()
    assert (matrix.count_nonzero(0) == min(k, 8)).all()
    assert matrix.count_nonzero(1).all()
    torch.testing.assert_close(matrix.norm(dim=0), torch.ones(2000))
