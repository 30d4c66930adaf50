"""``search`` over a matrix or an index whose rows are sharded."""

import torch
from torch import Tensor

from .. import lattice
from .._core.checks import checked_count
from .._runtime import Backend, uncompiled
from ..lattice._internal import Ids, Rerank, best_first, first_id
from ._agreement import Agreement, checksum
from ._ranks import Group, Ranks

Shard = lattice.LatticeMatrix | lattice.LatticeIndex


def _check_options(shard: Shard, metric: str, allowed: Ids | None, rerank: Rerank | None) -> str:
    """Return the metric."""
    if isinstance(shard, lattice.LatticeIndex):
        if metric not in ("dot", shard.metric):
            raise ValueError(f"An index is searched by its own metric, {shard.metric!r}; got {metric!r}.")
        return shard.metric
    if not isinstance(shard, lattice.LatticeMatrix):
        raise TypeError(f"w_shard must be a LatticeMatrix or a LatticeIndex; got {type(shard).__name__}.")
    if allowed is not None or rerank is not None:
        raise ValueError("allowed and rerank need w_shard to be a LatticeIndex.")
    return metric


@uncompiled
def search(
    queries: Tensor,
    w_shard: Shard,
    k: int,
    *,
    metric: str = "dot",
    backend: Backend | None = None,
    group: Group = None,
    allowed: Ids | None = None,
    rerank: Rerank | None = None,
) -> tuple[Tensor, Tensor]:
    """``unmat.lattice.search`` in all ranks' rows, which are numbered in the order of the ranks.

    Every rank gives the same ``queries`` [..., K], and gets the same scores and indices [..., k], without
    gradients. The shards may differ in their size, ``bits`` and ``seed``.

    A shard that is a ``LatticeIndex`` brings its own metric and ids, which no other rank's may share. Its
    rank's ``allowed`` and ``rerank`` need cover only those.
    """
    ranks = Ranks(group, queries)
    with Agreement(ranks, "search") as agreed, torch.no_grad():
        metric = _check_options(w_shard, metric, allowed, rerank)
        k = checked_count("k", k, "an integer from 0 to the rows of all shards", 0, 2**63 - 1)
        ranks.check_carries("w_shard", w_shard.device)
        if isinstance(w_shard, lattice.LatticeIndex):
            scores, indices = w_shard.search(queries, k, allowed=allowed, rerank=rerank, backend=backend)
            agreed.share(first_id(w_shard))
        else:
            own = min(k, len(w_shard))
            scores, indices = lattice.search(queries, w_shard, own, metric=metric, backend=backend)
            agreed.share(len(w_shard))
        agreed.same(queries=checksum(queries), k=k, metric=metric, device=queries.device.type)
        agreed.same(**{"The type of w_shard": type(w_shard).__name__})
    counts = agreed.counts
    if isinstance(w_shard, lattice.LatticeIndex):
        if shared := [one for one in counts if one >= 0 and counts.count(one) > 1]:
            raise ValueError(f"Several ranks hold the id {shared[0]}. Give each shard its own, by add's ids.")
        found = [k] * len(counts)
    else:
        checked_count("k", k, f"an integer from 0 to the {sum(counts)} rows of all shards", 0, sum(counts))
        found, indices = [min(k, count) for count in counts], indices + sum(counts[: ranks.rank])
    scores, indices = (ranks.gathered(own.movedim(-1, 0), found).movedim(0, -1) for own in (scores, indices))
    return best_first(scores, indices, k, metric)
