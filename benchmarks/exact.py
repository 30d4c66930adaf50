"""``emd``, ``allocate`` and sparse ``solve``, beside POT's network simplex and SciPy's sparse matching."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing import get_context
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.spatial
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from unmat.assignment import allocate_implicit, solve
from unmat.transport import ExactTransport, emd, emd_implicit

from .harness import Row, first_call, wall_time
from .matching import photograph

PACKAGES = ("triton", "numba", "pot", "scipy", "scikit-image")
PHOTOGRAPHS = "astronaut", "coffee", "chelsea", "rocket", "immunohistochemistry"
PATIENCE, _SETTING_UP = 150, 40  # seconds: for a peer beside a GPU, and for its imports and its costs
Problem = tuple[Tensor, ...]


def _weights(*shape: int) -> Tensor:
    weights = torch.rand(shape, dtype=torch.float64)
    return weights / weights.sum(-1, keepdim=True)


def samples(side: int, n: int, m: int, batch: int = 1) -> Problem:
    """Return patches or colours of two photographs, with random weights."""
    q, k = (photograph(name, side, batch * size) for name, size in zip(PHOTOGRAPHS, (n, m), strict=False))
    if len(q) < batch * n or len(k) < batch * m:
        q, k = (points[torch.randint(len(points), (batch * size,))] for points, size in ((q, n), (k, m)))
    return q.view(batch, n, -1), k.view(batch, m, -1), _weights(batch, n), _weights(batch, m)


def histograms(side: int) -> Problem:
    """Return two photographs' brightness, as weights on a grid."""
    import skimage.data

    images = (torch.from_numpy(getattr(skimage.data, name)()).div(255).mean(2) for name in PHOTOGRAPHS[:2])
    a, b = (adaptive_avg_pool2d(image[None], side).flatten(1).double() + 1e-3 for image in images)
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, side)] * 2)[None]
    return grid, grid, a / a.sum(), b / b.sum()


def clusters(n: int, m: int, names: tuple[str, ...]) -> Problem:
    """Return patches, and some of them as centres. Past the photographs' million, they repeat with noise."""
    patches = torch.cat([photograph(name, 8, n) for name in names])
    patches = patches.cuda() if torch.cuda.is_available() else patches
    copies = [patches + torch.randn_like(patches) / 255 for _ in range((n - 1) // len(patches))]
    patches = torch.cat([patches, *copies])
    patches = patches[torch.randperm(len(patches))[:n]]
    return patches, patches[:m].clone()


def graph(n: int, is_local: bool) -> Problem:
    """Return ten edges a row: one of a full matching, and random ones or a point's nearest in a plane."""
    if is_local:
        x = torch.rand(n, 2)
        y = x + torch.randn(n, 2) / n**0.5
        columns = torch.from_numpy(scipy.spatial.KDTree(y).query(x, 9)[1])
        columns = torch.cat([columns, torch.arange(n)[:, None]], 1)
    else:
        columns = torch.cat([torch.randint(n, (n, 9)), torch.randperm(n)[:, None]], 1)
    indices = torch.stack(torch.unravel_index((n * torch.arange(n)[:, None] + columns).unique(), (n, n)))
    costs = (x[indices[0]] - y[indices[1]]).norm(dim=1) if is_local else torch.rand(indices.shape[1]) + 0.01
    return (torch.sparse_coo_tensor(indices, costs, (n, n), is_coalesced=True, check_invariants=True),)


def _squares(q: Tensor, k: Tensor) -> Tensor:
    return torch.cdist(q.double(), k.double()).square_()


class Job(NamedTuple):
    name: str
    door: str
    make: Callable[[], Problem]
    has_peer: bool = True
    target: float | None = None

    def problem(self, device: torch.device | str = "cpu") -> Problem:
        torch.manual_seed(0)
        parts = tuple(part.to(device) for part in self.make())
        return (_squares(*parts[:2]), *parts[2:]) if self.door == "emd" else parts


def _peer(job: Job) -> tuple[float, float]:
    """Return its time and its total. Costs that it needs are made beforehand."""
    parts = job.problem()
    if job.door == "solve":
        matrix = scipy.sparse.csr_array((parts[0].values().double().numpy(), np.int32(parts[0].indices())))
        start, pairs = time.perf_counter(), scipy.sparse.csgraph.min_weight_full_bipartite_matching(matrix)
        return time.perf_counter() - start, matrix[pairs].sum()
    import ot

    cost, a, b = (
        part.numpy() for part in (parts[0] if job.door == "emd" else _squares(*parts[:2]), *parts[-2:])
    )
    ot.emd([1.0], [1.0], np.ones((1, 1)))
    start = time.perf_counter()
    plans = [ot.emd(*one, numItermax=10**12) for one in zip(a, b, cost, strict=True)]
    return time.perf_counter() - start, sum(np.vdot(*pair) for pair in zip(plans, cost, strict=True))


def certify(result: ExactTransport, q: Tensor, k: Tensor, a: Tensor, b: Tensor) -> None:
    """Prove in float64 that the first problem is solved, from its plan, its duals and the points."""
    plan, q, k, a, b, g = (
        result.sparse_plan()[0].coalesce(),
        q[0].double(),
        k[0].double(),
        a[0],
        b[0],
        result.g[0],
    )
    (rows, columns), masses = plan.indices(), plan.values()
    assert len(masses) < len(a) + len(b)
    for weights, lines in ((a, rows), (b, columns)):
        assert weights.index_add(0, lines, -masses).abs().sum() < 1e-9
    f = torch.cat([_squares(some, k).sub_(g).amin(1) for some in q.split(2**26 // len(k))])
    paid = masses @ (q[rows] - k[columns]).square().sum(1)
    assert paid - a @ f - b @ g <= 1e-7 * paid, "unmat missed the optimum"


def _ours(job: Job, device: torch.device) -> tuple[Row, float]:
    parts, on_gpu = job.problem(device), device.type == "cuda"
    doors: dict[str, Any] = {"emd": emd, "emd_implicit": emd_implicit, "solve": solve}
    doors["allocate_implicit"] = lambda q, k: allocate_implicit(q, k, capacity=len(q) // len(k))
    call, row = partial(doors[job.door], *parts), Row(job.name, f"`{job.door}`", 0, target=job.target)
    result, row.ours, row.note = first_call(call, device)
    assert not result.status.any()
    if job.door == "emd_implicit":
        certify(result, *parts)
    if job.door == "allocate_implicit":
        assert (result.columns.flatten().bincount() == len(parts[0]) // len(parts[1])).all()
    if row.ours < 5 or not on_gpu:
        row.ours = wall_time([call], device)
    return row, float((result.cost if isinstance(result, ExactTransport) else result.total).sum())


def _patches(n: int, m: int, batch: int = 1, **options: Any) -> Job:
    return Job(
        f"{batch:,} × " * (batch > 1) + f"{n:,} × {m:,} patches",
        "emd",
        partial(samples, 8, n, m, batch),
        **options,
    )


def _histograms(door: str, side: int, **options: Any) -> Job:
    return Job(f"histograms of {side} × {side}", door, partial(histograms, side), **options)


def _graph(n: int, is_local: bool, **options: Any) -> Job:
    name = f"{n:,} rows of 10 {'nearest' if is_local else 'random'} edges"
    return Job(name, "solve", partial(graph, n, is_local), **options)


def _colours(n: int, m: int, **options: Any) -> Job:
    return Job(f"{n:,} × {m:,} colours", "emd_implicit", partial(samples, 1, n, m), **options)


def _clusters(n: int, m: int, *names: str) -> Job:
    name = f"{n:,} patches{''.join(f' of {name}' for name in names)} into {m:,} clusters"
    return Job(name, "allocate_implicit", partial(clusters, n, m, names or PHOTOGRAPHS), has_peer=False)


ON_GPU = [
    _patches(40, 60, 2000, target=50),
    _patches(256, 256, 64),
    _patches(256, 256),
    _patches(1024, 750),
    _patches(4096, 3000, target=30),
    _histograms("emd", 64, target=10),
    _patches(40, 60, 20_000, has_peer=False),
    _patches(40_960, 30_000, has_peer=False),
    _histograms("emd_implicit", 128, target=30),
    _colours(50_000, 30_000, has_peer=False),
    _histograms("emd_implicit", 405, has_peer=False),
    _colours(500_000, 300_000, has_peer=False),
    _clusters(1_000_000, 1000),
    _clusters(1_000_000, 1000, "retina"),
    _clusters(10_000_000, 1000),
    *(_graph(200_000, is_local, target=100) for is_local in (False, True)),
    _graph(2_000_000, False, has_peer=False),
]
ON_CPU = [
    _patches(40, 60),
    _patches(40, 60, 2000, target=1),
    *(_patches(n, 3 * n // 4, target=1) for n in (128, 256, 1024, 2048, 2560)),
    _patches(4096, 3000, target=1),
    _histograms("emd", 64, target=1),
    _colours(4096, 3000, target=1),
    _clusters(100_000, 100),
    *(_graph(200_000, is_local, target=3) for is_local in (False, True)),
]


def _quickest_peer(job: Job) -> tuple[float, float]:
    first = _peer(job)
    return min([first, *(_peer(job) for _ in range(4 * (first[0] < 1)))])


def _with_peer(job: Job, row: Row, total: float, peer: tuple[float, float] | None) -> Row:
    name = "SciPy" if job.door == "solve" else "POT"
    if peer is not None:
        assert abs(total - peer[1]) <= 1e-7 * peer[1]
        row.peers[name] = peer[0]
    elif job.has_peer:
        row.peers[name] = f"over {PATIENCE} s"
    return row


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    """Check and time the ``wanted`` workloads. Beside a GPU, the peers run meanwhile, on a core each."""
    if device.type == "cpu":
        for job in (job for job in ON_CPU if wanted(job.name)):
            yield _with_peer(job, *_ours(job, device), _quickest_peer(job) if job.has_peer else None)
        return
    jobs = [job for job in ON_GPU if wanted(job.name)]
    with get_context("spawn").Pool(
        sum(job.has_peer for job in jobs) or 1, torch.set_num_threads, (1,)
    ) as pool:
        peers = {job.name: pool.apply_async(_quickest_peer, (job,)) for job in jobs if job.has_peer}
        deadline = time.monotonic() + PATIENCE + _SETTING_UP
        for job, ours in [(job, _ours(job, device)) for job in jobs]:
            if peer := peers.get(job.name):
                peer.wait(max(0, deadline - time.monotonic()))
            yield _with_peer(job, *ours, peer.get() if peer and peer.ready() else None)
