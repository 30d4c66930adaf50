"""Coded keys and values in plain PyTorch. On a CPU, the lattice's own loops search and decode."""

import torch
from torch import Tensor

from .._core.hadamard import transform
from .._runtime import slices
from ..attention import Selection
from ..attention._internal import COUNTS, LENGTH, Logits, factors, weighted_mean
from ..lattice._internal import BLOCK, FINENESS, UNITS, backend_for, round_to_codes
from ._format import SEGMENT, Coded, coded_tokens, signs, transform_lengths

_PIECE_VALUES = 2**22


def _rotated(x: Tensor, backend: str | None, back: bool = False) -> Tensor:
    flips = signs()[: x.shape[-1]].to(x.device)
    parts = (x if back else x * flips).split(transform_lengths(x.shape[-1]), -1)
    mixed = torch.cat([transform(part, backend) for part in parts], -1)
    return mixed * flips if back else mixed


def _codes_of(vectors: Tensor, bits: int, backend: str | None) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of float32 ``vectors`` [n, D]."""
    lattice, peaks = backend_for(backend, vectors.device), vectors.abs().amax(1, keepdim=True)
    x = _rotated(vectors / peaks.masked_fill(peaks == 0, 1), backend)
    squares = x.square().sum(1, keepdim=True)
    units = (squares / x.shape[1]).sqrt() * (UNITS[bits] / FINENESS)
    blocks = (x / units).nan_to_num(0).view(-1, BLOCK)
    codes = round_to_codes(blocks, bits, lattice.encode).view(len(x), -1, bits)
    # The least squares' scale would shrink every value a little, which does not average out over tokens.
    scales = peaks * squares / (lattice.decode(codes, None, x.dtype) * x).sum(1, keepdim=True)
    return codes, scales.masked_fill(squares == 0, 0)[:, 0]


def _vectors_of(codes: Tensor, scales: Tensor, backend: str | None) -> Tensor:
    """Return float32 [..., 2, D] for ``codes`` [..., D / 8, 2, bits]. The keys lack their means."""
    rows = codes.transpose(-3, -2).flatten(0, -3).contiguous()
    found = backend_for(backend, codes.device).decode(rows, scales.flatten().float(), torch.float32)
    return _rotated(found, backend, back=True).view(*scales.shape, -1)


def _pieces(tokens: int, like: Tensor) -> list[slice]:
    step = SEGMENT * max(1, _PIECE_VALUES // (SEGMENT * like[:, :, 0].numel()))
    return slices(tokens, step)


def encode(state: Coded, keys: Tensor, values: Tensor, first: int, backend: str | None) -> None:
    for piece in _pieces(keys.shape[2], keys):
        segments, start, stop = keys[:, :, piece].float().unflatten(2, (-1, SEGMENT)), piece.start, piece.stop
        means = (segments.nan_to_num(0, 0, 0) / SEGMENT).sum(3, keepdim=True).to(state.means.dtype)
        vectors = torch.stack([(segments - means).flatten(2, 3), values[:, :, piece].float()], 3)
        codes, scales = _codes_of(vectors.flatten(0, 3), state.codes.shape[5], backend)
        start, stop = first + start, first + stop
        state.codes[:, :, start:stop] = codes.unflatten(0, vectors.shape[:4]).transpose(3, 4)
        state.scales[:, :, start:stop] = scales.view(vectors.shape[:4])
        state.means[:, :, start // SEGMENT : stop // SEGMENT] = means[:, :, :, 0]


def decode(state: Coded, keys: Tensor, values: Tensor, first: int, backend: str | None) -> None:
    for piece in _pieces(keys.shape[2], keys):
        start, stop = first + piece.start, first + piece.stop
        found = _vectors_of(state.codes[:, :, start:stop], state.scales[:, :, start:stop], backend)
        means = state.means[:, :, start // SEGMENT : stop // SEGMENT].repeat_interleave(SEGMENT, 2)
        keys[:, :, piece], values[:, :, piece] = found[:, :, :, 0] + means, found[:, :, :, 1]


def append(
    state: Coded, counters: Tensor, key: Tensor, value: Tensor, real: Tensor | None, window: int,
    backend: str | None,
) -> None:  # fmt: skip
    counts = counters.tolist()
    position, token = counts[LENGTH], torch.cat([key, value], 2)
    state.exact[:, :, state.sink + position % state.ring] = token
    for row, rank in enumerate(counts[COUNTS:]):
        if rank < state.sink and (real is None or real[row, 0]):
            state.exact[row, :, rank], state.sink_positions[row, rank] = token[row], position
    first, end = coded_tokens(position, window), coded_tokens(position + 1, window)
    if first < end <= state.codes.shape[2]:
        keys, values = state.exact[:, :, state.slots(first, end)].unbind(3)
        encode(state, keys, values, first, backend)


def attend(
    state: Coded, counters: Tensor, query: Tensor, selection: Selection, window: int, logits: Logits,
    offloaded: bool, backend: str | None,
) -> Tensor:  # fmt: skip
    length, (_, heads, size), output = int(counters[LENGTH]), selection.indices.shape, torch.empty_like(query)
    kv_heads = torch.arange(heads, device=query.device)[:, None] // (heads // state.codes.shape[1])
    places, coded = torch.arange(size, device=query.device), coded_tokens(length, window)
    for row, weight in enumerate(factors(selection, None, length)):
        tokens = selection.indices[row].clamp(min=0)
        is_sink = tokens == torch.nn.functional.pad(state.sink_positions[row], (0, size), value=-1)[:size]
        slots = torch.where(is_sink, places, state.sink + tokens % state.ring)
        listed = state.exact[row, kv_heads, slots].float()
        is_coded = (tokens < coded) & ~is_sink & (weight != 0)
        if is_coded.any():
            owners, own = kv_heads.expand_as(tokens)[is_coded], tokens[is_coded]
            found = _vectors_of(state.codes[row, owners, own], state.scales[row, owners, own], backend)
            found[:, 0] += state.means[row, owners, own // SEGMENT]
            listed[is_coded] = found
        keys, values = listed.masked_fill_((weight == 0)[..., None, None], 0).unbind(2)
        output[row] = weighted_mean(query[row], keys, values, weight, logits)
    return output
