"""Tensors that make a checkpoint fail in a loader that does not know our layers.

Transformers would report the dense weights as missing, and draw them at random. So each has a tripwire under
its name, of the wrong shape. The error about that suggests an option that would draw them too, so a tripwire
also has a type that PyTorch cannot convert.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_DTYPE = torch.float4_e2m1fn_x2


def tripwires(converted: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return those for modules by their names."""
    return {
        f"{name}.{weight}".lstrip("."): torch.zeros(1, dtype=torch.uint8, device="cpu").view(_DTYPE)
        for name, module in converted.items()
        for weight in module._replaced
    }


def is_tripwire(value: object) -> bool:
    """Tell one from a model's own tensors."""
    return isinstance(value, Tensor) and value.dtype == _DTYPE and value.shape == (1,)
