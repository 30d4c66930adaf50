"""One layer's decoding step as a CUDA graph, since launching its kernels takes longer than they run."""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from .._runtime.streams import current_stream, undisturbed_capture

Decode = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]

# Graphs that replay on one stream never overlap, so they share a pool for their scratch memory.
# A pool reuses memory only among captures on the same stream.
_LIVING: weakref.WeakKeyDictionary["StepGraph", torch.cuda.Stream] = weakref.WeakKeyDictionary()
_capture_stream = functools.cache(torch.cuda.Stream)


class StepGraph:
    """Repeats ``decode(query, keys, values, real)`` on the stream that was current when it was made."""

    # Outside inference mode, nothing that was made in it can be written: these tensors, or a capture's own.
    @torch.inference_mode(False)
    def __init__(self, decode: Decode, query: Tensor, keys: Tensor, real: Tensor | None) -> None:
        (batch, heads, _, dimensions), kv_heads, device = query.shape, keys.shape[1], query.device
        self._inputs = keys.new_empty(batch, heads + 2 * kv_heads, 1, dimensions)
        self._real = None if real is None else real.new_empty(batch, 1)
        self._output = keys.new_empty(batch, 1, heads, dimensions)
        stream, self._graph = current_stream(device), torch.cuda.CUDAGraph()
        # torch.cuda.graph would also wait for the device and empty the allocator's cache, for every layer.
        with undisturbed_capture(), torch.cuda.device(device), torch.cuda.stream(_capture_stream(device)):
            neighbour = next((other for other, where in _LIVING.items() if where == stream), None)
            pool = None if neighbour is None else neighbour._graph.pool()
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                query, keys, values = self._inputs.split([heads, kv_heads, kv_heads], 1)
                self._output.copy_(decode(query, keys, values, self._real))
            finally:
                self._graph.capture_end()
            _LIVING[self] = stream

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, real: Tensor | None) -> Tensor:
        torch.cat((query, keys, values), 1, out=self._inputs)
        if self._real is not None and real is not None:
            self._real.copy_(real)
        self._graph.replay()
        return self._output.clone()
