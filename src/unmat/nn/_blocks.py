"""Takes many batches through a model one block at a time, whatever the model does between its blocks.

Each batch's forward pass runs in a thread of its own, which hands every block's call to the main thread and
waits for the result. Only one thread runs at a time.
"""

import collections
import contextlib
import copy
import functools
import itertools
import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.torch_compat import tree_leaves, tree_map_only
from ._candidates import Candidate


def blocks_of(model: nn.Module, candidates: Sequence[Candidate]) -> dict[nn.Module, list[Candidate]]:
    """Return the candidates in each block: a child of an outermost list in which several hold some."""
    of_layer = {candidate.layer: candidate for candidate in candidates}

    def search(module: nn.Module) -> dict[nn.Module, list[Candidate]]:
        held = {
            child: [of_layer[part] for part in child.modules() if part in of_layer]
            for child in module.children()
            if child not in of_layer
        }
        blocks = {child: own for child, own in held.items() if own}
        is_callable = all(type(child).forward is not nn.Module.forward for child in blocks)
        if isinstance(module, (nn.ModuleList, nn.Sequential)) and len(blocks) > 1 and is_callable:
            return blocks
        return {block: own for child in blocks for block, own in search(child).items()}

    blocks = search(model)
    # A layer that several blocks call is calibrated on all its calls, like one outside them.
    counts = collections.Counter(one.layer for own in blocks.values() for one in own)
    return {block: [one for one in own if counts[one.layer] == 1] for block, own in blocks.items()}


@contextlib.contextmanager
def lent_to(device: torch.device | None, module: nn.Module) -> Iterator[None]:
    """Put a module's tensors on a device for a while. They then get their own memory back."""
    tensors = itertools.chain(module.parameters(), module.buffers()) if device else ()
    own = [(tensor, tensor.data) for tensor in tensors if not tensor.is_meta]
    try:
        for tensor, values in own:
            tensor.data = values.to(device)
        yield
    finally:
        for tensor, values in own:
            tensor.data = values


def _moved(tree: Any, device: torch.device | None) -> Any:
    return tree if device is None else tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)


class PausedPass(threading.Thread):
    """A forward pass. Between the calls here it waits at its ``block``, which is None once it has ended."""

    def __init__(self, forward: Callable[[], object]) -> None:
        super().__init__(daemon=True)
        self.forward = forward
        self.block: nn.Module | None = None
        self.modes: list[Any] = [
            torch.autocast(kind, torch.get_autocast_dtype(kind))
            for kind in ("cpu", "cuda")
            if torch.is_autocast_enabled(kind)
        ]
        self.modes += [torch.inference_mode(torch.is_inference_mode_enabled()), torch.no_grad()]
        self.requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            with contextlib.ExitStack() as modes:
                for mode in self.modes:
                    modes.enter_context(mode)
                self.forward()
            self.requests.put((None, None, None))
        except BaseException as error:
            self.requests.put(error)

    def _wait(self) -> None:
        self.arguments: Any = None
        if isinstance(request := self.requests.get(), BaseException):
            raise request
        self.block, self.call, self.arguments = request

    def begin(self) -> None:
        """Run to the first block."""
        self.start()
        self._wait()

    def rehearse(self, device: torch.device | None) -> None:
        """Run the block, and leave its arguments as they were."""
        args, kwargs = copy.deepcopy(_moved(self.arguments, device))
        self.call(*args, **kwargs)

    def proceed(self, device: torch.device | None) -> None:
        """Run the block, and then on to the next."""
        home = next((leaf.device for leaf in tree_leaves(self.arguments) if isinstance(leaf, Tensor)), None)
        args, kwargs = _moved(self.arguments, device)
        self.replies.put([_moved(self.call(*args, **kwargs), device and home)])
        self._wait()


def _hand_to_main_thread(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    paused = threading.current_thread()
    if not isinstance(paused, PausedPass):
        return forward(*args, **kwargs)
    paused.requests.put((block, forward, (args, kwargs)))
    if not (reply := paused.replies.get()):
        raise CancelledError
    return reply.pop()


@contextlib.contextmanager
def pausing(blocks: Sequence[nn.Module], passes: Iterable[PausedPass]) -> Iterator[None]:
    """Have these passes stop at the blocks. At the end, any that is still waiting is cancelled."""
    own_forwards = [vars(block).get("forward") for block in blocks]
    try:
        for block in blocks:
            vars(block)["forward"] = functools.partial(_hand_to_main_thread, block, block.forward)
        yield
    finally:
        for paused in passes:
            paused.replies.put([])
            if paused.is_alive():
                paused.join()
        for block, forward in zip(blocks, own_forwards, strict=True):
            vars(block).pop("forward", None)
            vars(block).update({"forward": forward} if forward else {})
