"""Numba compilation and threads for the CPU paths. Import it only when such a path runs."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import numba
import torch
from numba.core.caching import FunctionCache
from numba.extending import register_jitable

from .openmp import openmp_team
from .sizes import cdiv

register_jitable(cdiv)

# Starting and joining threads costs about as much as this many simple array operations.
_WORK_PER_THREAD = 100_000
# Python sees Ctrl-C only between compiled calls, so each is kept to a fraction of a second.
WORK_PER_CALL = 1 << 26

_cancelled: ContextVar[threading.Event | None] = ContextVar("unmat_cancelled", default=None)


class _DispensableCache(FunctionCache):  # type: ignore[misc]
    """Numba's cache on disk, except that a damaged or unwritable one costs only a compilation."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # Unpickling a damaged file can raise any kind.
            self._forget()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        try:
            super().save_overload(signature, compiled)
        except Exception:
            self._forget()  # The index is written first, and may now name an older function's code.

    def _forget(self) -> None:
        with contextlib.suppress(OSError):
            self.flush()


def jit(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Compile ``function`` at first use, to run without the GIL."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    with contextlib.suppress(RuntimeError):  # Numba found no writable folder.
        dispatcher._cache = _DispensableCache(function)
    return dispatcher


def jit_with_sums_in_any_order(function: Callable[..., Any]) -> Callable[..., Any]:
    """Also let the compiler vectorise sums of floats. NaN and infinity keep their meaning."""
    return jit(function, fastmath={"reassoc"})


def stop_if_cancelled() -> None:
    """End a task of ``run_in_threads`` whose caller has gone. One that loops in Python calls this."""
    if (cancelled := _cancelled.get()) is not None and cancelled.is_set():
        raise CancelledError


def run_in_threads(
    task: Callable[[int, int], None], count: int, work_per_item: int, worst_per_item: int = 0
) -> None:
    """Call ``task(start, stop)`` on pieces of ``range(count)``, on up to PyTorch's thread count.

    ``worst_per_item`` is for work that depends on the values. After Ctrl-C a piece may still be running, so
    a task must write only to memory that is this call's own.

    Our own threads live for one call: a lasting pool, like Numba's, is dead in a forked worker.
    """
    worst = max(work_per_item, worst_per_item)
    if count * work_per_item < 2 * _WORK_PER_THREAD and count * worst <= WORK_PER_CALL:
        task(0, count)
        return
    threads = max(1, min(count, count * work_per_item // _WORK_PER_THREAD, torch.get_num_threads()))
    # Items take uneven time; spare pieces even it out.
    pieces = min(count, max(4 * threads if threads > 1 else 1, cdiv(count * worst, WORK_PER_CALL)))
    edges = [count * piece // pieces for piece in range(pieces + 1)]
    # An item that can take seconds goes to a thread even when alone, which leaves this one free to listen.
    if threads == 1 and worst <= 16 * WORK_PER_CALL:
        for start, stop in pairwise(edges):
            stop_if_cancelled()
            task(start, stop)
        return
    cancelled, waiting = threading.Event(), iter(list(pairwise(edges)))

    def work() -> None:
        try:
            for start, stop in waiting:
                stop_if_cancelled()
                task(start, stop)
        finally:
            deque(waiting, maxlen=0)  # After an error, no thread starts another piece.

    # This thread takes a share of a short call, in which it need not listen for Ctrl-C.
    helps = count * worst <= WORK_PER_CALL
    if helps and (team := openmp_team()):
        team.run(work, threads)
        return
    pool = ThreadPoolExecutor(threads, initializer=_cancelled.set, initargs=(cancelled,))
    try:
        futures = [pool.submit(work) for _ in range(threads - helps)]
        if helps:
            work()
        for future in as_completed(futures):
            future.result()
    except BaseException:
        cancelled.set()
        pool.shutdown(wait=False, cancel_futures=True)
        raise
    pool.shutdown()
