import pytest

from tests import shim
from tests.places import places
from unmat._flow import _cuda, smoothing, whole
from unmat._flow._cuda import simplex, warm_start
from unmat._flow._cuda import smoothing as smoothing_kernel

pytest.register_assert_rewrite("tests.flow.oracle")


def force(monkeypatch, words):
    place, *methods = words
    if place == "shim":  # Its time grows with the threads and the rounds.
        monkeypatch.setattr(simplex, "MAX_THREADS", 32 if "team" in methods else 64)
        monkeypatch.setattr(smoothing_kernel, "THREADS", 32)
        monkeypatch.setattr(warm_start, "MAX_THREADS", 64)
        monkeypatch.setattr(smoothing, "_LEAST_ROUNDS", 0)
        monkeypatch.setattr(smoothing, "_MAX_LEVELS", 2)
    if "warm" in methods:
        monkeypatch.setattr(warm_start, "LEAST_NODES", 0)
    if "team" in methods:
        monkeypatch.setattr(simplex, "MAX_SOLO_NODES", 0)
        monkeypatch.setattr(simplex, "NODES_PER_MEMBER", 16)
        monkeypatch.setattr(simplex, "EDGES_PER_MEMBER_THREAD", 1)
        monkeypatch.setattr(smoothing_kernel, "MOST_ARCS_PER_LANE", 4)
    if "edges" in methods:
        monkeypatch.setattr(whole, "MAX_WHOLE_COSTS", 4)
    if place == "shim" and "screen" in methods:
        shim.require_interpreter()
    elif place == "shim":
        monkeypatch.setattr(_cuda, "screen_of", lambda *_: None)


ON_A_GPU = "cuda", "cuda-warm", "cuda-team", "cuda-edges", "cuda-edges-team"
solver = places(force, "reference", "cpu", "cpu-edges", "shim", "shim-warm", "shim-team", *ON_A_GPU)
quick_solver = places(force, "cpu", "cpu-edges", *ON_A_GPU)  # for hundreds of solves, or of points
kernels = places(force, "shim", "cuda")
emulated_edges = places(force, "shim-edges", "shim-edges-team", "shim-edges-screen")
