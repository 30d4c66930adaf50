"""``bucketed`` and ``prefetch``. Without a GPU, a plain call stands in for the replay of a graph."""

import dataclasses
import gc
import math
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from unmat import assignment, graphs, transport
from unmat.assignment import _padding as assignment_padding
from unmat.transport import _padding as transport_padding

SIZES = [(5, 7), (8, 8), (9, 3), (6, 6), (20, 31), (4, 7)]


@pytest.fixture
def captures(device, monkeypatch):
    """Gets an entry for each capture."""
    made, capture = [], graphs._capture

    def pretend(run, device):
        result = run()
        return lambda: result.copy_(run())

    def counted(run, device):
        made.append(run)
        return (capture if device.type == "cuda" else pretend)(run, device)

    monkeypatch.setattr(graphs, "_capture", counted)
    if device.type == "cpu":
        monkeypatch.setattr(graphs, "_current_stream", lambda device: 0)
        for module in (assignment_padding, transport_padding):
            monkeypatch.setattr(module, "choose_implementation", lambda backend, device: "cuda")
    return made


def problems(device, implicit):
    for n, m in SIZES:
        shapes = [(2, n, 3), (2, m, 3)] if implicit else [(2, n, m)]
        yield [torch.rand(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("sinkhorn", {"epsilon": (0.5, 0.2)}),
        ("sinkhorn_implicit", {"epsilon": 0.5, "relative_epsilon": True, "metric": "euclidean"}),
        ("sinkhorn_implicit", {"epsilon": 0.2, "relax": 1.0, "metric": "dot", "maximize": True}),
        ("dual_ascent", {"epsilon": 9.0, "tolerance": 1e-10}),
        ("dual_ascent_implicit", {"epsilon": 9.0, "tolerance": 1e-10}),
    ],
)
def test_transport_equals_the_direct_call(device, captures, name, options):
    direct = partial(getattr(transport, name), **options)
    solve = graphs.bucketed(direct, sizes=(32, 8))
    # All are solved before any is read, so a result that a later call overwrote would show.
    for inputs, result in [(inputs, solve(*inputs)) for inputs in problems(device, "implicit" in name)]:
        readings = [
            (r.f, r.g, r.plan(), r.objective, torch.autograd.grad(r.cost.sum(), inputs))
            for r in (result, direct(*inputs))
        ]
        torch.testing.assert_close(*readings)
    assert len(captures) == 3


@pytest.mark.parametrize("name", ["solve", "solve_implicit"])
@pytest.mark.parametrize("options", [{}, {"maximize": True, "cost_limit": 0.4}])
def test_assignment_equals_the_direct_call(device, captures, name, options):
    direct = partial(getattr(assignment, name), **options)
    solve = graphs.bucketed(direct, sizes=(8, 32))
    calls = []
    for at, inputs in enumerate(problems(device, "implicit" in name)):
        masks = {"row_mask": torch.rand(inputs[0].shape[:2], device=device) < 0.7} if at % 2 else {}
        calls.append((inputs, masks, solve(*inputs, **masks)))
    for inputs, masks, result in calls:
        readings = [
            (r.columns, r.rows, r.status, r.total, r.gap, torch.autograd.grad(r.total.sum(), inputs))
            for r in (result, direct(*inputs, **masks))
        ]
        torch.testing.assert_close(*readings)
        paid = result.total - options.get("cost_limit", 0) * (result.columns >= 0).sum(1)
        torch.testing.assert_close(result.row_duals.sum(1) + result.col_duals.sum(1), paid)
    assert len(captures) == 3


def test_weights_warm_starts_and_the_divergence(device, captures):
    x, y, a = torch.rand(5, 2, device=device), torch.rand(7, 2, device=device), torch.rand(5, device=device)
    solve = graphs.bucketed(transport.sinkhorn_implicit, (8,))
    first = solve(x, y, a / a.sum(), epsilon=0.1, tolerance=1e-5)
    torch.testing.assert_close(first.plan().sum(1), a / a.sum())
    assert solve(x, y, a / a.sum(), epsilon=0.1, init=first).iterations == 0
    divergence = partial(transport.sinkhorn_divergence, epsilon=0.3)
    torch.testing.assert_close(graphs.bucketed(divergence, (8,))(x, y), divergence(x, y))
    assert len(captures) == 4  # The divergence's own terms share one.


def test_a_bad_problem_raises_and_does_not_spoil_the_next(device, captures):
    solve = graphs.bucketed(partial(transport.sinkhorn, epsilon=0.5), (8,))
    with torch.inference_mode(), pytest.raises(ValueError, match="NaN"):
        solve(torch.full((8, 8), math.nan, device=device))
    assert solve(torch.rand(3, 3, device=device)).converged
    assert len(captures) == 1


def test_the_cache_is_bounded_and_keeps_what_is_in_use(device, captures, monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_GRAPHS", 2)
    solve, cost = graphs.bucketed(transport.sinkhorn, (8,)), torch.rand(4, 4, device=device)
    counts = []
    for epsilon in (1.0, 2.0, 1.0, 3.0, 1.0, 2.0):
        solve(cost, epsilon=epsilon)
        counts.append(len(captures))
    assert counts == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("shape", [(9, 3), (0, 3), (0, 2, 2)])
def test_what_fits_no_bucket_runs_directly(device, captures, shape):
    result = graphs.bucketed(transport.sinkhorn, (8,))(torch.rand(shape, device=device), epsilon=1.0)
    assert result.plan().shape == shape
    assert not captures


@pytest.mark.cuda
def test_an_old_graph_is_not_collected_during_a_capture():
    cost, old = torch.rand(9, 9, device="cuda"), [graphs.bucketed(assignment.solve)]
    old[0](cost)
    calls = []

    def run():
        calls.append(None)
        if len(calls) == 2:  # inside the capture
            cycle = [old.pop()]
            cycle.append(cycle)
            del cycle
            calls.extend([] for _ in range(3 * gc.get_threshold()[0]))
        return cost + 1

    assert torch.equal(graphs._capture(run, cost.device)(), cost + 1)
    assert gc.isenabled()


def test_a_cpu_tensor_runs_directly(monkeypatch):
    monkeypatch.delattr(graphs, "_capture")
    cost = torch.rand(4, 5)
    assert torch.equal(graphs.bucketed(assignment.solve)(cost).columns, assignment.solve(cost).columns)


def test_threads_share_a_wrapper(device, captures):
    solve = graphs.bucketed(assignment.solve, (32,))
    costs = [torch.rand(n, 30, device=device) for n in range(10, 30)]
    solve(costs[0])
    with ThreadPoolExecutor(4) as pool:
        for cost, result in zip(costs, list(pool.map(solve, costs)), strict=True):
            assert torch.equal(result.columns, assignment.solve(cost).columns)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((3,), TypeError), ((abs, 8), TypeError), ((abs, ()), ValueError), ((abs, (0, 8)), ValueError)],
)
def test_bad_arguments_are_refused(arguments, error):
    with pytest.raises(error, match=r"solver|sizes"):
        graphs.bucketed(*arguments)


@pytest.mark.cuda
@pytest.mark.parametrize(("batch", "tolerance"), [(1, 1e-3), (3, None), (3, 1e-3)])
def test_the_default_buckets_on_a_stream_of_sizes(batch, tolerance):
    direct = partial(transport.sinkhorn_implicit, epsilon=0.1, tolerance=tolerance, max_iterations=60)
    solve, match = graphs.bucketed(direct), graphs.bucketed(assignment.solve_implicit)
    for n, m in ((300, 500), (1500, 2000), (1100, 1900), (2000, 700)):
        q, k = torch.rand(batch, n, 3, device="cuda"), torch.rand(batch, m, 3, device="cuda")
        torch.testing.assert_close(solve(q, k).cost, direct(q, k).cost, rtol=1e-3, atol=0)
        torch.testing.assert_close(match(q, k).total, assignment.solve_implicit(q, k).total)


def test_prefetch_keeps_the_order_and_the_structure(device):
    batches = [{"x": torch.rand(3, 4).mT, "rest": (torch.arange(at), "name", at)} for at in range(4)]
    moved = list(graphs.prefetch(iter(batches), device))
    assert [batch["rest"][1:] for batch in moved] == [batch["rest"][1:] for batch in batches]
    for got, given in zip(moved, batches, strict=True):
        assert got["x"].device.type == got["rest"][0].device.type == device.type
        assert torch.equal(got["x"].cpu(), given["x"])
    assert list(graphs.prefetch([], device)) == []


@dataclasses.dataclass(frozen=True)
class Batch:
    inputs: UserDict


def test_prefetch_opens_dataclasses_and_mappings_and_leaves_them_unchanged(device):
    given, target = Batch(UserDict(ids=torch.ones(2))), "cuda" if device.type == "cuda" else "meta"
    (moved,) = graphs.prefetch([given], target)
    assert moved.inputs["ids"].device.type == target
    assert given.inputs["ids"].is_cpu


def test_prefetch_yields_every_batch_before_the_sources_fault(device):
    def source():
        yield from (torch.ones(1), torch.ones(1))
        raise OSError("unreadable")

    moved = graphs.prefetch(source(), device)
    assert next(moved) + next(moved) == 2
    with pytest.raises(OSError, match="unreadable"):
        next(moved)


@pytest.mark.cuda
def test_prefetch_is_safe_when_the_source_reuses_memory_and_the_gpu_lags():
    buffer = torch.empty(1 << 22, pin_memory=True)
    sums = []
    for batch in graphs.prefetch((buffer.fill_(at) for at in range(12)), "cuda"):
        torch.cuda._sleep(20_000_000)
        sums.append(batch.double().mean())
    assert torch.stack(sums).tolist() == list(range(12))
