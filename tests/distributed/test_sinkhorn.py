"""Sharded Sinkhorn against one process's, in float64."""

import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from unmat import distributed, transport
from unmat.transport import _points

N, M, D = 23, 17, 5
CASES = {
    "plain": {},
    "weighted": {"weights": True, "metric": "cosine"},
    "relaxed": {"weights": True, "relax": 2.0},
    "relative": {"weights": True, "metric": "euclidean", "relative_epsilon": True, "relax": (None, 2.0)},
    "maximised": {"metric": "dot", "maximize": True, "epsilon": transport.epsilon_schedule(8.0, 1.0)},
}


def assert_close(found, expected, tolerance=1e-7):
    scale = float(expected.detach().abs().max()) if expected.numel() else 0
    torch.testing.assert_close(
        found.cpu().double(), expected.double(), rtol=0, atol=tolerance * max(scale, 1e-3)
    )


def inputs(batch=(2,), n=N, m=M, depth=D):
    q, k = torch.randn(*batch, n, depth, dtype=torch.float64), torch.randn(m, depth, dtype=torch.float64) + 1
    a, b = torch.rand(*batch, n, dtype=torch.float64), torch.rand(m, dtype=torch.float64)
    a[..., 3:6], b[2:3] = 0, 0
    return q, k, a / a.sum(-1, keepdim=True), b / b.sum()


def leaves(*tensors, device="cpu"):
    return [tensor.detach().to(device).requires_grad_() for tensor in tensors]


def _readings_and_gradients(here, case, how):
    options = {"epsilon": 1.0, "tolerance": 1e-11, **CASES[case]}
    count, own = 4 if options.pop("weights", False) else 2, here.cut(N, how)
    q, k, a, b, v, u = whole = leaves(*inputs(), torch.randn(M, 3).double(), torch.randn(2, N, 3).double())
    parts = leaves(q[:, own], k, a[:, own], b, v, u[:, own], device=here.device)
    one = transport.sinkhorn_implicit(*whole[:count], **options)
    ours = distributed.sinkhorn_implicit(*parts[:count], group=here.group, **options)
    assert_close(ours.f, one.f[:, own])
    assert_close(ours.g, one.g)
    assert ours.converged.all()
    assert (ours.iterations.cpu() - one.iterations).abs().max() <= 1
    assert torch.equal(ours.sample(seed=4).cpu(), one.sample(seed=4)[:, own])

    for read, is_of_rows in (
        (lambda result, v, u: result.objective, False),
        (lambda result, v, u: result.cost, False),
        (lambda result, v, u: result.plan(), True),
        (lambda result, v, u: result.apply(v, normalize=True), True),
        (lambda result, v, u: result.apply(u, transpose=True, normalize=True), False),
    ):
        expected, found = read(one, v, u), read(ours, *parts[4:])
        upstream, rows = torch.randn_like(expected), (slice(None), own) if is_of_rows else ...
        assert_close(found, expected[rows])
        wanted = torch.autograd.grad(expected, whole, upstream, True, materialize_grads=True)
        gradients = torch.autograd.grad(
            found, parts, upstream[rows].to(here.device), True, materialize_grads=True
        )
        for at, (gradient, truth) in enumerate(zip(gradients, wanted, strict=True)):
            assert_close(gradient, truth[:, own] if at in (0, 2, 5) else truth, 1e-6)
            if at in (1, 3, 4):  # Or replicated parameters would drift apart.
                here.assert_same_everywhere(gradient)
        if not is_of_rows:
            here.assert_same_everywhere(found)


@pytest.mark.parametrize("how", ["uneven", "empty"])
@pytest.mark.parametrize("case", CASES)
def test_readings_and_gradients_are_those_of_one_process(on_ranks, case, how):
    on_ranks(_readings_and_gradients, case, how)


def _iterates(here, relax, backend):
    (q, k, _, _), own = inputs(()), here.cut(N)
    k[0] += 30  # Its sums underflow about any shift but the right one.
    options = {"epsilon": 1e-3, "relax": relax, "max_iterations": 7, "tolerance": None}
    one, longer = (
        transport.sinkhorn_implicit(q, k, **options | {"max_iterations": count}) for count in (7, 14)
    )
    q, k = q[own].to(here.device), k.to(here.device)
    ours = distributed.sinkhorn_implicit(q, k, backend=backend, group=here.group, **options)
    assert_close(ours.g, one.g, 1e-11)
    assert_close(ours.marginal_error, one.marginal_error, 1e-6)
    more = distributed.sinkhorn_implicit(q, k, init=ours, group=here.group, **options)
    assert_close(more.g, longer.g, 1e-11)


@pytest.mark.parametrize(("relax", "backend"), [(None, None), (0.05, None), (None, "reference")])
def test_each_iteration_is_that_of_one_process_at_a_small_epsilon(on_ranks, relax, backend):
    on_ranks(_iterates, relax, backend)


def _large_shards(here, dtype, epsilon, tolerance):
    # On a GPU, the first rank's shard is small enough to be read by another path than the last one's.
    n, m = (9000, 2100) if here.device == "cuda" else (300, 200)
    q, k = leaves(*(side.to(dtype).double() for side in inputs((), n, m, 16)[:2]), device=here.device)
    own, one = here.cut(n), transport.sinkhorn_implicit(q, k, epsilon=epsilon, tolerance=1e-8)
    parts = leaves(q[own].to(dtype), k.to(dtype), device=here.device)
    with mock.patch.object(_points, "MAX_WHOLE_COSTS", 1 << 22 if here.device == "cuda" else 0):
        ours = distributed.sinkhorn_implicit(*parts, epsilon=epsilon, tolerance=tolerance, group=here.group)
        assert ours.converged
        assert_close(ours.cost, one.cost.cpu(), 1e-4)
        assert_close(ours.plan().sum(1), torch.full((n,), 1 / n)[own], 1e-5)
        found = torch.autograd.grad(ours.cost, parts)
    expected = [gradient.cpu() for gradient in torch.autograd.grad(one.cost, (q, k))]
    assert_close(found[0], expected[0][own], 1e-2)
    assert_close(found[1], expected[1], 1e-2)
    here.assert_same_everywhere(found[1].float())


@pytest.mark.parametrize(
    ("dtype", "epsilon", "tolerance"),
    [(torch.float32, 4.0, 1e-5), (torch.bfloat16, 4.0, 1e-5), (torch.float32, 2.0, 1e-8)],
)
def test_shards_too_large_for_a_matrix(on_ranks, dtype, epsilon, tolerance):
    on_ranks(_large_shards, dtype, epsilon, tolerance)


def count_exchanges(here, dtype):
    q, k = (side.to(here.device, dtype) for side in inputs(())[:2])

    def sent(iterations):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            options = {"epsilon": 1.0, "max_iterations": iterations, "tolerance": None}
            distributed.sinkhorn_implicit(q[here.cut(N)], k, group=here.group, **options)
        return spy.call_count, sum(call.args[0].numel() for call in spy.call_args_list)

    assert [more - fewer for more, fewer in zip(sent(15), sent(5), strict=True)] == [10, 10 * M]


def test_an_iteration_is_one_sum_of_m_numbers(on_ranks):
    on_ranks(count_exchanges, torch.float64)


def _empty_problems(here):
    for batch, n, m in ((0, N, M), (2, 0, M), (2, N, 0), (2, 0, 0)):
        for relax in (None, 1.0):
            q, k, own = torch.randn(batch, n, D), torch.randn(m, D), here.cut(n, "empty")
            one = transport.sinkhorn_implicit(q, k, epsilon=1.0, relax=relax)
            parts = leaves(q[:, own], k, device=here.device)
            ours = distributed.sinkhorn_implicit(*parts, epsilon=1.0, relax=relax, group=here.group)
            found = [ours.f, ours.g, ours.objective, ours.cost, ours.apply(parts[1]), ours.sample(seed=0)]
            expected = [
                one.f[:, own],
                one.g,
                one.objective,
                one.cost,
                one.apply(k)[:, own],
                one.sample(seed=0)[:, own],
            ]
            torch.testing.assert_close(found, expected, check_device=False)
            assert not any(gradient.any() for gradient in torch.autograd.grad(ours.objective.sum(), parts))


def test_empty_problems_give_what_one_process_gives(on_ranks):
    on_ranks(_empty_problems)


def _bad_input(here):
    q, k, a, b = (part.to(here.device) for part in inputs())
    own = here.cut(N)
    good = {"q_shard": q[:, own], "k": k, "a": a[:, own], "b": b, "epsilon": 1.0, "group": here.group}

    def spoilt(name, value):
        tensor = good[name].clone()
        tensor[1, -1] = value
        return {name: tensor}

    failures = [
        (spoilt("q_shard", math.nan), r"q_shard must be finite.*problem \[1\]"),
        (spoilt("a", -1), "a must hold finite weights"),
        (spoilt("a", 5), "same total mass"),
    ]
    cases = [(change, ValueError, message) for change, message in failures]
    cases += [
        ({"q_shard": None}, TypeError, "q_shard must be a torch.Tensor"),
        ({"epsilon": -1.0}, ValueError, "epsilon must be"),
    ]
    for change in (
        ({"k": k.flip(0)}, {"b": b.flip(0)}, {"a": None}, {"tolerance": 0.1}) if here.size > 1 else ()
    ):
        cases.append((change, ValueError, f"{next(iter(change))} must be the same on every rank"))
    if here.size > 1:
        cases.append(({"k": k.clone().requires_grad_()}, ValueError, "requires_grad must be the same"))
        cases.append(({"backend": "reference"}, ValueError, "backend must be the same"))
    for change, error, message in cases:
        with pytest.raises(error, match=message):
            distributed.sinkhorn_implicit(**good | (change if here.is_last else {}))
    for change, _ in failures:
        result = distributed.sinkhorn_implicit(**good | (change if here.is_last else {}), check=False)
        assert result.converged.tolist() == [True, False]
        assert result.f[1].isnan().all()
        assert result.objective.isnan().tolist() == [False, True]
    with pytest.raises(ValueError, match="v must have shape"):
        result.apply(k[1:] if here.is_last else k)
    with pytest.warns(UserWarning, match="above the tolerance"):
        result = distributed.sinkhorn_implicit(**good, max_iterations=1)
    if here.is_last:  # One rank alone may log it.
        assert result.objective.isfinite().all()


def test_bad_input_on_one_rank_raises_on_all_and_leaves_them_in_step(on_ranks):
    on_ranks(_bad_input)


def rounding_is_all_that_is_left(here):
    q, k = (side.float().to(here.device) for side in inputs(())[:2])
    options = {"epsilon": 1e-25, "tolerance": None, "max_iterations": 9, "group": here.group}
    result = distributed.sinkhorn_implicit(q[here.cut(N)], k, **options)
    assert result.g.isfinite().all()
    assert not result.converged


def test_an_absurdly_small_epsilon_does_not_converge_and_does_not_fail(on_ranks):
    on_ranks(rounding_is_all_that_is_left)


def _huge_epsilon(here, how):
    q, k, a, b = whole = leaves(*inputs())
    own = here.cut(N, how)
    parts = leaves(q[:, own], k, a[:, own], b, device=here.device)
    found = distributed.sinkhorn_implicit(*parts, epsilon=1e20, group=here.group).objective
    assert_close(found, (a[:, :, None] * b * torch.cdist(q, k[None]).square()).sum((1, 2)))
    wanted = torch.autograd.grad(transport.sinkhorn_implicit(*whole, epsilon=1e20).objective.sum(), whole)
    for at, gradient in enumerate(torch.autograd.grad(found.sum(), parts)):
        assert_close(gradient, wanted[at][:, own] if at in (0, 2) else wanted[at])


@pytest.mark.parametrize("how", ["uneven", "empty"])
def test_a_huge_epsilon_gives_the_mean_cost(on_ranks, how):
    on_ranks(_huge_epsilon, how)


def _second_derivative(here):
    q, k = leaves(*inputs()[:2], device=here.device)
    loss = distributed.sinkhorn_implicit(q[:, here.cut(N)], k, epsilon=1.0, group=here.group).objective.sum()
    (gradient,) = torch.autograd.grad(loss, k, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.square().sum().backward()


def test_a_second_derivative_is_refused(on_ranks):
    on_ranks(_second_derivative)
