"""The steps from a naive lookup-table product to a tuned one, for one bfloat16 vector.

K is a multiple of 1,024 and N of 8. The kernels are in ``lattice_tables.cu``.
"""

import functools

import torch
from torch import Tensor

from unmat._runtime import gpu, launch
from unmat._runtime.sizes import cdiv
from unmat.lattice import LatticeMatrix
from unmat.lattice._cuda.rotate_vectors import rotate, rotation_fields
from unmat.lattice._format import centre, codewords

STRIP = 32
SWITCHES = ("PACKED", "COALESCED", "SHARED", "CONFLICT_FREE", "WIDE", "SHUFFLES", "FUSED")
STEPS = (  # Each turns on one more switch.
    "a byte for each digit, a thread to a row, tables in global memory",
    "+ packed indices",
    "+ coalesced 16-byte loads",
    "+ tables in shared memory",
    "+ conflict-free layout",
    "+ 1,024 threads a block, for 256",
    "+ warp reduction",
    "+ one launch, for four",
)


@functools.cache
def kernel(name: str, step: int, bits: int) -> launch.Kernel:
    switches = {switch: int(place < step) for place, switch in enumerate(SWITCHES)}
    defines = switches | {"BITS": bits, "THREADS": 1024 if switches["WIDE"] else 256}
    return launch.Kernel(__file__, name, **defines)


class TableProduct:
    """A matrix of 2 or 4 bits, laid out for one step."""

    def __init__(self, w: LatticeMatrix, step: int) -> None:
        self.w, self.step, self.switches = w, step, SWITCHES[:step]
        codes, piece = w._codes.unflatten(1, (-1, STRIP)).transpose(0, 1).contiguous(), 16 // w.bits
        if "CONFLICT_FREE" in self.switches:
            pieces = codes.unflatten(2, (-1, piece))
            for turn in range(piece):
                pieces[:, turn::piece] = pieces[:, turn::piece].roll(-turn, 3)
        if "PACKED" not in self.switches:
            codes = codes[..., None] >> torch.arange(8, dtype=torch.uint8, device=w.device) & 1
        self.codes, self.arrivals = codes, torch.zeros(len(w), dtype=torch.int64, device=w.device)
        self.words = (codewords() - torch.tensor(centre(w.bits)) / (2**w.bits - 1)).to(w.device)

    def __call__(self, x: Tensor) -> Tensor:
        w, strips, fused = self.w, len(self.codes), "FUSED" in self.switches
        limits, rotation, rows = gpu.limits(x.device), w._rotation, len(w)
        build, look_up, finish = (
            kernel(name, self.step, w.bits) for name in ("build_tables", "look_up_strips", "finish_rows")
        )
        threads = int(look_up.defines["THREADS"])
        bands = limits.multiprocessors // strips * (1024 // threads)
        band = 8 * cdiv(rows, 8 * bands)
        y, tables, partials = (
            x.new_empty(1, rows),
            *(self.words.new_empty(strips, n) for n in (STRIP * 256, rows)),
        )
        rotated = x if fused else rotate(x, rotation, dtype=torch.float32)
        tensors = dict(x=x, rotated=rotated, words=self.words, tables=tables, codes=self.codes, y=y)
        tensors.update(scales=w._scales, partials=partials, arrivals=self.arrivals)
        fields = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        fields.update(rotation_fields(rotation), rows=rows, strips=strips, band=band)
        if not fused:
            build.bind(x.device, strips, threads)(**fields)
        pdl, shape = fused and limits.capability >= gpu.HOPPER, (strips * cdiv(rows, band), threads)
        look_up.bind(x.device, *shape, 4 * (STRIP * 256 + 1024), cooperative=fused and not pdl, pdl=pdl)(
            **fields
        )
        if not fused:
            finish.bind(x.device, cdiv(8 * rows, threads), threads)(**fields)
        return y
