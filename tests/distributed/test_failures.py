"""Ranks that die, stall or were never started."""

import os
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from unmat import distributed

from .world import World, reply, torchrun

ROOT = Path(__file__).parents[2]


def _lose_a_rank(here, how):
    all_reduce, calls = dist.all_reduce, iter(range(100))

    def failing(*arguments):
        if here.is_last and next(calls) == 6:  # in the middle of the iterations
            if how == "dies":
                os._exit(1)
            time.sleep(1000)
        all_reduce(*arguments)

    with mock.patch.object(dist, "all_reduce", failing), pytest.raises(RuntimeError):
        distributed.sinkhorn_implicit(*torch.randn(2, 9, 3), epsilon=1.0, tolerance=None, group=here.group)


@pytest.mark.parametrize("how", ["dies", "stalls"])
def test_a_lost_rank_is_an_error_on_the_others(tmp_path, how):
    world = World(3, "gloo", tmp_path, seconds=5)
    try:
        world.start(_lose_a_rank, (how,), 3, "cpu")
        assert [reply(pipe) for pipe in world.pipes[:2]] == [None, None]
    finally:
        world.close()


def test_without_a_group_the_error_says_how_to_start_one():
    with pytest.raises(RuntimeError, match="init_process_group"):
        distributed.ShardedAccumulator(5)


def _misplaced(here):
    with pytest.raises(TypeError, match="includes this rank"):
        distributed.ShardedAccumulator(5, group=dist.GroupMember.NON_GROUP_MEMBER)
    points = torch.ones(3, 2, device="cpu" if dist.get_backend(here.group) == "nccl" else "meta")
    with pytest.raises(ValueError, match="q_shard must be on a device of the group's"):
        distributed.sinkhorn_implicit(points, points, epsilon=1.0, group=here.group)


def test_a_group_that_cannot_serve_the_call_is_named(on_ranks):
    on_ranks(_misplaced)


def _compiled(here):
    q, k = torch.randn(2, 12, 3, device=here.device)

    def loss(shard):
        result = distributed.sinkhorn_implicit(2 * shard, k, epsilon=1.0, group=here.group)
        return result.objective + result.cost + result.apply(shard, transpose=True).sum()

    shard = q[here.cut(12)].requires_grad_()
    found, expected = (
        torch.autograd.grad(f(shard), shard) for f in (torch.compile(loss, backend="aot_eager"), loss)
    )
    torch.testing.assert_close(found, expected)


def test_a_call_breaks_a_compiled_graph_and_still_works(on_ranks):
    on_ranks(_compiled)


def test_the_example_runs_under_torchrun():
    assert "2 ranks counted 200,000 pairs" in torchrun(ROOT / "examples" / "sharded.py")


def test_a_destroyed_group_is_gone_before_the_exit_that_its_threads_could_abort(tmp_path):
    (script := tmp_path / "train.py").write_text(
        """
import weakref, torch, torch.distributed as dist, unmat.distributed
dist.init_process_group("gloo")
group, points = weakref.ref(dist.group.WORLD), torch.ones(3, 2, requires_grad=True)
optimiser = torch.optim.SGD([points], lr=1.0)
loss = unmat.distributed.sinkhorn_implicit(points, torch.zeros(3, 2), epsilon=1.0).objective
dist.destroy_process_group()
print("gone" if group() is None else "kept")
"""
    )
    assert torchrun(script).count("gone") == 2
