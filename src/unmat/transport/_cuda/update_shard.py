"""Launches the columns' update of a Sinkhorn whose rows are sharded, around its all-reduce."""

import math

import torch

from ..._core._cuda.groups import GROUP_BYTES
from ..._runtime import Fields, Kernel, kernel_variants
from .._problem import COLUMNS, Settings
from .._shards import REACH, Shards, needs_new_shifts
from . import update_potentials
from .pack_points import PackedPoints


@kernel_variants([(torch.float32,), (torch.float64,)])
def kernel(real: torch.dtype) -> Kernel:
    return Kernel(__file__, "update_shard_potentials", REAL=real, METHOD="Sinkhorn")


class JoinedColumns:
    """Each rank decides for itself when to stop, so all that it decides from must have the same bits on all.

    That is the errors of the products, the rounds that may be coarse, and the team, which orders the sums.
    """

    def __init__(
        self, shards: Shards, packed: PackedPoints, settings: Settings, team: int, coarse_rounds: int
    ) -> None:
        self._shards, self._packed, self._settings = shards, packed, settings
        errors = packed.scales.view(torch.float64).view(packed.batch, 3)[:, 1:]
        errors.copy_(shards.greatest(errors.nan_to_num(0, math.inf)))
        least = -shards.greatest(torch.tensor([-team, -coarse_rounds], device=packed.device))
        self.team, self.coarse_rounds = least.tolist()
        self._shifts, self._terms = errors.new_zeros(2, packed.batch, packed.counts[COLUMNS])

    def update(self, fields: Fields) -> None:
        """End a round, after the columns' pass. ``fields`` are ``update_potentials``'s, but for the side."""
        packed, is_new = self._packed, needs_new_shifts(fields["first_round"], self._settings)
        chosen = kernel(packed.kind.real)
        shape = packed.batch * self.team, update_potentials.THREADS, GROUP_BYTES

        def take(step: int, cooperative: bool = False) -> None:
            launch = chosen.bind(packed.device, *shape, cooperative=cooperative, **fields, step=step)
            reach = math.inf if is_new else REACH
            launch(shifts=self._shifts.data_ptr(), terms=self._terms.data_ptr(), reach=reach)

        if is_new:
            take(chosen.constants.OFFER_SHIFTS)
            self._shifts = self._shards.greatest(self._shifts)
        take(chosen.constants.OFFER_TERMS)
        self._terms = self._shards.total(self._terms)
        take(chosen.constants.END_ROUND, self.team > 1)
