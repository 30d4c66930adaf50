"""``hadamard``."""

from torch import Tensor

from .._core.checks import check_floats
from .._core.hadamard import MAX_LENGTH, transform
from .._runtime import Backend, check_backend


def hadamard(x: Tensor, *, backend: Backend | None = None) -> Tensor:
    """Return the orthonormal Walsh–Hadamard transform of ``x`` [..., n], in Sylvester order.

    n is a power of two up to 2²⁰. The transform keeps lengths and is its own inverse. The result has
    the type of ``x``, sums are taken in float32 or better, and nothing overflows unless the result does.

    >>> hadamard(torch.tensor([1.0, 1.0, 1.0, 1.0]))
    tensor([2., 0., 0., 0.])
    """
    check_floats("x", x)
    check_backend(backend)
    length = x.shape[-1] if x.dim() else 0
    if not 0 < length <= MAX_LENGTH or length & (length - 1):
        raise ValueError(
            f"x must be [..., n] with n a power of two up to 2^20; got shape {tuple(x.shape)}. "
            "To project vectors of any length, use SRHTSketch."
        )
    return transform(x, backend)
