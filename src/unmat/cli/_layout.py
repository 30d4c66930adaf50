"""Tells from a table's first lines whether it has a header, and which column holds ids. It never guesses."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ._csv import Line, is_number

_WHOLE, _PADDED = re.compile(r"[-+]?\d+"), re.compile(r"0\d+")
_INDEX_NAMES = "", "Unnamed: 0"  # pandas' own, and after a round trip


class Layout(NamedTuple):
    header: list[str] | None  # as wide as the lines
    width: int
    id_column: int | None = None
    has_index: bool = False  # a first column that only counts the lines


def _is_text(cell: str) -> bool:
    return bool(cell) and not is_number(cell)


def _are_whole_and_distinct(cells: Sequence[str]) -> bool:
    return all(map(_WHOLE.fullmatch, cells)) and len(set(cells)) == len(cells)


def _count_up(cells: Sequence[str], starts: Sequence[int] = (0,)) -> bool:
    return any([*cells] == [str(start + at) for at in range(len(cells))] for start in starts)


def _has_fractions(rows: Sequence[Sequence[str]]) -> bool:
    return any(is_number(cell) and not _WHOLE.fullmatch(cell) for cells in rows for cell in cells)


def _first_and_rest(sample: Sequence[Line]) -> tuple[list[str], list[list[str]]]:
    first, *rest = ([cell.strip() for cell in line.cells] for line in sample)
    if rest and len(first) == len(rest[0]) - 1 and all(map(_is_text, first)):
        first.insert(0, "")  # R names no corner.
    filled, below = [cell for cell in first if cell], rest[0] if rest else []
    is_alone = len(filled) == 1 and (len(below) > 2 or any(map(_is_text, below[1:])))
    if _is_text(filled[0]) and (is_alone or any(below[len(first) :])):
        raise ValueError(f"line {sample[0].number} looks like a title ({filled[0][:40]!r}); delete it")
    return first, rest


def _has_header(first: list[str], rest: list[list[str]], line: int) -> bool:
    corner, *others = first
    below = [cells[0] for cells in rest]
    if corner.lower() in ("id", *_INDEX_NAMES[1:]):
        return True
    if not any(others):
        return _is_text(corner)
    if any(map(_is_text, others)):  # Among more numbers, text is a faulty cell.
        return sum(map(_is_text, first)) > sum(map(is_number, first))
    if not rest:
        return False
    if not corner:
        if any(map(_is_text, below)) or (_count_up(others) and _are_whole_and_distinct(below)):
            return True
        if _are_whole_and_distinct(others) and _are_whole_and_distinct(below):
            raise ValueError(
                f"line {line} may be a header of numbers; "
                f"if so, write id in its empty first cell, and if not, inf"
            )
        return False
    cells = [cell for cell in (others if _is_text(corner) else first) if cell]
    if not _are_whole_and_distinct(cells):
        return False
    is_unlike_the_rest = _has_fractions(rest) and not any(map(_WHOLE.fullmatch, rest[0]))
    if len(cells) > 1 and _count_up(cells) and is_unlike_the_rest:
        return True  # pandas' default
    if is_unlike_the_rest or _is_text(corner) or (len(cells) > 2 and _count_up(cells, (0, 1))):
        fix = f"pass --id {corner}" if _is_text(corner) else "delete it"
        raise ValueError(
            f"line {line} may be a header of numbers; "
            f"if so, {fix}, and if not, write {cells[0]} as {cells[0]}.0"
        )
    return False


def _holds_ids(column: int, name: str | None, rows: list[list[str]]) -> bool:
    cells = [cells[column] for cells in rows if len(cells) > column]
    if name is not None and name.lower() in ("id", *_INDEX_NAMES):
        return True
    if 2 * sum(map(_is_text, cells)) >= len(cells) > 0 or any(map(_PADDED.fullmatch, cells)):
        return True
    has_others = _has_fractions([cells[column + 1 :] for cells in rows])
    is_count = len(cells) > 2 and _count_up(cells, (0, 1))
    if name is not None and len(cells) > 1 and _are_whole_and_distinct(cells) and (has_others or is_count):
        raise ValueError(f"column {name!r} may hold ids; pass --id {name}, or name it in --columns")
    return False


def place_of(name: str, header: list[str] | None, option: str) -> int:
    """Find the column that an option names."""
    if header is None or name not in header:
        names = (
            "no header" if header is None else ", ".join(map(repr, header[:8])) + ", ..." * (len(header) > 8)
        )
        raise ValueError(f"{option} names {name!r}, but the table has {names}")
    if header.count(name) > 1:
        raise ValueError(f"two columns are named {name!r}")
    return header.index(name)


def layout_of(sample: Sequence[Line], id_name: str | None, columns: Sequence[str]) -> Layout:
    """For a table of numbers. Naming any column says that there is a header."""
    first, rest = _first_and_rest(sample)
    header = first if id_name is not None or columns or _has_header(first, rest, sample[0].number) else None
    has_index = header is not None and header[0] in _INDEX_NAMES
    if id_name is not None:
        return Layout(header, len(first), place_of(id_name, header, "--id"), has_index)
    if header is None:
        return Layout(None, len(first), 0 if _holds_ids(0, None, [first, *rest]) else None)
    is_count = has_index and len(header) > 1 and all(_WHOLE.fullmatch(cells[0]) for cells in rest)
    for column in (1, 0) if is_count else (0,):
        if header[column] not in columns and _holds_ids(column, header[column], rest):
            return Layout(header, len(first), column, has_index)
    return Layout(header, len(first))


def layout_of_edges(sample: Sequence[Line], columns: Sequence[str]) -> Layout:
    """Their ids can be anything, so only the cost's cell shows a header."""
    first, rest = _first_and_rest(sample)
    named = [cell for cell in first if cell]
    has_index = first[0] in _INDEX_NAMES and len(named) >= 3
    if not has_index and not columns and _count_up(named):
        raise ValueError(
            f"line {sample[0].number} may be a header of numbers; "
            f"if so, delete it, and if not, write 2 as 2.0"
        )
    is_header = columns or has_index or (_is_text(named[-1]) and rest)
    return Layout(first if is_header else None, len(first), None, has_index)
