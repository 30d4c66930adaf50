"""Writing the file that ``--output`` names. A fault is a ``ValueError`` that names it."""

import contextlib
import csv
import io
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._core.drafts import check_replaceable, replacing
from ._files import split_name

_FORMULA = re.compile(r"[=@+]|-(?![\d.]*$)")
_DESCRIPTOR_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


@contextlib.contextmanager
def _naming(output: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ValueError(f"{output}: cannot be written: {error.strerror}") from error


def _is_written_in_place(output: Path) -> bool:
    """A pipe or an open descriptor cannot be replaced, nor can a file in a folder that is closed to us."""
    if not output.exists() or output.is_dir():
        return False
    is_stream = not output.is_file() or output.parent in _DESCRIPTOR_FOLDERS
    return is_stream or not os.access(output.resolve().parent, os.W_OK)


def check_output(output: Path, inputs: list[str | None]) -> None:
    """Fail before a long run, not after it."""
    with _naming(output):
        if not (in_place := _is_written_in_place(output)):
            check_replaceable(output)
        if not os.access(output if in_place else output.resolve().parent, os.W_OK):
            raise ValueError(f"{output}: cannot be written")
    for path in (split_name(name)[0] for name in inputs if name is not None):
        with contextlib.suppress(OSError):  # Reading the input will say what is wrong with it.
            if output.samefile(path):
                raise ValueError(f"{output}: --output would overwrite an input")


def _as_text(cell: object) -> object:
    """An apostrophe keeps a spreadsheet from taking an id as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_pairs(output: Path, pairs: Iterable[tuple[object, object, float]]) -> None:
    """Write them all, or leave the file that was there."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [("row", "column", "cost"), *((_as_text(row), _as_text(column), cost) for row, column, cost in pairs)]
    )
    with (
        _naming(output),
        contextlib.nullcontext(output) if _is_written_in_place(output) else replacing(output) as draft,
    ):
        draft.write_text(text.getvalue(), "utf-8")
