"""The calls that make no sync, as registered operators on a table's three tensors."""

import functools

from torch import Tensor

from .._runtime import backend as backends
from .._runtime.ops import define_op
from ._values import Number

kernels_for = functools.partial(backends.implementation_for, __name__, "kernel")


def _add(
    header: Tensor,
    slots: Tensor,
    rows: Tensor,
    indices: Tensor,
    values: Tensor,
    reduce: int,
    floor: Number | None,
    ordered: bool,
) -> None:
    kernels_for(header.device).add(header, slots, rows, indices, values, reduce, floor, ordered, False)


def _lookup(header: Tensor, slots: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    return kernels_for(header.device).lookup(header, slots, rows, indices, False)[0]


def _rewrite(header: Tensor, slots: Tensor, rows: Tensor, action: int, first: Number, second: Number) -> None:
    kernels_for(header.device).rewrite(header, slots, rows, action, first, second)


_CHANGED = "Tensor(a!) header, Tensor(b!) slots, Tensor(c!) rows"
add = define_op(
    f"_sparse_add({_CHANGED}, Tensor indices, Tensor values, int reduce, Scalar? floor, bool ordered) -> ()",
    _add,
    lambda *_: None,
)
lookup = define_op(
    "_sparse_lookup(Tensor header, Tensor slots, Tensor rows, Tensor indices) -> Tensor",
    _lookup,
    lambda header, slots, rows, indices: rows.new_empty(indices.shape[1], rows.shape[1]),
)
rewrite = define_op(
    f"_sparse_rewrite({_CHANGED}, int action, Scalar first, Scalar second) -> ()", _rewrite, lambda *_: None
)
