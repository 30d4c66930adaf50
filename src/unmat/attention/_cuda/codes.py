"""The macros of ``codes.cuh``, and the codecs that stand for all in the registry."""

from typing import Any

import torch

from .._codec import Codec

USUAL = [
    (Codec(16, 4, size // 16, False), dtype) for size in (64, 128) for dtype in (torch.bfloat16, torch.half)
]
RARE = [(Codec(2, 6, 64, True), torch.float32), (Codec(24, 8, 3, False), torch.float16)]


def codec_defines(codec: Codec, centroid: torch.dtype) -> dict[str, Any]:
    """Describe the codes, and the type of the centroids."""
    sizes = dict(SUBVECTORS=codec.subvectors, BITS=codec.bits, SUBVECTOR_SIZE=codec.size, WIDTH=codec.width)
    return dict(sizes, AUGMENTED=codec.augmented, PER_BYTE=codec.per_byte, CENTROID=centroid)
