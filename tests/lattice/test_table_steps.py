"""The benchmark's lookup-table kernels give the right product at every step."""

import pytest
import torch

from benchmarks.lattice_tables import STEPS, TableProduct
from tests import shim
from unmat._runtime import gpu

from .oracle import assert_near, dense, random_matrix


@pytest.mark.parametrize(("bits", "step"), [*((4, step) for step in range(len(STEPS))), (2, len(STEPS) - 1)])
def test_each_step_gives_the_product(kernels, monkeypatch, bits, step):
    if kernels == "cpu":  # The host runs a launch's blocks side by side only if it is cooperative.
        monkeypatch.setattr(gpu, "limits", lambda _: shim.LIMITS._replace(capability=80))
    w = random_matrix(200, 1024, bits, kernels)
    product = TableProduct(w, step)
    for x in torch.randn(2, 1, 1024, device=kernels).bfloat16():
        assert_near(product(x), x.double() @ dense(w).T)
