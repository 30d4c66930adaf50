"""Checks of the family's arguments."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._core.checks import check_floats, check_same_device, checked_count
from ._codec import Codec
from ._state import MAX_TOKENS

MAX_DIMENSIONS = 1024


def checked_floats(name: str, tensor: Tensor, form: str, sizes: tuple[int | None, ...]) -> Tensor:
    """Return a float tensor detached. ``form`` words its shape, and ``sizes`` has None where any will do."""
    check_floats(name, tensor)
    shape = tensor.shape
    fits = len(shape) == len(sizes)
    for at, wanted in enumerate(sizes):
        fits = fits and (wanted is None or shape[at] == wanted)
    if not fits:
        known = ", ".join("any" if size is None else str(size) for size in sizes)
        detail = f" = [{known}]" if any(size is not None for size in sizes) else ""
        raise ValueError(f"{name} must be {form}{detail}; got shape {tuple(shape)}.")
    if tensor.requires_grad:
        tensor = tensor.detach()
    return tensor.resolve_neg() if not is_compiling() and tensor.is_neg() else tensor


def checked_keys(name: str, keys: Tensor) -> Tensor:
    """Return keys [B, Hkv, N, D] that an index can be made of."""
    keys = checked_floats(name, keys, "[B, Hkv, N, D]", (None,) * 4)
    _, kv_heads, tokens, dimensions = keys.shape
    if not (kv_heads and 0 < tokens <= MAX_TOKENS and 0 < dimensions <= MAX_DIMENSIONS):
        raise ValueError(
            f"{name} must be [B, Hkv, N, D] with no size 0 but B, N up to 2^30 and D up to {MAX_DIMENSIONS}; "
            f"got shape {tuple(keys.shape)}."
        )
    return keys


def check_heads(query: Tensor, kv_heads: int, other: str, device: torch.device) -> None:
    """Require a query whose heads the KV heads share equally."""
    check_same_device("query", query, other, device)
    if not (heads := query.shape[1]) or not kv_heads or heads % kv_heads:
        raise ValueError(f"query must have a multiple of the {kv_heads} KV heads; got {heads} heads.")


def checked_tokens(name: str, count: int) -> int:
    """Return a number of tokens."""
    if type(count) is int and 0 <= count <= MAX_TOKENS:
        return count
    return checked_count(name, count, "an integer from 0 to 2^30", 0, MAX_TOKENS)


def checked_codec(
    dimensions: int, subvectors: int, bits: int, metric: str, names: tuple[str, str] = ("subvectors", "bits")
) -> Codec:
    """Return the codec of these options, which the caller knows by ``names``."""
    need = f"an integer that divides the keys' {dimensions} dimensions"
    subvectors = checked_count(names[0], subvectors, need, 1, dimensions)
    if dimensions % subvectors:
        raise ValueError(f"{names[0]} must be {need}; got {subvectors}.")
    if metric not in ("euclidean", "ip"):
        raise ValueError(f"metric must be 'euclidean' or 'ip'; got {metric!r}.")
    bits = checked_count(names[1], bits, "an integer from 1 to 8", 1, 8)
    return Codec(subvectors, bits, dimensions // subvectors, metric == "ip")
