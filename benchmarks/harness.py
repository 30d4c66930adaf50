"""How every family is timed: warm, by the median, with ours and the peers in one process."""

import functools
import importlib
import importlib.metadata
import itertools
import os
import platform
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

Call = Callable[[], object]


@dataclass
class Row:
    """One workload. Times are in seconds; a peer that gave none has the reason instead."""

    name: str
    group: str
    ours: float
    peers: dict[str, float | str] = field(default_factory=dict)
    target: float | None = None  # the speed-up wanted over the fastest peer
    floor: float | None = None  # the time that the hardware's ceiling allows
    note: str = ""


def optional(module: str) -> ModuleType | None:
    """Import a peer, or return None if it is not installed."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def wall_time(calls: list[Call], device: torch.device, budget: float = 0.5) -> float:
    """Return the median time of one call and the wait for it, Python included. The calls take turns.

    The first call is a warm-up, unless it is on the CPU and uses up the budget by itself.
    """

    turns = itertools.cycle(calls)

    def once() -> float:
        call = next(turns)
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    first = once()
    if device.type == "cpu" and first > 4 * budget:
        return first
    times = [once()]
    while len(times) < 1000 and sum(times) < (4 * budget if len(times) < 3 else budget):
        times.append(once())
    return statistics.median(times)


def first_call(call: Call, device: torch.device) -> tuple[Any, float, str]:
    """Return a waiting call's result and time and, on a GPU, a note of the memory that it took."""
    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    start, result = time.perf_counter(), call()
    seconds = time.perf_counter() - start
    note = (
        f"{(torch.cuda.max_memory_allocated() - before) / 2**20:,.0f} MiB above the inputs" if on_gpu else ""
    )
    return result, seconds, note


def wall_times(entries: dict[str, tuple[list[Call], torch.device]]) -> dict[str, float]:
    """Time several contenders. The quick ones take nine turns each, since a host's speed drifts."""
    times = {name: [wall_time(*entry)] for name, entry in entries.items()}
    quick = [name for name in entries if times[name][0] < 2e-3]
    for name in quick * 8:
        times[name].append(wall_time(*entries[name], budget=0.1))
    return {name: statistics.median(turns) for name, turns in times.items()}


def graph_time(calls: list[Call], replays: int = 15) -> float:
    """Return the median time per call when the calls are replayed from one CUDA graph."""
    for call in calls:
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3 / len(calls))
    return statistics.median(times)


def graph_times(contenders: dict[str, list[Call]]) -> dict[str, float]:
    """Time several contenders from graphs. They take three turns each, since a card's clock drifts."""
    turns = [{name: graph_time(calls, 7) for name, calls in contenders.items()} for _ in range(3)]
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


def device_time(call: Call, repeats: int = 3) -> float:
    """Return the GPU's median time for a call, without the cost of capturing a graph."""
    call()
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(1_000_000)  # keeps the GPU busy until the host has queued everything
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return statistics.median(times)


def copy_bandwidth() -> float:
    """Measure the bytes per second, read and written, of a large copy on the GPU."""
    source = torch.rand(1 << 28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / graph_time([lambda: target.copy_(source)])


@functools.cache
def best_bandwidth() -> float:
    """Measure the faster of copying and summing."""
    numbers = torch.rand(1 << 29, device="cuda")
    return max(copy_bandwidth(), numbers.nbytes / graph_time([numbers.sum] * 4))


def matmul_rate() -> float:
    """Measure the floating-point operations per second of a large float16 product on the GPU."""
    a = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    return 2 * 8192**3 / graph_time([lambda: a @ a])


def describe_machine(device: torch.device, packages: tuple[str, ...]) -> dict[str, str]:
    """Name the hardware and the versions that a run used."""
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if "model name" in line] if info.exists() else []
    machine = {"CPU": f"{names[0].split(': ')[1] if names else platform.processor()}, {os.cpu_count()} cores"}
    if device.type == "cuda":
        machine = {"GPU": torch.cuda.get_device_name(), **machine}
    for package in ("torch", *packages):
        try:
            machine[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            machine[package] = "missing"
    return machine
