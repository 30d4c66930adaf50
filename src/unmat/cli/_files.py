"""Reading a matrix from a file that a user names. Nothing is ever unpickled."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import safetensors
import torch
from torch import Tensor

from ._csv import CHUNK, Csv, check_size
from ._tables import Table


def split_name(argument: str) -> tuple[Path, str | None]:
    """Split ``FILE:NAME``; a path that exists is taken whole, colons and all."""
    for at in reversed(range(len(argument))):
        # Unlike Path's methods, these do not raise for a name that is too long.
        if argument[at] == ":" and not os.path.exists(argument) and os.path.isfile(argument[:at]):  # noqa: PTH110, PTH113
            return Path(argument[:at]), argument[at + 1 :]
    return Path(argument), None


def read_file(argument: str, shape: str, read_table: Callable[[Csv], Table]) -> Table:
    """Return the matrix in a file of any kind, or raise a ``ValueError`` that names it."""
    given, name = split_name(argument)
    try:
        with _as_regular_file(given) as path, path.open("rb") as file:
            start = file.read(9)
            if start.startswith(b"\x93NUMPY"):
                table = Table(_read_npy(path, name))
            elif start[8:] == b"{" and 0 in start:
                table = Table(_read_safetensors(path, name))
            elif start.startswith((b"\x80", b"PK\x03\x04")):
                raise ValueError(
                    "pickles and zip archives (.pt, .pkl, .npz, .xlsx) are not read; "
                    "save it as CSV or with numpy.save"
                )
            elif name is not None:
                raise ValueError(f"only a .safetensors file holds several tensors, so drop ':{name}'")
            else:
                table = read_table(Csv(file))
        if table.values.dim() != 2:
            raise ValueError(f"expected {shape}; got shape {tuple(table.values.shape)}")
    except OSError as error:
        raise ValueError(f"{given}: {error.strerror or error}") from error
    except ValueError as error:
        raise ValueError(f"{given}: {error}") from error
    return table


@contextlib.contextmanager
def _as_regular_file(path: Path) -> Iterator[Path]:
    """Copy what a pipe gives, since a file is read more than once. A dash is the standard input."""
    if path.is_file():
        yield path
        return
    with (
        contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as pipe,
        tempfile.TemporaryDirectory() as folder,
    ):
        with (copy := Path(folder, "piped")).open("wb") as file:
            while chunk := pipe.read(CHUNK):
                check_size(file.tell() + len(chunk))
                file.write(chunk)
        yield copy


def _read_npy(path: Path, name: str | None) -> Tensor:
    if name is not None:
        raise ValueError(f"a .npy file holds one array, so drop ':{name}'")
    try:
        # Mapping checks the length first, so a damaged header cannot ask for terabytes.
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except Exception as error:  # NumPy's header parser raises many kinds.
        if "Python objects" in str(error):
            raise ValueError(
                "holds pickled Python objects, which are not read; save an array of numbers"
            ) from error
        raise ValueError("truncated or damaged .npy file") from error
    if array.dtype.kind not in "biuf" or array.dtype.itemsize > 8:
        raise ValueError(f"expected booleans, integers or floats; got {array.dtype}")
    return torch.from_numpy(np.array(array, array.dtype.newbyteorder("=")))


def _read_safetensors(path: Path, name: str | None) -> Tensor:
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = list(file.keys())
            if name not in names and (name is not None or len(names) != 1):
                shown = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
                raise ValueError(f"holds {len(names)} tensors ({shown}); pick one with {path}:NAME")
            return file.get_tensor(names[0] if name is None else name)
    except safetensors.SafetensorError as error:
        raise ValueError("truncated or damaged .safetensors file") from error
