"""Times a family against its peers, or rebuilds the performance pages from the stored results."""

import argparse
import dataclasses
import importlib
import json
import re
from pathlib import Path

import torch

from . import report
from .harness import describe_machine

FAMILIES = (
    "matching",
    "assignment",
    "detection",
    "exact",
    "transport",
    "convergence",
    "sparse",
    "attention",
    "generation",
    "sketch",
    "lattice",
    "search",
    "quantized",
    "distributed",
    "calls",
)


def _write(run: dict[str, object], path: Path) -> None:
    path.write_text(json.dumps(run, indent=1, ensure_ascii=False) + "\n", "utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("family", choices=(*FAMILIES, "report"))
    parser.add_argument(
        "--device", choices=("cpu", "cuda"), default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--only", metavar="REGEX", help="run just these workloads, and store them only with --output"
    )
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/FAMILY-DEVICE.json")
    parser.add_argument(
        "--files", nargs=2, type=Path, default=(), help="for matching or search: two .npy files of vectors"
    )
    arguments = parser.parse_args()
    if arguments.family == "report":
        report.write_docs()
        return

    family, device = importlib.import_module(f"benchmarks.{arguments.family}"), torch.device(arguments.device)
    stored = None if arguments.only else report.RESULTS / f"{arguments.family}-{arguments.device}.json"
    run = {"machine": describe_machine(device, family.PACKAGES), "rows": []}
    for row in family.run(
        device, lambda name: re.search(arguments.only or "", name) is not None, *arguments.files
    ):
        run["rows"].append(dataclasses.asdict(row))
        print(report.summary(run["rows"][-1]), flush=True)
        if arguments.output:  # so that an interrupted run keeps its rows, without spoiling the stored ones
            _write(run, arguments.output)
    if stored and not arguments.output:
        _write(run, stored)


if __name__ == "__main__":
    main()
