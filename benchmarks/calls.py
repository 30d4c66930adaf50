"""What a call costs apart from its kernels: the host's time to queue it, and a new machine's first one."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

from unmat import assignment, attention, nn, sketch, transport

from .harness import Call, Row
from .report import duration

PACKAGES = ("triton",)
FIRST_CALLS = {
    "solve 1024×1024": "unmat.assignment.solve(x[:1024].repeat(1, 16))",
    "solve_implicit 10,000×10,000, D = 64": "unmat.assignment.solve_implicit(x, y)",
    "sinkhorn 1024×1024": "unmat.transport.sinkhorn(x[:1024].repeat(1, 16), epsilon=0.1)",
}
_PROGRAM = """import time, torch, unmat
x, y = torch.rand(2, 10_000, 64, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
{}
torch.cuda.synchronize()
print(time.perf_counter() - start)
"""


def queue_times(calls: list[Call]) -> list[float]:
    """Time runs that are too short to fill the GPU's queue, in turns, since a host's speed drifts."""

    def run(call: Call) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        return (time.perf_counter() - start) / 100

    turns = [[run(call) for call in calls] for _ in range(21)]
    return [statistics.median(times) for times in zip(*turns[1:], strict=True)]


def _queued(device: torch.device) -> Iterator[tuple[str, Call, str, Call]]:
    rand, half = partial(torch.rand, device=device), {"device": device, "dtype": torch.bfloat16}
    dense, two = torch.nn.Linear(1024, 1024, **half), torch.nn.Linear(1024, 1024, **half)
    for batch in (1, 16):
        x, coded = torch.rand(1, batch, 1024, **half), nn.LatticeLinear.from_linear(dense)
        yield f"LatticeLinear, batch {batch}", partial(coded, x), "nn.Linear", partial(dense, x)
    for width in (64, 256):
        x, layer = torch.rand(128, 1024, **half), nn.SKLinear(1024, 1024, width, **half)
        yield f"SKLinear, width {width}", partial(layer, x), "two nn.Linear", lambda x=x: two(dense(x))
    calls, fixed = {}, {"epsilon": 0.1, "max_iterations": 1, "tolerance": None, "check": False}
    for name, cost in (("4×16×16", rand(4, 16, 16)), ("1024×1024", 1 - torch.eye(1024, device=device))):
        calls[f"solve {name}"] = partial(assignment.solve, cost, check=False)
        calls[f"sinkhorn {name}"] = partial(transport.sinkhorn, cost, **fixed)
    for keys in (2048, 32_768):
        index = attention.PQIndex.build(torch.randn(1, 8, keys, 128, **half))
        calls[f"select from {keys:,} keys"] = partial(
            index.select, torch.randn(1, 32, 128, **half), top_k=128
        )
    for kind in (sketch.SRHTSketch, sketch.RademacherSketch):
        calls[f"{kind.__name__} 8×1024→128"] = partial(kind(1024, 128, device=device), rand(8, 1024))
    for name, call in calls.items():
        yield name, call, "x.add(1)", partial(rand(8).add, 1)


def _python(folder: str, *arguments: str) -> str:
    caches = {"UNMAT_CACHE_DIR": folder, "TRITON_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
    return subprocess.check_output([sys.executable, *arguments], env=os.environ | caches, text=True)


def _first_calls(names: list[str]) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as filled:
        _python(filled, "-m", "unmat", "compile")
        for name in names:
            program = "-c", _PROGRAM.format(FIRST_CALLS[name])
            with tempfile.TemporaryDirectory() as empty:
                cold = float(_python(empty, *program))
            compiled, again = (duration(float(_python(filled, *program))) for _ in range(2))
            note = f"{compiled} after `unmat compile`; {again} with Triton's cache too"
            yield Row(name, "The first call on a new machine", cold, note=note)


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    if device.type != "cuda":
        raise SystemExit("This benchmark needs a GPU.")
    torch.manual_seed(0)
    with torch.no_grad():
        for name, ours, peer, theirs in _queued(device):
            if wanted(name):
                times = queue_times([ours, theirs])
                yield Row(name, f"The host's time, beside {peer}", times[0], {peer: times[1]})
    if names := [name for name in FIRST_CALLS if wanted(f"first {name}")]:
        yield from _first_calls(names)
