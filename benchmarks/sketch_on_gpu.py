"""The sketches' workloads for a GPU, replayed from CUDA graphs, on enough copies of the data to exceed L2."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from unmat._runtime.sizes import cdiv
from unmat.nn import SKLinear
from unmat.sketch import GaussianSketch, RademacherSketch, SparseSignSketch, SRHTSketch, hadamard

from .harness import Call, Row, best_bandwidth, graph_times, matmul_rate, wall_times
from .report import duration

HALF, GPU = torch.float16, torch.device("cuda")
TWO, DENSE, STORED, COPY = "two cuBLAS calls", "dense", "stored matrix", "a copy"

# rows, inputs, outputs, width: the speed-up wanted over two cuBLAS calls
LAYERS = {
    (4096, 8192, 8192, 64): 1.2,
    (128, 1024, 512, 256): 1.0,
    (256, 2048, 1024, 512): 1.0,
    (512, 4096, 2048, 1024): None,
    (1, 4096, 4096, 1024): None,
    (16, 4096, 11_008, 1496): None,
    (256, 768, 3072, 304): None,
    (16, 8192, 8192, 64): None,
    (1, 4096, 4096, 64): None,
    (512, 4096, 4096, 64): None,
    (5000, 8192, 8192, 64): None,
    (32_768, 768, 768, 64): None,
}
BREAK_EVEN = [
    (rows, n, n, width) for rows in (16, 512, 4096) for n in (1024, 2048, 4096) for width in (n // 4, 64)
]
# vectors, input_dim, sketch_dim, type
PROJECTIONS = [
    (16_384, 8192, 1024, HALF),
    (32, 2**20, 4096, HALF),
    (1, 2**20, 4096, HALF),
    (32, 2**20, 4096, torch.float32),
]
PROJECTION_TARGETS = {(SRHTSketch, PROJECTIONS[0]): 2.5, (RademacherSketch, PROJECTIONS[1]): 3.0}

_rate = functools.cache(matmul_rate)


def _verify(found: Tensor, exact: Tensor) -> None:
    room = 2e-3 if found.dtype == HALF else 1e-5
    assert (found.double() - exact).norm() <= room * exact.norm(), "the wrong product"


def _copies(nbytes: int) -> int:
    return min(128, max(3, 150 * 2**20 // nbytes))


def _in_graphs(contenders: dict[str, list[Call]], length: int = 18) -> dict[str, float]:
    return graph_times({name: calls * cdiv(length, len(calls)) for name, calls in contenders.items()})


def _as_two_layers(layer: SKLinear) -> nn.Module:
    down = nn.Linear(layer.in_features, layer.sketch_size, bias=False, dtype=HALF, device=GPU)
    up = nn.Linear(layer.sketch_size, layer.out_features, dtype=HALF, device=GPU)
    down.load_state_dict({"weight": torch.cat((layer.s1, layer.u2))})
    up.load_state_dict({"weight": torch.cat((layer.u1, layer.s2)).T, "bias": layer.bias})
    return nn.Sequential(down, up)


def _layer_calls(
    rows: int, inputs: int, outputs: int, width: int, trains: bool, peers: tuple[str, ...]
) -> dict[str, list[Call]]:
    count = _copies(2 * (rows + width) * (inputs + outputs))
    layers = {"": [SKLinear(inputs, outputs, width, dtype=HALF, device=GPU) for _ in range(count)]}
    if TWO in peers:
        layers[TWO] = [_as_two_layers(layer) for layer in layers[""]]
    if DENSE in peers:
        few = min(count, _copies(2 * inputs * outputs))
        layers[DENSE] = [nn.Linear(inputs, outputs, dtype=HALF, device=GPU) for _ in range(few)]
    xs = [torch.randn(rows, inputs, dtype=HALF, device=GPU, requires_grad=trains) for _ in range(count)]
    upstream = torch.randn(rows, outputs, dtype=HALF, device=GPU)
    with torch.no_grad():
        _verify(layers[""][0](xs[0]), _as_two_layers(layers[""][0]).double()(xs[0].double()))

    def call(layer: nn.Module, x: Tensor) -> Call:
        leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
        return (lambda: torch.autograd.grad(layer(x), leaves, upstream)) if trains else lambda: layer(x)

    return {who: [call(some[k % len(some)], x) for k, x in enumerate(xs)] for who, some in layers.items()}


def _eager(calls: dict[str, list[Call]], peer: str) -> str:
    times = wall_times({who: (calls[who], GPU) for who in ("", peer)})
    return f"eager: {duration(times[''])} against {duration(times[peer])}"


def _activated(calls: dict[str, list[Call]], peer: str) -> str:
    """In a model another kernel comes between, and one call cannot start during the last."""
    times = _in_graphs({who: [lambda call=call: call().relu_() for call in calls[who]] for who in ("", peer)})
    return f"with a ReLU: {duration(times[''])} against {duration(times[peer])}"


@torch.no_grad()
def _layer(name: str, sizes: tuple[int, int, int, int]) -> Row:
    (rows, inputs, outputs, width), calls = sizes, _layer_calls(*sizes, False, (TWO, DENSE))
    times, activated = _in_graphs({who: calls[who] for who in ("", TWO)}), _activated(calls, TWO)
    # A large dense product lowers the card's clock for a while, so it goes last.
    times |= _in_graphs({DENSE: calls[DENSE]})
    both = inputs + outputs
    floor = max(2 * (rows + width) * both / best_bandwidth(), 2 * rows * width * both / _rate())
    note = f"{times[DENSE] / times['']:.1f}× dense, which takes {duration(times[DENSE])}"
    note += f"; {activated}; {_eager(calls, TWO)}"
    return Row(
        name, "SKLinear against two products", times[""], {TWO: times[TWO]}, LAYERS[sizes], floor, note
    )


def _training(name: str, sizes: tuple[int, int, int, int]) -> Row:
    calls = _layer_calls(*sizes, True, (TWO, DENSE))
    times = _in_graphs(calls, 6)
    note = f"{TWO} under autograd take {duration(times[TWO])}; {_eager(calls, TWO)}"
    return Row(name, "SKLinear, forward and backward", times[""], {DENSE: times[DENSE]}, 8.0, note=note)


@torch.no_grad()
def _break_even(name: str, sizes: tuple[int, int, int, int]) -> Row:
    times = _in_graphs(_layer_calls(*sizes, False, (DENSE,)))
    return Row(name, "Where SKLinear breaks even with a dense layer", times.pop(""), dict(times))


def _transform(name: str, rows: int, length: int, target: float | None) -> Row:
    xs = [torch.randn(rows, length, dtype=HALF, device=GPU) for _ in range(2)]
    _verify(hadamard(xs[0])[-8:], hadamard(xs[0][-8:].double(), backend="reference"))
    times = _in_graphs({"": [functools.partial(hadamard, x) for x in xs], COPY: [x.clone for x in xs]}, 4)
    floor = 2 * xs[0].nbytes / best_bandwidth()
    return Row(name, "The Hadamard transform on a GPU", times.pop(""), dict(times), target, floor)


def _projection(name: str, kind: type, sizes: tuple[int, int, int, torch.dtype]) -> Row:
    vectors, inputs, outputs, dtype = sizes
    sketch = kind(inputs, outputs, device=GPU)
    xs = [
        torch.randn(vectors, inputs, dtype=dtype, device=GPU)
        for _ in range(_copies(vectors * inputs * dtype.itemsize))
    ]
    _verify(sketch(xs[0])[-2:], sketch(xs[0][-2:].double(), backend="reference"))
    torch.cuda.reset_peak_memory_stats()
    before, y = torch.cuda.memory_allocated(), sketch(xs[0])
    workspace = torch.cuda.max_memory_allocated() - before - y.nbytes
    # cuBLAS's time does not depend on which matrix it is, and this one is quick to make.
    matrix = torch.empty(outputs, inputs, dtype=dtype, device=GPU).normal_(std=outputs**-0.5)
    times = _in_graphs(
        {
            "": [functools.partial(sketch, x) for x in xs],
            STORED: [lambda: linear(xs[0], matrix)],
            "back": [lambda: sketch.transpose(y)],
        },
        3,
    )
    floor = (xs[0].nbytes + y.nbytes) / best_bandwidth()
    if kind in (GaussianSketch, RademacherSketch):
        floor = max(floor, 2 * vectors * inputs * outputs / _rate())
    note = f"{workspace / 2**20:.0f} MiB against {matrix.nbytes >> 20:,}"
    note += f"; the transpose takes {duration(times.pop('back'))}"
    return Row(
        name,
        "Sketches on a GPU",
        times.pop(""),
        dict(times),
        PROJECTION_TARGETS.get((kind, sizes)),
        floor,
        note,
    )


def workloads() -> Iterator[tuple[str, Callable[..., Row], tuple[object, ...]]]:
    layer, largest = "{}×{}→{}, width {}".format, next(iter(LAYERS))
    yield from ((f"SKLinear {layer(*sizes)}", _layer, (sizes,)) for sizes in LAYERS)
    yield f"training {layer(*largest)}", _training, (largest,)
    yield from ((layer(*sizes), _break_even, (sizes,)) for sizes in BREAK_EVEN)
    for rows, length, target in (
        (16_384, 8192, 0.8),
        (2**20, 128, None),
        (4096, 2**15, None),
        (128, 2**20, None),
    ):
        yield f"hadamard {rows}×{length:,}", _transform, (rows, length, target)
    for sizes in PROJECTIONS:
        for kind in (SRHTSketch, SparseSignSketch, RademacherSketch, GaussianSketch):
            name = "{} {}×{:,}→{}".format(kind.__name__, *sizes) + ("" if sizes[3] == HALF else ", float32")
            yield name, _projection, (kind, sizes)
