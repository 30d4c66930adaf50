"""Flow matching in two dimensions: ``python examples/flow_matching.py``.

A network learns the velocity that carries noise to data. Pairing each batch by optimal transport
(Tong et al. 2023; Pooladian et al. 2023) straightens its paths, so that a few steps are enough.
"""

import argparse
import math

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from unmat.transport import sinkhorn_divergence, sinkhorn_implicit

BATCH = 256


def data(count: int) -> Tensor:
    angles = torch.randint(8, (count,)) * (math.pi / 4)
    return 4 * torch.stack([angles.cos(), angles.sin()], 1) + 0.25 * torch.randn(count, 2)


def train(paired: bool, steps: int) -> nn.Module:
    velocity = nn.Sequential(
        *(
            nn.Linear(3, 96),
            nn.SiLU(),
            nn.Linear(96, 96),
            nn.SiLU(),
            nn.Linear(96, 96),
            nn.SiLU(),
            nn.Linear(96, 2),
        )
    )
    optimiser = torch.optim.Adam(velocity.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1e-2, total_steps=steps)
    for step in range(steps):
        start, end = torch.randn(BATCH, 2), data(BATCH)
        if paired:
            end = end[sinkhorn_implicit(start, end, epsilon=0.5, tolerance=0.01).sample(seed=step)]
        time = torch.rand(BATCH, 1)
        loss = (velocity(torch.cat([start.lerp(end, time), time], 1)) - (end - start)).square().mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
    return velocity


@torch.no_grad()
def paths(velocity: nn.Module, start: Tensor, steps: int) -> Tensor:
    points = [start]
    for step in range(steps):
        time = torch.full((len(start), 1), step / steps)
        points.append(points[-1] + velocity(torch.cat([points[-1], time], 1)) / steps)
    return torch.stack(points)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--output", default="flow_matching.png")
    arguments = parser.parse_args()
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(0)
    noise, real = torch.randn(1000, 2), data(1000)

    figure = Figure(figsize=(8, 4.3), layout="constrained")
    for axes, paired in zip(figure.subplots(1, 2), (False, True), strict=True):
        velocity = train(paired, arguments.steps)
        fine, coarse = paths(velocity, noise[:200], 50).cpu(), paths(velocity, noise, 2)[-1]
        divergence = sinkhorn_divergence(coarse, real, epsilon=0.5, tolerance=0.01)
        title = f"{'Sinkhorn' if paired else 'Random'} pairs: divergence {divergence:.2f} in 2 steps"
        print(title)
        axes.plot(fine[..., 0], fine[..., 1], color="#3b7dd8", linewidth=0.5, alpha=0.6)
        axes.scatter(*coarse.cpu().T, s=3, color="#d8643b", zorder=3)
        axes.set(title=title, aspect="equal", xlim=(-5, 5), ylim=(-5, 5), xticks=[], yticks=[])
    figure.savefig(arguments.output, dpi=80)
    print(f"Wrote {arguments.output}.")


if __name__ == "__main__":
    main()
