"""Sizes at which the launch shapes, the indices and the memory matter."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from unmat.transport import _ops, _tiles, dual_ascent, dual_ascent_implicit, sinkhorn, sinkhorn_implicit

from .oracle import marginal_error, weights


def unit_vectors(*shape, dtype=torch.float32):
    return torch.nn.functional.normalize(torch.randn(shape, device="cuda"), dim=-1).to(dtype)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "unmat":  # Its body has to be watched too.
            with self:
                return getattr(_ops, function._opname.removeprefix("_transport_") + "_op").__wrapped__(
                    *arguments
                )
        result = function(*arguments, **(options or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("method", [sinkhorn_implicit, dual_ascent_implicit])
def test_the_cpu_holds_no_more_of_the_matrix_than_its_cap(method, monkeypatch):
    monkeypatch.setattr(_tiles, "MAX_KEPT_COSTS", 2100**2 // 10)
    q, k = torch.rand(2100, 3, requires_grad=True), torch.rand(2100, 3)
    with LargestTensor() as largest:
        result = method(q, k, epsilon=1e4, tolerance=None, max_iterations=1)
        result.cost.backward()
        result.sample(seed=0)
    assert 2100 * 16 <= largest.elements <= 2100**2 // 10
    kept, _ = _tiles.Tiles(result._problem, result._settings).split_windows()
    assert 0 < kept[-1][1].stop <= 210


@pytest.mark.cuda
@pytest.mark.parametrize("method", [sinkhorn, dual_ascent])
@pytest.mark.parametrize(
    "shape",
    [
        *((5000, 4, 4), (3000, 16, 16), (256, 128, 128), (300, 200, 300), (7, 1000, 999), (1, 4096, 4096)),
        *((2, 3001, 9001), (1, 1000, 16384), (1, 300, 40000), (1, 200000, 30), (1, 3, 300000), (70000, 2, 3)),
    ],
    ids=str,
)
def test_stored_costs_of_every_size_take_the_references_steps(method, shape):
    cost, a = torch.rand(shape, device="cuda"), weights(*shape[:2], device="cuda")
    options = {
        "epsilon": 0.1 if method is sinkhorn else max(shape[1:]),
        "tolerance": None,
        "max_iterations": 4,
    }
    for matrix, row_weights in ((cost, a), (cost.bfloat16().mT, None)):
        result, expected = (
            method(matrix, row_weights, **options, backend=name) for name in ("kernel", "reference")
        )
        torch.testing.assert_close((result.f, result.g), (expected.f, expected.g), atol=1e-5, rtol=0)


@pytest.mark.cuda
@pytest.mark.usefixtures("gpu_memory_lock")
def test_more_costs_than_a_32_bit_index_reaches():
    for shape in ((140000, 16384), (47000, 47000)):
        cost = torch.rand(shape, device="cuda", dtype=torch.bfloat16)
        result = sinkhorn(cost, epsilon=0.1, tolerance=1e-4)
        assert result.converged
        last_rows = ((result.f[-100:, None] + result.g - cost[-100:]) / 0.1).exp().mean(1)
        last_columns = ((result.f[:, None] + result.g[-100:] - cost[:, -100:]) / 0.1).exp().mean(0)
        assert (torch.cat([last_rows, last_columns]) - 1).abs().max() < 2e-3
        del cost, result


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("method", "epsilon"), [(sinkhorn_implicit, 0.05), (dual_ascent_implicit, 5e3)], ids=["kl", "l2"]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 5000, 6001, 64), (9, 1500, 1111, 128), (1, 150, 100000, 16)], ids=str)
def test_points_meet_the_tolerance_in_float64(method, epsilon, dtype, shape):
    batch, n, m, depth = shape
    q, k = unit_vectors(batch, n, depth, dtype=dtype), unit_vectors(batch, m, depth, dtype=dtype)
    result = method(q, k, epsilon=epsilon * (10 if m > 10000 else 1))
    plan = result.plan()
    assert (marginal_error(plan) <= 1.1e-3).all()
    torch.testing.assert_close(
        n * result.apply(k), n * (plan.double() @ k.double()).float(), atol=1e-3, rtol=0
    )


@pytest.mark.cuda
def test_float32_points_converge_at_a_small_epsilon():
    q = torch.rand(3000, 2, device="cuda")
    result = sinkhorn_implicit(q, q + 1e-3 * torch.randn_like(q), epsilon=3e-5, max_iterations=5000)
    assert result.converged
    assert marginal_error(result.plan()) <= 1.1e-3


@pytest.mark.cuda
def test_memory_grows_with_the_points_forward_and_backward():
    q, k = (unit_vectors(100_000, 64).requires_grad_() for _ in range(2))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = sinkhorn_implicit(q, k, epsilon=0.2)
    (result.objective + result.cost + result.apply(k, normalize=True).square().mean()).backward()
    assert result.sample(seed=0).min() >= 0
    assert torch.cuda.max_memory_allocated() - before < 20 * (q.nbytes + k.nbytes)
