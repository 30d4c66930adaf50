"""Chains a product's launches, and hands them the operands of ``operands.cuh``."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..._core.batches import as_vectors
from ..._runtime import Fields, Launch, allocator, cdiv
from .._backend import Matrix, Sizes
from . import sort_by_expert
from .preparation import Preparation
from .rotate_vectors import rotation_fields

_MATRICES, _NEVER = ("first", "second", "third"), 2**31
_LISTS = "owners", "used_batches", "places"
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
    return fields | dict.fromkeys((*_LISTS, "digits", "terms", "stage"), 0)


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


class Chain:
    """Sorts any experts' vectors, prepares them and multiplies. ``describe`` gives the codes' field."""

    def __init__(
        self,
        sizes: Sizes,
        per_batch: int,
        preparation: Preparation | None,
        product: Launch,
        describe: Callable[[Tensor], Any] = Tensor.data_ptr,
    ) -> None:
        self.product, self.describe, self.features = product, describe, sizes.rotation.features
        self.inputs = ("x", "owners") if sizes.experts else ("x",)
        self.prepare = preparation.launch if preparation else None
        places, end = preparation[1:] if preparation else ({}, 0)
        self.sort = sort_by_expert.bind(sizes, per_batch) if sizes.experts and per_batch > 1 else None
        if self.sort:
            batches = count_batches(sizes, per_batch)
            places = places | dict(zip(_LISTS, (end, end + 8 * batches, end + 8 * batches + 4), strict=True))
            end = places["places"] + 4 * batches * per_batch
        self.places, self.new_scratch = places, allocator([end], torch.uint8, sizes.device)
        self.outputs = [
            (f"{matrix}_y", allocator((*sizes.batch_shape, rows), sizes.dtype, sizes.device))
            for matrix, rows in zip(_MATRICES, sizes.rows, strict=False)
        ]

    def __call__(self, x: Tensor, matrices: Sequence[Matrix], chosen: Tensor | None) -> list[Tensor]:
        x, stride = as_vectors(x)
        fields = {"x_stride": stride} if chosen is None else {"x_stride": stride, "owners": chosen.data_ptr()}
        return self._launch(self.prepare, self.product, x, fields, self._operands(matrices))

    def fixed(self, matrices: Sequence[Matrix]) -> Callable[..., list[Tensor]]:
        """Return the products of a contiguous x, and any ``chosen``, with what then lies where these do."""
        changing = [*self.inputs, *self.places, *(name for name, _ in self.outputs)]
        fields = {"x_stride": self.features}
        prepare = self.prepare and self.prepare.with_fields(**fields).packed(*changing)
        product = self.product.with_fields(**fields, **self._operands(matrices)).packed(*changing)
        if "owners" in self.inputs:
            return lambda x, chosen: self._launch(prepare, product, x, {"owners": chosen.data_ptr()}, {})
        return lambda x: self._launch(prepare, product, x, {}, {})

    def _operands(self, matrices: Sequence[Matrix]) -> Fields:
        fields = {}
        for (codes, scales, bias), (of_codes, of_scales, of_bias, _) in zip(matrices, _NAMES, strict=False):
            fields[of_codes], fields[of_scales] = self.describe(codes), scales.data_ptr()
            if bias is not None:
                fields[of_bias] = bias.data_ptr()
        return fields

    def _launch(
        self, prepare: Launch | None, product: Launch, x: Tensor, fields: Fields, operands: Fields
    ) -> list[Tensor]:
        fields["x"], results = x.data_ptr(), []
        if prepare is not None:
            chosen, scratch = fields.get("owners"), self.new_scratch()
            start = scratch.data_ptr()
            for name, offset in self.places.items():
                fields[name] = start + offset
            if self.sort is not None:
                self.sort(chosen=chosen, **{name: fields[name] for name in _LISTS})
            prepare.queue(fields)
        for name, new_result in self.outputs:
            results.append(y := new_result())
            fields[name] = y.data_ptr()
        product.queue(fields | operands if operands else fields)
        return results
