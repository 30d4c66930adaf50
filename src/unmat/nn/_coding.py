"""Codes one candidate of a model: a layer, its experts, or an embedding with all that is tied to it."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..lattice._internal import BLOCK, Rotation
from . import _dense
from ._candidates import Candidate, find_candidates, matrix_shapes
from ._embedding import LatticeEmbedding, TiedLinear
from ._experts import LatticeExperts, expert_grams, is_dense_experts, stack_names, stack_of
from ._quantized import LatticeLinear, Table

_MOST_UNUSUAL = 100  # times the median column's mean square
# What guessed energies may cost an ordinary column, as a factor of its squared error; and the least that they
# must promise to gain.
_MOST_COST, _LEAST_GAIN = 1.5, 1.1


class Rows(NamedTuple):
    """Some of a weight, and the Gram matrix of its inputs."""

    weight: Tensor
    gram: Tensor | None


def candidates_to_code(
    model: nn.Module,
    bits: int,
    skip: Iterable[str] | str,
    embeddings: bool,
    ties: Mapping[str, str] | None = None,
) -> list[Candidate]:
    """List them. ``ties`` are those of a model that is still to be loaded."""

    def shrinks(candidate: Candidate) -> bool:
        itemsize = next(candidate.layer.parameters()).itemsize
        widths = [inputs for inputs, _ in matrix_shapes(candidate).values()]
        return all(
            Rotation(inputs, 0, True).width // BLOCK * bits + 4 < inputs * itemsize for inputs in widths
        )

    return [
        found
        if found.objection or shrinks(found)
        else found._replace(objection="its codes would be no smaller")
        for found in find_candidates(model, skip, experts=True, embeddings=embeddings, future_ties=ties)
    ]


def guessed_energies(weight: Tensor) -> Tensor | None:
    """Guess the diagonal of the inputs' Gram matrix from a trained weight; None if its columns are alike.

    Training leaves unusual columns where the inputs are large: small ones where a layer ignores such a
    channel, and large ones where it makes or cancels one.
    """
    squares = torch.linalg.vector_norm(
        weight.detach(), dim=0, dtype=torch.promote_types(weight.dtype, torch.float)
    )
    squares = squares.double().square()
    ratios = (squares / squares.masked_fill(squares == 0, torch.nan).nanmedian()).clamp(
        1 / _MOST_UNUSUAL, _MOST_UNUSUAL
    )
    logs = ((ratios**2 + ratios**-2) / 2).log().masked_fill(squares == 0, 0)
    logs *= (math.log(_MOST_COST) / logs.mean()).clamp(max=1)
    return logs.exp() if logs.exp().mean() > _LEAST_GAIN * logs.mean().exp() else None


def _hedged(gram: Tensor) -> Tensor:
    """Allow for a model's use on other text than its calibration, with some energy in every direction."""
    energies = gram.diagonal()
    return gram.diagonal_scatter(1.05 * energies + 0.1 * energies.mean())


def _coded(kind: type[LatticeLinear], parts: list[Rows], bits: int, seed: int, name: str) -> Any:
    aims = ((weight, guessed_energies(weight) if gram is None else _hedged(gram)) for weight, gram in parts)
    return kind._of_rows(aims, bits, seed, name, None)


def rows_of(candidate: Candidate, evidence: Any) -> dict[str, list[Rows]]:
    """Return each of its matrices, by the name under which it is reported."""
    layer, name = candidate.layer, candidate.names[0]
    if not is_dense_experts(layer):
        return {name: [Rows(_dense.weight_of(layer), evidence)]}
    first, second = (stack_of(layer, stack) for stack in stack_names(layer))
    of_tokens, of_hidden_units = expert_grams(layer, evidence) if evidence else (None, None)
    seconds = [*map(Rows, second, of_hidden_units)] if of_hidden_units else [Rows(second.flatten(0, 1), None)]
    return dict(zip(matrix_shapes(candidate), ([Rows(first.flatten(0, 1), of_tokens)], seconds), strict=True))


def code(
    candidate: Candidate, matrices: Mapping[str, list[Rows]], bits: int, seed: int
) -> tuple[dict[str, nn.Module], list[LatticeLinear]]:
    """Return the new modules by their names, and the codes of each matrix."""
    layer, group = candidate.layer, (candidate, *candidate.tied)
    if is_dense_experts(layer):
        tables = [_coded(Table, parts, bits, seed, name) for name, parts in matrices.items()]
        experts = LatticeExperts._of(layer, dict(zip(stack_names(layer), tables, strict=True)))
        return dict.fromkeys(candidate.names, experts), [*tables]
    ((name, parts),) = matrices.items()
    owner = next((member for member in group if isinstance(member.layer, nn.Embedding)), None)
    if owner is None:
        linear = _coded(LatticeLinear, parts, bits, seed, f"{name}.weight")._stand_in_for(layer, True)
        return dict.fromkeys(candidate.names, linear), [linear]
    hedged = [(weight, None if gram is None else _hedged(gram)) for weight, gram in parts]
    table = Table._of_rows(hedged, bits, seed, f"{name}.weight", None)
    modules: dict[str, nn.Module] = {}
    for member in group:
        if isinstance(member.layer, nn.Embedding):
            new: nn.Module = LatticeEmbedding._of(member.layer, table, member is owner)
        else:
            new = TiedLinear(member.layer, table)
        modules |= dict.fromkeys(member.names, new)
    return modules, [table]
