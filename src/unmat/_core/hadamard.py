"""The orthonormal Walsh–Hadamard transform of the last dimension, as a differentiable operator."""

from torch import Tensor

from .._runtime import define_linear_op
from ._backend import backend_for

MAX_LENGTH = 2**20


def _fake(x: Tensor, backend: str | None) -> Tensor:
    return x.new_empty(x.shape)


@define_linear_op("_hadamard(Tensor x, str? backend) -> Tensor", _fake)
def transform(x: Tensor, backend: str | None) -> Tensor:
    """Take floats [..., n], where n is a power of two up to ``MAX_LENGTH``."""
    hadamard = backend_for(backend, x.device).hadamard
    return hadamard(x) if x.numel() else x.new_empty(x.shape)
