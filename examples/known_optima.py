"""Solves published cost matrices on every device, to compare with their known optima.

Takes OR-Library assignment files (n, then the n × n costs) or CSV files, gzipped or not.

    python examples/known_optima.py assign700.txt.gz cost_eps.csv.gz
"""

import gzip
import sys
from pathlib import Path

import numpy as np
import torch

from unmat.assignment import solve


def read_costs(path: Path) -> torch.Tensor:
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    if ".csv" in path.suffixes:
        return torch.from_numpy(np.loadtxt(text.splitlines(), delimiter=","))
    n, *costs = map(int, text.split())
    return torch.tensor(costs).view(n, n)


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sys.exit(__doc__)):
        cost = read_costs(path)
        for device in ("cpu", "cuda") if torch.cuda.is_available() else ("cpu",):
            result = solve(cost.to(device))
            print(f"{path.name} on {device}: total {result.total:.15g}, gap {result.gap:.1g}")
