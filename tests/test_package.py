import ast
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import unmat

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "unmat"
# A part may import itself and those in earlier layers.
LAYERS = [
    {"_runtime"},
    {"_core"},
    {"assignment", "attention", "lattice", "sketch", "sparse", "transport"},
    {"distributed", "graphs", "integrations", "nn", "tensor_cores"},
    {"cli"},
    {"__init__", "__main__"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def _parts_used(path):
    if path.suffix != ".py":
        return {
            line.split('"')[1].split("/")[0]
            for line in path.read_text().splitlines()
            if line.startswith('#include "')
        }
    used = set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = path.relative_to(PACKAGE.parent).parts[: -node.level] if node.level else ()
            names = [[*base, *(node.module or "").split("."), alias.name] for alias in node.names]
        else:
            names = [alias.name.split(".") for alias in node.names] if isinstance(node, ast.Import) else []
        used |= {[*filter(None, name), "__init__"][1] for name in names if name[0] == "unmat"}
    return used - {"__version__"}


def _sources():
    return [path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def test_imports_and_includes_run_one_way():
    assert _parts_used(PACKAGE / "assignment" / "_ops.py") == {"_runtime", "_core", "assignment"}
    for path in _sources():
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for used in _parts_used(path) - {part}:
            assert DEPTH[used] < DEPTH[part], f"{path} uses {used}"


def test_importing_loads_no_compiler():
    program = (
        "import sys, torch; before = set(sys.modules); import unmat; "
        "unmat.assignment.solve; unmat.transport.route; unmat.graphs.bucketed; "
        "unmat.integrations.transformers.use_matcher; unmat.sparse.SparseAccumulator; "
        "unmat.attention.PQIndex; unmat.sketch.SRHTSketch; unmat.nn.SKLinear; "
        "unmat.tensor_cores.profile; unmat.lattice.quantize; unmat.distributed.search; "
        "print(*set(sys.modules) - before)"
    )
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT, check=True
    )
    assert "unmat.assignment" in loaded.stdout
    for name in ("numba", "triton", "cuda.bindings", "transformers", "scipy", "torch._dynamo"):
        assert name not in loaded.stdout.split()


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(unmat, "nothing")


def test_the_wheel_is_pure_and_holds_every_source(tmp_path):
    builder = pytest.importorskip("hatchling.builders.wheel").WheelBuilder(str(ROOT))
    (wheel,) = builder.build(directory=str(tmp_path), versions=["standard"])
    assert wheel.endswith("py3-none-any.whl")
    assert {path.relative_to(PACKAGE.parent).as_posix() for path in _sources()} <= set(
        zipfile.ZipFile(wheel).namelist()
    )
