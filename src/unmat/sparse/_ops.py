"""The calls that make no sync, as registered operators on a table's three tensors."""

from typing import Any

from torch import Tensor

from .._runtime import define_op
from ._backend import backend_for

_CHANGED = "Tensor(a!) header, Tensor(b!) slots, Tensor(c!) rows"


@define_op(
    f"_sparse_add({_CHANGED}, Tensor indices, Tensor values, int reduce, Scalar? floor, bool ordered) -> ()",
    lambda *_: None,
)
def add(header: Tensor, slots: Tensor, rows: Tensor, *batch: Any) -> None:
    indices, values, reduce, floor, ordered = batch
    backend_for("kernel", header.device).add(
        header, slots, rows, indices, values, reduce, floor, ordered, False
    )


@define_op(
    "_sparse_lookup(Tensor header, Tensor slots, Tensor rows, Tensor indices) -> Tensor",
    lambda header, slots, rows, indices: rows.new_empty(indices.shape[1], rows.shape[1]),
)
def lookup(header: Tensor, slots: Tensor, rows: Tensor, indices: Tensor) -> Tensor:
    return backend_for("kernel", header.device).lookup(header, slots, rows, indices, False)[0]


@define_op(f"_sparse_rewrite({_CHANGED}, int action, Scalar first, Scalar second) -> ()", lambda *_: None)
def rewrite(header: Tensor, *arguments: Any) -> None:
    backend_for("kernel", header.device).rewrite(header, *arguments)
