"""SciPy's interfaces to the solvers."""

import warnings
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from .._runtime import Backend, choose_implementation
from ._problem import Scaling
from ._result import Status
from ._solve import is_sparse, solve_sparse, solve_stored
from ._sparse import checked_graph

_INFEASIBLE, _CPU = int(Status.INFEASIBLE), torch.device("cpu")


@overload
def linear_sum_assignment(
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
    returned may differ from SciPy's, except that a constant matrix gives the identity. Integers too
    large for ``solve`` are rounded to float64, as SciPy rounds them.

    Example:
        >>> linear_sum_assignment([[4, 1, 3], [2, 0, 5], [3, 2, 2]])
        (array([0, 1, 2]), array([1, 0, 2]))
    """
    cost = cost_matrix.detach() if isinstance(cost_matrix, Tensor) else as_array(cost_matrix)
    if cost.ndim != 2:
        raise ValueError(f"expected a matrix (2-D array), got a {cost.ndim} array")
    n, m = cost.shape
    if isinstance(cost, Tensor):
        columns = _columns(cost, maximize, backend)
        rows = torch.arange(n, device=cost.device) if n <= m else (columns >= 0).nonzero()[:, 0]
        return rows, columns if n <= m else columns[rows]
    indices = _columns_of_array(cost, maximize, backend)
    if n <= m:
        return np.arange(n), indices
    (matched,) = (indices >= 0).nonzero()
    return matched, indices[matched]


def min_weight_full_bipartite_matching(
    biadjacency: Any, maximize: bool = False, *, backend: Backend | None = None
) -> tuple[Any, Any]:
    """Stand in for the function of this name in ``scipy.sparse.csgraph``: the same call, results and errors.

    SciPy's CSR, CSC and COO arrays are answered with NumPy arrays. A sparse tensor is solved on its device,
    and answered with tensors. As in SciPy and unlike in ``solve``, a stored zero is no edge, and warns.

    Example:
        >>> graph = torch.tensor([[0.0, 1.0, 4.0], [0.0, 2.0, 3.0]]).to_sparse()
        >>> min_weight_full_bipartite_matching(graph)
        (tensor([0, 1]), tensor([1, 2]))
    """
    is_tensor = is_sparse(biadjacency)
    graph = checked_graph("biadjacency", biadjacency.detach() if is_tensor else _as_sparse(biadjacency))
    if not (is_edge := graph.costs != 0).all():
        warnings.warn("explicit zero weights are removed before matching", stacklevel=2)
    rows, columns, costs, *shape = graph.take(is_edge)
    indices = torch.stack([rows, columns])
    edges = torch.sparse_coo_tensor(
        indices, costs.double(), shape, device=costs.device, is_coalesced=True, check_invariants=False
    )
    result = solve_sparse(edges, False, None, None, maximize, None, 0.0, backend)
    if (status := int(result.status)) >= _INFEASIBLE:
        raise ValueError(
            "no full matching exists" if status == _INFEASIBLE else "graph contains invalid weights"
        )
    matched = (result.columns >= 0).nonzero()[:, 0]
    pairs = matched, result.columns[matched]
    return pairs if is_tensor else (pairs[0].numpy(), pairs[1].numpy())


def _as_sparse(matrix: Any) -> Tensor:
    if not hasattr(matrix, "tocoo"):
        raise TypeError("graph must be sparse")
    if matrix.format not in ("csr", "csc", "coo"):
        raise TypeError("graph must be in CSC, CSR, or COO format.")
    entries = matrix.astype(np.float64).tocoo()
    indices = torch.from_numpy(np.stack([entries.row, entries.col]))
    values = torch.from_numpy(entries.data)
    return torch.sparse_coo_tensor(indices, values, entries.shape, device=_CPU, check_invariants=False)


def _raise_as_scipy(status: int) -> None:
    if status >= _INFEASIBLE:
        raise ValueError(
            "cost matrix is infeasible"
            if status == _INFEASIBLE
            else "matrix contains invalid numeric entries"
        )


def _columns(cost: Tensor, maximize: bool, backend: Backend | None) -> Tensor:
    result = solve_stored(cost, True, None, None, maximize, None, 0.0, backend)
    status = int(result.status)
    if status >= _INFEASIBLE and not cost.is_floating_point():  # They are too large to be solved exactly.
        return _columns(cost.double(), maximize, backend)
    _raise_as_scipy(status)
    return result.columns


def _columns_of_array(cost: NDArray[Any], maximize: bool, backend: Backend | None) -> NDArray[Any]:
    if choose_implementation(backend, _CPU) == "cpu":
        import unmat.assignment._cpu as _cpu  # A relative import would add a microsecond to every call.

        # At 64 × 64, the round trip through tensors would take as long as the solver.
        n, m = cost.shape
        if 0 < min(n, m) <= _cpu.MAX_PATH_ROWS:
            is_float = cost.dtype.kind == "f"
            scaling = Scaling.of(torch.float64 if is_float else torch.int64, n, m, maximize, None, 0.0)
            values = cost if cost.dtype == np.float32 else cost.astype(np.float64, copy=False)
            packed = _cpu.solve_by_paths(values[None], scaling)
            status = int(packed[-1])
            if status >= _INFEASIBLE and not is_float:
                return _columns_of_array(values, maximize, backend)
            _raise_as_scipy(status)
            return packed[:n]
    # NumPy has two names for some types, such as ulonglong and uint64, and PyTorch knows only one.
    return _columns(torch.from_numpy(cost.view(cost.dtype.str)), maximize, backend).numpy()


def as_array(cost_matrix: ArrayLike) -> NDArray[Any]:
    """Return real numbers in memory that the solvers can take."""
    array = np.asarray(cost_matrix)
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        # Python objects, such as fractions, convert; an array of them, or of complex numbers, does not.
        is_array = isinstance(cost_matrix, np.ndarray)
        array = array.astype(np.float64, casting="safe") if is_array else np.array(cost_matrix, np.float64)
    if not (array.dtype.isnative and array.flags.carray):  # The solvers need plain, writable memory.
        array = np.array(array, array.dtype.newbyteorder("="), order="C")
    return array
