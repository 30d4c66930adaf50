"""Loading and launching CUDA kernels on PyTorch's current stream."""

import contextlib
import ctypes
import functools
import struct
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .nvrtc import cached_cubin, checked, compile_source, cuda_binding, expand_source

FLOAT_TYPES = {
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}
HOPPER = 90
_FORMATS = {int: "q", float: "d", bytes: "128s"}


class Limits(NamedTuple):
    """What launch shapes depend on."""

    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one block can have


@functools.cache
def device_limits(device: torch.device) -> Limits:
    """Describe a GPU, or refuse one that the kernels do not run on."""
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip or card.major < 8:
        raise ValueError(
            f"unmat's kernels need an NVIDIA GPU of compute capability 8.0 or later; {device} is "
            f"{card.name}. Move the tensors to the CPU, or pass backend='reference'."
        )
    return Limits(
        10 * card.major + card.minor, card.multi_processor_count, card.shared_memory_per_block_optin
    )


@functools.cache
def is_hopper(device: torch.device) -> bool:
    """Say whether a GPU is a Hopper. Unlike ``device_limits``, this refuses none."""
    return torch.cuda.get_device_capability(device) == divmod(HOPPER, 10)


@functools.cache
def _primary_context(index: int) -> Any:
    driver = cuda_binding("driver")
    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))


@contextlib.contextmanager
def _entered(context: Any) -> Iterator[None]:
    driver = cuda_binding("driver")
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
    finally:
        driver.cuCtxPopCurrent()


@functools.cache
def _load_module(source: str, device: torch.device) -> Any:
    cubin = cached_cubin(source, device_limits(device).capability)
    return checked(cuda_binding("driver").cuModuleLoadData(cubin))


def in_context(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """Return a block in which driver calls go to ``device``, whichever is current."""
    context = _primary_context(device.index)
    return (
        contextlib.nullcontext()
        if cuda_binding("driver").cuCtxGetCurrent()[1] == context
        else _entered(context)
    )


def clear_words(device: torch.device, address: int, count: int) -> None:
    """Queue the zeroing of ``count`` 32-bit words, which takes neither a tensor nor a kernel."""
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    with in_context(device):
        checked(cuda_binding("driver").cuMemsetD32Async(address, 0, count, stream))


class _LaunchBuffers(threading.local):
    """What a launch fills in, made once per thread: building it anew would double the cost."""

    def __init__(self) -> None:
        self.driver = driver = cuda_binding("driver")
        self.argument = ctypes.create_string_buffer(4096)  # the most that a kernel can take
        self.pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.argument))
        self.address = ctypes.addressof(self.pointers)
        together, early = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
        together.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        together.value.cooperative = 1
        early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
        self.configs = driver.CUlaunchConfig(), driver.CUlaunchConfig()
        for config, attribute in zip(self.configs, (together, early), strict=True):
            config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
            config.attrs = [attribute]


_launch_buffers = functools.cache(_LaunchBuffers)


class Kernel:
    """A ``__global__`` function, compiled at its first launch on a device.

    The function takes one struct of 8-byte fields. ``argument`` lists the named tuples that mirror
    it, in order: a ``float`` is a double, an ``int`` is a 64-bit integer or an address, and ``bytes`` are a
    tile map. Those come first, since they are aligned to 64 bytes.
    """

    def __init__(self, path: str, name: str, argument: tuple[type, ...], **defines: str) -> None:
        self.path, self.name, self.argument, self.defines = path, name, argument, defines
        kinds = [kind for part in argument for kind in part.__annotations__.values()]
        self.layout = struct.Struct("".join(_FORMATS[kind] for kind in kinds))
        self._loaded: dict[torch.device, tuple[Any, Any]] = {}

    def source(self) -> str:
        """Return the complete text that is compiled."""
        return expand_source(self.path, self.defines)

    def loaded_ptx(self) -> list[str]:
        """Return its module's PTX for each kind of GPU that it has been loaded on. This compiles it again."""
        capabilities = {device_limits(device).capability for device in self._loaded}
        return [compile_source(self.source(), kind, output="PTX")[0].decode() for kind in capabilities]

    def _load(self, device: torch.device) -> tuple[Any, Any]:
        shared_bytes = device_limits(device).shared_bytes
        driver, context = cuda_binding("driver"), _primary_context(device.index)
        with _entered(context):
            module = _load_module(self.source(), device)
            function = checked(driver.cuModuleGetFunction(module, self.name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
        self._loaded[device] = function, context
        return function, context

    def prepare(self, device: torch.device) -> None:
        """Compile and load it now, for a launch that must not be held up or fail for that."""
        if device not in self._loaded:
            self._load(device)

    def launch(
        self,
        device: torch.device,
        blocks: int,
        threads: int,
        shared_bytes: int,
        fields: tuple[int | float | bytes, ...],
        cooperative: bool = False,
        early: bool = False,
    ) -> None:
        """Queue the kernel. ``cooperative`` blocks all run at once, so they can wait for each other.

        An ``early`` kernel may start before the last one ends (``streaming.cuh``), from sm_90 on.
        """
        function, context = self._loaded.get(device) or self._load(device)
        buffers = _launch_buffers()
        driver, config = buffers.driver, buffers.configs[early]
        self.layout.pack_into(buffers.argument, 0, *fields)
        config.gridDimX, config.blockDimX, config.sharedMemBytes = blocks, threads, shared_bytes
        config.numAttrs = cooperative or early
        config.hStream = torch._C._cuda_getCurrentRawStream(device.index)
        if driver.cuCtxGetCurrent()[1] == context:
            checked(driver.cuLaunchKernelEx(config, function, buffers.address, 0))
        else:  # Another device is current, or this thread has not touched CUDA yet.
            with _entered(context):
                checked(driver.cuLaunchKernelEx(config, function, buffers.address, 0))
