"""The steps from a naive lookup-table product to a tuned one, for one bfloat16 vector.

K is a multiple of 1,024 and N of 8. The kernels are in ``lattice_tables.cu``.
"""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from unmat._runtime import launch
from unmat.lattice import LatticeMatrix, _cuda_tiles
from unmat.lattice._cuda_tasks import RotationTask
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


class TablesTask(NamedTuple):
    """Mirrors the struct's own fields."""

    x: int
    rotated: int
    words: int
    tables: int
    codes: int
    scales: int
    partials: int
    arrivals: int
    y: int
    rows: int
    strips: int
    band: int


@functools.cache
def kernel(name: str, step: int, bits: int) -> launch.Kernel:
    switches = {switch: int(place < step) for place, switch in enumerate(SWITCHES)}
    defines = switches | {"BITS": bits, "THREADS": 1024 if switches["WIDE"] else 256}
    texts = {key: str(value) for key, value in defines.items()}
    return launch.Kernel(str(Path(__file__).with_suffix(".cu")), name, (RotationTask, TablesTask), **texts)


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
        limits, rotation, rows = launch.device_limits(x.device), w._rotation, len(w)
        build, look_up, finish = (
            kernel(name, self.step, w.bits) for name in ("build_tables", "look_up_strips", "finish_rows")
        )
        threads = int(look_up.defines["THREADS"])
        bands = limits.multiprocessors // strips * (1024 // threads)
        band = 8 * -(-rows // (8 * bands))
        y, tables, partials = (
            x.new_empty(1, rows),
            *(self.words.new_empty(strips, n) for n in (STRIP * 256, rows)),
        )
        rotated = x if fused else _cuda_tiles.rotate(x, rotation, dtype=torch.float32)
        tensors = x, rotated, self.words, tables, self.codes, w._scales, partials, self.arrivals, y
        task = TablesTask(*(tensor.data_ptr() for tensor in tensors), rows, strips, band)
        fields = rotation.features, rotation.width, rotation.seed, rotation.mixes, *task
        if not fused:
            build.launch(x.device, strips, threads, 0, fields)
        early = fused and limits.capability >= launch.HOPPER
        shared_bytes = 4 * (STRIP * 256 + 1024)
        look_up.launch(
            x.device, strips * -(-rows // band), threads, shared_bytes, fields, fused and not early, early
        )
        if not fused:
            finish.launch(x.device, -(-8 * rows // threads), threads, 0, fields)
        return y
