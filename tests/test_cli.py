import importlib.util
import pickle
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from unmat._core import progress
from unmat._runtime import nvrtc, registry
from unmat.assignment import _cpu, solve
from unmat.cli import main

from . import shim

A, B = np.random.default_rng(0).normal(size=(2, 30, 5))


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", np.asfortranarray(A[:20]).astype(">f8"))
    save_file({"vectors": B}, "b.safetensors")
    save_file({"a": A[:20], "b": B}, "both.safetensors")


def _assert_pairs(cost, maximize, printed):
    rows, columns = linear_sum_assignment(cost, maximize)
    written = np.loadtxt("pairs.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(written, np.stack([rows, columns, cost[rows, columns]], 1))
    assert float(re.search(r"total +(\S+)", printed)[1]) == pytest.approx(cost[rows, columns].sum())
    assert all(f"\n{label} " in printed for label in ("gap", "device", "time"))


@pytest.mark.parametrize("files", [("a.npy", "b.safetensors"), ("both.safetensors:a", "both.safetensors:b")])
def test_vectors_get_scipys_pairs(capsys, device, files):
    assert (
        main(["match", *files, "--metric", "cosine", "--output", "pairs.csv", "--device", device.type]) == 0
    )
    _assert_pairs(cdist(A[:20], B, "cosine"), False, capsys.readouterr().out)


@pytest.mark.parametrize("dtype", ["float32", "uint16"])
def test_costs_get_scipys_pairs(capsys, dtype):
    cost = (np.abs(A) * 1000).astype(dtype)
    np.save("cost.npy", cost)
    assert main(["match", "--costs", "cost.npy", "--maximize", "--output", "pairs.csv"]) == 0
    _assert_pairs(cost.astype(float), True, capsys.readouterr().out)


def test_the_demonstration_beats_nearest_neighbours():
    printed = subprocess.run(
        [sys.executable, "-m", "unmat", "match"],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[1],
        check=True,
    ).stdout
    optimal, nearest = (
        int(re.search(rf"{label} +([\d,]+)", printed)[1].replace(",", ""))
        for label in ("optimal matching", "neighbour")
    )
    assert optimal > nearest > 0


def _cut(name, size):
    return lambda path: path.write_bytes(Path(name).read_bytes()[:size])


def _saved(array):
    def write(path):
        with path.open("wb") as file:
            np.save(file, array)

    return write


BAD_FILES = {
    "No such file": lambda path: None,
    "Is a directory": Path.mkdir,
    "is empty": Path.touch,
    "truncated or damaged .npy": _cut("a.npy", -8),
    "damaged .npy": _cut("a.npy", 20),
    "truncated or damaged .safetensors": _cut("b.safetensors", -8),
    "pickled Python objects": _saved(np.array([[{}]])),
    "pickles": lambda path: path.write_bytes(pickle.dumps([[1.0]])),
    "zip archives": lambda path: torch.save(torch.ones(2, 2), path),
    "not a .npy or .safetensors": lambda path: path.write_bytes(bytes(range(200, 256))),
    "got shape (3,)": _saved(np.ones(3)),
    "got complex128": _saved(np.ones((3, 5), complex)),
    "NaN": _saved(np.full((3, 5), np.nan)),
    "holds 2 tensors (a, b)": _cut("both.safetensors", None),
}


def _assert_refused(capsys, arguments, *words):
    assert main(["match", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert all(word in line for word in words), line


@pytest.mark.parametrize("fault", BAD_FILES)
@pytest.mark.parametrize("before", ["a.npy", "--costs"])
def test_a_bad_file_gets_one_line_that_names_it(capsys, before, fault):
    BAD_FILES[fault](Path("bad.data"))
    _assert_refused(capsys, [before, "bad.data"], "bad.data", fault)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a.npy", "give two files"),
        ("a.npy --costs a.npy", "takes no vector files"),
        ("a.npy other.npy", "length 5, but other.npy of length 2"),
        ("--costs other.npy", "infeasible"),
        ("--costs both.safetensors:c", "pick one"),
        ("--costs a.npy --output a.npy", "would overwrite an input"),
        ("--costs a.npy --output nowhere/pairs.csv", "cannot be written"),
        ("--costs a.npy --device cuda:99", "--device must be one of cpu"),
    ],
)
def test_a_bad_command_gets_one_line(capsys, arguments, words):
    np.save("other.npy", np.array([[1, np.inf], [2, np.inf]]))
    before = Path("a.npy").read_bytes()
    _assert_refused(capsys, arguments.split(), words)
    assert Path("a.npy").read_bytes() == before


def test_a_long_run_shows_how_many_rows_are_matched(monkeypatch):
    lines, shown = [], threading.Event()
    solved = threading.Event()

    class Terminal:
        isatty, flush = (lambda self: True), (lambda self: None)

        def write(self, text):
            lines.append(text)
            if solved.is_set() and "scanned" in text:
                shown.set()

    monkeypatch.setattr(sys, "stderr", Terminal())
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    monkeypatch.setattr(_cpu, "MAX_PATH_ROWS", 0)
    with progress.showing_progress("solving", "rows scanned"):
        solve(torch.rand(50, 50))
        solved.set()
        assert shown.wait(60)
    assert int(re.findall(r"solving: \d+ s, (\d+) rows scanned", "".join(lines))[-1]) >= 50


def test_doctor_names_each_backend(capsys, monkeypatch):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert "assignment on cpu: Numba" in printed
    assert "transport on cpu: Numba" in printed
    assert "sparse on cpu: Numba" in printed
    assert "attention on cpu: Numba" in printed
    assert "sketch on cpu: Numba" in printed
    assert ("assignment on cuda:0: CUDA kernels" in printed) == torch.cuda.is_available()
    monkeypatch.setenv("UNMAT_BACKEND", "nonsense")
    assert main(["doctor"]) == 1
    assert "FAILS: UNMAT_BACKEND must be" in capsys.readouterr().out


def test_compile_fills_the_cache_that_launches_read_with_no_gpu(tmp_path, monkeypatch, capsys):
    shim.require(importlib.util.find_spec("cuda"), "cuda-bindings")
    usual = list(registry.kernels(only_usual=True))
    few = [kernel for kernel in usual if kernel.name == "transpose"]
    few += [kernel for kernel in usual if kernel.name == "prepare_tiles"][:2]
    monkeypatch.setenv("UNMAT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(registry, "kernels", lambda only_usual: few)
    assert main(["compile", "--arch", "80", "90"]) == 0
    assert f"8 CUDA modules for sm_80, sm_90 are in {tmp_path}" in capsys.readouterr().out
    monkeypatch.setattr(nvrtc, "compile_source", None)
    assert all(kernel.name.encode() in nvrtc.cached_cubin(kernel.source(), 90) for kernel in few)


@pytest.mark.parametrize(
    ("arch", "folder", "fault"),
    [("70", ".", "75 or more"), ("990", ".", "sm_990"), ("90", "file", "Cannot fill")],
)
def test_compile_refuses_what_it_could_not_cache(tmp_path, monkeypatch, capsys, arch, folder, fault):
    shim.require(importlib.util.find_spec("cuda"), "cuda-bindings")
    (tmp_path / "file").touch()
    monkeypatch.setenv("UNMAT_CACHE_DIR", str(tmp_path / folder))
    assert main(["compile", "--arch", arch]) == 2
    assert fault in capsys.readouterr().err


def test_compile_leaves_numba_nothing_to_do_for_the_operators():
    program = """
import gc, numba, torch
from tests.contract.operators import CASES
from unmat.cli._compile import run_cpu_loops

def compiled():
    loops = [item for item in gc.get_objects() if isinstance(item, numba.core.dispatcher.Dispatcher)]
    return {(one.__name__, kind) for one in loops if "unmat" in one.__module__ for kind in one.signatures}

run_cpu_loops(torch.float32)
before = compiled()
for case in CASES.values():
    case.call("cpu")(*case.inputs("cpu"))
assert before and compiled() == before, compiled() - before
"""
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parents[1], check=True)


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_a_reader_that_leaves_early_gets_no_traceback(monkeypatch, unbuffered):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    command, pipe = [sys.executable, "-m", "unmat", "doctor"], subprocess.PIPE
    with subprocess.Popen(command, stdout=pipe, stderr=pipe, cwd=Path(__file__).parents[1]) as process:
        process.stdout.close()
        assert b"BrokenPipeError" not in process.stderr.read()
        assert process.wait() == 141


def test_the_switch_silences_progress(monkeypatch):
    for quiet in ("0", "1"):
        monkeypatch.setenv("UNMAT_QUIET", quiet)
        threads = threading.active_count()
        with progress.showing_progress("waiting", "rows"):
            assert threading.active_count() - threads == (quiet == "0")  # the one that prints
