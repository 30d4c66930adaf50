"""The calls that make no sync, as registered operators."""

from types import ModuleType
from typing import Any

from torch import Tensor

from .._runtime import backend as backends
from .._runtime.ops import define_op
from . import reference
from ._state import Budget, Selection, State


def implementation_for(backend: str | None, batch: Tensor) -> ModuleType:
    """Return the module with ``assign``, ``append``, ``scores``, ``select`` and ``attend`` for this batch.

    An empty one has no work for a kernel, and only its counters to keep.
    """
    chosen = backends.implementation_for(__name__, backend, batch.device)
    return chosen if batch.shape[0] else reference


def _append(
    centroids: Tensor,
    phi: Tensor | None,
    codes: Tensor,
    positions: Tensor,
    counters: Tensor,
    keys: Tensor,
    mask: Tensor | None,
    backend: str | None,
) -> None:
    implementation_for(backend, keys).append(State(centroids, phi, codes, positions, counters), keys, mask)


def _select(
    centroids: Tensor,
    codes: Tensor,
    positions: Tensor,
    counters: Tensor,
    query: Tensor,
    true_keys: Tensor | None,
    top_k: int,
    sink: int,
    window: int,
    share_heads: bool,
    backend: str | None,
) -> tuple[Tensor, Tensor]:
    state, budget = (
        State(centroids, None, codes, positions, counters),
        Budget(top_k, sink, window, share_heads),
    )
    indices, lengths = implementation_for(backend, query).select(state, query, budget, true_keys)
    return indices, lengths


def _fake_select(*arguments: Any) -> tuple[Tensor, Tensor]:
    counters, query, _, top_k, sink, window = arguments[3:9]
    size = [*query.shape[:2], sink + top_k + window]
    return counters.new_empty(size), counters.new_empty(size[:2])


def _attend(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    indices: Tensor,
    lengths: Tensor,
    weights: Tensor | None,
    scale: float,
    backend: str | None,
) -> Tensor:
    if not query.numel() or not indices.shape[2]:
        return query.new_zeros(query.shape)
    return implementation_for(backend, query).attend(
        query, keys, values, Selection(indices, lengths), weights, scale
    )


append = define_op(
    "_attention_append(Tensor centroids, Tensor? phi, Tensor(a!) codes, Tensor(b!) positions, "
    "Tensor(c!) counters, Tensor keys, Tensor? mask, str? backend) -> ()",
    _append,
    lambda *_: None,
)
select = define_op(
    "_attention_select(Tensor centroids, Tensor codes, Tensor positions, Tensor counters, Tensor query, "
    "Tensor? true_keys, SymInt top_k, SymInt sink, SymInt window, bool share_heads, str? backend) "
    "-> (Tensor, Tensor)",
    _select,
    _fake_select,
)
attend = define_op(
    "_attention_attend(Tensor query, Tensor keys, Tensor values, Tensor indices, Tensor lengths, "
    "Tensor? weights, float scale, str? backend) -> Tensor",
    _attend,
    lambda query, *_: query.new_empty(query.shape),
)
