"""Stored state: a safetensors file of plain tensors, with its kind, format version, settings and checksum."""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .drafts import replacing

FilePath = str | os.PathLike[str]


class Format(NamedTuple):
    """A kind of file, and the newest version of it that this release knows."""

    kind: str
    version: int


def _checksum(settings: str, tensors: Mapping[str, Tensor]) -> str:
    crc = zlib.crc32(settings.encode())
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        if tensor.numel():
            crc = zlib.crc32(tensor.view(-1).view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def _checked_path(path: FilePath) -> Path:
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"path must be a str or a Path; got {type(path).__name__}.")
    return Path(path)


def save(path: FilePath, form: Format, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write the file. Whatever was at ``path`` stays whole until the new one is."""
    if not (folder := _checked_path(path).resolve().parent).is_dir():
        raise FileNotFoundError(f"Cannot save to {path}: there is no folder {folder}.")
    with replacing(Path(path)) as draft:
        tensors = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
        text = json.dumps(settings)
        metadata = {"kind": form.kind, "version": str(form.version), "settings": text}
        metadata["crc32"] = _checksum(text, tensors)
        try:
            safetensors.torch.save_file(tensors, draft, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"Cannot save to {path}: {error}") from error


@contextlib.contextmanager
def blaming(path: FilePath) -> Iterator[None]:
    """Turn a failure to make sense of a file's contents into an error that names the file."""
    try:
        yield
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError) as error:
        reason = f"it has no valid {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"Cannot load {path}: {reason}.") from error


def load(path: FilePath, form: Format) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return a file's settings, and its tensors on the CPU."""
    _checked_path(path).open("rb").close()  # for Python's own errors about a missing or unreadable file
    with blaming(path), safetensors.safe_open(path, "pt", device="cpu") as file:
        metadata = file.metadata() or {}
        if metadata.get("kind") != form.kind:
            raise ValueError(f"it is not a saved {form.kind}")
        version = int(metadata["version"])
        if not 1 <= version <= form.version:
            raise ValueError(
                f"it has format version {version}, and this release reads up to {form.version}. Upgrade unmat"
            )
        tensors = {name: file.get_tensor(name) for name in list(file.keys())}
        if _checksum(metadata["settings"], tensors) != metadata["crc32"]:
            raise ValueError("it is damaged, since its checksum does not match")
        return json.loads(metadata["settings"]), tensors
