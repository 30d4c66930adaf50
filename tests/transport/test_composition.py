"""The solvers beside the rest of PyTorch: compilation, graphs, streams, threads and global modes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from unmat.transport import (
    dual_ascent,
    dual_ascent_implicit,
    route,
    sinkhorn,
    sinkhorn_divergence,
    sinkhorn_implicit,
)

from .oracle import marginal_error, weights

FIXED = {"tolerance": None, "max_iterations": 5, "check": False}


def test_operators_pass_opcheck(device):
    ops, settings = torch.ops.unmat, (False, "cosine", True, [1.0, 0.5], 5, None, 2.0, None, 3.0, 0)
    q, k = torch.rand(2, 6, 3, device=device), torch.rand(2, 5, 3, device=device)
    problem = (q, k, weights(2, 6, device=device), weights(2, 5, device=device), weights(2, device=device))
    torch.library.opcheck(ops._transport_solve, (*problem, None, *settings))
    packed = ops._transport_solve(*problem, None, *settings)
    for what, values in (
        ("objective", None),
        ("cost", None),
        ("plan", None),
        ("product", k),
        ("transposed", q),
    ):
        reading = (*problem, packed, values, what)
        torch.library.opcheck(ops._transport_read, (*reading, *settings))
        upstream, wanted = ops._transport_read(*reading, *settings), [True] * 5 + [values is not None]
        torch.library.opcheck(ops._transport_pull_back, (*reading, upstream, wanted, *settings))
    torch.library.opcheck(ops._transport_sample, (*problem, packed, 3, 2, 100, *settings))
    torch.library.opcheck(ops._transport_route, (q, None, 2, 1.0, None))


def training_step(x, y, a):
    points = sinkhorn_implicit(x, y, a, epsilon=(1.0, 0.5), **FIXED)
    stored = dual_ascent((x[:, None] - y).abs().sum(2), epsilon=50.0, **FIXED)
    loss = points.cost + points.apply(y, normalize=True).square().mean() + stored.objective
    options = {"metric": "euclidean", "relative_epsilon": True, "relax": (None, 1.0), **FIXED}
    loss = loss + sinkhorn_implicit(x, y, epsilon=a[0], **options).objective
    loss = loss + sinkhorn_divergence(x, y, epsilon=0.5, **FIXED) + route(x, top_k=2).weights.mean()
    return loss, points.f, points.converged, points.sample(seed=1), stored.plan()


@pytest.mark.parametrize("dynamic", [False, True])
def test_calls_compile_into_one_graph(device, dynamic):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" else "aot_eager"
    compiled = torch.compile(training_step, fullgraph=True, dynamic=dynamic, backend=backend)
    for m in (7, 9)[: 1 + dynamic]:
        x, y = (torch.rand(size, 3, device=device, requires_grad=True) for size in (6, m))
        a = weights(6, device=device).requires_grad_()
        got, expected = compiled(x, y, a), training_step(x, y, a)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(out[0], (x, y, a)) for out in (got, expected)), atol=1e-5, rtol=1e-4
        )


def test_func_grad_works(device):
    cost = torch.rand(3, 5, 6, device=device)
    gradient = torch.func.grad(lambda cost: sinkhorn(cost, epsilon=0.2).objective.sum())(cost)
    torch.testing.assert_close(gradient, sinkhorn(cost, epsilon=0.2).plan())


def test_meta_tensors_give_shapes():
    assert sinkhorn(torch.empty(2, 3, 4, device="meta"), epsilon=1.0).plan().shape == (2, 3, 4)


@pytest.mark.parametrize("method", [sinkhorn_implicit, dual_ascent_implicit])
def test_global_modes_change_no_result(quick_solver, method):
    q, k = torch.rand(30, 16, device=quick_solver), torch.rand(40, 16, device=quick_solver)

    def everything():
        result = method(q, k, epsilon=30.0)
        return result.f, result.cost, result.apply(k), result.sample(seed=0), route(q).experts

    expected, state = everything(), torch.get_rng_state()
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(quick_solver, torch.bfloat16), torch.inference_mode(), torch.device("meta"):
            got = everything()
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")
    torch.testing.assert_close(got, expected, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), state)


def test_calls_from_many_threads(device):
    costs = [torch.rand(2, n, n, device=device) for n in (20, 300, 700, 40, 900, 64)]
    with ThreadPoolExecutor(3) as pool:
        for plan in pool.map(lambda cost: sinkhorn(cost, epsilon=0.05).plan(), costs):
            assert (marginal_error(plan) <= 1e-3).all()


@pytest.mark.cuda
@pytest.mark.parametrize("size", [100, 2500])
def test_a_captured_step_works_on_new_points(size):
    x, y = (torch.rand(size, 4, device="cuda", requires_grad=True) for _ in range(2))
    a = weights(size, device="cuda")

    def step():
        results = training_step(x, y, a)
        return [part.detach() for part in (*results, *torch.autograd.grad(results[0], (x, y)))]

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        x.detach().uniform_()
        graph.replay()
        torch.testing.assert_close(captured, step())


@pytest.mark.cuda
@pytest.mark.parametrize("size", [100, 2500])
def test_work_is_queued_on_the_current_stream_without_waiting(size):
    fresh, y = (torch.rand(size, 4, device="cuda", requires_grad=True) for _ in range(2))
    x, a = torch.zeros_like(y), weights(size, device="cuda")
    expected = training_step(fresh, y, a)[0]
    expected_gradient = torch.autograd.grad(expected, y)
    expected, stream = expected.detach(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(50_000_000)
        x.copy_(fresh.detach())
        torch.cuda.set_sync_debug_mode("error")
        try:
            loss = training_step(x, y, a)[0]
            gradient = torch.autograd.grad(loss, y)
            sinkhorn(x, epsilon=0.1, check=False)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    torch.testing.assert_close((loss, gradient), (expected, expected_gradient))


def test_the_kernels_take_a_schedule_from_the_dispatcher(kernel_solver):
    cost, options = torch.rand(2, 5, 6, device=kernel_solver), {"epsilon": (1.0, 0.5), "tolerance": 1e-5}
    found = sinkhorn(torch.nn.Parameter(cost, requires_grad=False), **options)  # no plain tensor
    torch.testing.assert_close(found.plan(), sinkhorn(cost, **options, backend="reference").plan())
