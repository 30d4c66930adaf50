"""Expert routing, against a linear program's optimum."""

import math

import numpy as np
import pytest
import scipy.sparse
import torch
from scipy.optimize import linprog

from unmat.transport import route


def best_total(logits, top_k, capacity):
    tokens, experts = logits.shape
    loads = scipy.sparse.kron(np.ones((1, tokens)), scipy.sparse.eye(experts))
    choices = scipy.sparse.kron(scipy.sparse.eye(tokens), np.ones((1, experts)))
    gains = logits.double().cpu().numpy().ravel()
    return -linprog(-gains, loads, [capacity] * experts, choices, [top_k] * tokens, bounds=(0, 1)).fun


def assert_valid(chosen, experts, capacity):
    assert ((chosen >= 0) & (chosen < experts)).all()
    assert (chosen.sort().values.diff() > 0).all()
    assert chosen.flatten().bincount().max() <= capacity


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "factor", "skew"),
    [
        *((16, 8, 2, 1, 0), (64, 8, 2, 1, 0), (100, 7, 3, 1, 0), (24, 24, 1, 1, 0), (300, 16, 1, 1, 0)),
        *((128, 20, 2, 1.25, 1), (200, 8, 2, 1, 3), (10, 300, 4, 1, 0), (9, 4, 4, 1, 0), (1, 5, 2, 1, 0)),
        *((256, 16, 4, 1, 2), (201, 12, 2, 1, 2), (120, 10, 2, 1, 100), (120, 10, 1, 2, 100)),
    ],
)
def test_the_total_is_within_a_percent_of_the_optimum(router, tokens, experts, top_k, factor, skew):
    logits = torch.randn(tokens, experts, device=router) + skew * torch.randn(experts, device=router)
    chosen = route(logits, top_k=top_k, capacity_factor=factor).experts
    capacity = math.ceil(factor * tokens * top_k / experts)
    assert_valid(chosen, experts, capacity)
    assert (logits.gather(1, chosen).diff() <= 0).all()
    best = best_total(logits, top_k, capacity)
    spread = (logits.amax(1) - logits.mean(1)).sum().item()
    assert logits.gather(1, chosen).sum().item() >= best - 0.01 * (spread if skew else abs(best)) - 1e-5


@pytest.mark.parametrize("fill", [-1e9, -math.inf])
def test_an_expert_that_no_token_wants_leaves_the_others_their_scores(router, fill):
    logits = torch.randn(120, 6, device=router)
    logits[:, 0] = fill
    chosen = route(logits, top_k=2).experts
    # A sixth of the choices go to it. Prices that rounded the scores away would leave a total near 0.
    assert logits.gather(1, chosen)[chosen > 0].sum() >= 0.75 * logits.topk(2).values.sum()


HOSTILE = {
    "one favourite": lambda logits: logits.index_fill(1, torch.tensor([2]), 100),
    "same tokens": lambda logits: logits[:1].expand_as(logits),
    "all equal": torch.zeros_like,
    "NaN": lambda logits: logits.masked_fill(logits > 0, math.nan),
    "all NaN": lambda logits: logits * math.nan,
    "forbidden experts": lambda logits: logits.index_fill(1, torch.arange(4), -math.inf),
    "infinities": lambda logits: logits * math.inf,
    "huge": lambda logits: logits * 1e37,
    "tiny": lambda logits: logits * 1e-42,
}


@pytest.mark.parametrize("top_k", [1, 2, 5])
@pytest.mark.parametrize("kind", HOSTILE)
def test_capacity_holds_for_any_logits(router, kind, top_k):
    logits = HOSTILE[kind](torch.randn(24, 6)).to(router)
    assert_valid(route(logits, top_k=top_k).experts, 6, 4 * top_k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("factor", [None, 3.0, 1e300])
def test_with_room_it_is_plain_top_k(router, factor, dtype):
    logits = torch.rand(2, 40, 8, device=router).argsort().to(dtype).div(4).mT.contiguous().mT
    experts, weights = route(logits, top_k=2, capacity_factor=factor)
    expected = logits.softmax(-1).topk(2)
    assert torch.equal(experts, expected.indices)
    torch.testing.assert_close(weights, expected.values)


def test_a_factor_that_rounds_up_adds_no_place(router):
    logits = torch.tensor([1.0, 0.0], device=router).expand(100, 2)
    assert 1.1 * 100 / 2 > 55
    assert route(logits, capacity_factor=1.1).experts.flatten().bincount().max() <= 55


@pytest.mark.parametrize("normalize", [False, True])
def test_masked_tokens_are_not_counted(router, normalize):
    logits = torch.randn(3, 40, 4, device=router) + torch.arange(4, device=router)
    mask = torch.arange(40, device=router) < torch.tensor([[40], [12], [0]], device=router)
    logits = logits.masked_fill(~mask[..., None], math.nan).requires_grad_()
    experts, weights = route(logits, top_k=2, mask=mask, normalize=normalize)
    assert_valid(experts[0], 4, 20)
    assert_valid(experts[1, :12], 4, 6)
    assert (experts[~mask] == -1).all()
    assert not weights[~mask].any()
    expected = logits[mask].softmax(-1).gather(1, experts[mask])
    torch.testing.assert_close(weights[mask], expected / expected.sum(1, True) if normalize else expected)
    assert torch.autograd.grad(weights[..., 0].sum(), logits)[0].isfinite().all()


def test_it_repeats(router):
    logits = torch.randn(200, 12, device=router).bfloat16()
    assert torch.equal(route(logits, top_k=2).experts, route(logits, top_k=2).experts)


@pytest.mark.parametrize("normalize", [False, True])
def test_weights_pass_gradcheck(device, normalize):
    logits = torch.randn(2, 6, 3, dtype=torch.float64, device=device, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: route(x, top_k=2, normalize=normalize).weights, logits)


@pytest.mark.parametrize("shape", [(0, 4), (0, 5, 4), (2, 0, 4)])
def test_no_tokens(device, shape):
    assert route(torch.empty(shape, device=device), top_k=2).experts.shape == (*shape[:-1], 2)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"capacity_factor": 0.99}, ValueError, "capacity_factor must be a finite number, 1 or more"),
        ({"capacity_factor": math.nan}, ValueError, "capacity_factor"),
        ({"top_k": 5}, ValueError, "top_k must be an integer from 1 to the number of experts, 4"),
        ({"top_k": 0}, ValueError, "top_k"),
        ({"top_k": 1.0}, TypeError, "top_k"),
        ({"mask": torch.ones(3)}, TypeError, "mask must be boolean"),
        ({"mask": torch.ones(4, dtype=torch.bool)}, ValueError, "mask must have shape"),
        ({"backend": "gpu"}, ValueError, "backend"),
    ],
)
def test_bad_options_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        route(torch.rand(3, 4), **options)


def test_too_many_experts_are_refused():
    with pytest.raises(ValueError, match="at most 16,384 experts"):
        route(torch.zeros(1).expand(10, 20000))


@pytest.mark.cuda
@pytest.mark.parametrize(("tokens", "experts", "top_k"), [(65536, 8, 2), (16384, 256, 8), (3000, 16384, 2)])
def test_large_routings_are_as_good_as_the_references(tokens, experts, top_k):
    logits = torch.randn(tokens, experts, device="cuda") + torch.randn(experts, device="cuda") / 2
    chosen = route(logits, top_k=top_k).experts
    assert_valid(chosen, experts, math.ceil(tokens * top_k / experts))
    expected = route(logits, top_k=top_k, backend="reference").experts
    assert logits.gather(1, chosen).sum() >= 0.995 * logits.gather(1, expected).sum()
    same = logits[:1].expand_as(logits)[:, :64]
    assert_valid(route(same, top_k=top_k).experts, 64, math.ceil(tokens * top_k / same.shape[1]))


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_the_default_dtype_changes_no_expert(device, default, request):
    logits = (torch.randn(2000, 16) + 2 * torch.randn(16)).to(device)
    expected = route(logits, top_k=2).experts
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(default)
    assert torch.equal(route(logits, top_k=2).experts, expected)
