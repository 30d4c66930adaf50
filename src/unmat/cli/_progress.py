"""A line on standard error that shows a long run is alive."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from .._core import progress

QUIET_SECONDS = 2.0  # a shorter run shows nothing


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    """Show the time taken, and the rows matched so far where the solver reports them."""
    start, finished, terminal = time.monotonic(), threading.Event(), sys.stderr.isatty()
    detail = ""

    def note(done: int, total: int) -> None:
        nonlocal detail
        detail = f", {done:,} of {total:,} matched"

    def show() -> None:
        wait, shown = QUIET_SECONDS, False
        while not finished.wait(wait):
            line = f"solving: {time.monotonic() - start:.0f} s{detail}"
            print(f"\r{line}\x1b[K" if terminal else f"{line}\n", end="", file=sys.stderr, flush=True)
            wait, shown = 0.5 if terminal else 10, True
        if shown and terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    token = progress.listener.set(note)
    thread = threading.Thread(target=show, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
        progress.listener.reset(token)
