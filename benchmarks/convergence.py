"""Transport to a tolerance on real data, Gromov-Wasserstein, barycenters, and the CPU's sizes."""

import itertools
import math
import os
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unmat.transport import barycenter, gromov_wasserstein, sinkhorn, sinkhorn_divergence, sinkhorn_implicit

from .harness import Call, Row, optional, wall_time
from .matching import SETS, ellipsoid
from .report import duration
from .transport import FIXED, Job, timed, true_error

PACKAGES = ("triton", "numba", "pot", "ott-jax", "geomloss", "pykeops", "scikit-image")


def _points(kind: str, n: int, device: torch.device) -> list[Tensor]:
    return [make(n).to(device) for make in SETS[kind]]


def _ott_time(q: Tensor, k: Tensor, epsilon: float) -> float | str:
    """Return its better time, with momentum from iteration 20 or from 50."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if (ott := optional("ott")) is None:
        return "missing"
    import jax

    def time_from(start: int) -> float:
        momentum = ott.solvers.linear.acceleration.Momentum(start=start)

        @jax.jit
        def solve(x: Any, y: Any) -> Any:
            points = ott.geometry.pointcloud.PointCloud(x, y, epsilon=epsilon)
            found = ott.solvers.linear.solve(points, threshold=1e-3, max_iterations=20_000, momentum=momentum)
            return found.potentials, found.converged

        sides = [jax.dlpack.from_dlpack(side.contiguous()) for side in (q, k)]
        assert solve(*sides)[1]
        return wall_time([lambda: jax.block_until_ready(solve(*sides))], q.device)

    return min(time_from(20), time_from(50))


def to_tolerance(kind: str, n: int, epsilon: float, metric: str, name: str, device: torch.device) -> Row:
    q, k = _points(kind, n, device)
    ours = partial(sinkhorn_implicit, q, k, metric=metric, epsilon=epsilon)
    plain = partial(ours, epsilon=[epsilon], max_iterations=20_000)
    result = ours()
    assert result.converged
    assert metric != "sqeuclidean" or true_error(q, k, result.f, result.g, epsilon) < 1.2e-3
    row = timed(name, "To a marginal error of 1e-3", device, ours, {"plain iterations": plain})
    row.note = f"{result.iterations} iterations against {plain().iterations:,}"
    if kind == "colours":
        row.peers["OTT-JAX"] = _ott_time(q, k, epsilon)
    return row


def divergence(kind: str, n: int, epsilon: float, metric: str, name: str, device: torch.device) -> Row:
    x, y = _points(kind, n, device)
    ours = partial(sinkhorn_divergence, x.requires_grad_(), y, metric=metric, epsilon=epsilon)
    value, close = ours().item(), ours(tolerance=3e-4, max_iterations=5000).item()
    assert abs(value - close) < 1e-3 * close
    both = wall_time([lambda: ours().backward()], device)
    note = f"{value:.5f}, or {close:.5f} at tolerance 3e-4; {duration(both)} with the backward pass"
    row = Row(
        name, "The divergence, by default", wall_time([ours], device), {"GeomLoss": "missing"}, note=note
    )
    if (geomloss := optional("geomloss")) and optional("pykeops"):
        power, blur = (1, epsilon) if metric == "euclidean" else (2, math.sqrt(epsilon / 2))
        theirs = partial(
            geomloss.SamplesLoss(p=power, blur=blur, scaling=0.9, backend="multiscale"), x.detach(), y
        )
        row.note += f"; GeomLoss gives {power * theirs().item():.5f}"
        row.peers["GeomLoss"] = wall_time([theirs], device)
    return row


def _once(call: Callable[[], object]) -> tuple[object, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def gromov(n: int, name: str, device: torch.device) -> Row:
    x, y = ellipsoid(n).abs().to(device), (torch.rand(n, 2) ** 2 * torch.tensor([0.8, 0.5])).to(device)
    ours, ot = partial(gromov_wasserstein, x, y, epsilon=0.01), optional("ot")
    result = ours()
    assert result.converged
    row = Row(name, "Gromov-Wasserstein, ε = 0.01", wall_time([ours], device))
    row.note = f"loss {result.cost:.5f}; {result.iterations} iterations"
    if ot and n <= 2000:
        within = [torch.cdist(side.double(), side.double()).square_() for side in (x, y)]
        within = within if device.type == "cuda" else [side.numpy() for side in within]
        solve = partial(ot.gromov.entropic_gromov_wasserstein, epsilon=0.01, log=True, warmstart=True)
        (_, log), row.peers["POT"] = _once(partial(solve, *within, tol=1e-3 / n, stopThr=1e-3 / n**0.5))
        row.note += f"; POT's loss {log['gw_dist']:.5f}"
    return row


def barycenters(side: int, dimensions: int, epsilon: float, name: str, device: torch.device) -> Row:
    line = torch.linspace(0, 1, side, dtype=torch.float64, device=device)
    bins, centres = (
        torch.cartesian_prod(*[line] * dimensions).view(-1, dimensions),
        line.new_empty(4, dimensions),
    )
    histograms = (torch.cdist(centres.uniform_(0.2, 0.8), bins).square() / -0.02).softmax(1)
    cost, ot = torch.cdist(bins, bins).square_(), optional("ot")
    given = [part if device.type == "cuda" else part.numpy() for part in (histograms.T.contiguous(), cost)]
    ours, theirs = (
        partial(barycenter, cost, histograms, epsilon=epsilon),
        ot and partial(ot.barycenter, *given, epsilon),
    )
    assert not theirs or (ours() - torch.as_tensor(theirs())).abs().sum() < 2e-3
    return timed(name, "The barycenter of four histograms", device, ours, {"POT": theirs})


def _in_turns(name: str, ours: Call, peer: str, theirs: Call, **rest: Any) -> Row:
    """These differ by less than a host's speed drifts."""
    turns = [[_once(call)[1] for call in (ours, theirs)] for _ in range(12)]
    mine, other = (statistics.median(times) for times in zip(*turns[1:], strict=True))
    return Row(name, "20 iterations", mine, {peer: other}, **rest)


def batch_and_loop(name: str, device: torch.device) -> Row:
    q, k = torch.rand(2, 8, 1024, 3)
    solve = partial(sinkhorn_implicit, epsilon=0.05, **FIXED)
    return _in_turns(name, partial(solve, q, k), "a Python loop", lambda: list(map(solve, q, k)), target=1)


def next_size(n: int, stored: bool, name: str, device: torch.device) -> Row:
    q, k = torch.rand(2, n + 1, 3)
    solve = partial(sinkhorn if stored else sinkhorn_implicit, epsilon=0.05, **FIXED)
    smaller, larger = ((torch.cdist(q[:m], k[:m]),) if stored else (q[:m], k[:m]) for m in (n, n + 1))
    return _in_turns(name, partial(solve, *larger), "one point fewer", partial(solve, *smaller))


def _jobs(on_gpu: bool) -> Iterator[Job]:
    def named(job: Callable[..., Row], prefix: str, *workloads: tuple[str, int, float, str]) -> Iterator[Job]:
        for kind, n, epsilon, metric in workloads:
            suffix = ", euclidean" * (metric == "euclidean")
            yield f"{prefix}{n:,} {kind}, ε = {epsilon:g}{suffix}", partial(job, kind, n, epsilon, metric)

    n, squared = 10_000 if on_gpu else 2000, "sqeuclidean"
    yield from named(to_tolerance, "", *(("colours", n, epsilon, squared) for epsilon in (5e-3, 1e-3)))
    yield from named(
        to_tolerance, "", ("patches", n, 0.1, squared), ("cube and ellipsoid", n, 5e-3, "euclidean")
    )
    sizes = (n, 100_000) if on_gpu else (n,)
    yield from named(divergence, "divergence of ", *(("colours", size, 2e-4, squared) for size in sizes))
    yield from named(divergence, "divergence of ", ("cube and ellipsoid", n, 0.01, "euclidean"))
    for size in (2000, 50_000) if on_gpu else (2000,):
        yield f"Gromov-Wasserstein of {size:,} points", partial(gromov, size)
    for side, dimensions, epsilon in ((100, 1, 1e-2), (100, 1, 1e-3), (32, 2, 4e-3), (64, 2, 4e-3)):
        bins = "×".join([str(side)] * dimensions)
        yield f"barycenter on {bins} bins, ε = {epsilon:g}", partial(barycenters, side, dimensions, epsilon)
    if not on_gpu:
        yield "8 × 1,024 points", batch_and_loop
        for size, stored in itertools.product((1448, 2048, 5792), (False, True)):
            yield f"{size + 1:,} {'stored lines' if stored else 'points'}", partial(next_size, size, stored)


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    for name, job in _jobs(device.type == "cuda"):
        if wanted(name):
            torch.manual_seed(0)
            yield job(name, device)
