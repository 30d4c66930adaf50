"""The harness works, and the documented figures are the stored ones. Nothing here asserts a speed."""

import json
import sys

import pytest
import torch

from benchmarks import assignment, attention, exact, report, sparse
from benchmarks.__main__ import main
from unmat.assignment import solve
from unmat.transport import emd_implicit


def test_a_run_writes_its_rows_as_json(tmp_path, monkeypatch):
    output = tmp_path / "run.json"
    arguments = ["assignment", "--device", "cpu", "--only", "all equal 1×64×64", "--output", str(output)]
    monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
    main()
    (row,) = json.loads(output.read_text("utf-8"))["rows"]
    assert row["name"] == "all equal 1×64×64"
    assert report.speedup(row) == row["peers"]["SciPy"] / row["ours"]


def test_a_missing_peer_is_reported_as_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "lap", None)
    row = {"name": "x", "ours": 1.0, "peers": {"lapx": assignment._lapx(torch.rand(1, 2, 2))}}
    assert (
        report.summary(row | {"target": 2, "floor": None, "note": ""})
        == "x; unmat: 1 s; lapx: missing; Target: 2×"
    )


def test_a_wrong_matching_is_not_certified():
    cost = torch.rand(2, 20, 20, dtype=torch.float64)
    assignment.certify(solve(cost), lambda rows: cost[:, rows].clone(), 1e-9)
    with pytest.raises(AssertionError, match="missed the optimum"):
        assignment.certify(solve(cost.flip(1)), lambda rows: cost[:, rows].clone(), 1e-9)


def test_a_plan_for_other_points_is_not_certified():
    (q, k), (a, b) = torch.rand(2, 1, 20, 3), torch.rand(2, 1, 20, dtype=torch.float64).softmax(2)
    exact.certify(emd_implicit(q, k, a, b), q, k, a, b)
    with pytest.raises(AssertionError, match="missed the optimum"):
        exact.certify(emd_implicit(q.flip(1), k, a, b), q, k, a, b)


def test_an_accumulator_that_took_a_batch_twice_is_not_verified():
    trial = sparse.Trial(sparse.Workload(1000, 100), torch.device("cpu"))
    trial.add(trial.batches[0])
    with pytest.raises(AssertionError, match="not close"):
        sparse.verify(trial.acc, trial.stored, trial.batches[0], "sum")


def test_another_querys_tokens_are_not_verified():
    shape = attention.Shape(kv_heads=2, tokens=300, subvectors=16, bits=4, top_k=20)
    context = attention.Context(shape, torch.device("cpu"))
    with pytest.raises(AssertionError, match="the wrong tokens"):
        attention.verify(context.select(context.queries[1]), context.index.scores(context.queries[0]), shape)


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_a_performance_page_shows_the_stored_results(page):
    assert report.filled(page) == page.read_text("utf-8")
