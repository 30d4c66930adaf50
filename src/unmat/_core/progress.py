"""A line on standard error that shows a long run is alive."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar

QUIET_SECONDS = 2.0  # a shorter run shows nothing

listener: ContextVar[Callable[[int, int], None] | None] = ContextVar("listener", default=None)


def report(done: int, total: int) -> None:
    """Tell the listener, if there is one, how far the work has come."""
    if (listen := listener.get()) is not None:
        listen(done, total)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Drop the reports of the work inside, and let it show nothing of its own."""
    token = listener.set(lambda done, total: None)
    try:
        yield
    finally:
        listener.reset(token)


@contextlib.contextmanager
def showing_progress(activity: str, unit: str) -> Iterator[None]:
    """Show the time taken, and the count of ``unit`` where the work inside reports one.

    It shows nothing under ``UNMAT_QUIET``, or inside another such block, which its reports do not reach.
    """
    if listener.get() is not None or os.environ.get("UNMAT_QUIET", "0") not in ("", "0"):
        with silenced():
            yield
        return
    start, finished, terminal = time.monotonic(), threading.Event(), sys.stderr.isatty()
    detail = ""

    def note(done: int, total: int) -> None:
        nonlocal detail
        detail = f", {done:,} of {total:,} {unit}"

    def show() -> None:
        wait, shown = QUIET_SECONDS, False
        while not finished.wait(wait):
            line = f"{activity}: {time.monotonic() - start:.0f} s{detail}"
            print(f"\r{line}\x1b[K" if terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
            wait, shown = 0.5 if terminal else 10, True
        if shown and terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    token = listener.set(note)
    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        listener.reset(token)
