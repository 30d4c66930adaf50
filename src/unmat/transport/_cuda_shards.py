"""Launches the columns' update of a Sinkhorn whose rows are sharded, around its all-reduce."""

import math

import torch

from . import _cuda_tasks as tasks
from ._cuda_planes import Planes
from ._problem import COLUMNS, Settings, Stage
from ._shards import REACH, Shards, needs_new_shifts

_OFFER_SHIFTS, _OFFER_TERMS, _END_ROUND = range(3)  # as in kernels/shard.cu


class JoinedColumns:
    """Each rank decides for itself when to stop, so all that it decides from must have the same bits on all.

    That is the errors of the products, the rounds that may be coarse, and the team, which orders the sums.
    """

    def __init__(
        self, shards: Shards, planes: Planes, settings: Settings, team: int, coarse_rounds: int
    ) -> None:
        self._shards, self._planes, self._settings = shards, planes, settings
        errors = planes.scales.view(torch.float64).view(planes.batch, 3)[:, 1:]
        errors.copy_(shards.greatest(errors.nan_to_num(0, math.inf)))
        least = -shards.greatest(torch.tensor([-team, -coarse_rounds], device=planes.device))
        self.team, self.coarse_rounds = least.tolist()
        self._shifts, self._terms = errors.new_zeros(2, planes.batch, planes.counts[COLUMNS])

    def update(self, fields: tuple[int | float, ...], stage: Stage) -> None:
        """End a round, after the columns' pass. ``fields`` are those of ``SolveTask`` and ``FlashTask``."""
        planes, is_new = self._planes, needs_new_shifts(stage.first_round, self._settings)
        kernel, reach = tasks.ADVANCE_SHARD[planes.kind.real], math.inf if is_new else REACH
        shape = planes.device, planes.batch * self.team, tasks.ADVANCE_THREADS, tasks.GROUP_BYTES

        def take(step: int) -> None:
            join = self._shifts.data_ptr(), self._terms.data_ptr(), reach, step
            kernel.launch(*shape, (*fields, *stage, *join), self.team > 1 and step == _END_ROUND)

        if is_new:
            take(_OFFER_SHIFTS)
            self._shifts = self._shards.greatest(self._shifts)
        take(_OFFER_TERMS)
        self._terms = self._shards.total(self._terms)
        take(_END_ROUND)
