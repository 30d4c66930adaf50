"""Which kernel solves a batch of a given size, and its launch shape."""

import functools
import json
from pathlib import Path
from typing import NamedTuple

import torch

from .._runtime import launch
from . import _cuda_tasks as tasks

TABLE_FILE = Path(__file__).with_name("launch_shapes.json")


class Shape(NamedTuple):
    """A tuned choice. ``team`` is the number of blocks on a problem, or 0 for the path kernel."""

    team: int
    threads: int


class Plan(NamedTuple):
    """A ``Shape`` fitted to a batch and a device."""

    team: int
    threads: int
    shared_bytes: int
    workspace_stride: int  # bytes per problem


@functools.cache
def _table() -> list[dict[str, int]]:
    return json.loads(TABLE_FILE.read_text("utf-8"))["shapes"]


def tuned_shape(batch: int, short: int, long: int) -> Shape:
    """Return the shape of the tuned size that is nearest by ratios."""

    def ratio(a: int, b: int) -> float:
        return max(a / b, b / a)

    def remoteness(row: dict[str, int]) -> float:
        return ratio(short, row["short"]) ** 4 * ratio(long, row["long"]) ** 3 * ratio(batch, row["batch"])

    nearest = min(_table(), key=remoteness)
    return Shape(nearest["team"], nearest["threads"])


def fit(shape: Shape, batch: int, short: int, long: int, dtype: torch.dtype, limits: launch.Limits) -> Plan:
    """Adjust a shape to what the problem needs and the device allows, and size its memory."""
    whole = tasks.path_state_bytes(short, long, dtype)
    if shape.team == 0 and short <= tasks.MAX_PATH_ROWS and whole <= limits.shared_bytes:
        return Plan(0, min(shape.threads, tasks.MAX_PATH_THREADS), whole, 0)
    team = max(1, min(shape.team, limits.multiprocessors // batch, tasks.MAX_TEAM))
    threads = min(shape.threads, tasks.MAX_LIST_THREADS) if shape.team else 256
    # Blocks that will share a multiprocessor also share its memory, of which each loses 1 KiB.
    neighbours = min(-(-batch // limits.multiprocessors), tasks.MAX_LIST_THREADS // threads)
    room = (limits.shared_bytes + 1024) // neighbours - 1024
    state = tasks.list_state_bytes(short, long)
    shared = tasks.LIST_KERNEL_BYTES if team > 1 else min(tasks.LIST_KERNEL_BYTES + state, room)
    ids = (4 * (short + long) + 15) // 16 * 16
    return Plan(team, threads, shared, ids if shared == tasks.LIST_KERNEL_BYTES + state else ids + state)


def plan_for(batch: int, n: int, m: int, dtype: torch.dtype, device: torch.device) -> Plan:
    """Return how to solve ``batch`` problems of n × m."""
    short, long = min(n, m), max(n, m)
    return fit(tuned_shape(batch, short, long), batch, short, long, dtype, launch.device_limits(device))
