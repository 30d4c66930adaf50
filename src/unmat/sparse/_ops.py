"""The calls that make no sync, as registered operators on a table's three tensors."""

from typing import Any

from torch import Tensor

from .._runtime import define_op
from ._backend import backend_for


def _add(header: Tensor, slots: Tensor, rows: Tensor, *batch: Any) -> None:
    indices, values, reduce, floor, ordered = batch
    backend_for("kernel", header.device).add(
        header, slots, rows, indices, values, reduce, floor, ordered, False
    )


def _lookup(header: Tensor, slots: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    return backend_for("kernel", header.device).lookup(header, slots, rows, indices, False)[0]


def _rewrite(header: Tensor, *arguments: Any) -> None:
    backend_for("kernel", header.device).rewrite(header, *arguments)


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
