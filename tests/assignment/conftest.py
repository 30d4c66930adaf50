from tests import shim
from tests.places import places
from unmat.assignment import _cpu, _tiles
from unmat.assignment._cpu import race
from unmat.assignment._cuda import implicit, shapes

SHAPES = {"paths": (0, 64), "lists": (1, 64), "team": (3, 32)}


def force(monkeypatch, words):
    place, method = words[0], words[-1]
    if place == "cpu" and method in ("lists", "race"):
        monkeypatch.setattr(_cpu, "MAX_PATH_ROWS", 0)
        monkeypatch.setattr(race, "PASSES_BEFORE_RACE", 1 if method == "race" else 10**9)
    elif place != "cpu" and method in SHAPES:
        monkeypatch.setattr(shapes, "tuned_shape", lambda *_: SHAPES[method])
    if method in ("tiles", "screen"):
        monkeypatch.setattr(_tiles, "MAX_WHOLE_COSTS", 0)
        monkeypatch.setattr(_cpu, "TILE_ELEMENTS", 1 << 14)
        monkeypatch.setattr(implicit, "TILE_ELEMENTS", 1 << 12)
    if method == "screen":
        if place == "shim":
            shim.require_interpreter()
        monkeypatch.setattr(implicit, "MIN_SCREENED_COSTS", 1)


KERNELS = [f"{place}-{method}" for place in ("shim", "cuda") for method in SHAPES]
IMPLICIT = ("cpu", "cpu-tiles", "shim", "shim-tiles", "shim-screen", "cuda", "cuda-tiles", "cuda-screen")
solver = places(force, "reference", "cpu-paths", "cpu-lists", "cpu-race", *KERNELS)
list_solver = places(force, "cpu-lists", "shim-lists", "shim-team", "cuda-lists", "cuda-team")
implicit_solver = places(force, "reference", *IMPLICIT)
