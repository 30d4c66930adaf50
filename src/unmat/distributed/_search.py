"""``search`` over a matrix whose rows are sharded."""

import torch
from torch import Tensor

from .. import lattice
from .._core.checks import checked_count
from .._runtime import Backend, uncompiled
from ..lattice._internal import check_matrix
from ._agreement import Agreement, checksum
from ._ranks import Group, Ranks


@uncompiled
def search(
    queries: Tensor,
    w_shard: lattice.LatticeMatrix,
    k: int,
    *,
    metric: str = "dot",
    backend: Backend | None = None,
    group: Group = None,
) -> tuple[Tensor, Tensor]:
    """``unmat.lattice.search`` in all ranks' rows, which are numbered in the order of the ranks.

    Every rank gives the same ``queries`` [..., K], and gets the same scores and indices [..., k], without
    gradients. The shards may differ in their size, ``bits`` and ``seed``.
    """
    ranks = Ranks(group, queries)
    with Agreement(ranks, "search") as agreed, torch.no_grad():
        check_matrix("w_shard", w_shard)
        k = checked_count("k", k, "an integer from 0 to the rows of all shards", 0, 2**63 - 1)
        ranks.check_carries("w_shard", w_shard.device)
        scores, indices = lattice.search(
            queries, w_shard, min(k, len(w_shard)), metric=metric, backend=backend
        )
        agreed.same(queries=checksum(queries), k=k, metric=metric, device=queries.device.type)
        agreed.share(len(w_shard))
    rows = agreed.counts
    checked_count("k", k, f"an integer from 0 to the {sum(rows)} rows of all shards", 0, sum(rows))
    found, indices = [min(k, count) for count in rows], indices + sum(rows[: ranks.rank])
    scores, indices = (ranks.gathered(own.movedim(-1, 0), found).movedim(0, -1) for own in (scores, indices))
    # A stable sort settles ties in one way on every rank.
    scores, places = scores.sort(dim=-1, descending=metric == "dot", stable=True)
    return scores[..., :k].contiguous(), indices.gather(-1, places[..., :k])
