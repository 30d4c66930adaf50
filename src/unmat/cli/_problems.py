"""What the command line names, as a problem to solve."""

import argparse
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ._csv import Csv
from ._files import read_file
from ._tables import Table, read_edges, read_numbers

_DEMO_VECTORS, _DEMO_DIMENSIONS, _DEMO_NOISE = 2000, 32, 0.9


class Problem(NamedTuple):
    """Costs [N, M], dense or sparse, and None; or two sets of vectors."""

    first: Tensor
    second: Tensor | None = None
    row_ids: list[str] | None = None
    column_ids: list[str] | None = None
    truth: Tensor | None = None  # the demonstration's

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.first), self.first.shape[1] if self.second is None else len(self.second)


def read_problem(arguments: argparse.Namespace) -> Problem:
    """Read the files, and say what they held."""
    columns = [name.strip() for name in arguments.columns.split(",")] if arguments.columns else []

    def read(name: str, shape: str, read_table: Callable[[Csv], Table]) -> Table:
        table = read_file(name, shape, read_table)
        if not table.about and (columns or arguments.id is not None or arguments.edges is not None):
            raise ValueError(f"{name}: --id, --columns and --edges are for CSV and TSV files")
        n, m = table.values.shape
        print(f"read    {name}: {n:,} x {m:,}{table.about and ', '}{table.about}")
        return table

    if arguments.edges is not None:
        table = read(arguments.edges, "edges", lambda file: read_edges(file, columns))
    elif arguments.costs is not None:
        forbidden = -math.inf if arguments.maximize else math.inf
        table = read(
            arguments.costs,
            "a cost matrix [N, M]",
            lambda file: read_numbers(file, arguments.id, columns, forbidden),
        )
    elif arguments.a is not None:
        a, b = (
            read(name, shape, lambda file: read_numbers(file, arguments.id, columns, None))
            for name, shape in ((arguments.a, "vectors [N, D]"), (arguments.b, "vectors [M, D]"))
        )
        return Problem(*_paired(a, b, arguments.a, arguments.b), a.row_ids, b.row_ids)
    else:
        return _demonstration()
    return Problem(table.values, None, table.row_ids, table.column_ids)


def _paired(a: Table, b: Table, a_name: str, b_name: str) -> tuple[Tensor, Tensor]:
    """Pair two tables' columns by name, if both have a header."""
    q, k = a.values, b.values
    if a.column_ids and b.column_ids and a.column_ids != b.column_ids:
        if unpaired := sorted({*a.column_ids} ^ {*b.column_ids}):
            has, lacks = (a_name, b_name) if unpaired[0] in a.column_ids else (b_name, a_name)
            raise ValueError(
                f"{has} has a column {unpaired[0]!r}, but {lacks} has none; "
                "name those to compare with --columns"
            )
        places = {name: at for at, name in enumerate(b.column_ids)}
        k = k[:, [places[name] for name in a.column_ids]]
    if q.shape[1] != k.shape[1]:
        raise ValueError(
            f"{a_name} holds vectors of length {q.shape[1]}, but {b_name} of length {k.shape[1]}"
        )
    for name, vectors in ((a_name, q), (b_name, k)):
        if len(bad := (~vectors.double().isfinite().all(1)).nonzero()):
            raise ValueError(f"{name}: row {int(bad[0])} holds NaN or infinity")
    return q, k


def _demonstration() -> Problem:
    print(f"Matching {_DEMO_VECTORS:,} random vectors to a shuffled, noisy copy of themselves.\n")
    generator = torch.Generator().manual_seed(0)
    q, noise = torch.randn(2, _DEMO_VECTORS, _DEMO_DIMENSIONS, generator=generator)
    order = torch.randperm(_DEMO_VECTORS, generator=generator)
    return Problem(q, (q + _DEMO_NOISE * noise)[order], truth=order.argsort())
