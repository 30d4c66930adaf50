"""Sinkhorn, dual ascent and routing against eager PyTorch, flash-sinkhorn, POT and a linear program."""

import itertools
import math
import random
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import scipy.optimize
import scipy.sparse
import torch
from torch import Tensor

from unmat import assignment, graphs
from unmat.transport import (
    dual_ascent,
    dual_ascent_implicit,
    epsilon_schedule,
    reference,
    route,
    sinkhorn,
    sinkhorn_implicit,
)
from unmat.transport._problem import Problem, Settings

from .harness import Call, Row, copy_bandwidth, graph_time, matmul_rate, optional, wall_time, wall_times
from .report import duration

PACKAGES = ("triton", "numba", "pot", "flash-sinkhorn")
ITERATIONS = 20
FIXED = {"max_iterations": ITERATIONS, "tolerance": None, "check": False}
NAMES = {torch.bfloat16: "bf16", torch.float32: "fp32"}
EXPONENTIALS_PER_CLOCK = 16  # of a multiprocessor

Job = tuple[str, Callable[[str, torch.device], Row]]


def unit_vectors(
    n: int, depth: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> list[Tensor]:
    return [
        torch.nn.functional.normalize(torch.randn(n, depth, device=device), dim=1).to(dtype) for _ in "qk"
    ]


def eager_sinkhorn(cost: Tensor, epsilon: float, iterations: int = ITERATIONS) -> tuple[Tensor, Tensor]:
    """The usual log-domain loop, with uniform weights."""
    kernel = -cost / epsilon
    g = torch.zeros_like(kernel[..., 0, :])
    for _ in range(iterations):
        f = -(kernel + g[..., None, :]).logsumexp(-1) + math.log(cost.shape[-1])
        g = -(kernel + f[..., None]).logsumexp(-2) + math.log(cost.shape[-2])
    return epsilon * f, epsilon * g


def flash(q: Tensor, k: Tensor, epsilon: float, iterations: int = ITERATIONS) -> Call | None:
    kernels = optional("flash_sinkhorn.kernels")
    if kernels is None:
        return None
    a, b = (torch.full((len(side),), 1 / len(side), device=q.device) for side in (q, k))
    return partial(kernels.sinkhorn_flashstyle_alternating, q, k, a, b, eps=epsilon, n_iters=iterations)


def true_error(q: Tensor, k: Tensor, f: Tensor, g: Tensor, epsilon: float) -> float:
    """Return the L1 error of both marginals of the plan that ``f`` and ``g`` give, in float64."""
    q, k, f, g = (part.double() for part in (q, k, f, g))
    f, g = f - q.square().sum(1), g - k.square().sum(1)
    error, columns = 0, 0
    for rows, own in zip(q.split(2048), f.split(2048), strict=True):
        plan = torch.addmm(own[:, None] + g, rows, k.T, beta=1 / epsilon, alpha=2 / epsilon).exp_()
        error, columns = error + (plan.mean(1) - 1).abs().sum(), columns + plan.sum(0)
    return float(error / len(q) + (columns / len(q) - 1).abs().mean())


def timed(
    name: str, group: str, device: torch.device, ours: Call, peers: dict[str, Call | None], **rest
) -> Row:
    calls = {"unmat": ours, **{peer: call for peer, call in peers.items() if call}}
    times = wall_times({contender: ([call], device) for contender, call in calls.items()})
    return Row(name, group, times["unmat"], {peer: times.get(peer, "missing") for peer in peers}, **rest)


def in_graphs(ours: Call, eager: Call) -> str:
    """Word both times without Python's share, which is most of an eager loop's on a small problem."""
    return f"in CUDA graphs, {duration(graph_time([ours]))} against {duration(graph_time([eager], 3))}"


def _implicit_floor(n: int, depth: int) -> float:
    """Two passes an iteration, each bound by its exponentials or by one float16 product."""
    card = torch.cuda.get_device_properties()
    exponentials = EXPONENTIALS_PER_CLOCK * card.multi_processor_count * card.clock_rate * 1e3
    return 2 * ITERATIONS * n * n * max(1 / exponentials, 2 * depth / matmul_rate())


def implicit(n: int, depth: int, dtype: torch.dtype, name: str, device: torch.device) -> Row:
    q, k = unit_vectors(n, depth, device, dtype)
    ours, theirs = partial(sinkhorn_implicit, q, k, epsilon=0.05, **FIXED), flash(q, k, 0.05)
    result = ours()
    errors = [
        true_error(q, k, result.f, result.g, 0.05),
        *([true_error(q, k, *theirs(), 0.05)] if theirs else []),
    ]
    assert errors[0] < 1e-3
    return timed(
        *(name, "Implicit Sinkhorn, 20 iterations", device, ours, {"flash-sinkhorn": theirs}),
        target=2 if dtype == torch.bfloat16 else 1.3,
        floor=_implicit_floor(n, depth),
        note="marginal error " + " against ".join(f"{error:.1e}" for error in errors),
    )


def implicit_against_eager(name: str, device: torch.device) -> Row:
    q, k = unit_vectors(16384, 64, device, torch.bfloat16)
    cost = torch.cdist(q.float(), k.float()).square_()
    ours = partial(sinkhorn_implicit, q, k, epsilon=0.05, **FIXED)
    eager, group = partial(eager_sinkhorn, cost, 0.05), "Against eager PyTorch, 20 iterations"
    return timed(name, group, device, ours, {"eager PyTorch": eager}, target=25, note=in_graphs(ours, eager))


def million(name: str, device: torch.device) -> Row:
    q, k = unit_vectors(1_000_000, 64, device, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    sinkhorn_implicit(q[:70000], k[:70000], epsilon=0.05, **FIXED)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    result = sinkhorn_implicit(q, k, epsilon=0.05, **FIXED)
    end.record()
    assert result.converged
    note = f"{(torch.cuda.max_memory_allocated() - before) / 2**30:.2f} GiB above the inputs; the limit is 2"
    seconds = start.elapsed_time(end) / 1e3
    return Row(
        name, "Implicit Sinkhorn, 20 iterations", seconds, floor=_implicit_floor(len(q), 64), note=note
    )


def stored(shape: tuple[int, int, int], target: float | None, name: str, device: torch.device) -> Row:
    cost = torch.rand(shape, device=device)
    ours, eager = partial(sinkhorn, cost, epsilon=0.1, **FIXED), partial(eager_sinkhorn, cost, 0.1)
    torch.testing.assert_close(ours().g, eager()[1], atol=1e-4, rtol=0)
    if device.type == "cpu":
        peers = {
            "eager PyTorch": eager,
            "POT": pot(cost, 0.1),
            "POT's default": pot(cost.numpy(), 0.1, "sinkhorn"),
        }
        return timed(name, "20 iterations", device, ours, peers)
    floor = ITERATIONS * cost.nbytes / copy_bandwidth() if cost.nbytes > 2**28 else None
    group = "Against eager PyTorch, 20 iterations"
    return timed(
        name,
        group,
        device,
        ours,
        {"eager PyTorch": eager},
        target=target,
        floor=floor,
        note=in_graphs(ours, eager),
    )


def pot(cost: Tensor | np.ndarray, epsilon: float, method: str = "sinkhorn_log") -> Call | None:
    """By default POT's stable solver, one problem at a time."""
    ot = optional("ot")
    a, b = (torch.full((size,), 1 / size) for size in cost.shape[1:])
    a, b = (a, b) if isinstance(cost, Tensor) else (a.numpy(), b.numpy())
    options = {"method": method, "numItermax": ITERATIONS, "stopThr": 0, "warn": False}
    return ot and (lambda: [ot.sinkhorn(a, b, one, epsilon, **options) for one in cost])


def ascent(n: int, depth: int | None, target: float | None, name: str, device: torch.device) -> Row:
    if depth is None:
        cost, epsilon = torch.rand(1, n, n, device=device), n / 10
        ours = partial(dual_ascent, cost, epsilon=epsilon, **FIXED)
    else:
        (q, k), epsilon = unit_vectors(n, depth, device, torch.bfloat16), float(n)
        cost = torch.cdist(q.float(), k.float()).square_()[None]
        ours = partial(dual_ascent_implicit, q, k, epsilon=epsilon, **FIXED)
    settings = Settings(True, "", False, (epsilon,), ITERATIONS, None, None, None)
    totals, problem = reference.dense_slack_totals(cost), Problem(cost, None, None, None)
    eager = partial(reference.dual_ascent, totals, problem, None, settings)
    errors = float(ours().marginal_error), float(eager()[0, -2])
    group = "20 iterations" if device.type == "cpu" else "Against eager PyTorch, 20 iterations"
    note = "marginal error {:.1e} against {:.1e}".format(*errors)
    note += f"; {in_graphs(ours, eager)}" if device.type == "cuda" else ""
    return timed(name, group, device, ours, {"eager PyTorch": eager}, target=target, note=note)


def implicit_on_cpu(name: str, device: torch.device) -> Row:
    q, k = unit_vectors(4096, 64, device)
    cost = torch.cdist(q, k).square_()[None]
    peers = {"eager PyTorch": partial(eager_sinkhorn, cost, 0.05), "POT": pot(cost, 0.05)}
    return timed(
        name, "20 iterations", device, partial(sinkhorn_implicit, q, k, epsilon=0.05, **FIXED), peers
    )


def _fewest_iterations(reaches: Callable[[int], bool]) -> int | None:
    """Return the least count that reaches the tolerance, to within 3%."""
    enough = next((count for count in (2**power for power in range(2, 13)) if reaches(count)), None)
    short = (enough or 0) // 2
    while enough and enough - short > max(1, short // 32):
        middle = (short + enough) // 2
        short, enough = (short, middle) if reaches(middle) else (middle, enough)
    return enough


def to_tolerance(
    dtype: torch.dtype, depth: int, epsilon: float, schedule: bool, name: str, device: torch.device
) -> Row:
    q, k = unit_vectors(16384, depth, device, dtype)
    if depth < 4:  # Uniform clouds in few dimensions hardly need to move.
        q[:, 0].abs_()
    epsilons = epsilon_schedule(1, epsilon, decay=0.9 if depth < 4 else 0.5) if schedule else epsilon
    ours = partial(sinkhorn_implicit, q, k, epsilon=epsilons, max_iterations=4096)
    result = ours()
    assert true_error(q, k, result.f, result.g, epsilon) < 1.1e-3
    row = timed(name, "Time to a marginal error of 1e-3, N = 16,384", device, ours, {"flash-sinkhorn": None})
    row.note = f"{result.iterations} iterations"
    if flash(q, k, epsilon):
        count = _fewest_iterations(
            lambda count: true_error(q, k, *flash(q, k, epsilon, count)(), epsilon) <= 1e-3
        )
        row.peers["flash-sinkhorn"] = wall_time([flash(q, k, epsilon, count)], device) if count else "stalls"
        row.note += f" against {count}" if count else ""
    return row


def training(reading: str, name: str, device: torch.device) -> Row:
    q, k = (side.requires_grad_() for side in unit_vectors(16384, 64, device))

    def ours() -> object:
        return torch.autograd.grad(getattr(sinkhorn_implicit(q, k, epsilon=0.05, **FIXED), reading), (q, k))

    package, peers = optional("flash_sinkhorn"), {}
    if reading == "objective":
        options = {"eps": 0.05, "n_iters": ITERATIONS, "use_epsilon_scaling": False, "backend": "alternating"}
        loss = package and package.SamplesLoss(**options)
        peers["flash-sinkhorn"] = loss and (lambda: torch.autograd.grad(loss(q, k), (q, k)))
    return timed(name, "Forward and backward, 20 iterations", device, ours, peers)


def stored_training(shape: tuple[int, int, int], name: str, device: torch.device) -> Row:
    cost = torch.rand(shape, device=device, requires_grad=True)

    def ours() -> object:
        return torch.autograd.grad(sinkhorn(cost, epsilon=0.1, **FIXED).objective.sum(), cost)

    @torch.no_grad()
    def eager() -> Tensor:
        f, g = eager_sinkhorn(cost, 0.1)
        return ((f[:, :, None] + g[:, None] - cost) / 0.1).exp_() / cost[0].numel()

    return timed(name, "Forward and backward, 20 iterations", device, ours, {"eager PyTorch": eager})


def stream(solver: Callable[..., object], on_points: bool, name: str, device: torch.device) -> Row:
    sizes = random.Random(0)
    problems = [
        [torch.randn(sizes.randint(300, 2000), 16, device=device) / 4 for _ in "qk"] for _ in range(50)
    ]
    problems = problems if on_points else [[torch.cdist(*pair)] for pair in problems]
    ours, direct = (
        partial(lambda solve: [solve(*problem) for problem in problems], solve)
        for solve in (graphs.bucketed(solver), solver)
    )
    return timed(
        name, "50 problems with sides from 300 to 2,000, bucketed", device, ours, {"direct calls": direct}
    )


def best_routing(logits: Tensor, top_k: int) -> float:
    """Return the exact optimum: the linear program's vertices are whole."""
    tokens, experts = logits.shape
    loads = scipy.sparse.kron(np.ones((1, tokens)), scipy.sparse.eye(experts))
    choices = scipy.sparse.kron(scipy.sparse.eye(tokens), np.ones((1, experts)))
    limits = [math.ceil(tokens * top_k / experts)] * experts
    gains = logits.double().cpu().numpy().ravel()
    return -scipy.optimize.linprog(-gains, loads, limits, choices, [top_k] * tokens, bounds=(0, 1)).fun


def routing(tokens: int, experts: int, top_k: int, skew: float, name: str, device: torch.device) -> Row:
    logits = torch.randn(tokens, experts, device=device) + skew * torch.randn(experts, device=device)
    ours, plain = (
        partial(route, logits, top_k=top_k),
        partial(route, logits, top_k=top_k, capacity_factor=None),
    )
    total = float(logits.gather(1, ours().experts).sum())
    exact = tokens * experts <= 2**17
    best = best_routing(logits, top_k) if exact else float(logits.topk(top_k).values.sum())
    note = f"total {total:,.1f}; {'exact optimum' if exact else 'unbalanced top-k'} {best:,.1f}"
    note += f"; plain top-k takes {wall_time([plain], device) * 1e6:,.0f} µs"
    return timed(name, f"Routing {'skewed' if skew else 'Gaussian'} logits", device, ours, {}, note=note)


def _stored_jobs(*workloads: tuple[tuple[int, int, int], float | None]) -> Iterator[Job]:
    for shape, target in workloads:
        yield f"Sinkhorn {'×'.join(map(str, shape))}", partial(stored, shape, target)


def _routing_jobs(skew: float, *workloads: tuple[int, int, int]) -> Iterator[Job]:
    for workload in workloads:
        name = "route {:,} tokens, {} experts, top-{}".format(*workload) + ", skewed" * (skew > 0)
        yield name, partial(routing, *workload, skew)


def _on_gpu() -> Iterator[Job]:
    for dtype, n, depth in itertools.product(NAMES, (16384, 65536), (64, 128)):
        yield f"{NAMES[dtype]} N = {n:,}, D = {depth}", partial(implicit, n, depth, dtype)
    yield "bf16 N = 1,000,000, D = 64", million
    yield "implicit Sinkhorn bf16 N = 16,384, D = 64", implicit_against_eager
    yield from _stored_jobs(
        ((1, 16384, 16384), 12), ((1, 4096, 4096), None), ((256, 128, 128), 25), ((4096, 16, 16), None)
    )
    yield "dual ascent 1×4096×4096", partial(ascent, 4096, None, 8)
    yield "implicit dual ascent bf16 N = 16,384, D = 64", partial(ascent, 16384, 64, None)
    yield "fp32 D = 64, ε = 0.05", partial(to_tolerance, torch.float32, 64, 0.05, False)
    for (depth, epsilon), schedule in itertools.product(((64, 0.02), (3, 0.01)), (False, True)):
        name = f"bf16 D = {depth}, ε = {epsilon}{', scheduled' * schedule}"
        yield name, partial(to_tolerance, torch.bfloat16, depth, epsilon, schedule)
    for reading in ("objective", "cost"):
        yield f"{reading}, fp32 N = 16,384, D = 64", partial(training, reading)
    for shape in ((1, 16384, 16384), (256, 128, 128)):
        yield f"objective, stored {'×'.join(map(str, shape))}", partial(stored_training, shape)
    for solver, on_points, options in (
        (sinkhorn_implicit, True, {"epsilon": 0.2}),
        (sinkhorn, False, {"epsilon": 0.1}),
        (assignment.solve_implicit, True, {}),
    ):
        yield f"bucketed {solver.__name__}", partial(stream, partial(solver, **options), on_points)
    queued = partial(sinkhorn_implicit, epsilon=0.2, **FIXED)
    yield "bucketed sinkhorn_implicit, 20 iterations unchecked", partial(stream, queued, True)
    yield from _routing_jobs(0, (256, 64, 2), (4096, 8, 2), (2048, 64, 8), (16384, 256, 8))
    yield from _routing_jobs(2, (2048, 64, 8), (4096, 64, 8), (16384, 256, 8))


def _on_cpu() -> Iterator[Job]:
    yield from _stored_jobs(((1, 64, 64), None), ((1, 2048, 2048), None), ((256, 128, 128), None))
    yield "implicit Sinkhorn N = 4,096, D = 64", implicit_on_cpu
    yield "dual ascent 1×2048×2048", partial(ascent, 2048, None, None)
    yield from _routing_jobs(0, (4096, 8, 2))


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    for name, job in _on_gpu() if device.type == "cuda" else _on_cpu():
        if wanted(name):
            torch.manual_seed(0)
            yield job(name, device)
