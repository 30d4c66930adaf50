"""The rules that every operator keeps (docs/architecture.md). The families test their own answers."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

import unmat

from .operators import CASES, B

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
HOT = {name: case for name, case in CASES.items() if case.is_hot}
hot_cases = pytest.mark.parametrize("case", HOT.values(), ids=HOT)

NOT_OPERATORS = {
    *("assignment.Assignment", "assignment.Status", "attention.Selection", "sparse.Stats"),
    *(
        "transport.Routing",
        "transport.Transport",
        "transport.ExactTransport",
        "assignment.Allocation",
        "transport.epsilon_schedule",
    ),
    *("nn.ConversionReport", "nn.LayerReport", "nn.load_model", "nn.save_model"),
    *("nn.quantize_model", "nn.dequantize_model", "nn.sketch_model"),
    "assignment.lapjv",  # takes and gives NumPy's arrays only
}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5)


def test_every_operator_has_a_case():
    families = ("assignment", "transport", "attention", "sketch", "lattice", "sparse", "nn")
    public = {f"{family}.{name}" for family in families for name in getattr(unmat, family).__all__}
    assert public - NOT_OPERATORS == {name for case in CASES.values() for name in case.names}


@every_case
def test_the_backends_agree_and_an_unknown_one_is_refused(case, device):
    inputs = case.inputs(device)
    found = case.call(device)(*inputs)
    assert_same(case.call(device, "kernel")(*inputs), found)
    assert_close(found, case.call(device, "reference")(*inputs))
    with pytest.raises(ValueError, match="backend must be"):
        case.call(device, "quick")(*inputs)


LAYOUTS = {
    "reversed": lambda x: x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1]),
    "stepped": lambda x: torch.stack((x * torch.nan, x), -1)[..., 1],
    "misaligned": lambda x: torch.cat((x.new_full((1,), torch.nan), x.flatten()))[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
    "negated": lambda x: (-x)._neg_view(),
    "parameter": torch.nn.Parameter,
}


@every_case
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_and_is_left_as_it_was(case, device, layout):
    call, inputs = case.call(device), [LAYOUTS[layout](x) for x in case.inputs(device)]
    plain = [x.detach().resolve_neg().clone(memory_format=torch.contiguous_format) for x in inputs]
    assert_close(call(*inputs), call(*[x.clone() for x in plain]))
    assert_same(inputs, plain)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if B in case.shapes[0]])
def test_empty_input_gives_results_of_the_usual_kind(name, device):
    case = CASES[name]
    empty, usual = (tree_leaves(case.call(device)(*case.inputs(device, batch))) for batch in (0, 3))
    for found, full in zip(empty, usual, strict=True):
        assert (found.dtype, found.device) == (full.dtype, full.device)
        assert found.shape in (full.shape, (0, *full.shape[1:]))
        assert found.isfinite().all()


@every_case
def test_global_switches_change_no_result(case, device, request):
    call, inputs = case.call(device), case.inputs(device)
    expected = call(*inputs)
    with torch.inference_mode():
        assert_close(call(*inputs), expected)
    with torch.device("meta"):
        assert_same(call(*inputs), expected)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)
    assert_same(call(*inputs), expected)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert_close(call(*inputs), expected)
    if not case.follows_autocast:
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        torch.set_float32_matmul_precision("medium")
        with torch.autocast(device.type, torch.bfloat16):
            assert_close(call(*inputs), expected)


class _DefaultDtypeUses(TorchFunctionMode):
    """Notes where the package makes float16 numbers from none, which only the default dtype can cause."""

    def __init__(self):
        super().__init__()
        self.functions = set()

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        given = [getattr(part, "dtype", part) for part in tree_leaves((arguments, options))]
        if isinstance(result, torch.Tensor) and result.dtype == torch.float16 and result.numel():
            self.functions |= set() if any(part is torch.float16 for part in given) else {function}
        return result


@every_case
@pytest.mark.parametrize("backend", ["kernel", "reference"])
def test_no_number_takes_the_default_dtype(case, device, backend, request):
    call, inputs = case.call(device, backend), case.inputs(device)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float16)
    with _DefaultDtypeUses() as uses:
        call(*inputs)
    assert not uses.functions


@every_case
def test_a_call_repeats_to_the_bit_and_leaves_the_global_generators_alone(case, device):
    def states():
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])]

    call, inputs, before = case.call(device), case.inputs(device), states()
    first = call(*inputs)
    assert_same(states(), before)
    torch.manual_seed(99)
    call(*case.inputs(device, seed=2))
    assert_same(call(*inputs), first)


@every_case
def test_threads_get_what_one_thread_gets(case, device):
    jobs = [(case.call(device), case.inputs(device, seed=seed)) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda job: job[0](*job[1]), jobs))
    assert_same(found, [call(*inputs) for call, inputs in jobs])


@every_case
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_gets_what_its_parent_got(case):
    call, inputs = case.call("cpu"), case.inputs("cpu")
    expected = call(*inputs)
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 120}
    (found,) = DataLoader([0], collate_fn=lambda _: call(*inputs), **options)
    assert_close(found, expected)


@every_case
@pytest.mark.parametrize("spoil", [torch.Tensor.cfloat, torch.Tensor.to_sparse], ids=["complex", "sparse"])
def test_a_tensor_of_the_wrong_kind_is_refused_and_harms_nothing(case, device, spoil):
    call, (first, *rest) = case.call(device), case.inputs(device)
    expected = call(first, *rest)
    with pytest.raises(TypeError, match=r"must|cannot"):
        call(spoil(first), *rest)
    assert_same(call(first, *rest), expected)


class _OwnOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "unmat":
            self.calls[operator] = arguments, options
        return operator(*arguments, **options or {})


@hot_cases
def test_its_operators_pass_opcheck(case, device):
    call = case.call(device)
    with _OwnOperators() as seen:
        call(*case.inputs(device))
    assert seen.calls or case.names == ("nn.SKLinear",)  # In float32 it is PyTorch's own products.
    for operator, arguments in seen.calls.items():
        torch.library.opcheck(operator, *arguments)


@hot_cases
def test_it_compiles_whole_with_inductor(case, device):
    torch.compiler.reset()
    call = case.call(device)
    compiled = torch.compile(call, fullgraph=True)
    for seed in (1, 2):
        inputs = case.inputs(device, seed=seed)
        assert_close(compiled(*inputs), call(*inputs))


@pytest.mark.cuda
@every_case
def test_it_runs_on_the_current_stream(case):
    call, inputs, later = case.call("cuda"), case.inputs("cuda"), case.inputs("cuda", seed=2)
    expected = call(*later)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)  # Work on any other stream would read the old inputs.
        found = call(*[x.copy_(new) for x, new in zip(inputs, later, strict=True)])
    torch.cuda.synchronize()
    assert_same(found, expected)


@pytest.mark.cuda
@hot_cases
def test_it_never_waits_and_replays_from_a_graph(case, request):
    call, inputs, later = case.call("cuda"), case.inputs("cuda"), case.inputs("cuda", seed=2)
    expected = call(*later)
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    call(*inputs)
    torch.cuda.set_sync_debug_mode("default")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = call(*inputs)
    torch._foreach_copy_(inputs, later)
    graph.replay()
    assert_same(found, expected)
