import pytest

from .world import World

GROUPS = [
    pytest.param(("gloo", 2, "cpu"), id="gloo-2"),
    pytest.param(("gloo", 3, "cpu"), id="gloo-3"),
    pytest.param(("gloo", 3, "cuda"), id="gloo-3-cuda", marks=pytest.mark.cuda),  # all on one card
    pytest.param(("nccl", 1, "cuda"), id="nccl-1", marks=pytest.mark.cuda),
]


@pytest.fixture(scope="package")
def worlds():
    started = {}
    yield started
    for world in started.values():
        world.close()


@pytest.fixture(params=GROUPS)
def on_ranks(request, worlds, tmp_path_factory):
    """Runs ``function(here, *arguments)`` on each rank of a group."""
    backend, size, device = request.param

    def run(function, *arguments):
        if backend not in worlds or not worlds[backend].is_open:
            worlds[backend] = World(3 if backend == "gloo" else 1, backend, tmp_path_factory.mktemp("world"))
        worlds[backend].run(function, arguments, size, device)

    return run
