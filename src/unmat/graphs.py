"""CUDA graphs for problems whose size changes from call to call, and copies that overlap solving."""

import bisect
import copy
import dataclasses
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from ._core.checks import checked_count
from ._core.padding import PADDINGS, Padding
from ._runtime import INTERCEPTOR
from ._runtime.streams import undisturbed_capture
from ._runtime.torch_compat import current_raw_stream, tree_map

__all__ = ["bucketed", "prefetch"]

_MAX_GRAPHS = 32

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _capture(run: Callable[[], Tensor], device: torch.device) -> Callable[[], Tensor]:
    """Return a function that repeats ``run`` on the current stream, into the same tensor every time."""
    run()  # Kernels are compiled and loaded outside the capture.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    capture = torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local")
    with undisturbed_capture(), torch.cuda.device(device), capture:
        result = run()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def _current_stream(device: torch.device) -> int | None:
    """Return the stream that a graph would replay on, or None where none can."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return None
    return current_raw_stream(device.index)


class _Buckets:
    """Runs a solver's operator from the graph of the next larger size."""

    def __init__(self, sizes: list[int]) -> None:
        self.sizes = sizes
        self.graphs: OrderedDict[object, tuple[Padding, Callable[[], Tensor]]] = OrderedDict()
        self.lock = threading.Lock()

    def __call__(self, name: str, run: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        padding = PADDINGS.get(name)
        stream = None if padding is None else _current_stream(arguments[0].device)
        if padding is None or stream is None:
            return run(*arguments)
        n, m = padding.sides(arguments)
        if min(n, m, len(arguments[0])) == 0 or max(n, m) > self.sizes[-1]:
            return run(*arguments)
        bucket = self.sizes[bisect.bisect_left(self.sizes, n)], self.sizes[bisect.bisect_left(self.sizes, m)]
        variant = padding.variant(arguments, *bucket)
        if variant is None:
            return run(*arguments)
        # Each stream has its own buffers, since nothing orders one stream's use of them after another's.
        key = (name, arguments[0].device, stream, bucket, variant)
        with self.lock:
            if key in self.graphs:
                self.graphs.move_to_end(key)
                buffers, replay = self.graphs[key]
                buffers.fill(arguments)
            else:
                if len(self.graphs) == _MAX_GRAPHS:
                    self.graphs.popitem(last=False)
                with torch.inference_mode(False):  # or the buffers could not be filled outside it
                    buffers = padding(arguments, *bucket)
                    buffers.fill(arguments)
                    replay = _capture(functools.partial(run, *buffers.arguments), arguments[0].device)
                self.graphs[key] = buffers, replay
            return buffers.cut(replay(), n, m)


def bucketed(
    solver: Callable[_Arguments, _Result], sizes: Iterable[int] = (512, 1024, 2048)
) -> Callable[_Arguments, _Result]:
    """Wrap an assignment or transport solver so that it replays a few CUDA graphs, whatever the sizes.

    Each side is padded with masked points to the next of ``sizes``. The result is that of the direct
    call, to rounding, with the same gradients, and later calls do not overwrite it. Each bucket,
    batch size, dtype and set of options is captured at its first use, and the latest 32 are kept.

    These run directly: CPU tensors, a side above the last size, and implicit problems so large that
    they loop on the host.

    Args:
        solver: A solver, or any function that calls some.
        sizes: Positive integers.

    Example:
        >>> from unmat.transport import sinkhorn_implicit
        >>> solve = bucketed(sinkhorn_implicit)
        >>> solve(torch.rand(300, 2), torch.rand(700, 2), epsilon=0.1).f.shape
        torch.Size([300])
    """
    if not callable(solver):
        raise TypeError(
            f"solver must be a function, such as transport.sinkhorn; got {type(solver).__name__}."
        )
    if not isinstance(sizes, Iterable):
        raise TypeError(f"sizes must be a sequence of positive integers; got {type(sizes).__name__}.")
    ordered = sorted({checked_count("sizes", size, "positive integers", 1, 1 << 26) for size in sizes})
    if not ordered:
        raise ValueError("sizes must hold at least one size; got none.")
    buckets = _Buckets(ordered)

    @functools.wraps(solver)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if torch.compiler.is_compiling():
            return solver(*arguments, **options)
        token = INTERCEPTOR.set(buckets)
        try:
            return solver(*arguments, **options)
        finally:
            INTERCEPTOR.reset(token)

    return call


def prefetch(batches: Iterable[_Result], device: torch.device | str | int) -> Iterator[_Result]:
    """Yield ``batches`` on ``device``, copying the next one while the current one is in use.

    A batch is a tensor, or lists, tuples, mappings and dataclasses of tensors and other things. To a
    GPU, tensors go through pinned memory on a side stream, and are ready for the stream that is
    current when they are yielded. The source may reuse its tensors.

    Example:
        >>> [batch["x"].tolist() for batch in prefetch([{"x": torch.ones(2)}], "cpu")]
        [[1.0, 1.0]]
    """
    device = torch.device(device)
    if device.type != "cuda":
        return (_map_tensors(lambda tensor: tensor.to(device), batch) for batch in batches)
    return _overlapped(iter(batches), torch.cuda.Stream(device))


def _map_tensors(move: Callable[[Tensor], Tensor], batch: Any) -> Any:
    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return move(leaf)
        if isinstance(leaf, MutableMapping):  # such as a tokenizer's output, which pytrees do not open
            leaf = copy.copy(leaf)
            leaf.update({key: _map_tensors(move, value) for key, value in leaf.items()})
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, _map_tensors(move, getattr(leaf, field.name)))
        return leaf

    return tree_map(visit, batch)


def _overlapped(batches: Iterator[_Result], side: torch.cuda.Stream) -> Iterator[_Result]:
    def send(tensor: Tensor) -> Tensor:
        if not tensor.is_cpu or tensor.layout is not torch.strided:
            return tensor.to(side.device, copy=True)
        # Even a pinned tensor is staged, because its owner may refill it before the GPU has read it.
        staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        with torch.cuda.stream(side):
            return staged.to(side.device, non_blocking=True)

    def hand_over(batch: _Result, copied: torch.cuda.Event) -> _Result:
        current = torch.cuda.current_stream(side.device)
        current.wait_event(copied)

        def claim(tensor: Tensor) -> Tensor:
            if tensor.layout is torch.strided:
                tensor.record_stream(current)
            return tensor

        return _map_tensors(claim, batch)

    waiting = None
    while True:
        try:
            following = _map_tensors(send, next(batches)), side.record_event()
        except Exception as error:  # A batch that was already read is not lost to the next one's fault.
            if waiting is not None:
                yield hand_over(*waiting)
            if isinstance(error, StopIteration):
                return
            raise
        if waiting is not None:
            yield hand_over(*waiting)
        waiting = following
