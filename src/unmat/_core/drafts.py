"""Replaces a file whole or not at all, through a draft beside it."""

import contextlib
import errno
import os
import platform
import shutil
import stat
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

_PREFIX = ".unmat-"
_ABANDONED_SECONDS = 24 * 3600


def check_replaceable(path: Path) -> None:
    """Refuse what a rename would destroy, though a write would not: it needs only the folder's leave."""
    if not path.exists():
        return
    if path.is_dir():
        raise IsADirectoryError(errno.EISDIR, "It is a folder", str(path))
    if not path.is_file():
        raise OSError(errno.EINVAL, "It is a pipe or a device, not a regular file", str(path))
    if not os.access(path, os.W_OK) or not path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(errno.EACCES, "The file is read-only", str(path))


def _remove_abandoned(parent: Path, own_prefix: str) -> None:
    """Remove what killed writers left. Locks may not reach other hosts, whose drafts must be a day old."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError, NotImplementedError):  # A writer that lives holds its lock.
            if not (folder / "draft").exists():
                continue
            if folder.name.startswith(own_prefix):
                with FileLock(folder / "lock", timeout=0):
                    pass
            elif time.time() - max(part.stat().st_mtime for part in folder.iterdir()) < _ABANDONED_SECONDS:
                continue
            shutil.rmtree(folder)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a file to write, which takes the place and the mode of ``path`` if the block ends well."""
    check_replaceable(path)
    target = path.resolve()  # Write through a link, and leave the link.
    own_prefix = f"{_PREFIX}{zlib.crc32(platform.node().encode()):08x}-"
    _remove_abandoned(target.parent, own_prefix)
    with (
        tempfile.TemporaryDirectory(
            dir=target.parent, prefix=own_prefix, ignore_cleanup_errors=True
        ) as folder,
        contextlib.ExitStack() as held,
    ):
        with contextlib.suppress(OSError, NotImplementedError):  # Some network file systems have no locks.
            held.enter_context(FileLock(Path(folder) / "lock"))
        draft = Path(folder) / "draft"
        draft.touch()
        mode = draft.stat().st_mode  # as the umask has it; safetensors makes its files private
        yield draft
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.chmod(mode)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(target, draft)
        draft.replace(target)
