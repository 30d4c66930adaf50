"""``vmap`` for an operator whose first argument is vectors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .precision import without_autocast


def vmap_rule(operator: Callable[..., Any], takes_any_batch: bool = True) -> Callable[..., tuple[Any, Any]]:
    """Return its rule. Mapped vectors join their batch, if they can. Any other ensemble takes a call each."""

    def mapped(info: Any, dims: tuple[Any, ...], x: Tensor, *rest: Any) -> tuple[Any, Any]:
        def member(at: int) -> list[Any]:
            pairs = zip((x, *rest), dims, strict=True)
            return [one if dim is None else one.select(dim, at).contiguous() for one, dim in pairs]

        if takes_any_batch and all(dim is None for dim in dims[1:]):
            result = operator(x.movedim(dims[0], 0), *rest)
        else:
            with without_autocast(x.device):
                parts = [operator(*member(at)) for at in range(info.batch_size)]
                is_one = isinstance(parts[0], Tensor)
                result = torch.stack(parts) if is_one else tuple(map(torch.stack, zip(*parts, strict=True)))
        return result, 0 if isinstance(result, Tensor) else (0,) * len(result)

    return mapped
