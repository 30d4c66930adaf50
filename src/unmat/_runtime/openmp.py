"""Borrows PyTorch's OpenMP threads for short work.

Threads of our own take over 100 µs to start, and then compete with these, which spin after every operator.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import binding, ir
from numba.core.compiler_lock import global_compiler_lock

_FORKED_WITHOUT_EXEC = 0x40  # among Linux's flags of a process
_SOFT_PAUSE = 1

_run_job = ctypes.CFUNCTYPE(None, ctypes.py_object)(lambda job: job())


class _Call(ctypes.Structure):
    _fields_ = (("threads", ctypes.c_ssize_t), ("job", ctypes.py_object))


def _compile_gate(library: ctypes.CDLL) -> Any:
    """Return an engine whose ``gate`` takes a ``_Call``, and runs its job on the team's first threads.

    OpenMP ends the threads that a smaller team leaves out, so all start. The gate spares the rest the GIL.
    """
    module, word, number = ir.Module(), ir.IntType(64), ir.IntType(32)
    gate = ir.Function(module, ir.FunctionType(ir.VoidType(), [word.as_pointer()]), "gate")
    builder = ir.IRBuilder(gate.append_basic_block())

    def call(function: Any, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments]).as_pointer()
        return builder.call(
            builder.inttoptr(word(ctypes.cast(function, ctypes.c_void_p).value), kind), arguments
        )

    threads, job = (builder.load(builder.gep(gate.args[0], [word(field)])) for field in range(2))
    with builder.if_then(
        builder.icmp_signed("<", builder.zext(call(library.omp_get_thread_num, number), word), threads)
    ):
        call(_run_job, ir.VoidType(), job)
    builder.ret_void()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine


class Team:
    """The OpenMP threads of whichever thread calls it."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._start, self._end = library.GOMP_parallel_start, library.GOMP_parallel_end
        with global_compiler_lock:
            self._engine = _compile_gate(library)
            self._gate = ctypes.c_void_p(self._engine.get_function_address("gate"))
        # A child would wait for ever for the threads that we started, in its first parallel operator.
        os.register_at_fork(before=functools.partial(library.omp_pause_resource_all, _SOFT_PAUSE))

    def run(self, work: Callable[[], None], threads: int) -> None:
        """Call ``work`` on that many threads, of which this is one, and wait for them all."""
        errors: list[BaseException] = []

        def job() -> None:
            try:
                work()
            except BaseException as error:
                errors.append(error)

        call = ctypes.pointer(_Call(threads, job))
        try:  # Python can raise KeyboardInterrupt as the first call returns, but not before it.
            self._start(self._gate, call, 0)
            work()
        finally:
            self._end()
        if errors:
            raise errors[0]


@functools.cache
def _team_of(process: int) -> Team | None:
    status = Path("/proc/self/stat")
    if not status.exists() or int(status.read_bytes().rpartition(b")")[2].split()[6]) & _FORKED_WITHOUT_EXEC:
        return None
    library = ctypes.CDLL(None)
    return (
        Team(library)
        if hasattr(library, "GOMP_parallel_start") and hasattr(library, "omp_pause_resource_all")
        else None
    )


def openmp_team() -> Team | None:
    """Return the team on Linux, but not in a fork, where OpenMP may still count on its parent's threads."""
    return _team_of(os.getpid())
