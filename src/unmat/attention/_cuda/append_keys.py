"""Codes keys."""

import torch
from torch import Tensor

from ..._runtime import Kernel, Launch, address, cdiv, contiguous, gpu, kernel_variants
from .._codec import Codec
from .._state import State
from . import codes
from .table import index_fields


@kernel_variants(
    usual=[
        *((*one, True) for one in codes.USUAL),
        *((codec, torch.float32, False) for codec, _ in codes.USUAL),
    ],
    rare=[(*one, True) for one in codes.RARE],
)
def kernel(codec: Codec, key: torch.dtype, packs: bool) -> Kernel:
    """Unless it ``packs``, each code has a byte."""
    layout = {} if packs else dict(PER_BYTE=1, WIDTH=codec.subvectors)
    return Kernel(__file__, "append_keys", KEY=key, **codes.codec_defines(codec, torch.float32) | layout)


def _bind(keys: Tensor, centroids: Tensor, phi: Tensor | None, packs: bool) -> Launch:
    (batch, kv_heads, tokens, dimensions), strides, device = keys.shape, keys.stride(), keys.device
    chosen = kernel(Codec.of(centroids.shape, dimensions), keys.dtype, packs)
    lines, multiprocessors = batch * kv_heads * chosen.constants.WIDTH, gpu.limits(device).multiprocessors
    together = tokens < 8 or lines * tokens <= 64 * multiprocessors
    warps = lines * (tokens if together else cdiv(tokens, 32))
    threads = 32 if together else 128  # Lone warps spread over more of the multiprocessors' caches.
    blocks = min(cdiv(32 * warps, threads), 32 * multiprocessors)
    return chosen.bind(
        device, blocks, threads, blocks=blocks, together=together, keys=keys.data_ptr(),
        batch_stride=strides[0], head_stride=strides[1], token_stride=strides[2], column_stride=strides[3],
        batch=batch, kv_heads=kv_heads, tokens=tokens, centroids=centroids.data_ptr(), phi=address(phi),
    )  # fmt: skip


def assign(points: Tensor, centroids: Tensor) -> Tensor:
    found, keys = points.new_empty(points.shape[:4], dtype=torch.uint8), points.flatten(3)
    count = points.shape[2]
    launch = _bind(keys, centroids, None, False)
    no_index = dict(positions=0, counters=0, mask=0, real_so_far=0)
    launch(codes=found.data_ptr(), code_rows=count, capacity=count, **no_index)
    return found


def append(state: State, keys: Tensor, mask: Tensor | None) -> None:
    mask = contiguous(mask)
    sums = None if mask is None or keys.shape[2] == 1 else mask.cumsum(1)
    launch = _bind(keys, state.centroids, state.phi, True)
    launch(**index_fields(state), mask=address(mask), real_so_far=address(sums))
