import ast
import importlib
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch

import unmat
from unmat._runtime import torch_compat

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src" / "unmat"
# A part may import itself and those in earlier layers.
LAYERS = [
    {"_runtime"},
    {"_core"},
    {"_flow"},
    {"assignment", "attention", "lattice", "sketch", "sparse", "transport"},
    {"_kv", "distributed", "graphs", "nn", "tensor_cores"},
    {"integrations"},
    {"cli"},
    {"__init__", "__main__"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def _imports(path):
    """Yield the dotted name of each thing that a Python file imports."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = path.relative_to(PACKAGE.parent).parts[: -node.level] if node.level else ()
            for alias in node.names:
                yield [*base, *filter(None, (node.module or "").split(".")), alias.name]
        elif isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)


def _parts_used(path):
    if path.suffix != ".py":
        return set(re.findall(r'#include "(\w+)/', path.read_text()))
    return {[*name, "__init__"][1] for name in _imports(path) if name[0] == "unmat"} - {"__version__"}


def _sources():
    return [path for path in PACKAGE.rglob("*") if path.is_file() and "__pycache__" not in path.parts]


def test_imports_and_includes_run_one_way():
    assert _parts_used(PACKAGE / "assignment" / "_ops.py") == {"_runtime", "_core", "assignment"}
    for path in _sources():
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for used in _parts_used(path) - {part}:
            assert DEPTH[used] < DEPTH[part], f"{path} uses {used}"


def test_a_package_is_used_only_through_its_public_names_and_its_internal_module():
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0]
        for _, part, *names in (name for name in _imports(path) if name[0] == "unmat"):
            if names and part not in (own, "_flow", "_core", "_runtime"):
                module = importlib.import_module(f"unmat.{part}{'._internal' * (names[0] == '_internal')}")
                assert names[names[0] == "_internal" :] in ([name] for name in module.__all__), (path, names)


def _private_pytorch(path):
    """Yield what a file uses of it: by a dotted name, or as an attribute that only PyTorch's objects have."""
    imported = {name[-1] for name in _imports(path) if name[0] == "torch"} | {"torch"}
    attributes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
    names = [name for name in _imports(path) if name[0] == "torch"]
    names += [name for node in attributes if (name := ast.unparse(node).split("."))[0] in imported]
    yield from (name for name in names if any(re.fullmatch(r"_[a-zA-Z]\w*", part) for part in name))
    theirs = {name for name in (*dir(torch.Tensor), *vars(torch.nn.Module())) if re.match(r"_[a-z]", name)}
    yield from (node.attr for node in attributes if node.attr in theirs and ast.unparse(node.value) != "self")


def test_private_pytorch_is_used_in_one_module():
    users = {path.name: found for path in PACKAGE.rglob("*.py") if (found := list(_private_pytorch(path)))}
    assert list(users) == ["torch_compat.py"], users


def test_this_pytorch_has_all_the_private_names_that_are_used():
    assert torch_compat.MISSING == []
    sparse, layer = torch.eye(2).to_sparse(), torch.nn.Linear(1, 1)
    assert torch.equal(torch_compat.coo_parts(sparse)[0], sparse.indices())
    assert torch_compat.version_of(torch.zeros(1).add_(1)) == 1
    assert torch_compat.members_of(layer).parameters == dict(layer.named_parameters())
    with layer.register_forward_hook(print), torch.autograd.forward_ad.dual_level():
        assert torch_compat.has_hooks(layer)
        assert torch_compat.is_forward_ad_on()
    assert not any(
        (torch_compat.has_hooks(layer), torch_compat.is_forward_ad_on(), torch_compat.is_exporting())
    )
    torch_compat.mark_static_address(layer.weight)


def test_a_private_name_that_pytorch_lacks_is_named_when_it_is_called(monkeypatch):
    monkeypatch.setattr(torch_compat, "MISSING", [])
    gone = torch_compat._private("torch._C:_gone")
    assert torch_compat.MISSING == ["torch._C:_gone"]
    with pytest.raises(RuntimeError, match=r"needs torch\._C:_gone"):
        gone()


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
