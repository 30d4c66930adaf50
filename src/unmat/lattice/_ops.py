"""The lattice matrix's operators. A matrix is passed as its codes, scales and rotation's fields."""

import functools
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._runtime import backend as backends
from .._runtime.linear import define_linear_op
from .._runtime.memory import aligned
from .._runtime.ops import define_op
from .._runtime.precision import without_autocast
from . import reference
from ._format import BLOCK, Rotation

implementation_for = functools.partial(backends.implementation_for, __name__)
_TILE_VALUES = 2**24


def run_product(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    features: int,
    seed: int,
    mixes: bool,
    transposed: bool,
    backend: str | None,
    bias: Tensor | None = None,
) -> Tensor:
    """Return x Wᵀ + bias, or x W, outside the dispatcher.

    The scales may come as their bits, since PyTorch 2.11 cannot view those as floats under ``vmap``.
    """
    implementation = implementation_for(backend, x.device)
    shape = *x.shape[:-1], features if transposed else codes.shape[0]
    if not x.numel() or not shape[-1]:
        return x.new_zeros(shape) if bias is None else x.new_zeros(shape).add_(bias)
    # Each view takes microseconds, so none is made without need.
    x, is_matrix = x.detach() if x.requires_grad else x, x.dim() == 2
    vectors = x if is_matrix else x.reshape(-1, x.shape[-1])
    scales = scales.view(torch.float32) if scales.dtype == torch.int32 else scales
    arguments = vectors, aligned(codes), scales.contiguous(), Rotation(features, seed, mixes)
    y = implementation.multiply_back(*arguments) if transposed else implementation.multiply(*arguments, bias)
    # Autograd would forbid changing a true view in place.
    return y if is_matrix else torch.ops.aten._unsafe_view.default(y, shape)


def _fake_product(x: Tensor, codes: Tensor, scales: Tensor, features: int, *options: Any) -> Tensor:
    _, _, transposed, _ = options
    return x.new_empty(*x.shape[:-1], features if transposed else codes.shape[0])


def _batched(info: Any, dims: tuple[Any, ...], *arguments: Any) -> tuple[Tensor, int]:
    tensors, options = arguments[:3], arguments[3:]
    if dims[1] is None and dims[2] is None:
        return multiply(tensors[0].movedim(dims[0], 0), *tensors[1:], *options), 0
    members = [  # an ensemble of matrices
        [tensor] * info.batch_size if dim is None else tensor.unbind(dim)
        for tensor, dim in zip(tensors, dims, strict=False)
    ]
    with without_autocast(tensors[0].device):
        return torch.stack([multiply(*member, *options) for member in zip(*members, strict=True)]), 0


def _adjoint(*options: Any) -> tuple[Any, ...]:
    *same, transposed, backend = options
    return *same, not transposed, backend


multiply = define_linear_op(
    "_lattice_multiply(Tensor x, Tensor codes, Tensor scales, SymInt features, SymInt seed, bool mixes, "
    "bool transposed, str? backend) -> Tensor",
    run_product,
    _fake_product,
    vmap=_batched,
    adjoint=_adjoint,
    copies_options=False,
)


def _dequantize(
    codes: Tensor,
    scales: Tensor,
    features: int,
    seed: int,
    mixes: bool,
    dtype: torch.dtype,
    backend: str | None,
) -> Tensor:
    implementation, rotation = implementation_for(backend, codes.device), Rotation(features, seed, mixes)
    codes, scales, weight = (
        aligned(codes),
        scales.contiguous(),
        codes.new_empty(len(codes), features, dtype=dtype),
    )
    height, working = max(1, _TILE_VALUES // max(1, features)), torch.promote_types(dtype, torch.float32)
    with without_autocast(codes.device):
        for top in range(0, len(codes) if features else 0, height):
            rows = slice(top, top + height)
            weight[rows] = implementation.rotate(
                implementation.decode(codes[rows], scales[rows], working), rotation, True
            )
    return weight


dequantize = define_op(
    "_lattice_dequantize(Tensor codes, Tensor scales, SymInt features, SymInt seed, bool mixes, "
    "ScalarType dtype, str? backend) -> Tensor",
    _dequantize,
    lambda codes, scales, features, seed, mixes, dtype, _: codes.new_empty(
        codes.shape[0], features, dtype=dtype
    ),
)


def _distances(
    cosines: Tensor,
    units: Tensor,
    query_lengths: Tensor,
    codes: Tensor,
    scales: Tensor,
    lengths: Tensor,
    features: int,
    seed: int,
    mixes: bool,
    is_cosine: bool,
    backend: str | None,
) -> Tensor:
    if cosines.dtype == torch.float64 or not cosines.numel() or not features:
        return reference.from_cosines(cosines, query_lengths, lengths, is_cosine)
    tensors = [part.contiguous() for part in (cosines, units, query_lengths, codes, scales, lengths)]
    with without_autocast(codes.device):
        return implementation_for(backend, codes.device).distances(
            *tensors, Rotation(features, seed, mixes), is_cosine
        )


distances = define_op(
    "_lattice_distances(Tensor cosines, Tensor units, Tensor query_lengths, Tensor codes, Tensor scales, "
    "Tensor lengths, SymInt features, SymInt seed, bool mixes, bool is_cosine, str? backend) -> Tensor",
    _distances,
    lambda cosines, *_: cosines.new_empty(cosines.shape),
)


def _padding(implementation: ModuleType, codes: Tensor, rotation: Rotation) -> Tensor:
    """Return what the rows' integers hold in the padded coordinates, but for a sign that all rows share."""
    length = rotation.transform_lengths()[-1]
    last = implementation.decode(codes[:, -length // BLOCK :], None, torch.float32)
    unrotated = implementation.rotate(last, Rotation(length, 0, rotation.mixes), True)
    return unrotated[:, rotation.features - rotation.width :]


def _inner_products(
    a: Tensor, b: Tensor, features: int, mixes: bool, a_scales: Tensor, b_scales: Tensor, backend: str | None
) -> Tensor:
    implementation, rotation = implementation_for(backend, a.device), Rotation(features, 0, mixes)
    if not a.numel() or not b.numel():
        return a_scales.new_zeros(len(a), len(b))
    a, b = aligned(a), aligned(b)
    with without_autocast(a.device):
        if len(b) < len(a):
            return _inner_products(b, a, features, mixes, b_scales, a_scales, backend).T.contiguous()
        products = implementation.integer_products(a, b)
        if features < rotation.width:
            left, right = (_padding(implementation, codes, rotation).double() for codes in (a, b))
            height = max(1, _TILE_VALUES // len(b))
            for some, rows in zip(products.split(height), left.split(height), strict=True):
                some -= rows @ right.T
    return products.mul_(a_scales[:, None]).mul_(b_scales)


inner_products = define_op(
    "_lattice_inner_products(Tensor a, Tensor b, SymInt features, bool mixes, Tensor a_scales, "
    "Tensor b_scales, str? backend) -> Tensor",
    _inner_products,
    lambda a, b, features, mixes, a_scales, *_: a_scales.new_empty(a.shape[0], b.shape[0]),
)
