"""The indexer and sparse attention against PyTorch's table, ``topk`` and ``sort``, and dense attention."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from unmat.attention import PQIndex, Selection, indexer_first, indexer_next, sparse_attention

from .harness import Row, best_bandwidth, graph_time, wall_time, wall_times

PACKAGES = ("numba", "transformers")
HEADS, DIMENSIONS = 32, 128
TORCH, READ, SDPA = "PyTorch", "reading the cache", "dense SDPA"


class Shape(NamedTuple):
    kv_heads: int
    tokens: int
    subvectors: int
    bits: int
    top_k: int
    sink: int = 4
    window: int = 64
    batch: int = 1

    def name(self) -> str:
        batch = f"batch {self.batch}, " * (self.batch > 1)
        code = f"{self.subvectors}×{self.bits} bits"
        return f"{batch}{self.kv_heads} KV heads, {self.tokens:,} keys, {code}, k = {self.top_k:,}"

    def budget(self) -> dict[str, int]:
        return {"top_k": self.top_k, "sink": self.sink, "window": self.window}


SHORT, LONG = Shape(32, 32_000, 2, 6, 128, 128, 128), Shape(8, 131_072, 16, 4, 2048)


class Context:
    """Random keys with their index, and queries that read more of the cache between them than L2 holds."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        torch.manual_seed(0)
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        self.shape, self.device, randn = (
            shape,
            device,
            functools.partial(torch.randn, device=device, dtype=dtype),
        )
        self.keys, self.values = (randn(shape.batch, shape.kv_heads, shape.tokens, DIMENSIONS) for _ in "kv")
        self.queries = list(randn(16, shape.batch, HEADS, DIMENSIONS))
        self.index = self.build()
        verify(self.select(self.queries[0]), self.index.scores(self.queries[0]), shape)

    def build(self) -> PQIndex:
        return PQIndex.build(self.keys, subvectors=self.shape.subvectors, bits=self.shape.bits)

    def select(self, query: Tensor, **options: object) -> Selection:
        return self.index.select(query, **self.shape.budget(), **options)

    def decode(self, query: Tensor, **options: object) -> Tensor:
        return sparse_attention(query, self.keys, self.values, self.select(query, **options))

    def dense(self, query: Tensor) -> Tensor:
        return scaled_dot_product_attention(query[:, :, None], self.keys, self.values, enable_gqa=True)

    def verify_attention(self) -> None:
        query, group = self.queries[0], HEADS // self.shape.kv_heads
        tokens, heads = (
            self.select(query).indices[-1],
            torch.arange(HEADS, device=self.device)[:, None] // group,
        )
        keys, values = (part[-1, heads, tokens].double() for part in (self.keys, self.values))
        shares = (keys @ query[-1, :, :, None].double() / math.sqrt(DIMENSIONS)).softmax(1)
        torch.testing.assert_close(
            self.decode(query)[-1].double(), (shares * values).sum(1), rtol=8e-3, atol=1e-5
        )

    def calls(self, call: Callable[..., object], **options: object) -> list[Callable[[], object]]:
        return [functools.partial(call, query, **options) for query in self.queries]


def verify(selection: Selection, scores: Tensor, shape: Shape) -> None:
    """Check the best tokens against a stable sort of the scores."""
    order = scores[..., shape.sink : shape.tokens - shape.window].argsort(dim=2, descending=True, stable=True)
    best = selection.indices[..., shape.sink : shape.sink + shape.top_k]
    assert torch.equal(best, shape.sink + order[..., : shape.top_k].sort().values), "the wrong tokens"


def _torch_selector(shape: Shape, device: torch.device) -> Callable[[], Tensor]:
    """It has its codes as int64 in the order that suits it, and lists no sink or window."""
    rows, group, m = shape.batch * shape.kv_heads, HEADS // shape.kv_heads, shape.subvectors
    centroids = torch.randn(rows, m, 2**shape.bits, DIMENSIONS // m, device=device)
    query = torch.randn(rows, group, m, DIMENSIONS // m, device=device)
    codes = torch.randint(2**shape.bits, (rows, 1, m, shape.tokens), device=device).expand(-1, group, -1, -1)

    def select() -> Tensor:
        scores = torch.einsum("kgmd,kmcd->kgmc", query, centroids).gather(3, codes).sum(2)
        return scores.topk(shape.top_k, sorted=False).indices.sort().values

    return select


def _select_row(name: str, context: Context, target: float | None) -> Row:
    shape, device = context.shape, context.device
    ours, peer = context.calls(context.select), [_torch_selector(shape, device)]
    eager = (
        wall_times({"ours": (ours, device), TORCH: (peer, device)}) if target or device.type == "cpu" else {}
    )
    if device.type == "cpu":
        return Row(name, "Selecting", eager["ours"], {TORCH: eager[TORCH]})
    note = f"eager: {eager['ours'] * 1e6:.0f} µs against {eager[TORCH] * 1e6:.0f}" if eager else ""
    floor = shape.batch * shape.kv_heads * shape.tokens * shape.subvectors * shape.bits / 8 / best_bandwidth()
    return Row(
        name, "Selecting, in a graph", graph_time(ours), {TORCH: graph_time(peer * 4)}, target, floor, note
    )


def _decode_row(name: str, context: Context, target: float | None, **options: object) -> Row:
    context.verify_attention()
    shape, ours, dense = context.shape, context.calls(context.decode, **options), context.calls(context.dense)
    if context.device.type == "cpu":
        return Row(
            name,
            "Selecting and attending",
            wall_time(ours, context.device),
            {SDPA: wall_time(dense, context.device)},
        )
    peers = {READ: 2 * context.keys.nbytes / best_bandwidth(), SDPA: graph_time(dense[:4])}
    lists = shape.batch * (shape.kv_heads if options.get("share_heads") else HEADS)
    floor = lists * sum(shape.budget().values()) * 2 * context.keys[0, 0, 0].nbytes / best_bandwidth()
    return Row(name, "Selecting and attending, in a graph", graph_time(ours), dict(peers), target, floor)


def _hub_row(name: str, context: Context) -> Row:
    shape, key = context.shape, context.keys
    options = (
        torch.float32,
        shape.sink,
        shape.window,
        shape.top_k,
        shape.subvectors,
        shape.bits,
        10,
        shape.sink,
        "euclidean",
    )
    queries = [query[:, :, None] for query in context.queries]
    state = indexer_first(queries[0], key[:, :, :-1], *options)[3:]
    expected = indexer_next(queries[0], key, *options, *state, backend="reference")
    got = indexer_next(queries[0], key, *options, *state)
    assert all(torch.equal(*pair) for pair in zip(got[:5], expected[:5], strict=True)), "the wrong step"
    calls = [functools.partial(indexer_next, query, key, *options, *state) for query in queries]
    times = wall_times(
        {"ours": (calls, key.device), TORCH: ([_torch_selector(shape, key.device)], key.device)}
    )
    note = f"{graph_time(calls) * 1e6:.1f} µs on the GPU; the peer only selects"
    return Row(name, "Eager calls", times["ours"], {TORCH: times[TORCH]}, note=note)


def _build_row(name: str, context: Context) -> Row:
    return Row(name, "Eager calls", wall_time([context.build], context.device))


def _append_row(name: str, context: Context) -> Row:
    index, key = PQIndex.build(context.keys, capacity=2 * context.shape.tokens), context.keys[:, :, :1]
    note = f"{graph_time([lambda: index.append(key, check=False)] * 16) * 1e6:.1f} µs in a graph"
    return Row(
        name, "Eager calls", wall_time([lambda: index.append(key, check=False)], key.device), note=note
    )


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    context = functools.lru_cache(1)(lambda shape: Context(shape, device))
    if device.type == "cpu":
        shapes = LONG._replace(tokens=2048, top_k=205), LONG._replace(tokens=32_768, top_k=512)
        selects = decodes = dict.fromkeys(shapes)
    else:
        others = [LONG._replace(tokens=tokens, top_k=tokens // 64) for tokens in (8192, 32_768, 1_048_576)]
        others += [
            LONG._replace(subvectors=8, bits=8),
            LONG._replace(subvectors=32),
            LONG._replace(top_k=13_000),
        ]
        selects = {SHORT: 7, LONG: 12} | dict.fromkeys([LONG._replace(batch=8), *others])
        decodes = {LONG: 3, LONG._replace(batch=8): 5} | dict.fromkeys([others[0], others[1], others[-1]])
    for shape, target in selects.items():
        if wanted(name := f"select: {shape.name()}"):
            yield _select_row(name, context(shape), target)
    for shape, target in decodes.items():
        if wanted(name := f"decode: {shape.name()}"):
            yield _decode_row(name, context(shape), target)
    if device.type == "cpu":
        if wanted(name := f"build: {shapes[1].name()}"):
            yield _build_row(name, context(shapes[1]))
        return
    if wanted(name := "decode: 131,072 keys, shared heads"):
        yield _decode_row(name, context(LONG), None, share_heads=True)
    if wanted(name := "decode: 131,072 keys, reranked"):
        yield _decode_row(name, context(LONG), None, rerank_keys=context(LONG).keys)
    if wanted(name := "build: 8 KV heads, 131,072 keys, 16×4 bits"):
        yield _build_row(name, context(LONG))
    if wanted(name := "append: one key to those"):
        yield _append_row(name, context(LONG))
    if wanted(name := "build: the same, 8×8 bits"):
        yield _build_row(name, context(LONG._replace(subvectors=8, bits=8)))
    if wanted(name := f"indexer_next: {SHORT.name()}"):
        yield _hub_row(name, context(SHORT))
