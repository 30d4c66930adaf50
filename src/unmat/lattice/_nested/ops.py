"""The operators of nested-lattice codes. A ``Code`` is passed as its fields."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime import aligned, define_op
from .backend import backend_for
from .code import Code
from .pairing import AXES, pairing_of

_CODE = "int dimension, int q, int levels, float scale"


def _fake_points(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, torch.float32))


@define_op("_lattice_nearest(Tensor x, int dimension, str? backend) -> Tensor", _fake_points)
def nearest_points(x: Tensor, dimension: int, backend: str | None) -> Tensor:
    implementation = backend_for(backend, x.device)
    if not x.numel():
        return _fake_points(x)
    return implementation.nearest_points(aligned(x).view(-1, dimension)).view(x.shape)


def _fake_codes(x: Tensor, *settings: Any) -> Tensor:
    code = Code(*settings[:-1])
    return x.new_empty(*x.shape[:-1], x.shape[-1] // code.dimension, code.levels + 1, dtype=code.index_dtype)


@define_op(f"_nested_encode(Tensor x, {_CODE}, str? backend) -> Tensor", _fake_codes)
def encode(x: Tensor, *settings: Any) -> Tensor:
    code, implementation = Code(*settings[:-1]), backend_for(settings[-1], x.device)
    if not x.numel():
        return _fake_codes(x, *settings)
    codes = implementation.encode(aligned(x).view(-1, code.dimension), code)
    return codes.view(*x.shape[:-1], -1, code.levels + 1)


def _fake_vectors(codes: Tensor, codebook: Tensor, dtype: torch.dtype, dimension: int, *_: Any) -> Tensor:
    return codes.new_empty(*codes.shape[:-2], codes.shape[-2] * dimension, dtype=dtype)


@define_op(
    f"_nested_decode(Tensor codes, Tensor codebook, ScalarType dtype, {_CODE}, str? backend) -> Tensor",
    _fake_vectors,
)
def decode(codes: Tensor, codebook: Tensor, dtype: torch.dtype, *settings: Any) -> Tensor:
    implementation = backend_for(settings[-1], codes.device)
    if not codes.numel():
        return _fake_vectors(codes, codebook, dtype, *settings)
    return implementation.decode(codes.contiguous(), codebook, Code(*settings[:-1]), dtype)


def _zero_products(queries: Tensor, codes: Tensor, *_: Any) -> Tensor:
    is_coded = not queries.is_floating_point()
    shape = torch.broadcast_shapes(queries.shape[: -1 - is_coded], codes.shape[:-2])
    return queries.new_zeros(shape, dtype=torch.float32 if is_coded else None)


@define_op(
    f"_nested_dot(Tensor queries, Tensor codes, Tensor codebook, {_CODE}, str? backend) -> Tensor",
    _zero_products,
)
def dot(queries: Tensor, codes: Tensor, codebook: Tensor, *settings: Any) -> Tensor:
    implementation, is_coded = backend_for(settings[-1], codes.device), not queries.is_floating_point()
    if not queries.numel() or not codes.numel():
        return _zero_products(queries, codes)
    if is_coded and queries.numel() > codes.numel():  # The side with fewer vectors is decoded less often.
        queries, codes = codes, queries
    left, right = tuple(queries.shape), tuple(codes.shape)
    pairing = pairing_of(left[: -1 - is_coded], right[:-2], right[-2])
    if len(pairing.axes) > AXES:
        shape = pairing.shape
        queries, codes = queries.expand(shape + left[-1 - is_coded :]), codes.expand(shape + right[-2:])
        pairing = pairing_of(shape, shape, right[-2])
    return implementation.dot(aligned(queries), codes.contiguous(), codebook, Code(*settings[:-1]), pairing)
