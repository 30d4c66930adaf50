"""The lattice family against cuBLAS, PyTorch's int4, GemLite and dense products."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import linear

from unmat._runtime.sizes import cdiv
from unmat.lattice import HierarchicalQuantizer, LatticeMatrix, matmul, quantize

from .harness import Call, Row, best_bandwidth, graph_time, graph_times, optional, wall_time, wall_times
from .lattice_tables import STEPS, TableProduct

PACKAGES = ("numba", "gemlite")
TARGETS = {  # by N, K and the batch: the speed-ups over cuBLAS at 4 and 2 bits
    (4096, 4096, 1): (2, 2.5),
    (8192, 8192, 1): (2.7, 4),
    (28_672, 8192, 1): (3, 5),
    (8192, 8192, 16): (2, 2.5),
    (8192, 8192, 1024): (0.7, 0.7),
}
OTHER_BATCHES = (2, 4, 8, 32, 64, 128, 256)
ROTATED_BYTES, GROUP = 300e6, 128

Wanted = Callable[[str], bool]
Layer = Callable[[Tensor], Tensor]


def verify(found: Tensor, expected: Tensor, tolerance: float) -> None:
    error = (found.double() - expected).norm() / expected.norm()
    assert error < tolerance, f"the product is off by {error:.2g}"


def copies_of(make: Callable[[], Layer], size: float) -> list[Layer]:
    return [make() for _ in range(max(3, int(ROTATED_BYTES / size)))]


def graph_calls(layers: list[Layer], x: Tensor) -> list[Call]:
    """A graph has 32 calls or more, so that the cost of starting it does not count."""
    return [functools.partial(layer, x) for layer in layers * cdiv(32, len(layers))]


def _time(layers: list[Layer], x: Tensor) -> float:
    return graph_time(graph_calls(layers, x))


@functools.lru_cache(1)
def random_weight(rows: int, features: int, device: torch.device) -> Tensor:
    return torch.randn(rows, features, device=device, dtype=torch.bfloat16) / 50


@functools.lru_cache(2)
def coded_layers(weight: Tensor, bits: int) -> tuple[LatticeMatrix, list[Layer]]:
    w = quantize(weight, bits=bits)
    everything = torch.arange(len(w), device=w.device)
    return w, copies_of(lambda: functools.partial(matmul, w=w[everything]), w.nbytes)


@functools.lru_cache(1)
def _dense(weight: Tensor, product: Callable[..., Tensor] = linear) -> list[Layer]:
    return copies_of(lambda: functools.partial(product, weight=weight.clone()), weight.nbytes)


def _without_onednn(x: Tensor, weight: Tensor) -> Tensor:
    """PyTorch's own kernel can be the quicker for one vector."""
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None):
        return linear(x, weight)


def _rounded(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Round to nearest in groups: the integers, and each group's step and least value."""
    groups = weight.float().view(len(weight), -1, GROUP)
    low, high = groups.aminmax(dim=2, keepdim=True)
    step = (high - low) / (2**bits - 1)
    return ((groups - low) / step).round().to(torch.uint8).view(weight.shape), step[..., 0], low[..., 0]


@functools.lru_cache(1)
def _int4(weight: Tensor) -> list[Layer]:
    integers, step, low = _rounded(weight, 4)
    terms = torch.stack((step, low + 8 * step), 2).transpose(0, 1).contiguous().bfloat16()
    if weight.is_cuda:
        packed = torch._convert_weight_to_int4pack(
            (integers[:, ::2] << 4 | integers[:, 1::2]).contiguous(), 8
        )
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(integers.int(), 1)
    product = torch._weight_int4pack_mm if weight.is_cuda else torch._weight_int4pack_mm_for_cpu

    def make() -> Layer:
        own, own_terms = packed.clone(), terms.clone()
        return lambda x: product(x, own, GROUP, own_terms)

    return copies_of(make, weight.numel() / 2)


def _gemlite(weight: Tensor, bits: int, x: Tensor) -> float | str:
    if (gemlite := optional("gemlite")) is None:
        return "missing"
    (integers, step, low), half = _rounded(weight, bits), gemlite.DType.FP16

    def make() -> Layer:
        layer = gemlite.GemLiteLinear(bits, GROUP, *weight.shape[::-1], input_dtype=half, output_dtype=half)
        layer.pack(integers, step.half().view(-1, 1), (-low / step).half().view(-1, 1), None)
        return layer

    layers = copies_of(make, weight.numel() * bits / 8)
    verify(layers[0](x.half()), x.double() @ weight.double().T, 2 / 2**bits + 0.1)
    return _time(layers, x.half())


def _checked_product(
    rows: int, features: int, batch: int, bits: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    weight, x = random_weight(rows, features, device), torch.randn(batch, features, device=device).bfloat16()
    w, layers = coded_layers(weight, bits)
    verify(layers[0](x), x.double() @ w.dequantize(torch.float64, backend="reference").T, 5e-3)
    verify(_int4(weight)[0](x), x.double() @ weight.double().T, 0.12)
    return weight, x


def _products(device: torch.device, wanted: Wanted) -> Iterator[Row]:
    others = [(8192, 8192, batch) for batch in OTHER_BATCHES]
    for group, sizes in (("Products against bf16 cuBLAS", TARGETS), ("Other batches", others)):
        for (rows, features, batch), bits in itertools.product(sizes, (4, 2)):
            if wanted(name := f"{rows}×{features}, batch {batch}, {bits} bits"):
                weight, x = _checked_product(rows, features, batch, bits, device)
                (w, layers), targets = coded_layers(weight, bits), TARGETS.get((rows, features, batch))
                times = graph_times({"": graph_calls(layers, x), "cuBLAS": graph_calls(_dense(weight), x)})
                floor = w.nbytes / best_bandwidth() if batch <= 32 else None
                yield Row(name, group, times.pop(""), dict(times), targets and targets[bits == 2], floor)
    for batch, bits in itertools.product((1, 16), (4, 2)):
        if wanted(name := f"8192×8192, batch {batch}, {bits} bits, quantised peers"):
            weight, x = _checked_product(8192, 8192, batch, bits, device)
            peers = {"PyTorch int4": _time(_int4(weight), x), "GemLite": _gemlite(weight, bits, x)}
            yield Row(
                name,
                "Products against other quantised kernels",
                _time(coded_layers(weight, bits)[1], x),
                peers,
                1,
            )


def _eager_products(device: torch.device, wanted: Wanted) -> Iterator[Row]:
    sizes = (
        [(size, size, 1) for size in (4096, 8192)]
        if device.type == "cuda"
        else [(4096, 4096, n) for n in (1, 16, 256)]
    )
    for (rows, features, batch), bits in itertools.product(sizes, (4, 2)):
        if wanted(name := f"{rows}×{features}, batch {batch}, {bits} bits, eager"):
            weight, x = _checked_product(rows, features, batch, bits, device)
            entries = {
                "": (coded_layers(weight, bits)[1], x),
                "dense bf16": (_dense(weight), x),
                "PyTorch int4": (_int4(weight), x),
            }
            if device.type == "cpu":
                entries["bf16 without oneDNN"] = (_dense(weight, _without_onednn), x)
                entries["dense fp32"] = (
                    copies_of(
                        lambda w=weight: functools.partial(linear, weight=w.float()), 2 * weight.nbytes
                    ),
                    x.float(),
                )
            times = wall_times(
                {
                    peer: ([functools.partial(f, own) for f in layers], device)
                    for peer, (layers, own) in entries.items()
                }
            )
            yield Row(name, "Products, eager", times.pop(""), times)


def _steps(device: torch.device, wanted: Wanted) -> Iterator[Row]:
    group = "What each step buys"
    for bits, steps in ((4, range(len(STEPS))), (2, [len(STEPS) - 1])):
        if wanted(f"steps at {bits} bits"):
            weight, x = _checked_product(8192, 8192, 1, bits, device)
            (w, ours), before = coded_layers(weight, bits), None
            for step in (*steps, None):
                make = functools.partial(TableProduct, w, step)
                layers = ours if step is None else copies_of(make, make().codes.nbytes)
                verify(layers[0](x), x.double() @ w.dequantize(torch.float64).T, 5e-3)
                name = "`matmul`: the codebook feeds Tensor Cores" if step is None else STEPS[step]
                name = name if bits == 4 else f"at 2 bits, {'`matmul`' if step is None else 'all the steps'}"
                time = _time(layers, x)
                yield Row(
                    name,
                    group,
                    time,
                    floor=w.nbytes / best_bandwidth(),
                    note=f"{before / time:.2f}×" if before else "",
                )
                before = time


def _encoding(device: torch.device, wanted: Wanted) -> Iterator[Row]:
    size = 8192 if device.type == "cuda" else 1024
    for bits, calibrated in ((4, False), (2, False), (4, True)):
        if wanted(name := f"encode {size}×{size}, {bits} bits{', calibrated' * calibrated}"):
            weight = random_weight(size, size, device)
            inputs = torch.randn(size, size, device=device) if calibrated else None
            call = functools.partial(quantize, weight, bits=bits, calibration=inputs)
            error = (call().dequantize() - weight).norm() / weight.float().norm()
            note = "" if calibrated else f"{-20 * error.log10():.2f} dB"
            yield Row(name, "Encoding", wall_time([call], device), note=note)


def _compared(name: str, group: str, calls: dict[str, Call], device: torch.device, eager: bool) -> Row:
    """The call with no name is ours."""
    if eager or device.type == "cpu":
        times = wall_times({peer: ([call], device) for peer, call in calls.items()})
    else:
        times = {peer: graph_time([call] * 32, 7) for peer, call in calls.items()}
    return Row(name, group, times.pop(""), times)


def _nested_calls(method: str, rows: int, features: int, device: torch.device) -> tuple[Call, Call, Call]:
    """Return ours, decoding and multiplying, and multiplying what was decoded before."""
    quantizer = HierarchicalQuantizer("E8", q=3, levels=2, scale=0.8)
    codes, y = (
        quantizer.encode(torch.randn(rows, features, device=device)),
        torch.randn(features, device=device),
    )
    query = y if method == "dot" else quantizer.encode(y)
    y, vectors = (
        y if method == "dot" else quantizer.decode(query),
        quantizer.decode(codes, backend="reference"),
    )
    ours = functools.partial(getattr(quantizer, method), query, codes)
    verify(ours(), vectors.double() @ y.double(), 1e-5)

    def decoding() -> Tensor:
        return torch.matmul(quantizer.decode(codes), y if method == "dot" else quantizer.decode(query))

    return ours, decoding, functools.partial(torch.matmul, vectors, y)


def _nested(device: torch.device, wanted: Wanted) -> Iterator[Row]:
    sizes = [(1000, 8, False), (10**7, 8, False), (78_125, 1024, False), (1000, 8, True)]
    sizes = sizes if device.type == "cuda" else [(1000, 8, False), (10**6, 8, False), (8000, 1024, False)]
    beside_dense = []
    for (rows, features, eager), method in itertools.product(sizes, ("dot", "coded_dot")):
        if wanted(name := f"{method}, {rows:,}×{features}{', eager' * eager}"):
            calls = dict(
                zip(
                    ("", "decode + matmul", "dense fp32"),
                    _nested_calls(method, rows, features, device),
                    strict=True,
                )
            )
            row = _compared(name, "HierarchicalQuantizer", calls, device, eager)
            beside_dense.append(
                Row(
                    f"{name}, dense",
                    "Against dense fp32 data",
                    row.ours,
                    {"dense fp32": row.peers.pop("dense fp32")},
                )
            )
            row.target = 2 if device.type == "cuda" and not eager else None
            yield row
    yield from beside_dense


def run(device: torch.device, wanted: Wanted) -> Iterator[Row]:
    torch.manual_seed(0)
    parts = (_products, _steps) if device.type == "cuda" else ()
    for part in (*parts, _eager_products, _encoding, _nested):
        yield from part(device, wanted)
