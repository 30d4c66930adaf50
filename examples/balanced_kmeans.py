"""Clusters handwritten digits into groups of equal size. Each step of k-means allocates them exactly.

Plain k-means is the same loop, with room in each cluster for all the points.

    pip install ".[examples]"
    python examples/balanced_kmeans.py
"""

import math

import torch

from unmat.assignment import allocate_implicit


def kmeans(points: torch.Tensor, count: int, capacity: int, steps: int = 50) -> tuple[torch.Tensor, float]:
    """Return each point's cluster, and the sum of their squared distances to its centre."""
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    centres, last = points[order[:count]], math.inf
    for _ in range(steps):
        result = allocate_implicit(points, centres, capacity=capacity)
        labels, total = result.columns[:, 0], result.total.item()
        if total >= last:
            break
        members = torch.nn.functional.one_hot(labels, count).to(points).T
        centres, last = members @ points / members.sum(1, keepdim=True).clamp(min=1), total
    return labels, total


def main() -> None:
    from sklearn.datasets import load_digits

    points = torch.tensor(load_digits().data, device="cuda" if torch.cuda.is_available() else "cpu")
    for name, capacity in (("plain", len(points)), ("balanced", math.ceil(len(points) / 10))):
        labels, total = kmeans(points, 10, capacity)
        print(f"{name:9} sizes {sorted(labels.bincount().tolist())}, mean square {total / len(points):.0f}")


if __name__ == "__main__":
    main()
