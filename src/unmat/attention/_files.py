"""An index's stored state, which depends on neither the device nor the packing.

Version 1 has the settings ``seed`` and ``capacity``, and the tensors ``centroids`` (float32
[B, Hkv, m, 2^bits, d]), ``codes`` (uint8 [B, Hkv, N, m], 0 at padding) and ``mask`` ([B, N]). For the
"ip" metric it also has ``phi`` (float32 [B, Hkv, m]), and d counts the extra coordinate.
"""

import torch

from .._core import saving
from .._core.checks import checked_seed
from ._arguments import MAX_DIMENSIONS, checked_codec, checked_tokens
from ._codec import Codec
from ._state import COUNTS, LENGTH, State

FORMAT = saving.Format("unmat.attention.PQIndex", 1)


def write(path: saving.FilePath, state: State, codec: Codec, length: int, seed: int) -> None:
    """Replace the file."""
    mask = state.mask(length)
    ranks = (mask.cumsum(1) - 1).clamp(min=0)[:, None, :, None]
    codes = codec.unpack(state.codes.take_along_dim(ranks, 2)) * mask[:, None, :, None]
    tensors = {"centroids": state.centroids, "codes": codes, "mask": mask}
    tensors |= {} if state.phi is None else {"phi": state.phi}
    saving.save(path, FORMAT, {"seed": seed, "capacity": state.positions.shape[1]}, tensors)


def read(path: saving.FilePath, device: torch.device) -> tuple[State, Codec, int, int]:
    """Return the state, the codec, the length and the seed, checked as far as the kernels rely on them."""
    settings, tensors = saving.load(path, FORMAT)
    with saving.blaming(path):
        centroids, codes, mask = tensors["centroids"], tensors["codes"], tensors["mask"]
        phi = tensors.get("phi")
        seed, capacity = checked_seed(settings["seed"]), checked_tokens("capacity", settings["capacity"])
        (batch, kv_heads, subvectors, count, size), (_, length) = centroids.shape, mask.shape
        dimensions = subvectors * (size - (phi is not None))
        metric = "euclidean" if phi is None else "ip"
        codec = checked_codec(dimensions, subvectors, count.bit_length() - 1, metric)
        if (
            (centroids.dtype, codes.dtype, mask.dtype) != (torch.float32, torch.uint8, torch.bool)
            or (codes.shape, len(mask), count)
            != ((batch, kv_heads, length, subvectors), batch, 1 << codec.bits)
            or (phi is not None and (phi.dtype, phi.shape) != (torch.float32, centroids.shape[:3]))
            or (not kv_heads or capacity < max(length, 1) or dimensions > MAX_DIMENSIONS)
            or (codes.numel() and int(codes.max()) >= count)
        ):
            raise ValueError("its tensors do not agree")
    state = State.empty(centroids.to(device), None if phi is None else phi.to(device), codec, capacity)
    mask = mask.to(device)
    positions = mask.logical_not().argsort(dim=1, stable=True)
    state.codes[:, :, :length] = codec.pack(codes.to(device)).take_along_dim(positions[:, None, :, None], 2)
    state.positions[:, :length], state.counters[COUNTS:] = positions, mask.sum(1)
    state.counters[LENGTH] = length
    return state, codec, length, seed
