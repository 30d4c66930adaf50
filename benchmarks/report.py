"""Turns stored results into the tables and plots of docs/performance.md and the pages under it."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .headlines import ON_GENERATED_DATA, ON_REAL_DATA, Headline

RESULTS = Path(__file__).with_name("results")
DOCS = Path(__file__).parents[1] / "docs"
PAGES = [DOCS / "performance.md", *sorted((DOCS / "performance").glob("*.md"))]
_SECTION = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)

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
    ratio = speedup(row)
    return {
        "Workload": row["name"],
        "unmat": duration(row["ours"]),
        **{name: duration(time) for name, time in row["peers"].items()},
        "Speed-up": f"{ratio:,.{0 if ratio >= 100 else 1 if ratio >= 0.1 else 2}f}×" if ratio else "",
        "Share of ceiling": _percent(row["floor"] / row["ours"]) if row["floor"] else "",
        "Note": row["note"],
    }


def summary(row: Row) -> str:
    """Word a row for whoever runs the benchmark, with any speed-up that it is meant to keep."""
    cells, ratio = _cells(row), speedup(row)
    if target := row["target"]:
        cells["Target"] = f"{target:g}×" + (", missed" if ratio and ratio < target else "")
    return "; ".join(f"{name}: {cell}" for name, cell in cells.items() if cell).removeprefix("Workload: ")


def _markdown(names: list[str], cells: list[dict[str, str]]) -> str:
    lines = [names, ["---"] * len(names), *([row.get(name, "") for name in names] for row in cells)]
    table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
    return re.sub(r"(?<=\d) (?=[µm]?s\b)", "\N{NO-BREAK SPACE}", table)


def _table(rows: list[Row]) -> str:
    cells = [_cells(row) for row in rows]
    every_peer = {peer: "" for row in rows for peer in row["peers"]}
    names = [name for name in _cells(rows[0] | {"peers": every_peer}) if any(row.get(name) for row in cells)]
    return _markdown(names, cells)


def _load(name: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{name}.json").read_text("utf-8"))


def _section(name: str) -> str:
    if name == "headline":
        cells = [_headline(one)[1] for one in ON_REAL_DATA + ON_GENERATED_DATA]
        return _markdown(list(cells[0]), cells) + "\n"
    run = _load(name)
    parts = ["; ".join(f"{part}: {value}" for part, value in run["machine"].items()) + "."]
    parts.append(f"![Speed-up over the fastest peer](../plots/{name}.svg)")
    for group in dict.fromkeys(row["group"] for row in run["rows"]):
        parts += [f"### {group}", _table([row for row in run["rows"] if row["group"] == group])]
    return "\n\n".join(parts) + "\n"


def _headline(headline: Headline) -> tuple[Row, dict[str, str]]:
    """Return the stored row under a name for the plot, and its cells in the table."""
    run = _load(headline.results)
    row = next(row for row in run["rows"] if row["name"] == headline.row)
    times = {peer: time for peer, time in row["peers"].items() if not isinstance(time, str)}
    peer, machine = min(times, key=times.get, default=None), run["machine"]
    device = machine["GPU"].split()[1] if "GPU" in machine else machine["CPU"].split()[-2] + " CPU cores"
    cells = {"Job": headline.job, "Data": headline.data, "On": device, "unmat": duration(row["ours"])}
    cells["Fastest peer"] = f"{peer}: {duration(times[peer])}" if peer else "none run"
    cells["Speed-up"] = _cells(row)["Speed-up"]
    return row | {"name": f"{headline.job} ({device}; {peer})"}, cells


def _plot(name: str, rows: Iterable[Row]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in reversed(list(rows)) if speedup(row)]
    figure = Figure(figsize=(8, 0.8 + 0.26 * len(rows)), layout="constrained")
    axes = figure.subplots()
    ratios = [speedup(row) for row in rows]
    colours = ["#3b7dd8" if ratio >= 1 else "#d8643b" for ratio in ratios]
    bars = axes.barh([row["name"] for row in rows], [ratio - 1 for ratio in ratios], left=1, color=colours)
    axes.bar_label(bars, [_cells(row)["Speed-up"] for row in rows], padding=3)
    axes.set(
        xscale="log", xlim=(min(1, *ratios) / 3, max(ratios) * 4), xlabel="Speed-up over the fastest peer"
    )
    axes.margins(y=0.01)
    axes.axvline(1, color="black", linewidth=0.8)
    with matplotlib.rc_context(
        {"svg.fonttype": "none", "svg.hashsalt": name}
    ):  # The same data gives the same file.
        figure.savefig(DOCS / "plots" / f"{name}.svg", metadata={"Date": None})


def filled(page: Path) -> str:
    """Return a page with each generated section made anew."""
    return _SECTION.sub(lambda found: found[1] + _section(found[2]) + found[3], page.read_text("utf-8"))


def write_docs() -> None:
    for page in PAGES:
        page.write_text(filled(page), "utf-8")
    for file in RESULTS.glob("*.json"):
        _plot(file.stem, _load(file.stem)["rows"])
    _plot("headline", [_headline(one)[0] for one in ON_REAL_DATA])
