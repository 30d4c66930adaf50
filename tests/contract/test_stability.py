"""What users have written and stored keeps working: the public signatures, and a file of every format."""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

import unmat
from unmat import sketch
from unmat.lattice import HierarchicalQuantizer, search

HERE = Path(__file__).parent
SIGNATURES = HERE / "signatures.txt"
MADE_BY_THE_LIBRARY = {
    "assignment.Assignment",
    "attention.PQIndex",
    "lattice.LatticeMatrix",
    "transport.ExactTransport",
    "transport.Transport",
}


def _signature(function):
    signature = inspect.signature(function)
    parameters = [
        one.replace(annotation=one.empty) for one in signature.parameters.values() if one.name != "self"
    ]
    return signature.replace(parameters=parameters, return_annotation=signature.empty)


def _described(name, thing):
    if not inspect.isclass(thing):
        yield f"{name}{_signature(thing)}"
    elif issubclass(thing, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in thing)
    else:
        is_record = dataclasses.is_dataclass(thing) or issubclass(thing, tuple)
        if name not in MADE_BY_THE_LIBRARY:
            yield f"{name}{_signature(thing if is_record else thing.__init__)}"
        own = [base for base in thing.__mro__ if base.__module__.startswith("unmat.")]
        for member in sorted({member for base in own for member in vars(base) if not member.startswith("_")}):
            value = getattr(thing, member)
            yield f"{name}.{member}{_signature(value) if inspect.isroutine(value) else ''}"


def public_signatures():
    for path in sorted({*unmat.__all__, "integrations.transformers"} - {"integrations"}):
        module = importlib.import_module(f"unmat.{path}")
        for name in module.__all__:
            yield from _described(f"{path}.{name}", getattr(module, name))


def test_the_public_signatures_are_the_pinned_ones():
    """A line may be added, or gain an optional argument. Nothing else may change once it is released."""
    assert list(public_signatures()) == SIGNATURES.read_text("utf-8").splitlines()


def test_every_version_of_every_kind_of_file_has_a_fixture():
    """The families' own tests load each one, and check its contents."""
    sources = "".join(path.read_text("utf-8") for path in Path(unmat.__file__).parent.rglob("*.py"))
    formats = re.findall(r'saving\.Format\("(.*?)", (\d+)\)', sources)
    kept = set()
    for path in HERE.parent.glob("*/version_*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            kept.add(tuple((file.metadata() or {}).get(key) for key in ("kind", "version")))
    assert len(formats) >= 4
    assert {(kind, str(version)) for kind, newest in formats for version in range(1, int(newest) + 1)} <= kept


@pytest.fixture
def stored(device):
    return safetensors.torch.load_file(HERE / "version_1.safetensors", str(device))


@pytest.mark.parametrize("kind", ["GaussianSketch", "RademacherSketch", "SRHTSketch", "SparseSignSketch"])
def test_a_stored_sketch_gives_its_stored_result(stored, device, kind):
    module = getattr(sketch, kind)(100, 12, device=device)
    module.load_state_dict({"recipe": stored[f"{kind}.recipe"]})
    torch.testing.assert_close(module(stored["x"]), stored[f"{kind}.y"])


@pytest.mark.parametrize("lattice", ["E8", "D4", "Z"])
def test_stored_nested_codes_decode_to_their_stored_vector(stored, lattice):
    quantizer = HierarchicalQuantizer(lattice, q=3, levels=2, scale=0.3)
    torch.testing.assert_close(quantizer.decode(stored[f"{lattice}.codes"]), stored[f"{lattice}.x"])


USES = {
    "quantized": lambda model, x: model(x),
    "sketched": lambda model, x: model(x),
    "sketch": lambda module, x: module(x),
    "matrix": lambda w, x: search(x, w, 3, metric="sqeuclidean"),
    "index": lambda index, x: index.scores(x[None]),
    "accumulator": lambda table, x: table.to_coo().to_dense(),
    "quantizer": lambda quantizer, x: quantizer.decode(quantizer.encode(x)),
    "assignment": lambda result, x: (result.columns, result.total),
    "transport": lambda result, x: (result.plan(), result.objective),
}


@pytest.mark.parametrize("name", USES)
@torch.no_grad()
def test_an_object_that_the_first_release_pickled_gives_what_it_gave(name):
    saved = torch.load(HERE / "version_1.pt", weights_only=False)
    torch.testing.assert_close(USES[name](saved["objects"][name], saved["x"]), saved["expected"][name])


if __name__ == "__main__":
    SIGNATURES.write_text("".join(f"{line}\n" for line in public_signatures()), "utf-8")
