"""Loading and launching kernels on PyTorch's current stream."""

import contextlib
import ctypes
import functools
import itertools
import os
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, cast

import torch

from . import gpu, source
from .nvrtc import cached_cubin, checked, compile_source, cuda_binding
from .ops import Function
from .torch_compat import current_raw_stream

FLOAT_TYPES = {torch.half: "Half", torch.bfloat16: "BFloat16", torch.float: "float", torch.double: "double"}
C_TYPES = FLOAT_TYPES | {torch.int8: "signed char", torch.short: "short", torch.int: "int", torch.long: "i64"}
LOGS = os.environ.get("UNMAT_LOG_KERNELS", "0") not in ("", "0")

Fields = dict[str, Any]  # Each is an integer or address, a float, or the bytes of a tensor map.
Shape = tuple[int, int, int, int, int]  # blocks, threads, shared bytes, cooperative and pdl
_SHAPE_CACHES: list[Any] = []


def per_shape(function: Function) -> Function:
    """Keep what ``function`` works out from sizes and a device, since many kernels take only microseconds."""
    _SHAPE_CACHES.append(functools.lru_cache(4096)(function))
    return cast(Function, _SHAPE_CACHES[-1])


def forget_shapes() -> None:
    """Empty those caches, after a change to what they were worked out from."""
    for cache in _SHAPE_CACHES:
        cache.cache_clear()


def _spelt(value: object) -> str:
    if isinstance(value, torch.dtype):
        return C_TYPES[value]
    return str(int(value) if isinstance(value, bool) else value)


@functools.cache
def _load_module(text: str, device: torch.device) -> Any:
    return checked(cuda_binding("driver").cuModuleLoadData(cached_cubin(text, gpu.limits(device).capability)))


class Kernel:
    """A ``__global__`` function in the ``.cu`` file beside ``launcher``, compiled at its first launch.

    ``defines`` become macros. It needs Hopper if its file's name ends in ``_sm90``, or if ``sm90`` is set.
    """

    made: ClassVar[list["Kernel"]] = []

    def __init__(self, launcher: str, name: str, sm90: bool = False, /, **defines: object) -> None:
        file = Path(launcher).with_suffix(".cu")
        self.path = file.as_posix().removeprefix(f"{source.PACKAGE.as_posix()}/")
        self.name, self.needs_hopper = name, sm90 or file.stem.endswith("_sm90")
        self.defines = {macro: _spelt(value) for macro, value in defines.items()}
        self.constants = source.Constants(self.path, **self.defines)
        formats = source.argument_fields(self.path, name)
        self.layout, self._unset = struct.Struct("".join(formats.values())), dict.fromkeys(formats)
        self._functions: dict[torch.device, tuple[Any, Any]] = {}
        self._prefers_shared, self._least_capability = False, gpu.TURING
        self.made.append(self)

    def with_most_shared(self, is_wanted: bool = True) -> "Kernel":
        """Have it leave L1 its least. Kernels can share a multiprocessor only if they divide that alike."""
        self._prefers_shared = is_wanted
        return self

    def from_ampere_on(self) -> "Kernel":
        """Mark it as one that Turing cannot run."""
        self._least_capability = gpu.AMPERE
        return self

    def runs_on(self, capability: int) -> bool:
        """Say whether such a card has its instructions."""
        return capability == gpu.HOPPER if self.needs_hopper else capability >= self._least_capability

    def __repr__(self) -> str:
        return f"{self.name}<{', '.join(f'{macro}={text[:12]}' for macro, text in self.defines.items())}>"

    def source(self) -> str:
        """Return the complete text that is compiled."""
        macros = "".join(f"#define {macro} {text}\n" for macro, text in self.defines.items())
        return macros + source.expanded(self.path)

    def loaded_ptx(self) -> list[str]:
        """Return its module's PTX for each kind of GPU that it has been loaded on. This compiles it again."""
        capabilities = {gpu.limits(device).capability for device in self._functions}
        return [compile_source(self.source(), kind, output="PTX")[0].decode() for kind in capabilities]

    def load(self, device: torch.device) -> tuple[Any, Any]:
        """Compile and load it, if that is still to do. Returns the function and its context."""
        if device not in self._functions:
            shared_bytes, driver = gpu.limits(device).shared_bytes, cuda_binding("driver")
            with gpu.in_context(device):
                module = _load_module(self.source(), device)
                function = checked(driver.cuModuleGetFunction(module, self.name.encode()))
                limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
                if self._prefers_shared:
                    percent = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                    checked(driver.cuFuncSetAttribute(function, percent, 100))
            self._functions[device] = function, gpu.primary_context(device)
        return self._functions[device]

    def bind(
        self, device: torch.device, blocks: int, threads: int, shared_bytes: int = 0, /,
        *, cooperative: int = False, pdl: int = False, **fields: Any,
    ) -> "Launch":  # fmt: skip
        """Fix a launch's shape, and any of its fields. The rest are named when it is called.

        ``cooperative`` blocks all run at once, so they can wait for each other. With ``pdl`` (programmatic
        dependent launch, from sm_90 on) the kernel may start before the last one ends.
        """
        shape = blocks, threads, shared_bytes, cooperative, pdl
        return Launch(self, device, shape, self._unset | fields, self.layout)


def load_meanwhile(device: torch.device, *kernels: Kernel) -> list[Future[Any]]:
    """Start on those that are still to be compiled, each on a thread of its own."""
    pool = ThreadPoolExecutor()
    loads = [pool.submit(kernel.load, device) for kernel in kernels if device not in kernel._functions]
    pool.shutdown(wait=False)
    return loads


class _Argument(threading.local):
    """A thread's room for a kernel's struct, and the list of its one address that the driver takes."""

    def __init__(self) -> None:
        room = ctypes.create_string_buffer(4096)  # a kernel's most
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(room))
        self.parts = room, ctypes.addressof(self._pointers)


_argument = _Argument()


@functools.lru_cache(4096)
def _config(shape: Shape, stream: int) -> tuple[Any, Any]:
    driver = cuda_binding("driver")
    config, attribute, ids = driver.CUlaunchConfig(), driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
    config.gridDimX, config.blockDimX, config.sharedMemBytes, cooperative, pdl = shape
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    if cooperative:
        attribute.id, attribute.value.cooperative = ids.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    else:
        attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
    config.attrs, config.numAttrs, config.hStream = [attribute], cooperative or pdl, stream
    return driver, config


class Launch(NamedTuple):
    """A kernel with its shape, and the fields that are known so far, in the struct's order."""

    kernel: Kernel
    device: torch.device
    shape: Shape
    fields: Fields
    layout: struct.Struct

    def with_fields(self, **fields: Any) -> "Launch":
        """Return it with more of them known."""
        return self._replace(fields=self.fields | fields)

    def packed(self, *open_names: str) -> "Launch":
        """Pack all but these fields now, which saves microseconds at each launch of a large struct."""
        formats, layout = source.argument_fields(self.kernel.path, self.kernel.name), ""
        fields: Fields = {}
        for is_open, run in itertools.groupby(formats, lambda name: name in open_names):
            names = list(run)
            form = "".join(formats[name] for name in names)
            if is_open:
                fields |= dict.fromkeys(names)
            else:
                fields[f"from {names[0]}"] = struct.pack(form, *(self.fields[name] for name in names))
            layout += form if is_open else f"{struct.calcsize(form)}s"
        return self._replace(fields=fields, layout=struct.Struct(layout))

    def __call__(self, **fields: Any) -> None:
        self.queue(fields)

    def queue(self, fields: Fields) -> None:
        """Launch with the rest of the fields. Calling does the same, for a third of a microsecond more."""
        (kernel, device, shape, known, layout), (room, pointers) = self, _argument.parts
        function, context = kernel._functions.get(device) or kernel.load(device)
        try:
            layout.pack_into(room, 0, *(fields := known | fields).values())
        except struct.error as error:
            wrong = [name for name, value in fields.items() if value is None or name not in kernel._unset]
            raise TypeError(f"{kernel.name} has unknown or missing fields {wrong}: {error}.") from None
        driver, config = _config(shape, current_raw_stream(device.index))
        if LOGS:
            _log(kernel, device, *shape[:3], shape[3] * " cooperative" + shape[4] * " pdl")
        if driver.cuCtxGetCurrent()[1] == context:
            outcome = driver.cuLaunchKernelEx(config, function, pointers, 0)
        else:
            with gpu.in_context(device):
                outcome = driver.cuLaunchKernelEx(config, function, pointers, 0)
        if outcome[0]:
            checked(outcome)


def _log(kernel: object, device: torch.device, blocks: int, threads: int, shared: int, flags: str) -> None:
    print(f"unmat: {kernel} {device} grid={blocks} block={threads} smem={shared}{flags}", file=sys.stderr)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton compiles for the current device, and launches on it. Its interpreter takes CPU tensors."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


def bind_triton(
    kernel: Any, device: torch.device, grid: tuple[int, ...], **options: Any
) -> Callable[[], object]:
    """Compile a Triton kernel for its named arguments, and return their launch. Use both ``on_device``."""
    grid, arguments = (*grid, 1, 1)[:3], [options.pop(name) for name in kernel.arg_names]
    if device.type != "cuda":
        return functools.partial(kernel[grid], *arguments, **options)
    compiled = kernel.warmup(*arguments, grid=grid, **options)  # Its launches skip Triton's look-up.
    launch, about = functools.partial(compiled[grid], *arguments), compiled.metadata
    shape = grid[0] * grid[1], 32 * about.num_warps, about.shared
    return (lambda: _log(about.name, device, *shape, " triton") or launch()) if LOGS else launch  # type: ignore[func-returns-value]
