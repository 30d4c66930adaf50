"""The sketch of vectors whose coordinates are sharded."""

import torch
from torch import Tensor

from .._runtime import Backend, check_backend, uncompiled
from ..sketch._internal import Sketch
from ._agreement import Agreement
from ._ranks import Group, Ranks, differentiable_total

_WIDENED_VALUES, _RUN = 2**26, 2**16


@uncompiled
def sketch(module: Sketch, x_shard: Tensor, *, backend: Backend | None = None, group: Group = None) -> Tensor:
    """Return ``module(x)`` on every rank, for an x whose last dimension is cut over them in order.

    ``module`` is one of ``unmat.sketch``'s, of the same kind, sizes and seed on each. The shards' widths add
    up to its ``input_dim``. The result is differentiable, for a loss that is the same on every rank.
    """
    ranks = Ranks(group, x_shard)
    with Agreement(ranks, "sketch") as agreed:
        if not isinstance(module, Sketch):
            raise TypeError(f"module must be a sketch from unmat.sketch; got {type(module).__name__}.")
        module._recipe_for("x_shard", x_shard)
        ranks.check_carries("x_shard", x_shard.device)
        check_backend(backend)
        agreed.same(
            module=module,
            batch_shape=tuple(x_shard.shape[:-1]),
            dtype=x_shard.dtype,
            device=x_shard.device.type,
        )
        agreed.share(x_shard.shape[-1])
    if sum(widths := agreed.counts) != module.input_dim:
        raise ValueError(f"The widths of x_shard must add up to input_dim, {module.input_dim}; got {widths}.")
    offset = sum(widths[: ranks.rank])
    if x_shard.element_size() > 2:
        return differentiable_total(module(x_shard, offset=offset, backend=backend), ranks)
    # A rank's part of the sum could overflow a half type, so it is float32, from a few columns at a time.
    width = _RUN * max(1, _WIDENED_VALUES // _RUN // max(1, x_shard.shape[:-1].numel()))
    part = x_shard.new_zeros(*x_shard.shape[:-1], module.sketch_dim, dtype=torch.float32)
    for number, columns in enumerate(x_shard.split(width, -1)):
        part += module(columns.float(), offset=offset + number * width, backend=backend)
    return differentiable_total(part, ranks).to(x_shard.dtype)
