"""Gives each paper three reviewers, within their loads and conflicts, at the greatest total affinity.

The conference is made up: papers and reviewers are mixtures of topics, of which a few are in fashion.

    python examples/assign_reviewers.py
"""

import math

import torch

from unmat.assignment import allocate

PER_PAPER = 3


def conference(papers: int, reviewers: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the affinities [papers, reviewers], with -inf for a conflict, and the reviewers' loads."""
    generator = torch.Generator().manual_seed(0)
    fashion = torch.randn(20, generator=generator)
    subjects = (2 * torch.randn(papers, 20, generator=generator) + fashion).softmax(1)
    skills = (2 * torch.randn(reviewers, 20, generator=generator)).softmax(1)
    affinity = subjects.sqrt() @ skills.sqrt().T
    conflicts = torch.rand(affinity.shape, generator=generator) < 0.02
    return affinity.masked_fill(conflicts, -math.inf), torch.randint(2, 8, (reviewers,), generator=generator)


def first_come(affinity: torch.Tensor, loads: torch.Tensor) -> torch.Tensor:
    """Let each paper in turn take its best reviewers with room."""
    left, chosen = loads.clone(), []
    for row in affinity:
        chosen.append(row.masked_fill(left == 0, -math.inf).topk(PER_PAPER).indices)
        left[chosen[-1]] -= 1
    return torch.stack(chosen)


def optimal(affinity: torch.Tensor, loads: torch.Tensor) -> torch.Tensor:
    return allocate(affinity, capacity=loads, per_row=PER_PAPER, maximize=True).columns


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    affinity, loads = (part.to(device) for part in conference(2000, 1500))
    for assign in (first_come, optimal):
        of_papers = affinity.gather(1, assign(affinity, loads)).mean(1)
        print(f"{assign.__name__:11} mean affinity {of_papers.mean():.3f}, worst paper {of_papers.min():.3f}")


if __name__ == "__main__":
    main()
