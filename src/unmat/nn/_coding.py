"""Codes one candidate of a model: a layer, its experts, or an embedding with all that is tied to it."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..lattice._internal import BLOCK, Rotation
from . import _dense
from ._candidates import Candidate, find_candidates, matrix_shapes
from ._embedding import LatticeEmbedding, TiedLinear
from ._energies import guessed_energies, hedged
from ._experts import LatticeExperts, expert_grams, is_dense_experts, stack_names, stack_of
from ._quantized import LatticeLinear, Table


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


def _coded(kind: type[LatticeLinear], parts: list[Rows], bits: int, seed: int, name: str) -> Any:
    guesses = ((weight, gram, guessed_energies(weight)) for weight, gram in parts)
    aims = ((weight, guess if gram is None else hedged(gram, guess)) for weight, gram, guess in guesses)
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
    aims = [(weight, None if gram is None else hedged(gram, None)) for weight, gram in parts]
    table = Table._of_rows(aims, bits, seed, f"{name}.weight", None)
    modules: dict[str, nn.Module] = {}
    for member in group:
        if isinstance(member.layer, nn.Embedding):
            new: nn.Module = LatticeEmbedding._of(member.layer, table, member is owner)
        else:
            new = TiedLinear(member.layer, table)
        modules |= dict.fromkeys(member.names, new)
    return modules, [table]
