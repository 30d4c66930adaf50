"""``all_reduce`` for accumulators."""

import math

from .._runtime import uncompiled
from ..sparse import SparseAccumulator
from ..sparse._internal import KeyLayout, count_cells, with_headroom
from ._agreement import Agreement
from ._owners import Route
from ._ranks import Group, Ranks


def agree_on_settings(accumulator: SparseAccumulator, ranks: Ranks, agreed: Agreement) -> None:
    """Require accumulators that can hold each other's entries."""
    ranks.check_carries("The accumulator", accumulator.device)
    agreed.same(
        shape=tuple(accumulator.shape), dense_shape=tuple(accumulator.dense_shape), dtype=accumulator.dtype
    )
    agreed.same(deterministic=accumulator.deterministic, device=accumulator.device.type)


@uncompiled
def all_reduce(accumulator: SparseAccumulator, group: Group = None) -> None:
    """Leave every rank's accumulator with the sum of them all, with the same bits on each.

    Each key is summed once, by its owner: in the order of the ranks, if ``deterministic``. Half types travel
    in float32, as they are held. If any rank has no room for the sum, all keep what they had.
    """
    ranks = Ranks(group, accumulator)
    with Agreement(ranks, "all_reduce") as agreed:
        if not isinstance(accumulator, SparseAccumulator):
            raise TypeError(f"accumulator must be a SparseAccumulator; got {type(accumulator).__name__}.")
        agree_on_settings(accumulator, ranks, agreed)
        store, capacity = accumulator._store, accumulator.capacity
        keys, values = accumulator._entries()
        # The ranks' own keys differ if they were resized by different steps.
        tight = KeyLayout.tight(store.layout.shape)
        positions = store.layout.translate(keys, tight)
        route = Route(positions[None], ranks, agreed)
    batch = route.send(positions), route.send(values)
    with Agreement(ranks, "all_reduce") as agreed:
        owned = SparseAccumulator(
            count_cells(tight.shape),
            dense_shape=math.prod(accumulator.dense_shape),
            dtype=values.dtype,
            device=values.device,
            capacity=len(batch[0]),
            deterministic=accumulator.deterministic,
            backend=accumulator._backend,
        )
        owned.add(*batch)
        batch = owned._entries()
        agreed.share(len(batch[0]))
    positions, sums = (ranks.gathered(part, agreed.counts) for part in batch)
    is_replaced = False
    try:
        with Agreement(ranks, "all_reduce"):
            room = capacity if len(sums) <= capacity else with_headroom(len(sums))
            accumulator._replace_entries(tight.translate(positions, store.layout), sums, room)
            is_replaced = True
    except Exception:
        if is_replaced:
            accumulator._replace_entries(keys, values, capacity)
        raise
