"""A decoding step's calls, as registered operators. They make no sync."""

from typing import Any

from torch import Tensor

from .._runtime import choose_implementation, define_op
from ..attention import Selection, sparse_attention
from ..attention._internal import Logits
from . import _cuda
from ._backend import backend_for
from ._format import Coded


@define_op(
    "_kv_append(Tensor(a!) codes, Tensor(b!) scales, Tensor(c!) means, Tensor(d!) exact, "
    "Tensor(e!) sink_positions, Tensor counters, Tensor key, Tensor value, Tensor? real, SymInt window, "
    "str? backend) -> ()",
    lambda *_: None,
)
def append(*arguments: Any) -> None:
    state = Coded._make(arguments[:5])
    backend_for(arguments[-1], state.exact.device).append(state, *arguments[5:])


@define_op(
    "_kv_attend(Tensor query, Tensor codes, Tensor scales, Tensor means, Tensor exact, "
    "Tensor sink_positions, Tensor counters, Tensor indices, Tensor lengths, SymInt window, float scale, "
    "float? softcap, Tensor? sinks, bool offloaded, str? backend) -> Tensor",
    lambda query, *_: query.new_empty(query.shape),
)
def attend(query: Tensor, *arguments: Any) -> Tensor:
    counters, indices, lengths, window, scale, softcap, sinks, offloaded, backend = arguments[5:]
    state, selection, logits = (
        Coded._make(arguments[:5]),
        Selection(indices, lengths),
        Logits(scale, softcap, sinks),
    )
    implementation = backend_for(backend, query.device)
    output = implementation.attend(state, counters, query, selection, window, logits, offloaded, backend)
    return output.contiguous()


@define_op(
    "_kv_attend_offloaded(Tensor query, Tensor keys, Tensor values, Tensor indices, Tensor lengths, "
    "float scale, float? softcap, Tensor? sinks, str? backend) -> Tensor",
    lambda query, *_: query.new_empty(query.shape),
)
def attend_offloaded(query: Tensor, *arguments: Any) -> Tensor:
    keys, values, indices, lengths, scale, softcap, sinks, backend = arguments
    selection = Selection(indices, lengths)
    if choose_implementation(backend, query.device) == "cuda":
        keys, values, selection = _cuda.stage((keys, values), selection)
    return sparse_attention(
        query, keys, values, selection, scale=scale, softcap=softcap, sinks=sinks, backend=backend
    )
