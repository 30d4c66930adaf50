"""Matrices that share an input, and stacks of experts, against the format's dense matrix."""

import pytest
import torch

from unmat.lattice import matmul
from unmat.lattice._internal import coded_linears, combine_experts, fixed_experts, multiply_experts, swiglu

from .oracle import assert_near, dense, random_matrix


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("vectors", [1, 6, 110])
@pytest.mark.parametrize("rows", [(130, 33, 64), (70, 201)], ids=["three", "two"])
def test_matrices_that_share_an_input(batched, rows, vectors, dtype):
    ws, x = (
        [random_matrix(n, 200, 4, batched) for n in rows],
        torch.randn(vectors, 200, device=batched).to(dtype),
    )
    biases = [None, *(torch.randn(n, device=batched).to(dtype) for n in rows[1:])]
    matrices = [(w._codes, w._scales, bias) for w, bias in zip(ws, biases, strict=True)]
    found = coded_linears(x, matrices, ws[0]._rotation.seed, None)
    assert torch.equal(found[0], matmul(x, ws[0]))
    for y, w, bias in zip(found[1:], ws[1:], biases[1:], strict=True):
        assert_near(y, x.double() @ dense(w).T + bias)


def _stack(experts, rows, features, bits, device):
    w = random_matrix(experts * rows, features, bits, device)

    def multiply(x, chosen):
        repeats = chosen.shape[1] // x.shape[1]
        options = features, w._rotation.seed, experts, repeats, False, None
        y = multiply_experts(x.flatten(0, 1), chosen, w._codes, w._scales, *options)
        return y.view(*chosen.shape, rows)

    return multiply, dense(w).view(experts, rows, -1)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, 4), (torch.float32, 4), (torch.float16, 3)])
@pytest.mark.parametrize(
    ("experts", "tokens", "top_k"), [(9, 1, 3), (37, 5, 2), (6, 4, 3), (3, 45, 2), (1, 3, 1)]
)
@pytest.mark.parametrize("is_shared", [True, False])
def test_each_vector_meets_its_expert(batched, is_shared, experts, tokens, top_k, dtype, bits):
    multiply, weights = _stack(experts, 70, 250, bits, batched)
    chosen = torch.randint(experts, (top_k, tokens), device=batched).T
    x = torch.randn(tokens, 1 if is_shared else top_k, 250, device=batched, dtype=dtype)
    upstream = torch.randn(tokens, top_k, 70, device=batched).to(dtype)
    y, wide = multiply(x.requires_grad_(), chosen), x.detach().double().requires_grad_()
    expected = torch.einsum("tkf,tkrf->tkr", wide.expand(-1, top_k, -1), weights[chosen])
    assert_near(y, expected)
    assert_near(
        torch.autograd.grad(y, x, upstream)[0], torch.autograd.grad(expected, wide, upstream.double())[0]
    )


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_fixed_product_follows_its_vectors_and_their_experts(kernels, tokens):
    w = random_matrix(9 * 70, 250, 4, kernels)
    calls = [
        (torch.randn(tokens, 250, device=kernels).bfloat16(), torch.randint(9, (tokens, 3), device=kernels))
        for _ in range(2)
    ]
    product = fixed_experts(*calls[0], w._codes, w._scales, w._rotation.seed, 9, 3, None)
    for x, chosen in calls:
        expected = torch.einsum("tf,tkrf->tkr", x.double(), dense(w).view(9, 70, 250)[chosen])
        assert_near(product(x, chosen)[0], expected.flatten(0, 1))


@pytest.mark.parametrize(("tokens", "top_k", "width"), [(1, 8, 2048), (5, 3, 1027), (0, 2, 8), (2, 0, 8)])
@pytest.mark.parametrize("weight", [torch.bfloat16, torch.float32, torch.float64])
def test_experts_outputs_are_added_under_their_weights(place, tokens, top_k, width, weight):
    outputs = torch.randn(tokens * top_k, width, device=place).bfloat16()
    weights = torch.rand(top_k, tokens, device=place).to(weight).T
    expected = torch.einsum("tk,tkw->tw", weights.double(), outputs.double().view(tokens, top_k, width))
    torch.testing.assert_close(
        combine_experts(outputs, weights, None).double(), expected, atol=0.02, rtol=0.01
    )


@pytest.mark.parametrize(("rows", "width"), [(8, 768), (3, 1027), (0, 8)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_the_gate_is_swiglu(place, rows, width, dtype):
    both = torch.randn(2 * width, rows, device=place).to(dtype).T
    both[:, :2] = torch.tensor([-200, 200])
    gate, up = both.double().chunk(2, 1)
    expected = gate * gate.sigmoid() * up
    torch.testing.assert_close(
        swiglu(both, None).double(), expected, atol=1e-6, rtol=4 * torch.finfo(dtype).eps
    )


def test_one_expert_may_take_every_token_and_there_may_be_none(batched):
    multiply, weights = _stack(5, 33, 64, 2, batched)
    x, chosen = torch.randn(70, 1, 64, device=batched).half(), torch.full((70, 1), 4, device=batched)
    assert_near(multiply(x, chosen), x.double() @ weights[4].T)
    assert multiply(x[:0], chosen[:0]).shape == (0, 1, 33)


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [1, 16, 700])
def test_experts_replay_from_a_graph_with_other_choices(tokens):
    multiply, weights = _stack(40, 192, 512, 4, "cuda")
    x = torch.randn(tokens, 4, 512, device="cuda").bfloat16()
    multiply(x, chosen := torch.zeros(tokens, 4, dtype=torch.int64, device="cuda"))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = multiply(x, chosen)
    chosen.random_(40)
    graph.replay()
    assert_near(y, torch.einsum("tkf,tkrf->tkr", x.double(), weights[chosen]))
