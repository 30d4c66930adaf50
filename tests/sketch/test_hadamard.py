import numpy as np
import pytest
import scipy.linalg
import torch

from unmat.sketch import hadamard

from .test_products import DTYPES, assert_rounded_from


def by_scipy(x):
    """Sylvester's matrix of order ab is the Kronecker product of those of orders a and b."""
    n = x.shape[-1]
    a = 1 << n.bit_length() // 2
    squares = x.double().cpu().numpy().reshape(-1, a, n // a)
    result = scipy.linalg.hadamard(a, float) @ squares @ scipy.linalg.hadamard(n // a, float) / np.sqrt(n)
    return torch.from_numpy(result).reshape(x.shape).to(x.device)


@pytest.mark.parametrize("bits", range(21))
def test_every_length_matches_scipy(place, bits, request):
    # The shim takes seconds to build a kernel, so there the types take turns.
    for dtype in [DTYPES[bits % 4]] if "shim" in request.node.name else DTYPES:
        x = torch.randn(3 if bits < 16 else 1, 2**bits, device=place).to(dtype)
        assert hadamard(x).dtype == dtype
        assert_rounded_from(hadamard(x), by_scipy(x))


def test_it_scales_as_it_goes(place):
    assert (
        hadamard(torch.full((4096,), 100.0, dtype=torch.float16, device=place)).tolist()
        == [6400] + [0] * 4095
    )
    assert hadamard(torch.full((4096,), 2.0**121, device=place))[0] == 2.0**127


def test_any_layout_works_and_is_left_unchanged(place):
    store = torch.randn(40, 40, device=place)
    before = store.clone()
    for x in (
        store[:16].T,
        store[1::3, 1:33:2],
        store[0, :1].expand(2, 3, 8),
        store.view(-1)[1:65],
        store[:, :1],
    ):
        assert_rounded_from(hadamard(x), by_scipy(x))
        hadamard(x).zero_()
    assert torch.equal(store, before)
    assert hadamard(store[:0, :8]).shape == (0, 8)


@pytest.mark.parametrize("shape", [(), (0,), (4, 3), (2**21,)])
def test_other_lengths_are_refused(shape):
    with pytest.raises(ValueError, match="power of two"):
        hadamard(torch.empty(shape))


def test_integers_are_refused():
    with pytest.raises(TypeError, match="x must be float16"):
        hadamard(torch.arange(4))
