"""The calls that make no sync, as registered operators."""

from typing import Any

from torch import Tensor

from .._runtime import define_op
from ._backend import backend_of
from ._state import Budget, Logits, Selection, State


@define_op(
    "_attention_append(Tensor centroids, Tensor? phi, Tensor(a!) codes, Tensor(b!) positions, "
    "Tensor(c!) counters, Tensor keys, Tensor? mask, str? backend) -> ()",
    lambda *_: None,
)
def append(*arguments: Any) -> None:
    keys, mask, backend = arguments[5:]
    backend_of(backend, keys).append(State._make(arguments[:5]), keys, mask)


def _fake_select(*arguments: Any) -> tuple[Tensor, Tensor]:
    counters, query, _, top_k, sink, window = arguments[3:9]
    size = [*query.shape[:2], sink + top_k + window]
    return counters.new_empty(size), counters.new_empty(size[:2])


@define_op(
    "_attention_select(Tensor centroids, Tensor codes, Tensor positions, Tensor counters, Tensor query, "
    "Tensor? true_keys, SymInt top_k, SymInt sink, SymInt window, bool share_heads, str? backend) "
    "-> (Tensor, Tensor)",
    _fake_select,
)
def select(*arguments: Any) -> Selection:
    centroids, codes, positions, counters, query, true_keys, top_k, sink, window, shares, backend = arguments
    state, budget = State(centroids, None, codes, positions, counters), Budget(top_k, sink, window, shares)
    return backend_of(backend, query).select(state, query, budget, true_keys)


@define_op(
    "_attention_attend(Tensor query, Tensor keys, Tensor values, Tensor indices, Tensor lengths, "
    "Tensor? weights, float scale, str? backend, float? softcap=None, Tensor? sinks=None) -> Tensor",
    lambda query, *_: query.new_empty(query.shape),
)
def attend(*arguments: Any) -> Tensor:
    query, keys, values, indices, lengths, weights, scale, backend, *others = arguments
    if not query.numel() or not indices.shape[2]:
        return query.new_zeros(query.shape)
    selection, logits = Selection(indices, lengths), Logits(scale, *others)
    return backend_of(backend, query).attend(query, keys, values, selection, weights, logits)
