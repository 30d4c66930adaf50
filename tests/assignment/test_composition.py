"""The solvers beside the rest of PyTorch: autograd, compilation, graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from unmat.assignment import permutation, solve, solve_implicit

from .oracle import assert_optimal, point_costs


def test_total_has_the_gradient_of_finite_differences(device):
    cost = torch.rand(2, 5, 4, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda cost: solve(cost).total, cost)
    assert torch.autograd.gradcheck(lambda cost: solve(cost, maximize=True, cost_limit=0.8).total, cost)


def test_padding_gets_no_gradient(device):
    cost = torch.tensor([[torch.nan, 2, 1], [torch.nan] * 3], device=device, requires_grad=True)
    mask = torch.tensor([False, True, True], device=device)
    solve(cost, row_mask=mask[:2].flip(0), col_mask=mask).total.backward()
    assert cost.grad.tolist() == [[0, 0, 1], [0, 0, 0]]


def test_operators_pass_opcheck(device):
    cost, mask = torch.rand(2, 6, 5, device=device), torch.rand(2, 6, device=device) < 0.7
    torch.library.opcheck(torch.ops.unmat._assignment_solve, (cost, mask, None, True, 0.2, 0.0, None))
    arguments = (cost, cost[:, :4], "cosine", mask, None, False, None, 0.0, None)
    torch.library.opcheck(torch.ops.unmat._assignment_solve_implicit, arguments)


@pytest.mark.parametrize("dynamic", [False, True])
def test_calls_compile_into_one_graph(device, dynamic):
    def step(cost, mask):
        result = solve(cost, col_mask=mask, cost_limit=0.9, tolerance=1e-6, check=False)
        loss = (
            result.total.sum() + solve_implicit(cost, cost.flip(2), metric="cosine", check=False).total.sum()
        )
        return result.columns, result.col_duals, loss + (permutation(cost, check=False) * cost).sum()

    torch.compiler.reset()
    compiled = torch.compile(
        step, fullgraph=True, dynamic=dynamic, backend="inductor" if device.type == "cuda" else "aot_eager"
    )
    for m in (7, 9):
        cost, mask = (
            torch.rand(3, 6, m, device=device, requires_grad=True),
            torch.rand(3, m, device=device) < 0.8,
        )
        got, expected = compiled(cost, mask), step(cost, mask)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(torch.autograd.grad(got[2], cost), torch.autograd.grad(expected[2], cost))


def test_function_transforms(device):
    cost = torch.rand(3, 5, 6, device=device)
    assert torch.equal(torch.func.grad(lambda cost: solve(cost).total.sum())(cost), permutation(cost))
    assert torch.equal(torch.vmap(lambda cost: solve(cost, check=False).columns)(cost), solve(cost).columns)


def test_meta_tensors_give_shapes():
    assert solve(torch.empty(2, 3, 4, device="meta")).rows.shape == (2, 4)


def test_global_modes_change_no_result(device):
    q, k = torch.randn(30, 16, device=device), torch.randn(40, 16, device=device)
    expected, state = solve_implicit(q, k), torch.get_rng_state()
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device.type, torch.bfloat16), torch.inference_mode(), torch.device("meta"):
            got = solve_implicit(q, k)
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")
    assert torch.equal(got.col_duals, expected.col_duals)
    assert torch.equal(torch.get_rng_state(), state)


def test_calls_from_many_threads(device):
    costs = [torch.rand(2, n, n, device=device) for n in (20, 300, 700, 40, 900, 64)]
    with ThreadPoolExecutor(3) as pool:
        for cost, result in zip(costs, pool.map(solve, costs), strict=True):
            assert_optimal(result, cost)


class _SolvedInWorkers(torch.utils.data.Dataset):
    cost = torch.rand(4, 300, 300)

    def __len__(self):
        return 2

    def __getitem__(self, index):
        torch.set_num_threads(2)
        return solve(self.cost).total


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_workers_can_solve_after_their_parent_has():
    expected = solve(_SolvedInWorkers.cost).total
    loader = torch.utils.data.DataLoader(
        _SolvedInWorkers(), None, num_workers=1, multiprocessing_context="fork", timeout=60
    )
    assert all(torch.equal(total, expected) for total in loader)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "shape", [(4, 300, 20), (4, 900, 100), (200, 200, 200), (1, 1024, 1024), (1, 3000, 2500)]
)
def test_a_captured_call_solves_new_costs(shape):
    cost, mask = torch.rand(shape, device="cuda"), torch.ones(shape[:2], dtype=torch.bool, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = solve(cost, row_mask=mask, check=False)
    for _ in range(2):
        cost.uniform_()
        mask.bernoulli_(0.9)
        graph.replay()
        assert_optimal(result, cost, row_mask=mask)


@pytest.mark.cuda
def test_a_captured_implicit_call_solves_new_points():
    q, k = torch.randn(500, 32, device="cuda"), torch.randn(600, 32, device="cuda")
    solve_implicit(q, k)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = solve_implicit(q, k, check=False)
    q.normal_()
    graph.replay()
    assert_optimal(result, point_costs(q, k, "sqeuclidean"), rel=1e-7)


@pytest.mark.cuda
def test_work_is_queued_on_the_current_stream_without_waiting():
    fresh, cost = torch.rand(1024, 1024, device="cuda"), torch.zeros(1024, 1024, device="cuda")
    solve(cost)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        cost.copy_(fresh)
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = solve(cost, check=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_optimal(result, fresh)
