"""Compiles the Triton kernels for a card, without one. It must run where the interpreter is off."""

import triton
from triton.backends.compiler import GPUTarget

from unmat._runtime.launch import Limits
from unmat.transport import _cuda_planes
from unmat.transport._cuda_coupling import launch_constants
from unmat.transport._cuda_planes import Kind
from unmat.transport.kernels.coupling import draw_columns, weigh_lines
from unmat.transport.kernels.flash import total_lines

CARDS = {86: Limits(86, 84, 99 * 1024), 90: Limits(90, 132, 227 * 1024)}
# The largest of each form, which need the most shared memory
KINDS = [
    Kind("half", 128, True),
    Kind("split", 128, True),
    Kind("split", 64, False),
    Kind("double", 16, False),
]


def build(kernel, kind, pointers, constants, shape, limits):
    real = "*fp64" if kind.format == "double" else "*fp32"
    kinds = {"points": "*fp64" if kind.format == "double" else "*fp16", "modes": "*i32", "drawn": "*i64"}
    signature = {
        name: "constexpr" if name in constants else kinds.get(name, real if at < pointers else "i32")
        for at, name in enumerate(kernel.arg_names)
    }
    aligned = {
        (at,): [["tt.divisibility", 16]] for at in range(pointers) if kernel.arg_names[at] not in constants
    }
    source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
    options = {"num_warps": shape.warps, "num_stages": shape.stages}
    compiled = triton.compile(source, GPUTarget("cuda", limits.capability, 32), options)
    assert compiled.metadata.shared <= limits.shared_bytes, (kernel, kind, compiled.metadata.shared)
    assert (
        kind.format == "double" or ("wgmma" if limits.capability == 90 else "mma.sync") in compiled.asm["ptx"]
    )
    return compiled


def build_all(capability, kind):
    limits, kind = CARDS[capability], KINDS[kind]
    for quadratic in (False, True):
        shape = _cuda_planes.shape_for(kind, quadratic, 16384**2, limits)
        constants = {**kind.constants(), "QUADRATIC": quadratic, "ROWS": shape.rows, "COLS": shape.cols}
        build(total_lines, kind, 5, constants, shape, limits)
    shape, constants = launch_constants(kind, 1000, limits)
    build(weigh_lines, kind, 8, {**constants, "QUADRATIC": False, "OF_PLAN": False}, shape, limits)
    constants = {**kind.constants(), "QUADRATIC": False, "ROWS": shape.rows, "COLS": shape.cols}
    build(draw_columns, kind, 5, constants, shape, limits)
