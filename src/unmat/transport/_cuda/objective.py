"""Sinkhorn's objective in one launch, where PyTorch's operations would take longer than a small solve."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..._core._cuda.groups import GROUP_BYTES, MAX_TEAM, team_memory
from ..._runtime import FLOAT_TYPES, Fields, Kernel, address, allocator, gpu, kernel_variants, per_shape
from .._objective import NOISE
from .._problem import COLUMNS, ROWS, Problem, Settings
from .c_transform import comparable, costs_fields, fixed_fields

_COSTS_PER_BLOCK = 1 << 17  # Only a swamped problem reads them.


@kernel_variants([(dtype,) for dtype in FLOAT_TYPES])
def kernel(cost: torch.dtype) -> Kernel:
    return Kernel(__file__, "sinkhorn_objective", COST=cost)


@per_shape
def bind(
    shape: tuple[int, int, int],
    cost: torch.dtype,
    real: torch.dtype,
    device: torch.device,
    settings: Settings,
    result: torch.dtype = torch.float64,
    **known: int,
) -> Callable[[Fields], Tensor]:
    """Return it as a function of the addresses and the costs' strides, but for any that are ``known``."""
    (batch, n, m), variant = shape, kernel(cost)
    team = max(1, min(gpu.limits(device).multiprocessors // batch, n * m // _COSTS_PER_BLOCK, MAX_TEAM))
    launch = variant.bind(
        device, batch * team, variant.constants.THREADS, GROUP_BYTES, cooperative=team > 1,
        **fixed_fields(variant, n, m, settings), team_blocks=team, noise=NOISE[real], **known,
        row_relax=settings.penalty(ROWS), col_relax=settings.penalty(COLUMNS), wide=result is torch.float64,
    )  # fmt: skip
    launch = launch.packed(*(name for name, value in launch.fields.items() if value is None))
    new_values, new_mailboxes = allocator([batch], result, device), team_memory(0, batch, team, device)

    def run(fields: Fields) -> Tensor:
        fields["values"], fields["mailboxes"] = (values := new_values()).data_ptr(), 0
        if team > 1:
            _memory, fields["mailboxes"] = new_mailboxes()
        launch.queue(fields)
        return values

    return run


def objective(problem: Problem, packed: Tensor, settings: Settings) -> Tensor:
    """Return the value [B] that is minimised."""
    (own, others), shape, packed = comparable(problem, settings), problem.shape, packed.contiguous()
    fields = costs_fields(problem, own, others)
    fields.update(
        potentials=packed.data_ptr() + 8 * shape[1],
        potentials_stride=packed.shape[1],
        row_weights=address(problem.a),
    )
    return bind(shape, own.dtype, problem.dtype, own.device, settings)(fields)
