"""Turns stored results into the tables and plots of docs/performance.md."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

RESULTS = Path(__file__).with_name("results")
PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
_SECTION = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
# The README's plot: a result, the row in it, and what to call that.
_HEADLINES = (
    ("assignment-cuda", "DETR-like 96×900×100", "Assignment, 96×900×100"),
    ("assignment-cuda", "uniform 64×1024×1024", "Assignment, 64×1024×1024"),
    ("transport-cuda", "bf16 N = 16,384, D = 64", "Sinkhorn, 16,384 points a side"),
    ("transport-cuda", "Sinkhorn 1×16384×16384", "Sinkhorn, stored 16384×16384"),
    ("sparse-cuda", "10⁷ stored, 10⁵ updates", "Sparse sum, 10⁵ into 10⁷"),
    (
        "attention-cuda",
        "decode: 8 KV heads, 131,072 keys, 16×4 bits, k = 2,048",
        "Attention, 2,048 of 131,072 keys",
    ),
    ("sketch-cuda", "SRHTSketch 16384×8,192→1024", "SRHT, 8,192 → 1,024"),
    ("lattice-cuda", "8192×8192, batch 1, 4 bits", "4-bit product, 8192×8192"),
    ("lattice-cuda", "8192×8192, batch 1, 4 bits, quantised peers", "4-bit product, 8192×8192"),
)

Row = dict[str, Any]


def duration(seconds: float | str) -> str:
    if isinstance(seconds, str):
        return seconds
    scale, unit = (1e6, "µs") if seconds < 0.9995e-3 else (1e3, "ms") if seconds < 0.9995 else (1, "s")
    return f"{seconds * scale:.3g} {unit}"


def speedup(row: Row) -> float | None:
    """Return how many times faster than the fastest peer, if any ran."""
    times = [time for time in row["peers"].values() if not isinstance(time, str)]
    return min(times) / row["ours"] if times else None


def _percent(share: float) -> str:
    return f"{100 * share:{'.0f' if share > 0.1 else '.2g'}}%"


def _cells(row: Row) -> dict[str, str]:
    ratio, target = speedup(row), row["target"]
    return {
        "Workload": row["name"],
        "unmat": duration(row["ours"]),
        **{name: duration(time) for name, time in row["peers"].items()},
        "Speed-up": f"{ratio:,.{0 if ratio >= 100 else 1 if ratio >= 0.1 else 2}f}×" if ratio else "",
        "Target": f"{target:g}×" + (", missed" if ratio and ratio < target else "") if target else "",
        "Share of ceiling": _percent(row["floor"] / row["ours"]) if row["floor"] else "",
        "Note": row["note"],
    }


def summary(row: Row) -> str:
    return "; ".join(f"{name}: {cell}" for name, cell in _cells(row).items() if cell).removeprefix(
        "Workload: "
    )


def _table(rows: list[Row]) -> str:
    cells = [_cells(row) for row in rows]
    every_peer = {peer: "" for row in rows for peer in row["peers"]}
    names = [name for name in _cells(rows[0] | {"peers": every_peer}) if any(row.get(name) for row in cells)]
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in cells)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text("utf-8"))


def _section(name: str) -> str:
    run = _load(name)
    parts = ["; ".join(f"{part}: {value}" for part, value in run["machine"].items()) + "."]
    parts.append(f"![Speed-up over the fastest peer](plots/{name}.svg)")
    for group, rows in groupby(run["rows"], lambda row: row["group"]):
        parts += [f"### {group}", _table(list(rows))]
    return "\n\n".join(parts) + "\n"


def _headline_rows() -> Iterator[Row]:
    for name, workload, label in _HEADLINES:
        row = next(row for row in _load(name)["rows"] if row["name"] == workload)
        times = {peer: time for peer, time in row["peers"].items() if not isinstance(time, str)}
        yield row | {"name": f"{label} ({min(times, key=times.get)})"}


def _plot(name: str, rows: Iterable[Row], against: str = "the fastest peer") -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in reversed(list(rows)) if speedup(row)]
    figure = Figure(figsize=(8, 0.8 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [speedup(row) for row in rows]
    colours = ["#3b7dd8" if ratio >= 1 else "#d8643b" for ratio in ratios]
    bars = axes.barh([row["name"] for row in rows], [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [_cells(row)["Speed-up"] for row in rows], padding=3)
    axes.set(xscale="log", xlim=(min(1, *ratios) / 3, max(ratios) * 4), xlabel=f"Speed-up over {against}")
    axes.margins(y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": name}
    ):  # The same data gives the same file.
        figure.savefig(PAGE.parent / "plots" / f"{name}.svg", metadata={"Date": None})


def filled_page() -> str:
    """Return the page with each generated section made anew."""
    return _SECTION.sub(lambda found: found[1] + _section(found[2]) + found[3], PAGE.read_text("utf-8"))


def write_docs() -> None:
    PAGE.write_text(filled_page(), "utf-8")
    for _, name, _ in _SECTION.findall(PAGE.read_text("utf-8")):
        _plot(name, _load(name)["rows"])
    _plot("headline", _headline_rows(), "the peer in brackets")
