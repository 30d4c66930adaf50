"""``solve_implicit`` on photographs, point clouds and Gaussian points."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment as scipy_solve
from torch import Tensor
from torch.nn.functional import normalize, unfold

from unmat.assignment import Assignment, solve, solve_implicit

from .harness import Row, first_call, optional, wall_time

PACKAGES = ("triton", "numba", "scipy", "lapx", "scikit-image")
Points = Callable[[int], Tensor]
_MOST_CHECKED = 1 << 37  # costs: a larger problem has a sample of its rows checked


def photograph(name: str, side: int, count: int) -> Tensor:
    """Return square patches of one of scikit-image's photographs. A side of 1 gives its colours."""
    import skimage.data

    image = torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1) / 255
    patches = unfold(image, side).T
    return patches[torch.randperm(len(patches))[:count]]


def pair(side: int, *names: str) -> tuple[Points, ...]:
    return tuple(partial(photograph, name, side) for name in names)


def gaussian(dimensions: int) -> Points:
    return lambda count: torch.randn(count, dimensions)


def uniform(dimensions: int) -> Points:
    return lambda count: torch.rand(count, dimensions)


def ellipsoid(count: int) -> Tensor:
    return normalize(torch.randn(count, 3)) * torch.tensor([1, 0.6, 0.3])


SETS: dict[str, tuple[Points, ...]] = {
    "patches": pair(8, "astronaut", "coffee"),
    "colours": pair(1, "astronaut", "coffee"),
    "noise and patches": (gaussian(192), *pair(8, "astronaut")),
    "cube and ellipsoid": (uniform(3), ellipsoid),
    "square": (uniform(2),) * 2,
    "line": (uniform(1),) * 2,
    **{f"Gaussian, D = {d:,}": (gaussian(d),) * 2 for d in (2, 64, 768, 3072)},
}


class Job(NamedTuple):
    kind: str
    n: int
    m: int = 0
    options: tuple[tuple[str, Any], ...] = ()
    batch: int = 1

    @property
    def name(self) -> str:
        sizes = f"{self.batch} × " * (self.batch > 1) + f"{self.n:,} × {self.m or self.n:,}"
        return ", ".join([f"{self.kind} {sizes}", *(f"{name} {value}" for name, value in self.options)])

    def points(self, device: torch.device) -> list[Tensor]:
        torch.manual_seed(0)
        sides = zip(SETS[self.kind], (self.n, self.m or self.n), strict=True)
        return [torch.stack([make(size) for _ in range(self.batch)]).to(device) for make, size in sides]


EUCLIDEAN = (("metric", "euclidean"),)
REAL, RANDOM, HELD = "Real data", "Gaussian points", "Where the matrix would fit"
ON_GPU = {
    REAL: [
        *(Job(kind, 30_000) for kind in ("patches", "colours")),
        *(Job(kind, 100_000) for kind in ("patches", "noise and patches", "cube and ellipsoid", "square")),
        Job("patches", 20_000, 30_000),
        Job("patches", 30_000, options=(("cost_limit", 2.0),)),
        Job("cube and ellipsoid", 30_000, options=EUCLIDEAN),
        Job("cube and ellipsoid", 1_000_000),
    ],
    RANDOM: [
        *(Job("Gaussian, D = 64", n) for n in (10_000, 100_000, 1_000_000)),
        Job("Gaussian, D = 64", 100_000, options=(("tolerance", 1.0),)),
        Job("Gaussian, D = 64", 50_000, 100_000),
        Job("Gaussian, D = 768", 100_000),
        Job("Gaussian, D = 2", 20_000),
    ],
    HELD: [
        *(Job("Gaussian, D = 64", n) for n in (64, 256, 1024, 4096, 16_000)),
        Job("Gaussian, D = 64", 4096, batch=8),
        Job("Gaussian, D = 3,072", 4096),
        *(Job("patches", n) for n in (4096, 20_000)),
        Job("cube and ellipsoid", 2048, options=EUCLIDEAN, batch=32),
    ],
}
ON_CPU = {
    REAL: [Job("patches", 3000), Job("colours", 3000), Job("square", 10_000), Job("line", 5000)],
    RANDOM: [Job("Gaussian, D = 64", 10_000)],
}


def _distances(q: Tensor, k: Tensor, metric: str = "sqeuclidean", **_: float) -> Tensor:
    return torch.cdist(q, k) if metric == "euclidean" else torch.cdist(q, k).square_()


def certify(result: Assignment, q: Tensor, k: Tensor, **options: Any) -> None:
    """Prove in float64 that square or wide problems are solved, from the duals and the points."""
    (batch, n), m, q, k = result.columns.shape, k.shape[1], q.double(), k.double()
    limit, columns, v = options.get("cost_limit", math.inf), result.columns, result.col_duals
    ordered = columns.sort().values
    assert ((ordered.diff() > 0) | (ordered[:, 1:] < 0)).all()
    assert (v <= 0).all()
    partners = k.gather(1, columns.clamp(min=0)[..., None].expand_as(q))
    paid = torch.where(
        columns >= 0, _distances(q[..., None, :], partners[..., None, :], **options)[..., 0, 0], limit
    )
    levels = result.row_duals + options.get("cost_limit", 0)
    for rows in torch.randperm(n, device=q.device)[: _MOST_CHECKED // m].split(2**27 // m // batch):
        least = _distances(q[:, rows], k, **options).sub_(v[:, None]).amin(2).clamp_(max=limit)
        levels[:, rows] = least
    allowed = 1e-7 * paid.sum(1) + options.get("tolerance", 0) * n
    assert (paid.sum(1) - levels.sum(1) - v.sum(1) <= allowed).all(), "unmat missed the optimum"


def _row(job: Job, group: str, device: torch.device) -> Row:
    (q, k), options, on_gpu = job.points(device), dict(job.options), device.type == "cuda"
    ours, row = partial(solve_implicit, q, k, **options), Row(job.name, group, 0)
    result, row.ours, row.note = first_call(ours, device)
    certify(result, q, k, **options)
    if job.n < 1_000_000:
        row.ours = wall_time([ours], device)
    if group == HELD:
        row.peers["`solve` on `cdist`"] = wall_time([lambda: solve(_distances(q, k, **options))], device)
    if group == HELD and job.n == 20_000:
        cost = _distances(q, k)
        torch.testing.assert_close(solve(cost).total, result.total, rtol=1e-5, atol=0)
        row.note += (
            f"; {wall_time([lambda: solve(cost, check=False)], device):.2f} s for `solve` with `check=False`"
        )
    if group == HELD and job.options == EUCLIDEAN:
        leaf = q.detach().requires_grad_()
        train = lambda: solve_implicit(leaf, k, **options).total.sum().backward()  # noqa: E731
        row.note += f"; {wall_time([train], device) * 1e3:.0f} ms with the backward pass"
    if not on_gpu and job.n <= 5000:
        cost, lap = _distances(q.double(), k.double())[0].numpy(), optional("lap")
        row.peers["SciPy"] = wall_time([partial(scipy_solve, cost)], device)
        row.peers["lapx"] = wall_time([partial(lap.lapjv, cost)], device) if lap else "missing"
    return row


def run(device: torch.device, wanted: Callable[[str], bool], *files: Path) -> Iterator[Row]:
    """Check and time the ``wanted`` workloads, after any two .npy ``files`` of vectors."""
    if files:
        sides, kind = [torch.from_numpy(np.load(file)) for file in files], " and ".join(f.stem for f in files)
        SETS[kind] = tuple(lambda count, side=side: side for side in sides)
        yield _row(Job(kind, *map(len, sides)), REAL, device)
    for group, jobs in (ON_GPU if device.type == "cuda" else ON_CPU).items():
        yield from (_row(job, group, device) for job in jobs if wanted(job.name))
