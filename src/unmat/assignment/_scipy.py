"""SciPy's interface to the solver."""

from typing import Any, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .._runtime.backend import Backend
from ._result import Status
from ._solve import _explain_costs, solve


@overload
def linear_sum_assignment(  # type: ignore[overload-overlap]
    cost_matrix: Tensor, maximize: bool = False, *, backend: Backend | None = None
) -> tuple[Tensor, Tensor]: ...
@overload
def linear_sum_assignment(
    cost_matrix: ArrayLike, maximize: bool = False, *, backend: Backend | None = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]: ...
def linear_sum_assignment(
    cost_matrix: Tensor | ArrayLike, maximize: bool = False, *, backend: Backend | None = None
) -> tuple[Any, Any]:
    """Stand in for ``scipy.optimize.linear_sum_assignment``: the same call, results and errors.

    A tensor is solved on its device, which the call waits for, and answered with tensors. Any
    other array-like is answered with NumPy arrays. Where several matchings are optimal, the one
    returned may differ from SciPy's, except that a constant matrix gives the identity.

    Example:
        >>> linear_sum_assignment([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
        (array([0, 1, 2]), array([1, 0, 2]))
    """
    cost = cost_matrix.detach() if isinstance(cost_matrix, Tensor) else _as_tensor(cost_matrix)
    if cost.dim() != 2:
        raise ValueError(f"expected a matrix (2-D array), got a {cost.dim()} array")
    result = solve(cost, maximize=maximize, check=False, backend=backend)
    status = int(result.status)
    if status == Status.INFEASIBLE:
        raise ValueError("cost matrix is infeasible")
    if status == Status.INVALID:
        if cost.is_floating_point():
            raise ValueError("matrix contains invalid numeric entries")
        raise ValueError(_explain_costs(cost, maximize, Status.INVALID, ()))
    columns = result.columns
    if isinstance(cost_matrix, Tensor):
        n, m = cost.shape
        return (torch.arange(n, device=cost.device), columns) if n <= m else tuple(result.pairs())
    indices = columns.numpy()
    (rows,) = (indices >= 0).nonzero()
    return rows, indices[rows]


def _as_tensor(cost_matrix: ArrayLike) -> Tensor:
    array = np.asarray(cost_matrix)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        # Python objects, such as fractions, convert; an array of them, or of complex numbers, does not.
        is_array = isinstance(cost_matrix, np.ndarray)
        array = array.astype(np.float64, casting="safe") if is_array else np.array(cost_matrix, np.float64)
    if (
        not (array.dtype.isnative and array.flags.behaved and array.flags.forc)
        or min(array.strides, default=0) < 0
    ):
        array = np.array(array, array.dtype.newbyteorder("="))  # PyTorch cannot view such memory.
    return torch.from_numpy(array)
