"""The lines of a CSV or TSV file, and the numbers in their cells."""

import csv
import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_BYTES, MAX_CELLS = 1 << 31, 1 << 27  # of text, and of its cells: 1 GiB as float64
SAMPLE_LINES = 50  # from which a table's layout is told
CHUNK = 1 << 20
_DELIMITERS = "\t;,"
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}[.,]\d{3}\s*")


class Line(NamedTuple):
    number: int  # in the file, from 1
    cells: list[str]


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"is over the limit of {MAX_BYTES:,} bytes for a table or a pipe; save it with numpy.save"
        )


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True


def _delimiter_of(start: str) -> str:
    """Take the first that splits most lines: a comma can also be a decimal mark, or stand in a title."""
    lines = [line for line in start.splitlines() if line.strip()][:SAMPLE_LINES]
    for delimiter in _DELIMITERS:
        rows = list(csv.reader(lines, delimiter=delimiter))
        if 2 * sum(len(cells) > 1 for cells in rows) > len(rows):
            return delimiter
    return ","


class Csv:
    """An open file, which may be gzipped."""

    def __init__(self, file: IO[bytes]) -> None:
        check_size(file.seek(0, io.SEEK_END))
        file.seek(0)
        is_gzipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        self._file: Any = gzip.GzipFile(fileobj=file, mode="rb") if is_gzipped else file
        self.delimiter = ","
        self._mark: str | None = None
        self._doubt: tuple[int, str] | None = None  # a line and a cell whose mark may group thousands

    def lines(self) -> Iterator[Line]:
        """Yield those that hold anything."""
        text = io.TextIOWrapper(self._file, "utf-8-sig", newline="")
        try:
            self.delimiter = _delimiter_of(text.read(csv.field_size_limit()))
            self._check_cells()
            text.seek(0)
            reader = csv.reader(text, delimiter=self.delimiter, skipinitialspace=True, strict=True)
            try:
                yield from (Line(reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
            except csv.Error as error:
                raise ValueError(
                    f"line {reader.line_num}: {error}; is a quotation mark left open?"
                ) from error
        except UnicodeDecodeError as error:
            raise ValueError(
                "not a .npy or .safetensors file, and not UTF-8 text; save it as CSV UTF-8"
            ) from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError("truncated or damaged gzip file") from error

    def _check_cells(self) -> None:
        """Counting takes a fraction of the time of parsing, so a table past the limit is refused first."""
        self._file.seek(0)
        size = cells = 0
        while chunk := self._file.read(CHUNK):
            check_size(size := size + len(chunk))
            if (cells := cells + chunk.count(self.delimiter.encode()) + chunk.count(b"\n")) > MAX_CELLS:
                raise ValueError(
                    f"is over the limit of {MAX_CELLS:,} cells for a table; save it with numpy.save"
                )

    def numbers(
        self, line: int, cells: Sequence[str], names: Sequence[str], advice: str
    ) -> NDArray[np.float64]:
        """Return NaN for an empty cell, and refuse any other that is no number."""
        text = "\n".join(cells)
        for mark in ".,":
            if mark in text:
                self._note_mark(mark, line, cells)
        plain = [cell.replace(",", ".") or "nan" for cell in cells] if "," in text or "" in cells else cells
        try:
            values = np.array(plain, np.float64)
        except ValueError:
            values = np.array([cell if is_number(cell) else "nan" for cell in plain], np.float64)
        for at in np.isnan(values).nonzero()[0].tolist():
            if cells[at].strip():
                raise ValueError(
                    f"line {line}, column {names[at]}: {cells[at][:40]!r} is not a number{advice}"
                )
        return values

    def _note_mark(self, mark: str, line: int, cells: Sequence[str]) -> None:
        if mark == self._mark and self._doubt is None:
            return
        marked = (cell for cell in cells if mark in cell and is_number(cell))
        if (first := next(marked, None)) is None:
            return
        if self._mark is None:
            is_usual = (mark == ",") == (self.delimiter == ";")
            self._mark, self._doubt = mark, None if is_usual else (line, first)
        if mark != self._mark:
            raise ValueError(
                f"line {line}: {first!r} has {mark!r} where other numbers have {self._mark!r}; "
                "write them with one decimal mark and no thousands separator"
            )
        if not all(map(_THOUSANDS.fullmatch, itertools.chain([first], marked))):
            self._doubt = None

    def check_marks(self) -> None:
        """Call it after the last number."""
        if self._doubt is not None:
            (line, cell), mark = self._doubt, "," if self.delimiter == ";" else "."
            raise ValueError(
                f"line {line}: {cell!r} may hold a thousands separator; "
                f"write numbers with none, and with {mark!r} as the decimal mark"
            )
