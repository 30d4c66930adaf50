"""The tables of measured launch shapes. Each lies beside its launcher, under the same stem."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


@functools.cache
def read_table(launcher: str) -> list[dict[str, Any]]:
    """Return the rows, by the names of the columns."""
    table = json.loads(Path(launcher).with_suffix(".json").read_text("utf-8"))
    return [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]


def format_table(card: str, rows: Iterable[dict[str, Any]]) -> str:
    """Return the file for rows that were measured on ``card``."""
    rows = list(rows)
    lines = ",\n".join(json.dumps(list(row.values())) for row in rows)
    return f'{{"card": {json.dumps(card)}, "columns": {json.dumps(list(rows[0]))}, "rows": [\n{lines}\n]}}\n'
