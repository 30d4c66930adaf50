"""``quantize``, and the products with its result."""

from torch import Tensor

from .._core.checks import check_floats, check_same_device, checked_count, checked_seed
from .._core.gram import gram_of
from .._core.rng import signed
from .._runtime import Backend
from . import _encoding, _ops
from ._format import MAX_BITS, Rotation
from ._matrix import LatticeMatrix, check_matrix


def checked_bits(bits: int) -> int:
    """Return a number of levels."""
    return checked_count("bits", bits, f"an integer from 1 to {MAX_BITS}", 1, MAX_BITS)


def quantize(
    weight: Tensor,
    *,
    bits: int = 4,
    rotate: bool = True,
    calibration: Tensor | None = None,
    seed: int = 0,
    backend: Backend | None = None,
) -> LatticeMatrix:
    """Code ``weight`` [N, K] on the E8 lattice, at ``bits`` (1 to 4) a weight and one scale a row.

    ``rotate`` first mixes each row by a Hadamard transform with the signs of ``seed``, which makes heavy
    tails nearly Gaussian. With ``calibration``, sample inputs [..., K], each block makes up for the errors of
    those before it, so that the products with such inputs err less, though the weights err more.

    It reads the weights on the host to refuse NaN and infinities, so it cannot be captured in a graph.

    >>> w = quantize(torch.randn(256, 1024), bits=2)
    >>> w.nbytes, w.dequantize().shape
    (66560, torch.Size([256, 1024]))
    """
    check_floats("weight", weight)
    if weight.dim() != 2:
        raise ValueError(f"weight must be a matrix [N, K]; got shape {tuple(weight.shape)}.")
    if weight.is_meta:
        raise ValueError("weight holds no values to code: it is on the meta device.")
    if not isinstance(rotate, bool):
        raise TypeError(f"rotate must be True or False; got {type(rotate).__name__}.")
    bits, rotation = checked_bits(bits), Rotation(weight.shape[1], signed(checked_seed(seed)), rotate)
    gram = None if calibration is None else gram_of(calibration, weight.shape[1])
    return LatticeMatrix(*_encoding.encode(weight, bits, rotation, gram, backend, "weight"), rotation)


def check_vectors(name: str, x: Tensor, w: LatticeMatrix) -> None:
    """Require floats [..., K] beside a matrix [N, K]."""
    check_floats(name, x)
    check_matrix("w", w)
    if not x.dim() or x.shape[-1] != w._rotation.features:
        raise ValueError(f"{name} must be [..., {w.shape[1]}], to match w; got shape {tuple(x.shape)}.")
    check_same_device(name, x, "w", w.device)


def matmul(x: Tensor, w: LatticeMatrix, *, backend: Backend | None = None) -> Tensor:
    """Return ``x @ w.dequantize().T`` for x [..., K], in x's type, without building that matrix.

    It is differentiable in x.

    >>> matmul(torch.ones(3, 64), quantize(torch.randn(10, 64))).shape
    torch.Size([3, 10])
    """
    check_vectors("x", x, w)
    return _ops.multiply(x, w._codes, w._scales, *w._rotation, False, backend)


def inner_products(a: LatticeMatrix, b: LatticeMatrix, *, backend: Backend | None = None) -> Tensor:
    """Return ``a.dequantize() @ b.dequantize().T`` in float32, from the codes of both.

    They need the same K, ``rotate`` and ``seed``, and may differ in ``bits``.
    """
    check_matrix("a", a)
    check_matrix("b", b)
    (features, seed, mixes), other = a._rotation, b._rotation
    if (features, mixes) != (other.features, other.mixes) or (mixes and seed != other.seed):
        raise ValueError(
            f"a and b must have the same K, seed and rotate; got {tuple(a._rotation)} and {tuple(other)}."
        )
    check_same_device("b", b._codes, "a", a.device)
    return _ops.inner_products(a._codes, b._codes, features, mixes, a._scales, b._scales, backend)
