import math

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.sparse import csgraph

from unmat.assignment import Status, min_weight_full_bipartite_matching, solve

from .oracle import assert_optimal

VALUES = {
    "uniform": torch.rand,
    "signed": lambda count: torch.randn(count).double() * 1e6,
    "ties": lambda count: torch.randint(3, (count,)),
    "constant": torch.ones,
    "many orders": lambda count: 10 ** (30 * torch.rand(count).double()),
    "sentinels": lambda count: torch.rand(count).double().masked_fill(torch.rand(count) < 0.2, 1e30),
    "large integers": lambda count: (
        2**40 + torch.randint(2**40, (count,)) // 2**38 * 2**38 + torch.randint(9, (count,))
    ),
}


def random_graph(n, m, degree, values=torch.rand):
    """Return it with duplicates left in, and as a dense matrix."""
    indices = torch.stack([torch.arange(n).repeat(degree), torch.randint(m, (n * degree,))])
    graph = torch.sparse_coo_tensor(indices, values(n * degree), (n, m), check_invariants=True)
    dense = torch.full((n, m), math.inf, dtype=torch.float64)
    dense[*indices] = graph.coalesce().to_dense().double()[*indices]
    return graph, dense


@pytest.mark.parametrize("kind", VALUES)
def test_every_kind_of_graph_gets_the_optimum(graph_solver, kind):
    for n, m, degree in ((1, 1, 1), (60, 60, 8), (40, 40, 2), (30, 70, 3), (70, 30, 3)):
        graph, dense = random_graph(n, m, degree, VALUES[kind])
        result = solve(graph.to(graph_solver), check=False)
        assert_optimal(result, dense, rel=1e-14 if "integers" in kind else 1e-9)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"cost_limit": 0.4}, {"cost_limit": 1e3}, {"tolerance": 0.01}], ids=str
)
def test_masks_and_options_are_those_of_a_matrix(graph_solver, options, maximize):
    for n, m in ((30, 30), (45, 20)):
        graph, dense = random_graph(n, m, 7)
        masks = {"row_mask": torch.rand(n) < 0.8, "col_mask": torch.rand(m) < 0.8}
        on_device = {name: mask.to(graph_solver) for name, mask in masks.items()}
        result = solve(graph.to(graph_solver), maximize=maximize, check=False, **options, **on_device)
        dense = dense.nan_to_num(posinf=-math.inf if maximize else math.inf)
        assert_optimal(result, dense, maximize=maximize, **options, **masks)


def test_the_kernels_agree(emulated_graph_solver):
    graph, dense = random_graph(12, 16, 4)
    assert_optimal(solve(graph), dense)


def test_a_graph_with_no_empty_line_can_be_infeasible(graph_solver):
    dense = torch.rand(200, 200) + 1
    dense[:101, 100:] = 0
    with pytest.raises(ValueError, match=r"missing or forbidden .* pass cost_limit"):
        solve(dense.to_sparse().to(graph_solver))


@pytest.mark.filterwarnings("ignore:Sparse CS")
def test_duplicates_add_up_in_any_layout_and_a_stored_zero_is_a_pair(device):
    columns, values = torch.tensor([0, 0, 1, 0, 1]), torch.tensor([2.0, 2, 0, 3, 0], requires_grad=True)
    coo = torch.sparse_coo_tensor(
        torch.stack([torch.tensor([0, 0, 0, 1, 1]), columns]), values, check_invariants=True
    )
    csr = torch.sparse_csr_tensor(
        torch.tensor([0, 3, 5]), columns, values.detach(), (2, 2), check_invariants=False
    )
    for graph in (coo, csr, coo.detach().coalesce().to_sparse_csc()):
        result = solve(graph.to(device))
        assert (result.columns.tolist(), result.total.item()) == ([1, 0], 3)
    assert torch.autograd.grad(solve(coo.to(device)).total, values)[0].tolist() == [0, 0, 1, 1, 0]


def test_memory_grows_with_the_entries_and_the_sides(device):
    graph = torch.sparse_coo_tensor(
        [[5, 5, 7], [9, 999_999, 9]], [1.0, 2, 1], (10**6, 10**6), check_invariants=True
    )
    assert [side.tolist() for side in solve(graph.to(device), cost_limit=9).pairs()] == [[5, 7], [999_999, 9]]


def test_a_compiled_function_steps_out_for_a_graph():
    graph, dense = random_graph(9, 12, 4)
    torch.compiler.reset()
    assert_optimal(torch.compile(lambda graph: solve(graph), backend="eager")(graph), dense)


def test_bad_graphs_are_named(device):
    graph = torch.tensor([[1.0, math.nan]], device=device).to_sparse()
    assert solve(graph, check=False).status == Status.INVALID
    assert solve(graph, col_mask=torch.tensor([True, False], device=device)).total == 1
    with pytest.raises(TypeError, match=r"one real matrix \[N, M\]"):
        solve(graph.unsqueeze(0))
    with pytest.raises(ValueError, match="index outside its shape"):
        solve(torch.sparse_coo_tensor([[0], [2]], [1.0], (1, 2), device=device, check_invariants=False))


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(("n", "m"), [(40, 40), (20, 50), (50, 20), (0, 3)])
@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.coo_array])
def test_the_drop_in_gives_scipys_pairs(kind, n, m, maximize):
    graph = kind((torch.rand(n, m) * (torch.rand(n, m) < 0.3)).numpy())
    expected = csgraph.min_weight_full_bipartite_matching(graph, maximize)
    np.testing.assert_array_equal(min_weight_full_bipartite_matching(graph, maximize), expected)


@pytest.mark.parametrize(
    "graph",
    [np.eye(2), scipy.sparse.lil_array(np.eye(2)), scipy.sparse.csr_array([[1, 0], [1, math.inf]])],
    ids=["dense", "lil", "infeasible"],
)
def test_the_drop_in_raises_as_scipy_does(graph):
    with pytest.raises((TypeError, ValueError)) as theirs:
        csgraph.min_weight_full_bipartite_matching(graph)
    with pytest.raises(theirs.type, match=str(theirs.value)):
        min_weight_full_bipartite_matching(graph)


def test_the_drop_in_drops_stored_zeros_as_scipy_does():
    graph = scipy.sparse.csr_array(([0, 5, 5, 1], [0, 1, 0, 1], [0, 2, 4]))
    for match in (csgraph.min_weight_full_bipartite_matching, min_weight_full_bipartite_matching):
        with pytest.warns(UserWarning, match="explicit zero weights"):
            assert match(graph)[1].tolist() == [1, 0]
