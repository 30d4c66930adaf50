"""A line on standard error that shows a long run is alive."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

QUIET_SECONDS = 2.0  # a shorter run shows nothing


@dataclass
class _Count:
    done: int = 0
    total: int | None = None

    def describe(self, unit: str) -> str:
        if self.total is None:
            return f", {self.done:,} {unit}" if self.done else ""
        return f", {self.done:,} of {self.total:,} {unit}"


_count: ContextVar[_Count | None] = ContextVar("unmat_progress", default=None)


def report(done: int, total: int) -> None:
    """Say how far the work has come."""
    if (count := _count.get()) is not None:
        count.done, count.total = done, total


def add(amount: int) -> None:
    """Count work whose total nobody knows."""
    if (count := _count.get()) is not None:
        count.done += amount


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop the reports of the work inside, and let it show nothing of its own."""
    token = _count.set(_Count())
    try:
        yield
    finally:
        _count.reset(token)


@contextlib.contextmanager
def showing_progress(activity: str, unit: str) -> Iterator[None]:
    """Show the time taken, and the count of ``unit`` where the work inside reports one.

    It shows nothing under ``UNMAT_QUIET``, or inside another such block, which its reports do not reach.
    """
    if _count.get() is not None or os.environ.get("UNMAT_QUIET", "0") not in ("", "0"):
        with silenced():
            yield
        return
    start, finished, terminal = time.monotonic(), threading.Event(), sys.stderr.isatty()
    count = _Count()

    def show() -> None:
        wait, shown = QUIET_SECONDS, False
        while not finished.wait(wait):
            line = f"{activity}: {time.monotonic() - start:.0f} s{count.describe(unit)}"
            print(f"\r{line}\x1b[K" if terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
            wait, shown = 0.5 if terminal else 10, True
        if shown and terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    token = _count.set(count)
    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        _count.reset(token)
