"""The lattice matrix's operators. A matrix is passed as its codes, scales and rotation's fields."""

import math
from typing import Any

import torch
from torch import Tensor

from .._runtime import (
    aligned,
    default_backend,
    define_linear_op,
    define_op,
    per_shape,
    slices,
    without_autocast,
)
from ._backend import LatticeBackend, Product, Sizes, backend_for
from ._format import BLOCK, Rotation

_TILE_VALUES = 2**24


@per_shape
def prepared(
    shape: torch.Size, dtype: torch.dtype, device: torch.device, rows: tuple[int, ...], *options: Any
) -> Product | None:
    """Return the product for an x of this shape, or None if there is nothing to multiply."""
    bits, seed, mixes, backend, _, *of_experts = options
    prepare, batch_shape = backend_for(backend, device).prepare, tuple(shape[:-1])
    rotation = Rotation(shape[-1], seed, mixes)
    sizes = Sizes(batch_shape, math.prod(batch_shape), rows, bits, dtype, rotation, device, *of_experts)
    return prepare(sizes) if shape.numel() and all(rows) and device.type != "meta" else None


def _fake_product(x: Tensor, codes: Tensor, scales: Tensor, features: int, *options: Any) -> Tensor:
    _, _, transposed, _ = options
    return x.new_empty(*x.shape[:-1], features if transposed else codes.shape[0])


@define_linear_op(
    "_lattice_multiply(Tensor x, Tensor codes, Tensor scales, SymInt features, SymInt seed, bool mixes, "
    "bool transposed, str? backend) -> Tensor",
    _fake_product,
    copies_options=False,
)
def multiply(x: Tensor, codes: Tensor, scales: Tensor, *options: Any) -> Tensor:
    """The scales may come as their bits, since PyTorch 2.11 cannot view those as floats under ``vmap``."""
    features, seed, mixes, transposed, backend = options
    x, codes, scales = x.detach() if x.requires_grad else x, aligned(codes), scales.contiguous()
    if transposed and x.numel() and codes.numel():
        rotation = Rotation(features, seed, mixes)
        return backend_for(backend, x.device).multiply_back(x, codes, scales.view(torch.float32), rotation)
    rows, _, bits = codes.shape
    product = prepared(x.shape, x.dtype, x.device, (rows,), bits, seed, mixes, backend, default_backend())
    if product is None:
        return _fake_product(x, codes, scales, *options).zero_()
    return product(x, [(codes, scales, None)], None)[0]


@define_op(
    "_lattice_dequantize(Tensor codes, Tensor scales, SymInt features, SymInt seed, bool mixes, "
    "ScalarType dtype, str? backend) -> Tensor",
    lambda codes, scales, features, *options: codes.new_empty(codes.shape[0], features, dtype=options[2]),
)
def dequantize(codes: Tensor, scales: Tensor, features: int, *options: Any) -> Tensor:
    seed, mixes, dtype, backend = options
    implementation, rotation = backend_for(backend, codes.device), Rotation(features, seed, mixes)
    codes, scales = aligned(codes), scales.contiguous()
    weight = codes.new_empty(len(codes), features, dtype=dtype)
    height, working = max(1, _TILE_VALUES // max(1, features)), torch.promote_types(dtype, torch.float32)
    with without_autocast(codes.device):
        for rows in slices(len(codes) if features else 0, height):
            weight[rows] = implementation.rotate(
                implementation.decode(codes[rows], scales[rows], working), rotation, True
            )
    return weight


def _padding(implementation: LatticeBackend, codes: Tensor, rotation: Rotation) -> Tensor:
    """Return what the rows' integers hold in the padded coordinates, but for a sign that all rows share."""
    length = rotation.transform_lengths()[-1]
    last = implementation.decode(codes[:, -length // BLOCK :], None, torch.float32)
    unrotated = implementation.rotate(last, Rotation(length, 0, rotation.mixes), True)
    return unrotated[:, rotation.features - rotation.width :]


@define_op(
    "_lattice_inner_products(Tensor a, Tensor b, SymInt features, bool mixes, Tensor a_scales, "
    "Tensor b_scales, str? backend) -> Tensor",
    lambda a, b, features, mixes, a_scales, *_: a_scales.new_empty(a.shape[0], b.shape[0]),
)
def inner_products(
    a: Tensor, b: Tensor, features: int, mixes: bool, a_scales: Tensor, b_scales: Tensor, backend: str | None
) -> Tensor:
    implementation, rotation = backend_for(backend, a.device), Rotation(features, 0, mixes)
    if not a.numel() or not b.numel():
        return a_scales.new_zeros(len(a), len(b))
    if is_swapped := len(b) < len(a):
        a, b, a_scales, b_scales = b, a, b_scales, a_scales
    a, b, a_scales, b_scales = aligned(a), aligned(b), a_scales.contiguous(), b_scales.contiguous()
    with without_autocast(a.device):
        if features == rotation.width:
            products = implementation.coded_products(a, a_scales, b, b_scales)
        else:  # The padding's share goes before the scales come, under which it might overflow.
            products = implementation.coded_products(
                a, torch.ones_like(a_scales), b, torch.ones_like(b_scales)
            )
            left, right = (_padding(implementation, codes, rotation).double() for codes in (a, b))
            height = max(1, _TILE_VALUES // len(b))
            for some, rows in zip(products.split(height), left.split(height), strict=True):
                some -= rows @ right.T
            products.mul_(a_scales[:, None]).mul_(b_scales)
    return products.T.contiguous() if is_swapped else products
