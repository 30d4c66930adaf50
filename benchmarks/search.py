"""``LatticeIndex`` against float16 ``matmul`` and ``topk`` on a GPU, and FAISS's fast scan on a CPU."""

import functools
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from unmat.lattice import LatticeIndex, inner_products, quantize, search

from .harness import Call, Row, best_bandwidth, optional, wall_time, wall_times

PACKAGES = ("numba", "faiss-cpu")
K, MILLION, LARGEST = 10, 10**6, 10**8

Wanted = Callable[[str], bool]
Search = Callable[[Tensor, int], Tensor]


class Embeddings:
    """Given rows and queries of length 1, or else Gaussian ones with a common part and a falling spectrum."""

    def __init__(self, files: tuple[Path, ...], device: torch.device) -> None:
        if files:
            self.given, self.queries = (torch.from_numpy(np.load(file)).float().to(device) for file in files)
        else:
            spread = torch.randn(31_024, 384, device=device) / torch.arange(20, 404, device=device)
            self.given, self.queries = torch.nn.functional.normalize(spread + 0.005).split([30_000, 1024])
        self.mean, (variances, axes) = self.given.mean(0), torch.linalg.eigh(self.given.T.cov().cpu())
        self.root = (axes * variances.clamp(min=0).sqrt()).T.to(device)

    def blends(self, count: int) -> Tensor:
        """Return given rows with noise, which have their mean and covariance."""
        rows = self.given[torch.randint(len(self.given), (count,), device=self.mean.device)]
        rows = rows.sub_(self.mean).addmm_(torch.randn_like(rows), self.root, beta=0.8, alpha=0.6)
        return torch.nn.functional.normalize(rows.add_(self.mean))

    def rows(self, count: int) -> Tensor:
        return torch.cat([self.given[:count], self.blends(max(0, count - len(self.given)))])


def recall(found: Tensor, queries: Tensor, rows: Tensor) -> float:
    expected = torch.cat([(some @ rows.T).topk(K).indices for some in queries.split(64)])
    return float((found[:, :, None] == expected[:, None]).any(1).double().mean())


def _faiss_search(rows: Tensor) -> Search | None:
    if not (faiss := optional("faiss")):
        return None
    faiss.omp_set_num_threads(torch.get_num_threads())
    index = faiss.index_factory(rows.shape[1], "RaBitQfs4", faiss.METRIC_INNER_PRODUCT)
    index.train(rows[:100_000].numpy())
    index.add(rows.numpy())
    return lambda queries, k: torch.from_numpy(index.search(queries.numpy(), k)[1])


def _dense_search(rows: Tensor) -> Search:
    halves = rows.half()
    return lambda queries, k: (queries @ halves.T).topk(k).indices


def _compared(name: str, group: str, calls: dict[str, list[Call]], device: torch.device, **rest: Any) -> Row:
    """The calls with no name are ours."""
    times = wall_times({peer: (own, device) for peer, own in calls.items()})
    return Row(name, group, times.pop(""), dict(times), **rest)


def _with_size(data: Embeddings, size: int, wanted: Wanted) -> Iterator[Row]:
    device, title = data.mean.device, f"{size:,} × {data.given.shape[1]}"
    targets = {1: 3, 16: None, 64: 2.5, 1024: 2.5} if device.type == "cuda" else {1: 0.5, 16: None, 200: 1}
    if not wanted(title):
        return
    rows, index = data.rows(size), LatticeIndex(data.given.shape[1], device=device)
    index.add(rows[:32]), index.remove(range(32))  # so that no compiling is timed
    start = time.perf_counter()
    index.add(rows, torch.arange(size))
    adding = time.perf_counter() - start
    peer = (
        ("fp16 matmul + topk", _dense_search(rows))
        if rows.is_cuda
        else ("FAISS RaBitQfs4", _faiss_search(rows))
    )
    queries = data.queries.half() if rows.is_cuda else data.queries
    ways = {"": lambda some, k: index.search(some, k)[1]} | ({peer[0]: peer[1]} if peer[1] else {})
    for count, target in targets.items():
        batches = queries[: max(count, 192)].split(count)
        calls = {name: [functools.partial(way, some, K) for some in batches] for name, way in ways.items()}
        recalls = (
            recall(torch.cat([call() for call in own]), torch.cat(batches).float(), rows)
            for own in calls.values()
        )
        yield _compared(
            f"{title}, {count:,} {'query' if count == 1 else 'queries'}", "Searching an index", calls, device,
            target=target, floor=index.nbytes / best_bandwidth() if rows.is_cuda and count <= 16 else None,
            note="recall " + " against ".join(f"{one:.3f}" for one in recalls),
        )  # fmt: skip
    for k in (100, 1000):
        calls = {name: [functools.partial(way, queries[:1], k)] for name, way in ways.items()}
        yield _compared(f"{title}, 1 query, k = {k:,}", "Searching an index", calls, device)
    half, some = torch.arange(0, size, 2, device=device), functools.partial(index.search, queries[:1], K)
    for words, call in {
        "1 query, half of the ids allowed": functools.partial(some, allowed=half),
        "1 query, reranked": functools.partial(some, rerank=rows),
        "removing a row and adding it": lambda: (index.remove([7]), index.add(rows[7], [7])),
    }.items():
        yield Row(f"{title}, {words}", "Other calls", wall_time([call], device, 0.2))
    yield Row(f"{title}, adding them all", "Other calls", adding, note=f"{index.nbytes / 2**20:.0f} MiB")


def _plain_matrix(data: Embeddings, wanted: Wanted) -> Iterator[Row]:
    size, device = MILLION if data.mean.is_cuda else 30_000, data.mean.device
    if not wanted(title := f"a LatticeMatrix of {size:,} rows"):
        return
    w = quantize(data.rows(size))
    dense = w.dequantize(torch.float16 if data.mean.is_cuda else torch.float32)
    for count in (1, 64):
        x, peer = data.queries[:count].to(dense.dtype), f"dense {str(dense.dtype).removeprefix('torch.')}"
        for name, ours, theirs in (
            ("search", functools.partial(search, x, w, K), lambda x=x: (x @ dense.T).topk(K)),
            ("inner_products", functools.partial(inner_products, w[:count], w), lambda x=x: x @ dense.T),
        ):
            ours()  # so that no compiling is timed
            yield _compared(
                f"{name}, {count} by {title}", "A plain matrix", {"": [ours], peer: [theirs]}, device
            )


def _largest(data: Embeddings) -> Row:
    """Each query's own copy lies somewhere among the rows, and must be found."""
    index, queries = LatticeIndex(data.given.shape[1], device=data.mean.device), data.queries[:1024]
    places = torch.arange(len(queries), device=queries.device) * (LARGEST // len(queries))
    for top in range(0, LARGEST, MILLION):
        rows, is_here = data.blends(MILLION), places // MILLION == top // MILLION
        rows[places[is_here] - top] = queries[is_here]
        index.add(rows)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    assert (index.search(queries, K)[1] == places[:, None]).any(1).all()
    note = (
        f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.0f} MiB above {index.nbytes / 2**30:.1f} GiB"
    )
    took = wall_time([functools.partial(index.search, queries, K)], queries.device)
    return Row(f"{LARGEST:,} × {index.dim}, 1,024 queries", "Searching an index", took, note=note)


def run(device: torch.device, wanted: Wanted, *files: Path) -> Iterator[Row]:
    torch.manual_seed(0)
    data, later = Embeddings(files, device), []
    for size in (MILLION,) if device.type == "cuda" else (30_000, MILLION):
        for row in _with_size(data, size, wanted):
            if row.group == "Other calls":
                later.append(row)
            else:
                yield row
    if device.type == "cuda" and wanted(f"{LARGEST:,}"):
        yield _largest(data)
    yield from later
    yield from _plain_matrix(data, wanted)
