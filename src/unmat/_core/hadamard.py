"""The orthonormal Walsh–Hadamard transform of the last dimension, as a differentiable operator."""

import functools

import torch
from torch import Tensor

from .._runtime.backend import choose_implementation
from .._runtime.linear import define_linear_op
from ._cuda_hadamard import on_cuda

MAX_LENGTH = 2**20


def _reference(x: Tensor) -> Tensor:
    length = x.shape[-1]
    # With the whole scale applied first, no value on the way is larger than the largest result.
    rows = x.reshape(-1, length).to(torch.promote_types(x.dtype, torch.float32)) * length**-0.5
    for level in range(length.bit_length() - 1):
        low, high = rows.unflatten(1, (-1, 2, 1 << level)).unbind(2)
        rows = torch.stack((low + high, low - high), 2).flatten(1)
    return x.new_empty(x.shape).copy_(rows.reshape(x.shape))


def _on_cpu(x: Tensor) -> Tensor:
    from .._runtime.cpu import run_in_threads  # Numba takes a while to import.
    from ._cpu_hadamard import transform_rows

    length = x.shape[-1]
    result = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))
    source = x.detach() if x.dtype == result.dtype and x.is_contiguous() else result.copy_(x.detach())
    arrays = source.view(-1, length).numpy(), result.view(-1, length).numpy()
    run_in_threads(functools.partial(transform_rows, *arrays), len(arrays[0]), length // 2)
    return result.to(x.dtype)


_IMPLEMENTATIONS = {"cuda": on_cuda, "cpu": _on_cpu, "reference": _reference}


def _run(x: Tensor, backend: str | None) -> Tensor:
    implementation = _IMPLEMENTATIONS[choose_implementation(backend, x.device)]
    return implementation(x) if x.numel() else x.new_empty(x.shape)


def _fake(x: Tensor, backend: str | None) -> Tensor:
    return x.new_empty(x.shape)


def _batched(_: object, dims: tuple[int, None], x: Tensor, backend: str | None) -> tuple[Tensor, int]:
    return transform(x.movedim(dims[0], 0), backend), 0


# Takes floats [..., n], where n is a power of two up to MAX_LENGTH.
transform = define_linear_op(
    "_hadamard(Tensor x, str? backend) -> Tensor",
    _run,
    _fake,
    vmap=_batched,
    adjoint=lambda backend: (backend,),
)
