"""Sketched layers against two plain products and a dense layer, and sketches against a stored matrix."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import linear

from unmat.nn import SKLinear
from unmat.sketch import (
    GaussianSketch,
    RademacherSketch,
    SparseSignSketch,
    SRHTSketch,
    hadamard,
    randomized_svd,
)

from . import sketch_on_gpu
from .harness import Call, Row, wall_times

PACKAGES = ("numba",)
TWO, DENSE, STORED = "two products", "dense", "stored matrix"

# rows, inputs, outputs, width
LAYERS = [
    (128, 1024, 512, 256),
    (256, 2048, 1024, 512),
    (512, 4096, 2048, 1024),
    (1, 4096, 4096, 1024),
    (256, 4096, 4096, 64),
]
# vectors, input_dim, sketch_dim
PROJECTIONS = [(1024, 8192, 1024), (32, 2**17, 2048), (1, 2**17, 2048)]
KINDS = (GaussianSketch, RademacherSketch, SRHTSketch, SparseSignSketch)


def verify(found: Tensor, expected: Tensor) -> None:
    assert (found - expected).norm() <= 1e-4 * expected.norm(), "the wrong product"


def _timed(name: str, group: str, ours: Call, peers: dict[str, Call], note: str = "") -> Row:
    times = wall_times({who: ([call], torch.device("cpu")) for who, call in {"": ours, **peers}.items()})
    return Row(name, group, times.pop(""), dict(times), note=note)


def _layer(name: str, rows: int, inputs: int, outputs: int, width: int, trains: bool) -> Row:
    layer, dense = SKLinear(inputs, outputs, width), torch.nn.Linear(inputs, outputs)
    down, up = torch.cat((layer.s1, layer.u2)), torch.cat((layer.u1, layer.s2)).T.contiguous()
    down, up, x = down.detach().requires_grad_(), up.detach().requires_grad_(), torch.randn(rows, inputs)
    upstream = torch.randn(rows, outputs)

    def two_products(x: Tensor) -> Tensor:
        return linear(linear(x, down), up, layer.bias)

    def call(forward: Callable[[Tensor], Tensor], *parameters: Tensor) -> Call:
        if not trains:
            return torch.no_grad()(functools.partial(forward, x))
        leaves = [x.requires_grad_(), *(parameter for parameter in parameters if parameter.requires_grad)]
        return lambda: torch.autograd.grad(forward(x), leaves, upstream)

    verify(layer(x), two_products(x))
    peers = {TWO: call(two_products, down, up, layer.bias), DENSE: call(dense, *dense.parameters())}
    group = "Layers, forward and backward" if trains else "Layers, forward"
    return _timed(name, group, call(layer, *layer.parameters()), peers)


def _projection(name: str, kind: type, vectors: int, inputs: int, outputs: int) -> Row:
    sketch, x = kind(inputs, outputs), torch.randn(vectors, inputs)
    matrix = sketch.matrix()
    verify(sketch(x), linear(x, matrix))
    note = f"the matrix takes {matrix.nbytes >> 20:,} MiB"
    return _timed(name, "Sketches", lambda: sketch(x), {STORED: lambda: linear(x, matrix)}, note)


def _transform(name: str, rows: int, length: int) -> Row:
    x = torch.randn(rows, length)
    verify(hadamard(x), hadamard(x, backend="reference"))
    return _timed(name, "The Hadamard transform", lambda: hadamard(x), {"a copy": x.clone})


def _decomposition(name: str, rows: int, columns: int, rank: int) -> Row:
    spectrum = torch.arange(1, columns + 1) ** -0.5
    left, right = (torch.linalg.qr(torch.randn(size, columns)).Q for size in (rows, columns))
    a = left * spectrum @ right.T

    def excess(u: Tensor, s: Tensor, vh: Tensor) -> str:
        return (
            f"{torch.linalg.matrix_norm(a - u[:, :rank] * s[:rank] @ vh[:rank], 2) / spectrum[rank] - 1:.1%}"
        )

    u, s, v = torch.svd_lowrank(a, rank + 10)
    peers = {
        "svd_lowrank": lambda: torch.svd_lowrank(a, rank + 10),
        "exact SVD": lambda: torch.linalg.svd(a, full_matrices=False),
    }
    note = (
        f"spectral error over the best: {excess(*randomized_svd(a, rank))}; svd_lowrank {excess(u, s, v.T)}"
    )
    return _timed(name, "Randomised SVD", lambda: randomized_svd(a, rank), peers, note)


def _workloads() -> Iterator[tuple[str, Callable[..., Row], tuple[object, ...]]]:
    for sizes in LAYERS:
        yield "SKLinear {}×{}→{}, width {}".format(*sizes), _layer, (*sizes, False)
    for sizes in (LAYERS[1], LAYERS[-1]):
        yield "training {}×{}→{}, width {}".format(*sizes), _layer, (*sizes, True)
    for sizes in PROJECTIONS:
        for kind in KINDS:
            yield "{} {}×{:,}→{}".format(kind.__name__, *sizes), _projection, (kind, *sizes)
    for sizes in ((512, 8192), (4, 2**20)):
        yield "hadamard {}×{:,}".format(*sizes), _transform, sizes
    yield "randomized_svd 4096×2048, rank 64", _decomposition, (4096, 2048, 64)


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    for name, measure, arguments in _workloads() if device.type == "cpu" else sketch_on_gpu.workloads():
        if wanted(name):
            torch.manual_seed(0)
            yield measure(name, *arguments)
