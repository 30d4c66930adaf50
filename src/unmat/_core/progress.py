"""Lets a command-line program follow a solver that loops on the host."""

from collections.abc import Callable
from contextvars import ContextVar

listener: ContextVar[Callable[[int, int], None] | None] = ContextVar("listener", default=None)


def report(done: int, total: int) -> None:
    """Tell the listener, if there is one, how far the solver has come."""
    if (listen := listener.get()) is not None:
        listen(done, total)
