"""Vectors, costs and edges from a table, with the user's ids."""

import array
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ._csv import SAMPLE_LINES, Csv, Line
from ._layout import Layout, layout_of, layout_of_edges, place_of


class Table(NamedTuple):
    """Numbers [N, M], dense or sparse, and what their rows and columns are called, if anything."""

    values: Tensor
    row_ids: list[str] | None = None
    column_ids: list[str] | None = None
    about: str = ""  # how it was read


def _sample_and_all(file: Csv) -> tuple[list[Line], Iterator[Line]]:
    lines = file.lines()
    if not (sample := list(itertools.islice(lines, SAMPLE_LINES))):
        raise ValueError("the file is empty")
    return sample, itertools.chain(sample, lines)


def _body(lines: Iterator[Line], layout: Layout) -> Iterator[Line]:
    if layout.header is not None:
        next(lines)
    for line in lines:
        if len(line.cells) < layout.width or any(map(str.strip, line.cells[layout.width :])):
            raise ValueError(
                f"line {line.number} has {len(line.cells)} cells, but the first line has {layout.width}; "
                "is it a note below the table, or cut short?"
            )
        yield line


def _check_ids(ids: Iterable[tuple[str, str]]) -> None:
    """Take each with its place."""
    places: dict[str, str] = {}
    for name, place in ids:
        if not name:
            raise ValueError(f"{place} has no id")
        if name in places:
            raise ValueError(f"the id {name!r} is repeated, in {places[name]} and {place}")
        places[name] = place


def _names(layout: Layout, places: Sequence[int]) -> list[str]:
    return [repr(layout.header[at]) if layout.header and layout.header[at] else str(at + 1) for at in places]


def _about(layout: Layout, ids: str) -> str:
    return f"{'a' if layout.header else 'no'} header, {ids}"


def read_numbers(file: Csv, id_name: str | None, columns: Sequence[str], for_empty: float | None) -> Table:
    """Read costs, where an empty cell is ``for_empty``; or vectors, where it is an error."""
    sample, lines = _sample_and_all(file)
    header, width, id_column, has_index = layout = layout_of(sample, id_name, columns)
    places = [place_of(name, header, "--columns") for name in columns]
    places = places or [at for at in range(has_index, width) if at != id_column]
    if not places:
        raise ValueError("has no columns of numbers; cells must be separated by commas, semicolons or tabs")
    names, take = _names(layout, places), operator.itemgetter(*places, places[0])
    advice = "" if columns else "; name a column of ids with --id, or those of numbers with --columns"
    flat, numbers, ids = array.array("d"), array.array("q"), []
    for number, cells in _body(lines, layout):
        flat.frombytes(file.numbers(number, take(cells)[:-1], names, advice).tobytes())
        numbers.append(number)
        if id_column is not None:
            ids.append(cells[id_column].strip())
    if not numbers:
        raise ValueError("has a header, but no lines of numbers")
    file.check_marks()
    _check_ids((name, f"line {number}") for name, number in zip(ids, numbers, strict=False))

    values = np.frombuffer(flat).reshape(len(numbers), -1)
    # A delimiter at the end of each line makes no column.
    while len(places) > 1 and not (header and header[places[-1]]) and np.isnan(values[:, -1]).all():
        values, places = values[:, :-1], places[:-1]
    if header:
        _check_ids((header[at], f"column {at + 1} of the header") for at in places)
    if for_empty is not None:
        values[np.isnan(values)] = for_empty
    elif len(faults := np.argwhere(~np.isfinite(values))):
        row, column = faults[0]
        fault = "the cell is empty" if np.isnan(values[row, column]) else "a vector cannot hold infinity"
        raise ValueError(f"line {numbers[row]}, column {names[column]}: {fault}")
    where = "no ids" if id_column is None else f"ids in column {_names(layout, [id_column])[0]}"
    return Table(
        torch.from_numpy(values), ids or None, header and [header[at] for at in places], _about(layout, where)
    )


def read_edges(file: Csv, columns: Sequence[str]) -> Table:
    """Read lines of a row's id, a column's id and their cost."""
    sample, lines = _sample_and_all(file)
    header, width, _, has_index = layout = layout_of_edges(sample, columns)
    places = [place_of(name, header, "--columns") for name in columns] or [
        at
        for at in range(has_index, width)
        if at < 3 or any("".join(cells[at : at + 1]).strip() for _, cells in sample)
    ]
    if len(places) != 3:
        raise ValueError(
            f"edges take three columns (row id, column id, cost), not {len(places)}; pick them with --columns"
        )
    names, take = _names(layout, places), operator.itemgetter(*places)
    sides: tuple[dict[str, int], dict[str, int]] = {}, {}
    ends, numbers, costs = array.array("q"), array.array("q"), array.array("d")
    for number, cells in _body(lines, layout):
        row, column, cost = found = [cell.strip() for cell in take(cells)]
        if not all(found):
            raise ValueError(f"line {number}, column {names[found.index('')]}: the cell is empty")
        ends.extend((sides[0].setdefault(row, len(sides[0])), sides[1].setdefault(column, len(sides[1]))))
        costs.append(file.numbers(number, [cost], names[2:], "")[0])
        numbers.append(number)
    if not numbers:
        raise ValueError("has a header, but no edges")
    file.check_marks()

    indices, (rows, others) = torch.frombuffer(ends, dtype=torch.int64).view(-1, 2).T, map(list, sides)
    keys, order = (indices[0] * len(others) + indices[1]).sort(stable=True)
    if len(repeats := (keys.diff() == 0).nonzero()):
        first, second = order[int(repeats[0]) :][:2].tolist()
        pair = rows[indices[0, first]], others[indices[1, first]]
        raise ValueError(f"the pair {pair} is repeated, in line {numbers[first]} and line {numbers[second]}")
    graph = torch.sparse_coo_tensor(
        indices[:, order], torch.frombuffer(costs, dtype=torch.float64)[order], (len(rows), len(others)),
        is_coalesced=True, check_invariants=False,
    )  # fmt: skip
    return Table(graph, rows, others, _about(layout, f"{len(keys):,} edges"))
