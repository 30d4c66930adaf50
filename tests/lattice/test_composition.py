"""The lattice family under autograd, transforms, the compiler, graphs and streams, and at large sizes."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import func

from unmat._runtime.ops import INTERCEPTOR
from unmat.lattice import HierarchicalQuantizer, inner_products, matmul, nearest_point, quantize, search

from .oracle import assert_near, decibels, dense, random_matrix


def test_first_and_second_derivatives_hold_in_both_modes(fast):
    w, x = (
        random_matrix(5, 12, 4, fast),
        torch.randn(2, 12, dtype=torch.float64, device=fast, requires_grad=True),
    )
    assert torch.autograd.gradcheck(lambda x: matmul(x, w), x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: matmul(x, w), x, check_fwd_over_rev=True, fast_mode=True)


def test_function_transforms_see_the_matrix(fast):
    w, x = random_matrix(5, 12, 4, fast), torch.randn(12, 3, dtype=torch.float64, device=fast)
    matrix = dense(w)
    torch.testing.assert_close(func.vmap(lambda x: matmul(x, w), 1, 1)(x), matrix @ x)
    for jacobian in (func.jacrev, func.jacfwd):
        torch.testing.assert_close(jacobian(matmul)(x[:, 0], w), matrix)
    gradients = func.vmap(func.grad(lambda x: matmul(x, w).square().sum() / 2), 1, 1)
    torch.testing.assert_close(gradients(x), matrix.T @ matrix @ x)


def test_changing_the_input_or_result_in_place_keeps_the_gradient(fast):
    w, leaf = random_matrix(5, 12, 4, fast), torch.ones(2, 3, 12, device=fast, requires_grad=True)
    x = leaf.clone()
    result = matmul(x, w).mul_(2)
    x.zero_()
    result.sum().backward()
    assert_near(leaf.grad, 2 * dense(w).sum(0).expand(2, 3, 12))


def hot_calls(device):
    """Return a function of vectors [T, 128] that makes each call."""
    w, quantizer = random_matrix(70, 128, 4, device), HierarchicalQuantizer(q=3, levels=2, scale=0.8)

    def calls(x):
        codes = quantizer.encode(x, check=False)
        return (
            *(matmul(x, w), matmul(x.half(), w), matmul(x.bfloat16().repeat(40, 1), w)),
            *(w.dequantize(), inner_products(w, w), *search(x, w, 3), *search(x, w, 3, metric="cosine")),
            *(nearest_point(x.view(-1, 8)), codes, quantizer.decode(codes)),
            *(quantizer.dot(x[0], codes), quantizer.coded_dot(codes[0], codes)),
        )

    return calls


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole(fast, dynamic):
    torch.compiler.reset()
    calls = hot_calls(fast)
    compiled = torch.compile(calls, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for count in (3, 5):
        x = torch.randn(count, 128, device=fast)
        torch.testing.assert_close(compiled(x), calls(x))


def test_a_compiled_product_has_its_gradient(fast):
    torch.compiler.reset()
    w, x = random_matrix(9, 100, 2, fast), torch.randn(3, 100, device=fast, requires_grad=True)
    torch.compile(matmul, fullgraph=True, backend="aot_eager")(x, w).sum().backward()
    assert_near(x.grad, dense(w).sum(0).expand(3, -1))


def test_the_operators_pass_opcheck(fast):
    calls, seen = hot_calls(fast), []
    token = INTERCEPTOR.set(lambda name, run, arguments: seen.append((name, arguments)) or run(*arguments))
    try:
        calls(torch.randn(3, 128, device=fast))
    finally:
        INTERCEPTOR.reset(token)
    w = random_matrix(9, 100, 2, fast)
    for transposed, x in enumerate((torch.randn(100, 3, device=fast).T, torch.randn(2, 3, 9, device=fast))):
        arguments = x.requires_grad_(), w._codes, w._scales, *w._rotation, bool(transposed), None
        torch.library.opcheck(torch.ops.unmat._lattice_multiply, arguments)
    assert len(dict(seen)) >= 7
    for name, arguments in dict(seen).items():
        torch.library.opcheck(getattr(torch.ops.unmat, name), arguments)


def test_threads_share_a_matrix(fast):
    calls, inputs = hot_calls(fast), torch.randn(8, 3, 128, device=fast)
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(calls, inputs))
    torch.testing.assert_close(found, [calls(x) for x in inputs], rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("count", [1, 5])
def test_hot_calls_replay_from_a_graph_and_follow_the_stream(count):
    calls, x, stream = hot_calls("cuda"), torch.randn(count, 128, device="cuda"), torch.cuda.Stream()
    calls(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = calls(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**7)
        on_stream = calls(x.normal_())
    torch.cuda.synchronize()
    graph.replay()
    torch.testing.assert_close([replayed, on_stream], [calls(x)] * 2, rtol=0, atol=0)


@pytest.mark.cuda
@pytest.mark.parametrize("vectors", [1, 8, 70, 600])
def test_products_that_start_early_wait_for_their_input(vectors):
    w, x = random_matrix(4096, 4096, 2, "cuda"), torch.randn(vectors, 4096, device="cuda").bfloat16()

    def chain(between):
        y = x
        for _ in range(12):
            y = matmul(y, w)
            between()
        return y

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = chain(lambda: None)
    for _ in range(5):
        graph.replay()
        assert torch.equal(found, expected)
    assert expected.isfinite().all()


@pytest.mark.cuda
@pytest.mark.parametrize("vectors", [1, 16, 64, 300, 1024])
@pytest.mark.parametrize(
    ("rows", "features", "bits"), [(8192, 8192, 4), (4099, 13_696, 3), (28_672, 4096, 2)]
)
def test_real_sizes(rows, features, bits, vectors):
    w, x = random_matrix(rows, features, bits, "cuda"), torch.randn(vectors, features, device="cuda").half()
    assert_near(matmul(x, w), x.double() @ w.dequantize(torch.float64, backend="reference").T)


@pytest.mark.cuda
@pytest.mark.parametrize("vectors", [1, 5, 600])
@pytest.mark.usefixtures("gpu_memory_lock")
def test_codes_and_results_past_2_to_the_31(vectors):
    w, x = random_matrix(2**22 + 5, 1024, 4, "cuda"), torch.randn(vectors, 1024, device="cuda").half()
    assert_near(matmul(x, w)[:, -99:], x.double() @ dense(w[-99:]).T)


@pytest.mark.cuda
@pytest.mark.usefixtures("gpu_memory_lock")
def test_inputs_past_2_to_the_31():
    w, x = (
        random_matrix(64, 1024, 4, "cuda"),
        torch.randn(2**21 + 5, 1024, device="cuda", dtype=torch.float16),
    )
    assert_near(matmul(x, w)[-99:], x[-99:].double() @ dense(w).T)
    assert decibels(x[-99:], quantize(x, bits=2)[-99:].dequantize()) > 9.8
