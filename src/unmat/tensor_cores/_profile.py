"""``profile``."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch.autograd import DeviceType  # type: ignore[attr-defined]
from torch.autograd.profiler_util import FunctionEvent
from torch.profiler import ProfilerActivity

from .._runtime.torch_compat import has_primary_context
from ._evidence import Verdict, by_name, by_ptx, find_ptx

_SHOWN_NAME = 60


@dataclass(frozen=True)
class KernelUse:
    """A kernel, its launches and their total time on the GPU, and whether it uses Tensor Cores."""

    name: str
    calls: int
    microseconds: float
    verdict: Verdict
    evidence: str


@dataclass(frozen=True, repr=False)
class Profile:
    """The kernels that a call ran, longest first. It prints as a table."""

    kernels: tuple[KernelUse, ...]

    def microseconds(self, verdict: Verdict | str | None = None) -> float:
        """Return the time of the kernels with this verdict, or of all."""
        wanted = list(Verdict) if verdict is None else [Verdict(verdict)]
        return sum(kernel.microseconds for kernel in self.kernels if kernel.verdict in wanted)

    def __repr__(self) -> str:
        if not self.kernels:
            return "No GPU kernel was recorded."
        lines = [f"{'µs':>10} {'calls':>6}  {'verdict':9} {'kernel':{_SHOWN_NAME}}  evidence"]
        lines += [
            f"{use.microseconds:10.1f} {use.calls:6}  {use.verdict:9} "
            f"{use.name:{_SHOWN_NAME}.{_SHOWN_NAME}}  {use.evidence}"
            for use in self.kernels
        ]
        lines.append(", ".join(f"{verdict}: {self.microseconds(verdict):.1f} µs" for verdict in Verdict))
        return "\n".join(lines)


def summarise(events: Iterable[FunctionEvent]) -> Profile:
    """Total the profiler's kernel events by name, and judge each."""
    times: dict[str, list[float]] = {}
    for event in events:
        is_kernel = not event.is_user_annotation and not event.name.startswith(("Memcpy ", "Memset "))
        if event.device_type == DeviceType.CUDA and is_kernel:
            times.setdefault(event.name, []).append(event.time_range.elapsed_us())
    ptx = find_ptx(times)
    kernels = [
        KernelUse(name, len(spans), sum(spans), *(by_ptx(name, ptx[name]) if name in ptx else by_name(name)))
        for name, spans in times.items()
    ]
    return Profile(tuple(sorted(kernels, key=lambda use: -use.microseconds)))


def _finish_queued_work() -> None:
    for index in range(torch.cuda.device_count()):
        # Waiting on an unused GPU would take some of its memory.
        if has_primary_context(index):
            torch.cuda.synchronize(index)


def profile(fn: Callable[[], object]) -> Profile:
    """Call ``fn`` once, and list the GPU kernels that it ran, each with its time, verdict and evidence.

    Call ``fn`` yourself beforehand, so that compiling and tuning are left out. With no GPU the list is empty.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function of no arguments; got {type(fn).__name__}.")
    if not torch.cuda.is_available():
        fn()
        return Profile(())
    _finish_queued_work()
    with torch.profiler.profile(activities=[ProfilerActivity.CUDA]) as recording:
        fn()
        _finish_queued_work()
    return summarise(recording.events() or ())
