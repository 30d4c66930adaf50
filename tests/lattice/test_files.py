"""A ``LatticeMatrix`` as stored data."""

import copy
import pickle
from pathlib import Path

import pytest
import safetensors.torch
import torch

from unmat.lattice import LatticeMatrix, _matrix, matmul

from .oracle import assert_near, dense, random_matrix

FOLDER = Path(__file__).parent


@pytest.fixture
def path(tmp_path):
    return tmp_path / "matrix.safetensors"


@pytest.mark.parametrize(
    ("rows", "features", "rotate"), [(7, 100, True), (7, 64, False), (0, 64, True), (3, 0, True)]
)
def test_a_matrix_round_trips_between_devices(device, path, rows, features, rotate):
    saved = random_matrix(rows, features, 3, device, seed=-(2**63), rotate=rotate)
    saved.save(path)
    here, on_cpu = LatticeMatrix.load(path, device), LatticeMatrix.load(path)
    path.write_bytes(b"")
    assert (here.device.type, on_cpu.device.type) == (device.type, "cpu")
    for loaded in (here, on_cpu.to(device), copy.deepcopy(saved), pickle.loads(pickle.dumps(saved))):
        assert torch.equal(loaded.dequantize(), saved.dequantize())


def test_some_rows_are_a_matrix_of_their_own(device, path):
    w, x = random_matrix(9, 64, 1, device), torch.randn(2, 64, device=device)
    for rows in (slice(1, 6), slice(None, None, 2), torch.tensor([8, 0, 0]), torch.arange(9) > 3):
        w[rows].save(path)
        for part in (w[rows], LatticeMatrix.load(path, device)):
            assert_near(matmul(x, part), x.double() @ dense(w)[rows].T)


def test_a_file_of_version_1_loads(place):
    """Its codes are every byte, and the second file holds the matrix that they stood for."""
    w = LatticeMatrix.load(FOLDER / "version_1.safetensors", place)
    expected = safetensors.torch.load_file(FOLDER / "version_1_dense.safetensors")["weight"]
    assert_near(w.dequantize(), expected.double().to(place))


def test_damaged_foreign_and_newer_files_are_refused(path, monkeypatch):
    w = random_matrix(4, 64, 4, "cpu")
    w.save(path)
    whole = path.read_bytes()
    for content, message in (
        (whole[:-9], ""),
        (whole[:-1] + bytes([whole[-1] ^ 1]), "damaged"),
        (safetensors.torch.save({"codes": w._codes}), "not a saved"),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=rf"matrix\.safetensors: .*{message}"):
            LatticeMatrix.load(path)
    LatticeMatrix(w._codes, w._scales[1:], w._rotation).save(path)
    with pytest.raises(ValueError, match="do not agree"):
        LatticeMatrix.load(path)
    with monkeypatch.context() as patch:
        patch.setattr(_matrix, "_FILE", _matrix._FILE._replace(version=2))
        w.save(path)
    with pytest.raises(ValueError, match="Upgrade unmat"):
        LatticeMatrix.load(path)
