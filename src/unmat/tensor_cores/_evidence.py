"""Whether a kernel uses Tensor Cores: from its PTX where this process has that, or else from its name."""

import enum
import gc
import re
import sys
from collections.abc import Collection, Sequence

from .._runtime import Kernel


class Verdict(enum.StrEnum):
    """Whether a kernel uses Tensor Cores."""

    USED = "used"
    NOT_USED = "not used"
    UNKNOWN = "unknown"


# "gemm", "half" and "xmma" say nothing: cuBLAS gives the last to its float32 kernels too.
_NAMES_TENSOR_CORES = re.compile(
    r"nvjet|tensorop|gmma|hmma|warpgroupsize|fmha_cutlass|flash_fwd_kernel|tensor16x8x\d+|[hsi](?:884|1688|8816|16816|16832)"
)
_NAMES_CUDA_CORES = re.compile(r"ffma|simt")
_NAMES_NO_PRODUCT = re.compile(
    r"elementwise_(?:grid_stride_)?kernel|reduce_kernel|softmax_warp|catarray|nchwtonhwc|nhwctonchw"
)

_COMMENT = re.compile(r"//.*")
_ROUTINE = re.compile(r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([\w$]+)")
_INSTRUCTION = re.compile(r"(?<![\w.$])(?:wgmma\.mma_async|wmma\.mma|tcgen05\.mma|mma\.s)[\w.:]*")


def by_name(name: str) -> tuple[Verdict, str]:
    """Judge a library's kernel, and give the evidence."""
    name = name.lower()
    yes, no = _NAMES_TENSOR_CORES.search(name), _NAMES_CUDA_CORES.search(name)
    if yes and no:
        return Verdict.UNKNOWN, f"its name has both '{yes[0]}' and '{no[0]}'"
    if sign := yes or no or _NAMES_NO_PRODUCT.search(name):
        return Verdict.USED if yes else Verdict.NOT_USED, f"its name has '{sign[0]}'"
    return Verdict.UNKNOWN, "its name does not say, and its PTX is not at hand"


def _instruction(ptx: str, name: str) -> str | None:
    """Return a Tensor Core instruction of this kernel or of what it calls. A module may hold others."""
    _, *pieces = _ROUTINE.split(_COMMENT.sub("", ptx))
    bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))  # A definition follows its declaration.
    waiting = [name]
    while waiting:
        body = bodies.pop(waiting.pop(), "")
        if found := _INSTRUCTION.search(body):
            return found[0]
        waiting += bodies.keys() & set(re.findall(r"[\w$]+", body))
    return None


def by_ptx(name: str, modules: Sequence[str]) -> tuple[Verdict, str]:
    """Judge a kernel from the PTX of each variant that has its name, and give the evidence."""
    found = [_instruction(ptx, name) for ptx in modules]
    if all(found):
        return Verdict.USED, f"its PTX has {found[0]}"
    if any(found):
        return Verdict.UNKNOWN, "only some of the compiled kernels with this name have an mma instruction"
    return Verdict.NOT_USED, "its PTX has no mma instruction"


def find_ptx(names: Collection[str]) -> dict[str, list[str]]:
    """Collect the PTX of the kernels with these names that unmat or Triton has compiled in this process."""
    # Triton keeps no list of its kernels, and those of torch.compile are in other places again.
    triton_kernel = getattr(sys.modules.get("triton.compiler.compiler"), "CompiledKernel", None)
    modules: dict[str, list[str]] = {}
    for kernel in Kernel.made:
        if kernel.name in names:
            modules.setdefault(kernel.name, []).extend(kernel.loaded_ptx())
    for item in gc.get_objects() if names else ():
        if type(item) is triton_kernel and getattr(item, "name", None) in names and "ptx" in item.asm:
            modules.setdefault(item.name, []).append(item.asm["ptx"])
    return {name: found for name, found in modules.items() if found}
