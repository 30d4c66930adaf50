"""``sparse_attention``."""

import torch
from torch import Tensor

from .._core.checks import FLOATS, check_dense, check_real, check_same_device, checked_number
from .._runtime import Backend, check_backend
from . import _ops
from ._arguments import MAX_DIMENSIONS, check_heads, checked_floats
from ._state import Selection


def _checked_selection(selection: Selection, query: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(selection, tuple) or len(selection) != 2:
        raise TypeError(
            f"selection must be a Selection of indices and lengths; got {type(selection).__name__}."
        )
    indices, lengths = selection
    for name, part, rank in (("selection.indices", indices, 3), ("selection.lengths", lengths, 2)):
        check_dense(name, part)
        if part.dtype is not torch.int64 and part.dtype is not torch.int32:
            raise TypeError(f"{name} must be int64 or int32; got {part.dtype}.")
        check_same_device(name, part, "query", query.device)
        if part.dim() != rank or part.shape[:2] != query.shape[:2]:
            raise ValueError(
                f"{name} must have {rank} dimensions, starting with the query's {tuple(query.shape[:2])}; "
                f"got shape {tuple(part.shape)}."
            )
    return indices.long(), lengths.long()


def sparse_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    selection: Selection,
    *,
    weights: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    backend: Backend | None = None,
) -> Tensor:
    """Return softmax attention [B, H, D] of one query a head over the selected tokens.

    It accumulates in float32, makes no sync and has no gradient. A head with no token gets zeros.
    One that lists a position past the keys gets NaN, since checking that would take a sync.

    Args:
        query: [B, H, D] in float16, bfloat16 or float32.
        keys: [B, Hkv, N, D] of the same dtype, where Hkv divides H. Only the listed tokens are read,
            so this can be a static cache.
        values: The same.
        selection: From ``PQIndex.select``, or any indices [B, H, S] and lengths [B, H].
        weights: [B, H, N], which multiply the tokens' unnormalised probabilities. If it is shorter than
            the keys, so are they.
        scale: Of the logits; 1/√D by default.
        softcap: Makes each scaled logit x into ``softcap`` × tanh(x / ``softcap``), as Gemma 2 does.
        sinks: [H], a further logit for each head that takes its share and has no value, as in gpt-oss.
    """
    query = checked_floats("query", query, "[B, H, D]", (None,) * 3)
    batch, heads, dimensions = query.shape
    keys = checked_floats("keys", keys, "[B, Hkv, N, D]", (batch, None, None, dimensions))
    values = checked_floats("values", values, "[B, Hkv, N, D]", tuple(keys.shape))
    if query.dtype is torch.float64 or not query.dtype == keys.dtype == values.dtype:
        raise TypeError(
            "query, keys and values must all be float16, all bfloat16 or all float32; "
            f"got {query.dtype}, {keys.dtype} and {values.dtype}."
        )
    if dimensions > MAX_DIMENSIONS:
        raise ValueError(f"query must have up to {MAX_DIMENSIONS} dimensions to a head; got {dimensions}.")
    check_heads(query, keys.shape[1], "keys", keys.device)
    check_same_device("values", values, "keys", keys.device)
    indices, lengths = _checked_selection(selection, query)
    if weights is not None:
        check_real("weights", weights)
        check_same_device("weights", weights, "query", query.device)
        weights = weights if weights.dtype in FLOATS else weights.float()
        weights = checked_floats("weights", weights, "[B, H, N]", (batch, heads, None))
        if weights.shape[2] < keys.shape[2]:
            keys, values = keys[:, :, : weights.shape[2]], values[:, :, : weights.shape[2]]
    scale = max(dimensions, 1) ** -0.5 if scale is None else checked_number("scale", scale, "a finite number")
    if softcap is not None:
        need = "a number from 1e-30 to 1e30"
        softcap = checked_number("softcap", softcap, need, at_least=1e-30, at_most=1e30)
    if sinks is not None:
        sinks = checked_floats("sinks", sinks, "[H]", (heads,))
        check_same_device("sinks", sinks, "query", query.device)
    check_backend(backend)
    return _ops.attend(query, keys, values, indices, lengths, weights, scale, backend, softcap, sinks)
