"""The work between the barycenter's products."""

from ..._core._cuda.groups import GROUP_BYTES
from ..._runtime import Kernel, kernel_variants, next_power_of_two
from .._barycenter_products import Scalings, Steps


@kernel_variants([("scale_barycenter_rows",), ("end_barycenter_round",)])
def kernel(name: str) -> Kernel:
    return Kernel(__file__, name)


def bind(state: Scalings, accelerates: bool) -> Steps:
    """Return the steps for this state."""
    (batch, count, n), device = state.rows.shape, state.rows.device
    threads = max(32, min(1024, next_power_of_two(n)))
    fields = {name: part.data_ptr() for name, part in state._asdict().items()}
    fields.update(count=count, bins=n, accelerates=accelerates)
    scale = kernel("scale_barycenter_rows").bind(device, batch * count, threads, GROUP_BYTES, **fields)
    end = kernel("end_barycenter_round").bind(device, batch, threads, GROUP_BYTES, **fields)
    return Steps(lambda: scale(tolerance=0), lambda tolerance: end(tolerance=tolerance))
