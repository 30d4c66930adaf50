"""A half-precision ``SKLinear`` on its own kernels, against its formula in float64."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

from tests.cards import require_hopper
from tests.places import places
from unmat._runtime import launch
from unmat.nn import SKLinear
from unmat.nn._cuda import gemm_sm90, low_rank_sm90

from .test_layer import assert_follows_formula, by_formula

HALF = torch.float16


place = places(lambda *_: require_hopper(), "shim", "cuda")


@pytest.fixture
def launches(place, monkeypatch):
    """The names of the kernels that the test has launched."""
    names, start = [], launch.Launch.queue

    def recorded(bound, fields):
        names.append(bound.kernel.name)
        start(bound, fields)

    monkeypatch.setattr(launch.Launch, "queue", recorded)
    return names


def assert_near(found, exact):
    """Allow a few roundings to half precision of values as large as the largest."""
    for part, expected in zip(found, exact, strict=True):
        room = 4 * torch.finfo(HALF).eps * expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(part.double(), expected.double(), rtol=0, atol=room)


@torch.no_grad()
def check_sizes(place, rows, sizes, dtype, bias):
    layer = SKLinear(*sizes, bias=bias, dtype=dtype, device=place)
    x, room = torch.randn(rows, sizes[0], dtype=dtype, device=place), 8 * torch.finfo(dtype).eps
    torch.testing.assert_close(layer(x).double(), by_formula(layer, x), rtol=room, atol=room)


@pytest.mark.parametrize(
    "shape",
    [
        low_rank_sm90.Shape(8, 4, 4),
        low_rank_sm90.Shape(4, 4, 4),
        low_rank_sm90.Shape(2, 2, 10),
        low_rank_sm90.Shape(1, 2, 10),
        low_rank_sm90.Shape(1, 2, 4),
    ],
    ids=lambda shape: f"{shape.cluster}-blocks-{shape.stages}-stages",
)
@pytest.mark.parametrize(
    ("rows", "sizes", "dtype", "bias"),
    [
        (65, (72, 136, 33), HALF, True),
        (1, (8, 8, 1), HALF, False),
        (3, (2696, 2824, 64), torch.bfloat16, True),
    ],
)
def test_every_launch_shape_follows_the_formula(
    place, launches, monkeypatch, shape, rows, sizes, dtype, bias
):
    monkeypatch.setattr(low_rank_sm90, "_shape_for", lambda *_: shape)
    monkeypatch.setattr(low_rank_sm90, "_SAVED_NANOSECONDS", 10**9)
    check_sizes(place, rows, sizes, dtype, bias)
    assert launches == ["low_rank_gemm_sm90"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ((1, 1, 4, 12), (1, 1, 1, 12)),
        ((1, 1, 2, 12), (1, 1, 1, 7)),
        ((1, 1, 2, 6), (2, 1, 1, 9)),
        ((1, 1, 2, 6), (1, 2, 1, 9)),
        ((1, 1, 1, 7), (2, 2, 1, 7)),  # Racecheck can follow only a first product without clusters.
    ],
    ids=["4-blocks", "2-blocks", "2-blocks-tall", "2-blocks-wide", "1-blocks"],
)
@pytest.mark.parametrize(
    ("rows", "sizes", "dtype", "bias"),
    [
        (131, (72, 136, 65), HALF, True),
        (1, (8, 8, 1), HALF, False),
        (3, (3400, 72, 72), torch.bfloat16, True),
        (17, (40, 72, 840), HALF, True),
    ],
)
def test_every_launch_shape_of_two_kernels_follows_the_formula(
    place, launches, monkeypatch, first, second, rows, sizes, dtype, bias
):
    monkeypatch.setattr(low_rank_sm90, "bind", lambda *_: None)
    monkeypatch.setattr(gemm_sm90, "_first_shape", lambda *_: gemm_sm90.Shape(*first))
    monkeypatch.setattr(gemm_sm90, "_second_shape", lambda *_: gemm_sm90.Shape(*second))
    check_sizes(place, rows, sizes, dtype, bias)
    assert launches == ["gemm_sm90"] * 2


@torch.no_grad()
@pytest.mark.parametrize("width", [9, 64])
def test_equal_rows_give_equal_bits_where_tiles_overlap(place, monkeypatch, width):
    if width == 64:
        monkeypatch.setattr(low_rank_sm90, "bind", lambda *_: None)
    layer = SKLinear(328, 72, width, dtype=HALF, device=place)
    y = layer(torch.randn(328, dtype=HALF, device=place).expand(83, 328))
    assert torch.equal(y, y[:1].expand_as(y))


@pytest.mark.parametrize(("width", "kernels"), [(9, 1), (73, 2)])
def test_any_layout_of_input_and_parameters_works(place, launches, width, kernels):
    layer, store = (
        SKLinear(24, 16, width, dtype=HALF, device=place),
        torch.randn(50, 50, dtype=HALF, device=place),
    )
    before = store.clone()
    for x in (store[:24, :5].T, store[1:9, 1:25], store[0, :24].expand(2, 3, 24), store.view(-1)[1:25]):
        assert_follows_formula(layer, x)
    layer.bias, layer.u2 = nn.Parameter(store[3, 1:17]), nn.Parameter(store[:24, : width // 2].T / 5)
    assert_follows_formula(layer, store[:7, :24])
    assert len(launches) == 5 * kernels
    assert torch.equal(store, before)


@torch.no_grad()
@pytest.mark.parametrize("width", [9, 73])
def test_a_nan_stays_in_its_own_row(place, width):
    layer, x = SKLinear(24, 16, width, dtype=HALF, device=place), torch.randn(5, 24, dtype=HALF, device=place)
    clean = layer(x)
    x[2, 0] = torch.nan
    assert torch.equal(layer(x)[[0, 1, 3, 4]], clean[[0, 1, 3, 4]])
    assert layer(x)[2].isnan().all()


@pytest.mark.parametrize("wanted", ["x", "u2", "s2", "bias"])
@pytest.mark.parametrize("compiles", [False, True])
def test_a_gradient_for_any_one_tensor_is_kept(place, wanted, compiles):
    layer = SKLinear(40, 24, 11, dtype=HALF, device=place).requires_grad_(False)
    x = torch.randn(2, 35, 40, dtype=HALF, device=place)
    layer(x)
    leaf = (x if wanted == "x" else getattr(layer, wanted)).requires_grad_()
    torch.compiler.reset()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiles else layer
    assert_near(*(torch.autograd.grad(y.sum(), leaf) for y in (run(x), by_formula(layer, x))))


@torch.no_grad()
@pytest.mark.parametrize("stored", [HALF, torch.float32])
def test_autocast_runs_it_on_float32(place, launches, stored):
    layer, x = SKLinear(40, 24, 11, dtype=stored, device=place), torch.randn(9, 40, device=place)
    torch.compiler.reset()
    with torch.autocast(place, HALF):
        found = layer(x), torch.compile(layer, fullgraph=True, backend="aot_eager")(x)
    assert_near(found, [by_formula(layer, x)] * 2)
    assert [y.dtype for y in found] == [HALF, HALF]
    assert len(launches) == (2 if stored == HALF else 1)


@torch.no_grad()
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole_with_the_kernel(place, launches, dynamic):
    layer = SKLinear(40, 24, 11, dtype=HALF, device=place)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for rows in (3, 70):
        x = torch.randn(rows, 40, dtype=HALF, device=place)
        assert_near([compiled(x)], [by_formula(layer, x)])
    assert len(launches) == 2


@pytest.mark.parametrize("width", [11, 70])
def test_the_operator_passes_opcheck(place, width):
    *factors, bias = (
        part.detach().clone() for part in SKLinear(40, 24, width, dtype=HALF, device=place).parameters()
    )
    x = torch.randn(3, 2, 40, dtype=HALF, device=place).transpose(0, 1)
    torch.library.opcheck(torch.ops.unmat._sketched_linear, (x, factors, bias, None))


@torch.no_grad()
def test_transforms_exports_and_counters_see_plain_products(place, launches):
    layer, x = SKLinear(40, 24, 8, dtype=HALF, device=place), torch.randn(3, 40, dtype=HALF, device=place)
    exact, matrix = by_formula(layer, x), layer.weight.detach().double()
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x))).tangent
    with FlopCounterMode(display=False) as counter:
        layer(x)
    torch.compiler.reset()
    gradient = torch.compile(func.grad(lambda row: layer(row).sum()), fullgraph=True, backend="aot_eager")
    found = func.vmap(layer)(x), torch.export.export(layer, (x,)).module()(x), tangent, gradient(x[0])
    assert_near(found, (exact, exact, x.double() @ matrix.T, matrix.sum(0)))
    assert counter.get_total_flops() == 2 * 3 * 8 * (40 + 24)
    assert not launches


@torch.no_grad()
def test_what_the_kernel_cannot_take_goes_to_plain_products(place, launches):
    options = {"dtype": HALF, "device": place}
    for layer in (
        SKLinear(41, 24, 8, **options),
        SKLinear(40, 24, 4480, **options),
        SKLinear(40, 24, 8, device=place),
        SKLinear.from_linear(nn.Linear(40, 24, **options), 8, backend="reference"),
    ):
        assert_follows_formula(layer, layer.s1.new_empty(3, layer.in_features).normal_())
    layer = SKLinear(40, 24, 8, **options)
    assert layer(torch.empty(0, 40, **options)).shape == (0, 24)
    misfit = copy.deepcopy(layer)
    misfit.u1 = nn.Parameter(layer.u1[:, :16])
    for call in (
        lambda: layer(torch.ones(3, 40, device=place)),
        lambda: misfit(torch.ones(3, 40, **options)),
    ):
        with pytest.raises(RuntimeError):
            call()
    assert not launches


@pytest.mark.cuda
@pytest.mark.parametrize("rows", [100, 1025, 4096, 8001, 2**19 + 3])
def test_large_products_repeat_and_can_be_captured(rows):
    layer = SKLinear(4096, 4104, 64, dtype=HALF, device="cuda").requires_grad_(False)
    x = torch.randn(rows, 4096, dtype=HALF, device="cuda")
    first = layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = layer(x)
    for _ in range(20):
        graph.replay()
        assert torch.equal(captured, first)
    assert_near([first[-5000:]], [by_formula(layer, x[-5000:])])


@pytest.mark.cuda
@torch.no_grad()
@pytest.mark.parametrize(
    ("rows", "features", "width"),
    [
        (1, 4096, 1024),
        (100, 1024, 256),
        (256, 2048, 512),
        (500, 4096, 256),
        (128, 4096, 2048),
        (256, 4096, 1024),
    ],
)
def test_kernels_that_start_early_see_what_came_before(rows, features, width):
    layer = SKLinear(features, features, width, dtype=HALF, device="cuda")
    x = torch.randn(rows, features, dtype=HALF, device="cuda")

    def chain(settle):
        y = x
        for part in (layer.s1, layer.s2, layer.bias) * 2:  # which ends with them as they were
            part.neg_()
            for _ in range(2):
                settle()
                y = layer(y)
        return y

    assert_near([layer(x)], [by_formula(layer, x)])
    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = chain(lambda: None)
    for _ in range(50):
        graph.replay()
        assert torch.equal(captured, expected)
