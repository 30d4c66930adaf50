"""Chains a product's launches, and hands them the operands of ``operands.cuh``."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import Fields, Launch, allocator, cdiv
from .._backend import Matrix, Product, Sizes
from . import sort_by_expert
from .prepare_vectors import Preparation
from .rotate_vectors import rotation_fields

_MATRICES, _NEVER = ("first", "second", "third"), 2**31
_NAMES = [[f"{matrix}_{name}" for name in ("codes", "scales", "bias", "y")] for matrix in _MATRICES]


def count_batches(sizes: Sizes, per_batch: int) -> int:
    """Return how many there can be."""
    return sort_by_expert.most_batches(sizes, per_batch) if sizes.experts else cdiv(sizes.vectors, per_batch)


def count_row_blocks(sizes: Sizes, height: int) -> int:
    """No block has rows of two matrices."""
    return sum(cdiv(rows, height) for rows in sizes.rows)


def vector_fields(sizes: Sizes, per_batch: int) -> Fields:
    """Return those that the sizes fix, and null for what a call may not have."""
    vectors = count_batches(sizes, per_batch) * per_batch if sizes.experts else sizes.vectors
    fields = dict(
        rotation_fields(sizes.rotation), vectors=vectors, repeats=sizes.repeats, experts=sizes.experts
    )
    return fields | dict.fromkeys(("owners", "places", "used_batches", "digits", "terms", "stage"), 0)


def matrix_fields(sizes: Sizes, height: int, no_codes: object) -> Fields:
    """Likewise, for blocks of ``height`` rows."""
    fields: Fields = {name: no_codes if name.endswith("codes") else 0 for names in _NAMES for name in names}
    rows, starts = [*sizes.rows, 0, 0], [0, *accumulate(cdiv(rows, height) for rows in sizes.rows)]
    for at, matrix in enumerate(_MATRICES):
        fields[f"{matrix}_rows"], fields[f"{matrix}_first_block"] = (
            rows[at],
            starts[at] if rows[at] else _NEVER,
        )
    return fields


def chain(
    sizes: Sizes,
    per_batch: int,
    preparation: Preparation | None,
    product: Launch,
    describe: Callable[[Tensor], Any] = Tensor.data_ptr,
) -> Product:
    """Sort any experts' vectors, prepare them and multiply. ``describe`` gives the field for some codes."""
    batches, places = count_batches(sizes, per_batch), dict(preparation.places) if preparation else {}
    sort = sort_by_expert.bind(sizes, per_batch) if sizes.experts and per_batch > 1 else None
    end = preparation.scratch_bytes if preparation else 0
    if sort:
        places.update(owners=end, used_batches=end + 8 * batches, places=end + 8 * batches + 4)
        end = places["places"] + 4 * batches * per_batch
    new_scratch = allocator([end], torch.uint8, sizes.device)
    outputs = [
        (allocator((*sizes.batch_shape, rows), sizes.dtype, sizes.device), names)
        for rows, names in zip(sizes.rows, _NAMES, strict=False)
    ]

    def multiply(x: Tensor, matrices: Sequence[Matrix], chosen: Tensor | None) -> list[Tensor]:
        x, stride = as_vectors(x)
        fields, results = {"x": x.data_ptr(), "x_stride": stride}, []
        if chosen is not None:
            fields["owners"] = chosen.data_ptr()
        if preparation is not None:
            start = (scratch := new_scratch()).data_ptr()  # noqa: F841, since the name keeps it alive
            for name, offset in places.items():
                fields[name] = start + offset
            if sort is not None and chosen is not None:
                lists = {name: fields[name] for name in ("owners", "places", "used_batches")}
                sort(chosen=chosen.data_ptr(), **lists)
            preparation.launch.queue(fields)
        for (codes, scales, bias), (new_result, names) in zip(matrices, outputs, strict=False):
            of_codes, of_scales, of_bias, of_y = names
            results.append(y := new_result())
            fields[of_codes], fields[of_scales], fields[of_y] = (
                describe(codes),
                scales.data_ptr(),
                y.data_ptr(),
            )
            if bias is not None:
                fields[of_bias] = bias.data_ptr()
        product.queue(fields)
        return results

    return multiply
