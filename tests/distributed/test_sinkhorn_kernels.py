"""The kernels' sharded Sinkhorn against one process's reference. CPU ranks run them on the host shim."""

import contextlib
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests import places, shim
from tests.cards import require_triton
from tests.transport.conftest import force
from unmat import distributed, transport
from unmat._runtime import gpu
from unmat.transport import _points
from unmat.transport._cuda import implicit, update_potentials, update_shard

from .test_sinkhorn import assert_close, count_exchanges, inputs, rounding_is_all_that_is_left

N, M = 70, 135


@pytest.fixture(autouse=True)
def _needs_the_shim(request):
    if not request.node.get_closest_marker("cuda"):  # A rank cannot skip a test.
        shim.require_interpreter()
        shim.build(update_shard.kernel(torch.float32).source())


@contextlib.contextmanager
def kernels(here, passes="hopper"):
    """Small blocks, so that a team of several takes a problem, on cards that differ in size."""
    with pytest.MonkeyPatch.context() as patch:
        place = f"{'shim' if here.device == 'cpu' else 'cuda'}-{passes}"
        force(patch, places.enter(patch, place, backwards=bool(here.rank % 2))[1])
        limits = gpu.limits(torch.device(here.device, 0))
        patch.setattr(gpu, "limits", lambda _: limits._replace(multiprocessors=4 - here.rank))
        patch.setattr(update_potentials, "THREADS", 32)
        yield


def solve_both(here, whole, how="uneven", passes="hopper", **options):
    """Return the ranks' result, the reference's, and this rank's rows."""
    q, k, *weights = whole
    own = here.cut(q.shape[-2], how)
    one = transport.sinkhorn_implicit(q.double(), k.double(), *weights, backend="reference", **options)
    parts = (q[..., own, :], k, *((weights[0][..., own], weights[1]) if weights else ()))
    with kernels(here, passes):
        ours = distributed.sinkhorn_implicit(
            *(part.to(here.device) for part in parts), group=here.group, **options
        )
    for shared in (ours.g, ours.iterations, ours.marginal_error):
        here.assert_same_everywhere(shared)
    return ours, one, own


CASES = {
    "plain": {},
    "relaxed": {"relax": 2.0},
    "scheduled": {"metric": "dot", "maximize": True, "epsilon": transport.epsilon_schedule(8.0, 1.0)},
}


def _iterates(here, dtype, passes, case, how):
    q, k, a, b = inputs((), N, M)
    # As in one process, the early rounds of a longer run read float32 points as float16.
    runs = {torch.float64: {6: 1e-11}, torch.float32: {1: 1e-5, 6: 2**-11}, torch.bfloat16: {6: 1e-5}}[dtype]
    for iterations, tolerance in runs.items():
        options = {"epsilon": 1.0, "max_iterations": iterations, "tolerance": None, **CASES[case]}
        if iterations == 1:
            options["epsilon"] = 1.0  # A schedule would not fit.
        ours, one, own = solve_both(here, (q.to(dtype), k.to(dtype), a, b), how, passes, **options)
        assert_close(ours.f, one.f[own], tolerance)
        assert_close(ours.g, one.g, tolerance)
        assert_close(ours.marginal_error, one.marginal_error, 100 * tolerance)


PASSES = (
    (torch.bfloat16, "hopper"),
    (torch.float32, "hopper"),
    (torch.float32, "triton"),
    (torch.float64, "triton"),
)


# Every two of the passes, the case and the cut meet.
@pytest.mark.parametrize(
    ("dtype", "passes", "case", "how"),
    [
        (*own, case, ("uneven", "empty")[(i + j) % 2])
        for i, own in enumerate(PASSES)
        for j, case in enumerate(CASES)
    ],
)
def test_each_iteration_is_that_of_one_process(on_ranks, dtype, passes, case, how):
    on_ranks(_iterates, dtype, passes, case, how)


def _far_column(here, relax):
    q, k, _, _ = inputs((), N, M)
    k[0] += 30  # Its sums underflow about any shift but the right one.
    options = {"epsilon": 1e-3, "relax": relax, "max_iterations": 5, "tolerance": None}
    ours, one, _ = solve_both(here, (q, k), **options)
    assert_close(ours.g, one.g, 1e-11)


@pytest.mark.parametrize("relax", [None, 0.05])
def test_a_small_epsilon_loses_no_column(on_ranks, relax):
    on_ranks(_far_column, relax)


def _stops(here, tolerance, epsilon):
    q, k, a, b = inputs((2,), N, M)
    q[0] *= 0.1  # It ends many rounds before the other.
    q = q.bfloat16()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
        whole = (q.float() if here.is_last else q, k.bfloat16(), a, b)  # One plane here, and two there
        ours, one, own = solve_both(here, whole, epsilon=epsilon, tolerance=tolerance)
    assert spy.call_count < 100  # and so not `max_iterations`
    assert ours.converged.all()
    assert ours.iterations[0] < ours.iterations[1]
    if isinstance(epsilon, list):  # Momentum starts again when float64 takes over.
        assert (ours.iterations.cpu() - one.iterations).abs().max() <= 2
    columns = ours.plan().double().sum(1)
    dist.all_reduce(columns, group=here.group)
    assert (columns.cpu() - b).abs().sum(1).max() <= max(1.1 * tolerance, 1e-6)
    # Only f + g is determined: early rounds in float16 move a constant from one to the other.
    found, expected = (f[:, :, None] + g[:, None] for f, g in ((ours.f, ours.g), (one.f[:, own], one.g)))
    weighed = a[:, own, None] * b > 0
    assert_close(found.cpu()[weighed], expected[weighed], max(10 * tolerance, 1e-6))


@pytest.mark.parametrize("tolerance", [1e-3, 1e-9], ids=["float32", "finished-in-float64"])
@pytest.mark.parametrize("epsilon", [[2.0], 2.0], ids=["plain", "accelerated"])
def test_all_ranks_stop_each_problem_in_the_same_round(on_ranks, tolerance, epsilon):
    on_ranks(_stops, tolerance, epsilon)


@pytest.mark.parametrize("on_ranks", [("gloo", 1, "cpu")], indirect=True)
def test_a_lone_rank_of_float32_points_stops_as_one_process_does(on_ranks):
    on_ranks(_stops, 1e-9, [2.0])


def _anneals(here, metric):
    q, k = (side.float() for side in inputs((), 12, 14, 2)[:2])
    ours, one, _ = solve_both(here, (q, k), metric=metric, epsilon=0.02, tolerance=0.01)
    assert ours.converged
    assert ours.iterations < 1.5 * one.iterations < 100
    assert_close(ours.objective, one.objective, 1e-3)


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean"])
def test_all_ranks_anneal_and_take_momentum_alike(on_ranks, metric):
    on_ranks(_anneals, metric)


def _unlike_shards(here):
    q, k, _, _ = inputs((), N, M)
    q[: N // 9] *= 6  # The first rank's products err the most.
    ours, one, _ = solve_both(here, (q.float(), k.float()), epsilon=40.0, tolerance=1e-6)
    assert ours.converged
    assert_close(ours.g, one.g, 1e-4)


def test_ranks_whose_products_differ_in_error_stay_in_step(on_ranks):
    on_ranks(_unlike_shards)


def _one_falls_short(here):
    run, precisions = implicit._run, []

    def with_more_rounding(problem, start, settings, shards, kind, refinable):
        precisions.append(kind.real)
        result = run(problem, start, settings, shards, kind, refinable)
        if kind.real == torch.float32 and here.is_last:  # Each rank allows for the rounding of its own f.
            result[:, -2] = 2 * settings.tolerance
        return result

    q, k = (side.float() for side in inputs((), N, M)[:2])
    with mock.patch.object(implicit, "_run", with_more_rounding):
        ours, one, _ = solve_both(here, (q, k), epsilon=2.0, tolerance=1e-3)
    assert precisions == [torch.float32, torch.float64]
    assert ours.converged
    assert_close(ours.objective, one.objective, 1e-3)


def test_all_ranks_finish_in_float64_when_one_must(on_ranks):
    if torch.cuda.is_available():
        require_triton()
    on_ranks(_one_falls_short)


def _without_triton(here):
    q, k = inputs((), N, M)[:2]
    with mock.patch.object(gpu, "runs_triton", return_value=False):
        ours, one, _ = solve_both(here, (q, k), epsilon=2.0, tolerance=1e-6)
    assert_close(ours.objective, one.objective, 1e-6)
    if here.size > 1:
        mixed = mock.patch.object(gpu, "runs_triton", return_value=here.is_last)
        with mixed, pytest.raises(ValueError, match="runs_triton must be the same on every rank"):
            solve_both(here, (q, k), epsilon=2.0)


def test_ranks_without_triton_solve_together_but_not_with_others(on_ranks):
    on_ranks(_without_triton)


def _fill_values(here, relax):
    q, k = torch.rand(2, 20, 3)
    q[-1] = k[3] = 1e20
    ours, one, own = solve_both(here, (q, k), epsilon=0.5, relax=relax, tolerance=1e-5)
    assert ours.converged
    assert_close(ours.objective, one.objective, 1e-4)
    with kernels(here):
        assert_close(ours.cost, one.cost, 1e-4)
        assert_close(ours.plan(), one.plan()[own], 1e-4)


@pytest.mark.parametrize("relax", [None, 1.0])
def test_one_ranks_far_point_takes_all_to_exact_costs(on_ranks, relax):
    on_ranks(_fill_values, relax)


def _small_problem(here):
    q, k = (side.float() for side in inputs((), N, M)[:2])
    options = {"epsilon": 1e-2, "max_iterations": 3, "tolerance": None}
    one, limit = transport.sinkhorn_implicit(q.double(), k.double(), **options), _points.MAX_WHOLE_COSTS
    with kernels(here), mock.patch.object(_points, "MAX_WHOLE_COSTS", limit):
        parts = (side.to(here.device) for side in (q[here.cut(N)], k))
        ours = distributed.sinkhorn_implicit(*parts, group=here.group, **options)
    torch.testing.assert_close(ours.g.cpu(), one.g.float(), rtol=2e-7, atol=0)


def test_a_small_problem_has_exact_costs_as_in_one_process(on_ranks):
    on_ranks(_small_problem)


def _spoilt(here, value):
    q, k = (side.float().to(here.device) for side in inputs((2,), N, M)[:2])
    q[1, -1, 0] = value
    options = {"epsilon": 4.0, "group": here.group}
    with kernels(here):
        result = distributed.sinkhorn_implicit(q[:, here.cut(N)], k, check=False, **options)
        with pytest.raises(ValueError, match=r"q_shard must be finite.*problem \[1\]"):
            distributed.sinkhorn_implicit(q[:, here.cut(N)], k, **options)
    assert result.converged.tolist() == [True, False]
    assert result.g[1].isnan().all()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_rank_s_bad_point_fails_its_problem_on_all(on_ranks, value):
    on_ranks(_spoilt, value)


def _on_kernels(here, check, *arguments):
    with kernels(here):
        check(here, *arguments)


def test_an_iteration_is_one_sum_of_m_numbers(on_ranks):
    on_ranks(_on_kernels, count_exchanges, torch.float32)


def test_an_absurdly_small_epsilon_does_not_converge_and_does_not_fail(on_ranks):
    on_ranks(_on_kernels, rounding_is_all_that_is_left)
