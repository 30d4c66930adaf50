"""Published problems. They are not in the repository: set UNMAT_TEST_DATA to a folder that holds them."""

import os
from pathlib import Path

import pytest

from examples.known_optima import read_costs
from unmat.assignment import solve

OPTIMA = {
    "assign100.txt.gz": 305,
    "assign500.txt.gz": 991,
    "assign600.txt.gz": 1176,
    "assign700.txt.gz": 1362,
    "cost_eps.csv.gz": pytest.approx(224.889950729465, rel=1e-13),
}


@pytest.mark.parametrize("name", OPTIMA)
def test_published_optimum(device, name):
    folder = os.environ.get("UNMAT_TEST_DATA")
    if not folder or not (Path(folder) / name).exists():
        pytest.skip(f"needs {name} in UNMAT_TEST_DATA")
    assert solve(read_costs(Path(folder) / name).to(device)).total.item() == OPTIMA[name]
