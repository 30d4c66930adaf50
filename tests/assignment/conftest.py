from tests import shim
from tests.places import places
from unmat._flow._cuda.screen import screen_of
from unmat.assignment import _cpu, _matching, _solve, _tiles
from unmat.assignment._cpu import race
from unmat.assignment._cuda import direct_costs, implicit, large, shapes

SHAPES = {"paths": (shapes.PATHS, 64), "jv": (shapes.JV, 64), "lists": (1, 64), "team": (3, 32)}


def force(monkeypatch, words):
    place, method = words[0], words[-1]
    if words[1:]:
        for name in ("race.PASSES_BEFORE_EDGES", "PASSES_BEFORE_EDGES", "PASSES_IN_FEW_DIMENSIONS"):
            monkeypatch.setattr(f"{_cpu.__name__}.{name}", 1 if "edges" in words else 10**9)
    if "edges" in words:
        if place == "shim":  # whose rounds are slow. Shortest paths then have more to do.
            monkeypatch.setattr(_matching, "_LEAST_ROUNDS", 100)
        for name in ("STORED_PASSES", "STREAMED_PASSES", "STREAMED_COSTS", "MIN_STEERED_COSTS"):
            monkeypatch.setattr(large, name, 1)
        monkeypatch.setattr(_solve, "MIN_STEERED_COSTS", 1)
        monkeypatch.setattr(large, "screen_of", screen_of if method == "screen" else lambda *_: None)
        monkeypatch.setattr(implicit, "screen_of", large.screen_of)
    if method in ("held", "tiles", "screen"):
        monkeypatch.setattr(_tiles, "MAX_WHOLE_COSTS", 0)
        monkeypatch.setattr(large, "most_held", lambda device: 10**9 * (method == "held"))
    if place == "cpu" and method in ("lists", "race", "edges"):
        monkeypatch.setattr(_cpu, "MAX_PATH_ROWS", 0)
        monkeypatch.setattr(race, "PASSES_BEFORE_RACE", 1 if method == "race" else 10**9)
    elif place != "cpu" and method in SHAPES:
        monkeypatch.setattr(shapes, "tuned_shape", lambda *_: SHAPES[method])
    if method in ("tiles", "screen"):
        monkeypatch.setattr(_cpu, "MAX_HELD_COSTS", 0)
        monkeypatch.setattr(_cpu, "TILE_ELEMENTS", 1 << 14)
        monkeypatch.setattr(implicit, "TILE_ELEMENTS", 1 << 12)
    if method == "product":
        monkeypatch.setattr(direct_costs, "MAX_DIMENSIONS", 0)
        monkeypatch.setattr(direct_costs, "MAX_TERMS", 0)
    if method == "screen":
        if place == "shim":
            shim.require_interpreter()
        monkeypatch.setattr(implicit, "MIN_SCREENED_COSTS", 1)


KERNELS = [f"{place}-{method}" for place in ("shim", "cuda") for method in SHAPES]
IMPLICIT = ("cpu", "cpu-tiles", "shim", "shim-tiles", "shim-screen", "cuda", "cuda-tiles", "cuda-screen")
EDGES = ["cpu-edges-held", "cpu-edges-tiles", "shim-edges-tiles", "shim-edges-screen"]
EDGES += [f"cuda-edges-{method}" for method in ("held", "tiles", "screen")]
solver = places(force, "reference", "cpu-paths", "cpu-lists", "cpu-race", "cpu-edges", *KERNELS)
list_solver = places(force, "cpu-lists", "shim-lists", "shim-team", "cuda-lists", "cuda-team")
jv_solver = places(force, "shim-jv", "cuda-jv")
implicit_solver = places(
    force, "reference", *IMPLICIT, "cpu-edges-tiles", "shim-edges-held", "cuda-product", *EDGES[-3:]
)
stored_edge_solver = places(force, "cpu-edges", "shim-edges", "cuda-edges")
edge_solver = places(force, *EDGES)
graph_solver = places(force, "reference", "cpu", "cuda")
emulated_graph_solver = places(force, "shim")
