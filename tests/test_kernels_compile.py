"""Every variant of every kernel builds for the cards that run it. None of this needs a GPU."""

import importlib.util
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from unmat._core import _cuda_hadamard
from unmat._core.costs import FINISH_DISTANCES
from unmat._core.transpose import TRANSPOSE
from unmat._runtime import nvrtc
from unmat.assignment import _cuda_tasks as tasks
from unmat.attention import _cuda_tasks as attention_tasks
from unmat.attention._codec import Codec
from unmat.lattice import _cuda_plans as lattice_plans
from unmat.lattice import _cuda_tasks as lattice_tasks
from unmat.lattice import _cuda_wide as lattice_wide
from unmat.lattice._nested import cuda_tasks as nested_tasks
from unmat.lattice._nested.code import Code
from unmat.nn import _cuda_narrow as narrow
from unmat.nn import _cuda_wide as wide
from unmat.sketch import _cuda_tasks as sketch_tasks
from unmat.sketch._layout import GAUSSIAN, RADEMACHER, SPARSE_SIGN
from unmat.sparse import _cuda_tasks as sparse_tasks
from unmat.transport import _cuda_tasks as transport_tasks

from .cards import CARDS
from .shim import KERNEL, require


def _attention_kernels():
    """They are compiled for each codec and head size, so these stand for the rest."""
    half, single, tasks = torch.bfloat16, torch.float32, attention_tasks
    for codec, vectors, spills in (
        (Codec(16, 4, 8, False), tasks.Vectors(half, 128, 8), False),
        (Codec(2, 6, 64, True), tasks.Vectors(single, 128, 4), False),
        (Codec(24, 8, 3, False), tasks.Vectors(torch.float16, 72, 1), True),
    ):
        dtype = vectors.dtype
        yield from (tasks.append(codec, dtype), tasks.extend_codebook(codec, half, dtype))
        scoring = tasks.Scoring(codec, single, dtype, 7 if spills else 4)
        yield from (tasks.scores(scoring, 512, spills), tasks.survey(scoring, 512, 4, spills))
        yield from (tasks.select(scoring, 1024, rerank, spills, spills) for rerank in (None, vectors))
        yield from tasks.attend(vectors, dtype if spills else None)


def _sketch_kernels():
    half, brain, single, double = torch.float16, torch.bfloat16, torch.float32, torch.float64
    for source, target, levels in ((half, half, 7), (brain, single, 15), (double, double, 14)):
        yield _cuda_hadamard.low_levels(source, target, levels)
    yield _cuda_hadamard.high_levels(single, brain)
    for lifts in (False, True):
        yield from (sketch_tasks.srht(dtype, lifts) for dtype in (half, single, double))
        for kind, dtype in itertools.product((GAUSSIAN, RADEMACHER), (half, brain, single)):
            yield sketch_tasks.dense(kind, dtype, lifts, 1 if lifts and dtype == single else 4, True)
            yield sketch_tasks.dense(kind, dtype, lifts, 1 if lifts and dtype == half else 4, False)
    yield from (sketch_tasks.sparse(half, False, 4), sketch_tasks.sparse(double, True))
    yield from (sketch_tasks.entries(GAUSSIAN, double), sketch_tasks.entries(SPARSE_SIGN, brain))
    yield from (narrow.low_rank(half, narrow.Shape(1, 2, 4)), narrow.low_rank(brain, narrow.Shape(8, 4, 4)))
    yield wide.by_factor(half, wide.Shape(1, 1, 4, 12), False)
    yield wide.by_factor(brain, wide.Shape(2, 2, 1, 7), True)


def _lattice_kernels():
    half, brain, single, double = torch.float16, torch.bfloat16, torch.float32, torch.float64
    tasks, code = lattice_tasks, Code(8, 3, 2, 1.0)
    yield from (tasks.rotate(half, single, False), tasks.rotate(double, double, True))
    yield from (tasks.decode(brain, 3), tasks.encode(), tasks.arrange(brain))
    yield from (tasks.rescale(half), tasks.rescale(single), tasks.distances(1), tasks.distances(4))
    for bits, dtype in enumerate((half, single, half, brain), 1):
        yield from (tasks.prepare(dtype, bits, 1, 1024), tasks.prepare(dtype, bits, 4, 256))
        for tiles in (0, 1, 2, 4):
            shape = lattice_plans.tuned()[lattice_plans.bucket(bits, tiles, 64)]
            yield tasks.multiply(dtype, bits, tiles, tasks.Shape(*shape))
    yield from (tasks.multiply_wide(brain, bits, shape) for bits in (3, 4) for shape in lattice_wide.SHAPES)
    yield from (nested_tasks.nearest(half, 8), nested_tasks.encode(single, code))
    yield from (nested_tasks.decode(half, code, True), nested_tasks.decode(double, Code(4, 5, 3, 1.0), False))
    for dtype, lookup in itertools.product((single, torch.int16), ("READ", "COPIED", "TABLED")):
        yield nested_tasks.dot(dtype, code, lookup, 4)


KERNELS = [
    *_lattice_kernels(),
    *_sketch_kernels(),
    *_attention_kernels(),
    FINISH_DISTANCES,
    *TRANSPOSE.values(),
    *tasks.SOLVE_BY_PATHS.values(),
    *tasks.SOLVE_BY_LISTS.values(),
    *(tasks.ADVANCE_LISTS, tasks.RELIST_FROM_TILE, tasks.RELIST_FROM_SCREEN),
    *transport_tasks.IN_REGISTERS.values(),
    *transport_tasks.BY_SWEEPS.values(),
    *transport_tasks.BY_PASSES.values(),
    *transport_tasks.LAY_OUT.values(),
    *transport_tasks.ON_HOPPER.values(),
    *transport_tasks.ADVANCE.values(),
    *transport_tasks.ADVANCE_SHARD.values(),
    *transport_tasks.WEIGH_ROWS.values(),
    *transport_tasks.TRANSFORM_LINES.values(),
    transport_tasks.SUM_FAR_LINES,
    transport_tasks.ROUTE,
    *sparse_tasks.ADD.values(),
    *sparse_tasks.ADD_IN_ORDER.values(),
    *sparse_tasks.LOOK_UP.values(),
    *sparse_tasks.REWRITE.values(),
    *sparse_tasks.LIST.values(),
    *sparse_tasks.FILL.values(),
]
VARIANTS = {"-".join([Path(k.path).stem, *(text[:20] for text in k.defines.values())]): k for k in KERNELS}
ROOT = Path(__file__).parents[1]


def test_the_list_of_kernels_is_complete():
    defined = {name for path in (ROOT / "src").rglob("*.cu") for name, _ in KERNEL.findall(path.read_text())}
    assert defined == {kernel.name for kernel in KERNELS}


def _needs_hopper(variant):
    defines = VARIANTS[variant].defines
    return (
        variant.startswith(("hopper", "low_rank", "factor", "multiply_wide", "arrange"))
        or defines.get("ON_HOPPER") == "1"
        or int(defines.get("CLUSTER", 1)) > 1
    )


# The other cards take the same source as sm_80, so the last variant of each kernel stands for the rest.
SAMPLE = {kernel.name: variant for variant, kernel in VARIANTS.items() if not _needs_hopper(variant)}.values()


@pytest.mark.parametrize(
    ("variant", "capability"),
    [*itertools.product(VARIANTS, (80, 90)), *itertools.product(SAMPLE, (86, 100, 120))],
)
def test_cuda_variant_compiles_with_its_arrays_in_registers(variant, capability):
    require(importlib.util.find_spec("cuda"), "cuda-bindings")
    if capability != 90 and _needs_hopper(variant):
        pytest.skip("only Hopper runs it")
    cubin, log = nvrtc.compile_source(VARIANTS[variant].source(), capability, "--ptxas-options=-v")
    assert VARIANTS[variant].name.encode() in cubin
    assert "warning" not in log
    assert "serialized" not in log  # which would undo the overlap of asynchronous products
    # Solvers park a few words of their progress on the stack; a row's list would take 192.
    assert all(int(size) < 192 for size in re.findall(r"(\d+) bytes stack frame", log))


def _fields(source, struct):
    body = re.search(rf"struct {struct} {{(.*?)\n}};", source, re.DOTALL)[1]
    for kind, name in re.findall(r"^ +(?:const )?(\w+\*?) (\w+);", body, re.MULTILINE):
        if kind.endswith("Task"):
            yield from _fields(source, kind)
        elif kind == "TileMap":
            yield name, bytes
        else:
            assert kind in ("i64", "double") or kind.endswith("*")
            yield name, float if kind == "double" else int


@pytest.mark.parametrize("kernel", {kernel.name: kernel for kernel in KERNELS}.values(), ids=lambda k: k.name)
def test_python_mirrors_the_kernels_struct(kernel):
    struct = dict(KERNEL.findall(kernel.source()))[kernel.name]
    mirrored = [field for part in kernel.argument for field in part.__annotations__.items()]
    assert list(_fields(kernel.source(), struct)) == mirrored


@pytest.mark.parametrize("capability", CARDS)
def test_the_triton_kernels_of_real_calls_fit_the_card(capability):
    require(importlib.util.find_spec("triton"), "Triton")
    # In this process the kernels may already be bound to the interpreter.
    program = f"from tests.triton_launches import check_largest; check_largest({capability})"
    subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env={**os.environ, "TRITON_INTERPRET": "0"}, check=True
    )
