"""Numba's cache when the disk fails it, short work in threads, and Ctrl-C."""

import os
import runpy
import signal
import subprocess
import sys
import threading

import numba
import pytest
import torch

from unmat._runtime.cpu import WORK_PER_CALL, run_in_threads
from unmat.assignment import _cpu, solve
from unmat.assignment._cpu import lists

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")

PROGRAM = """
from unmat._runtime.cpu import jit
@jit
def loop(x):
    return x + {}
"""


@pytest.fixture
def run_loop(tmp_path, monkeypatch):
    """Each run makes the function anew, so all that it has of the last is on the disk."""
    import resource

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))

    def run(addend, most_bytes=None):
        script, text = tmp_path / "script.py", PROGRAM.format(addend)
        if not script.exists() or script.read_text() != text:
            script.write_text(text)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        loop = runpy.run_path(str(script), run_name="__main__")["loop"]
        resource.setrlimit(
            resource.RLIMIT_FSIZE, (limits[0] if most_bytes is None else most_bytes, limits[1])
        )
        try:
            value, hits = loop(1), sum(loop.stats.cache_hits.values())
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert value == 1 + addend
        return bool(hits)

    return run


@posix
@pytest.mark.parametrize("suffix", ["nbi", "nbc"], ids=["index", "code"])
def test_a_truncated_file_in_numbas_cache_costs_one_compilation(run_loop, tmp_path, suffix):
    run_loop(1)
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(file.read_bytes()[:100])
    assert [run_loop(1), run_loop(1)] == [False, True]


@posix
def test_a_full_disk_costs_a_compilation_and_revives_no_older_code(run_loop, tmp_path):
    run_loop(1, 0)
    run_loop(1)
    (index,), (code,) = tmp_path.rglob("*.nbi"), tmp_path.rglob("*.nbc")
    run_loop(20, (index.stat().st_size + code.stat().st_size) // 2)  # room for the index alone
    assert not run_loop(20)


@pytest.fixture(params=[1, 2], ids=["one thread", "two threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    yield request.param
    signal.signal(signal.SIGINT, handler)
    torch.set_num_threads(before)


class Keyboard:
    """Presses Ctrl-C in the first task, and holds the tasks of other threads until the caller has heard."""

    def __init__(self):
        self.heard, self.first, self.threads = threading.Event(), threading.Lock(), set()

    def press(self):
        if threading.current_thread() is not threading.main_thread():
            self.threads.add(threading.current_thread())
        if self.first.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        assert self.heard.wait(60)

    def interrupt(self, call):
        with pytest.raises(KeyboardInterrupt):
            call()
        self.heard.set()
        for thread in list(self.threads):
            thread.join()


@posix
@pytest.mark.parametrize("worst", [WORK_PER_CALL, 100 * WORK_PER_CALL], ids=["short", "long"])
def test_ctrl_c_waits_for_no_task_and_starts_no_more(threads, worst):
    keyboard, started = Keyboard(), []

    def task(start, stop):
        started.extend(range(start, stop))
        keyboard.press()

    keyboard.interrupt(lambda: run_in_threads(task, 40, 10**6, worst))
    assert 1 <= len(started) <= threads


@posix
def test_ctrl_c_ends_a_batch_after_one_problem_a_thread(threads, monkeypatch):
    keyboard, started = Keyboard(), []
    monkeypatch.setattr(
        _cpu, "solve_batch", lambda *call: (started.extend(range(*call[-2:])), keyboard.press())
    )
    keyboard.interrupt(lambda: solve(torch.rand(40, 1000, 1000)))
    assert 1 <= len(started) <= threads


@posix
def test_ctrl_c_ends_large_problems_that_are_under_way(threads, monkeypatch):
    keyboard, phases, phase = Keyboard(), [], lists.ListSolver._phase
    monkeypatch.setattr(
        lists.ListSolver, "_phase", lambda self: (phases.append(self), keyboard.press(), phase(self))[-1]
    )
    keyboard.interrupt(lambda: solve(torch.rand(4, 1300, 1300)))
    assert 1 <= len(phases) <= threads


@pytest.fixture
def six_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(6)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("wanted", [2, 3, 6])
def test_short_work_takes_as_many_threads_as_it_can_feed_and_may_nest(six_threads, wanted):
    arrived, used, done = threading.Barrier(wanted, timeout=60), set(), []

    def task(start, stop):
        if threading.get_ident() not in used:
            used.add(threading.get_ident())
            arrived.wait()
        for item in range(start, stop):
            run_in_threads(lambda a, b, item=item: done.extend(range(4 * item + a, 4 * item + b)), 4, 10**5)

    run_in_threads(task, 50, wanted * 2000)
    assert (len(used), sorted(done)) == (wanted, list(range(200)))


@pytest.mark.parametrize("on_caller", [True, False])
def test_an_error_in_any_thread_of_short_work_reaches_the_caller(six_threads, on_caller):
    arrived, caller = threading.Barrier(2, timeout=60), threading.get_ident()

    def task(start, stop):
        arrived.wait()
        if (threading.get_ident() == caller) == on_caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        run_in_threads(task, 2, 10**5)


FORKING = """
import os, sys, torch
torch.set_num_threads(2)

def by_pytorch():
    torch.ones(10**6).exp()

def by_unmat():
    from unmat._runtime.cpu import run_in_threads
    run_in_threads(lambda start, stop: None, 2, 10**5)

first, second = (globals()[name] for name in sys.argv[1:])
first()
if os.fork() == 0:
    import signal
    signal.alarm(60)
    second()
    os._exit(0)
assert os.wait()[1] == 0
first()
"""


@posix
@pytest.mark.parametrize("steps", ["by_pytorch by_unmat", "by_unmat by_pytorch", "by_unmat by_unmat"])
def test_a_fork_does_not_wait_for_its_parents_threads(steps):
    subprocess.run([sys.executable, "-c", FORKING, *steps.split()], check=True, timeout=120)
