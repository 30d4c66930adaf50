"""Moves points that are spread over several processes onto a ring, and counts pairs in a shared table.

Each process takes a GPU if there are any.

    torchrun --nproc-per-node 2 examples/sharded.py
"""

import os

import torch
import torch.distributed as dist

from unmat.distributed import ShardedAccumulator, sinkhorn_implicit

POINTS, PAIRS = 500, 100_000  # for each rank


def main() -> None:
    device = (
        torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())

    def say(text: str) -> None:
        if dist.get_rank() == 0:
            print(text, flush=True)

    angles = torch.linspace(0, 2 * torch.pi, 300, device=device)
    ring, points = torch.stack((angles.cos(), angles.sin()), 1), torch.randn(POINTS, 2, device=device)
    optimiser = torch.optim.SGD([points.requires_grad_()], lr=0.25 * POINTS * dist.get_world_size())
    for step in range(5):
        loss = sinkhorn_implicit(points, ring, epsilon=0.1).objective
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        say(f"step {step}: objective {loss:.4f}")

    counts = ShardedAccumulator((1000, 1000), dtype=torch.int64, device=device)
    counts.add(
        torch.randint(1000, (2, PAIRS), device=device), torch.ones(PAIRS, dtype=torch.int64, device=device)
    )
    total, distinct = counts.to_coo().values().sum(), counts.nnz  # Every rank takes part in these.
    say(f"{dist.get_world_size()} ranks counted {total:,} pairs, {distinct:,} of them distinct")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
