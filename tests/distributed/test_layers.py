"""Layers train under DDP and FSDP2 as they do in one process."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from unmat.nn import LatticeLinear, SKLinear


def _train(here, wrapper):
    fitted, coded = SKLinear.from_linear(nn.Linear(24, 64), 5), LatticeLinear.from_linear(nn.Linear(64, 7))
    one = nn.Sequential(SKLinear(16, 24, 8), nn.Tanh(), fitted, nn.Tanh(), coded).to(here.device)
    ours = copy.deepcopy(one)
    if wrapper == "ddp":
        ours = DistributedDataParallel(ours, process_group=here.group, broadcast_buffers=False)
    else:
        for module in (ours[0], ours[2], ours):
            fully_shard(module, mesh=DeviceMesh.from_group(here.group, here.device))
    optimisers = [torch.optim.SGD(model.parameters(), 0.3, momentum=0.5) for model in (one, ours)]
    x, y, losses = torch.randn(12, 16, device=here.device), torch.randn(12, 7, device=here.device), []
    for _ in range(5):
        for model, optimiser, rows in zip(
            (one, ours), optimisers, (..., slice(here.rank, None, here.size)), strict=True
        ):
            optimiser.zero_grad()
            nn.functional.mse_loss(model(x[rows]), y[rows]).backward()
            optimiser.step()
        with torch.no_grad():  # Inference keeps its own view of the factors, which must follow the steps.
            torch.testing.assert_close(ours(x), one(x), rtol=1e-4, atol=1e-5)
            losses.append(nn.functional.mse_loss(ours(x), y))
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_training_takes_the_steps_of_one_process(on_ranks, request, wrapper):
    if wrapper == "fsdp" and "gloo-3-cuda" in request.node.name:
        pytest.skip("FSDP2 needs NCCL on a GPU")
    on_ranks(_train, wrapper)
