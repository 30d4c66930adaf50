"""``unmat match`` on CSV and TSV files."""

import csv
import gzip
import io
import itertools
import os
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from unmat.cli import _csv, _match, main

COSTS = "worker,paint,weld,drive\nann,4.5,1.25,3\n007,2,,5\nNA,3,2.5,2.25\n"
PAIRS = [["ann", "weld", "1.25"], ["007", "paint", "2.0"], ["NA", "drive", "2.25"]]
EDGES = "from,to,cost\nann,weld,1.25\nann,paint,4.5\n007,paint,2\n007,drive,5\nNA,drive,2.25\nNA,weld,2.5\n"
BARE, NUMBERED = "4.5,1.25,3\n2,,5\n3,2.5,2.25\n", [["0", "1", "1.25"], ["1", "0", "2.0"], ["2", "2", "2.25"]]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(command, *files):
    """Each {} stands for a file with the next text or bytes."""
    for name, content in zip("ab", files, strict=False):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return main(["match", *command.format(*"ab").split(), "--output", "pairs.csv"])


def pairs(command, *files):
    assert run(command, *files) == 0
    with Path("pairs.csv").open(encoding="utf-8", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["row", "column", "cost"]
    return rows


def indexed(text):
    return "".join(f"{at - 1 if at else ''},{line}\n" for at, line in enumerate(text.splitlines()))


SAVED = {
    "plain": str,
    "semicolons": lambda text: text.replace(",", ";").replace(".", ","),
    "semicolons and points": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "tabs and commas": lambda text: text.replace(",", "\t").replace(".", ","),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "Windows": lambda text: text.replace("\n", "\r\n"),
    "carriage returns": lambda text: text.replace("\n", "\r"),
    "empty rows": lambda text: "\n" + text.replace("\n", "\n,,\n \n"),
    "spaces": lambda text: text.replace(",", " , "),
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
    "trailing commas": lambda text: text.replace("\n", ",\n"),
    "no last line end": str.strip,
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("saved", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_gives_the_clean_files_pairs(saved):
    assert pairs("--costs {}", saved(COSTS)) == pairs("--edges {}", saved(EDGES)) == PAIRS
    assert pairs("--costs {}", saved(BARE)) == NUMBERED


@pytest.mark.parametrize(
    ("command", "text", "expected"),
    [
        ("--costs {}", indexed(COSTS), PAIRS),
        ("--edges {}", indexed(EDGES), PAIRS),
        ("--edges {}", EDGES.split("\n", 1)[1], PAIRS),
        ("--edges {} --columns from,to,cost", re.sub("(?m)^(?=.)", "x,", EDGES), PAIRS),
        ("--costs {}", COSTS.removeprefix("worker"), PAIRS),
        ("--costs {}", COSTS.removeprefix("worker,"), PAIRS),
        ("--cost {}", indexed("0,1,2\n" + BARE), NUMBERED),
        ("--costs {}", "0,1\n0.5,0.25\n1.5,9.5\n", [["0", "1", "0.25"], ["1", "0", "1.5"]]),
        ("--costs {}", ",1.5\n2.5,1\n", [["0", "1", "1.5"], ["1", "0", "2.5"]]),
        ("--costs {}", "a,1.5,9\nb,9,2\n", [["a", "0", "1.5"], ["b", "1", "2.0"]]),
        ("--costs {} --id n", "n,10,20\n1,3,9\n2,9,4\n", [["1", "10", "3.0"], ["2", "20", "4.0"]]),
        ("--costs {} --columns drive --maximize", COSTS, [["007", "drive", "5.0"]]),
        ("--costs {} --maximize", "a,b\n-1,\n-1,-9\n", [["0", "a", "-1.0"], ["1", "b", "-9.0"]]),
    ],
)
def test_every_layout_is_read_rightly(command, text, expected):
    assert pairs(command, text) == expected


def test_a_pipe_is_read(monkeypatch):
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=io.BytesIO(gzip.compress(COSTS.encode()))))
    assert pairs("--costs -") == PAIRS
    if Path("/dev/fd").exists():
        source, sink = os.pipe()
        os.write(sink, EDGES.encode())
        os.close(sink)
        assert pairs(f"--edges /dev/fd/{source}") == PAIRS
        os.close(source)


def test_ids_stay_text():
    ids = ["=1+1", "+1", "-A1", "@x", "-5", 'say "hi", é', "two\nlines", "1e5"]
    text = io.StringIO()
    csv.writer(text).writerows((name, name, 1) for name in ids)
    expected = ["'" * (at < 4) + name for at, name in enumerate(ids)]
    assert pairs("--edges {}", text.getvalue()) == [[name, name, "1.0"] for name in expected]


def test_records_are_linked_by_column_name_and_within_the_limit(capsys):
    random = np.random.default_rng(0)
    a = random.normal(size=(60, 3))
    b = np.concatenate([a[:40] + 1e-3 * random.normal(size=(40, 3)), random.normal(size=(20, 3))])
    first = "x,y,z,key,note\n" + "".join(f"{x},{y},{z},{at:03},hi\n" for at, (x, y, z) in enumerate(a))
    second = "key,z,x,y\n" + "".join(f"b{at},{z},{x},{y}\n" for at, (x, y, z) in enumerate(b))
    found = pairs("{} {} --id key --columns x,y,z --metric euclidean --cost-limit 0.02", first, second)
    assert [pair[:2] for pair in found] == [[f"{at:03}", f"b{at}"] for at in range(40)]
    np.testing.assert_allclose([float(pair[2]) for pair in found], cdist(a, b).diagonal()[:40])
    printed = capsys.readouterr().out
    assert "a: 60 x 3, a header, ids in column 'key'" in printed
    assert "20 rows and 20 columns unmatched" in printed
    assert pairs("{} {}", "x,y\n0,5\n5,0\n", "y,x\n5,0\n0,5\n") == [["0", "0", "0.0"], ["1", "1", "0.0"]]


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize(
    ("capacity", "per_row", "limit"), [(2, 1, None), (3, 2, None), (1, 2, 1.0), (2, 1, 1.0)]
)
def test_capacities_give_the_best_of_all_choices(maximize, capacity, per_row, limit):
    a, b = (np.random.default_rng(size).normal(size=(size, 2)) for size in (4, 3))
    cost, best = cdist(a, b, "sqeuclidean"), max if maximize else min
    sets = [
        some
        for size in range(per_row * (limit is None), per_row + 1)
        for some in itertools.combinations(range(3), size)
    ]
    choices = (
        [(i, j) for i, some in enumerate(each) for j in some] for each in itertools.product(sets, repeat=4)
    )
    expected = best(
        (
            choice
            for choice in choices
            if all(sum(j == own for _, j in choice) <= capacity for own in range(3))
        ),
        key=lambda choice: sum(cost[pair] - (limit or 0) for pair in choice),
    )
    options = (
        f"--capacity {capacity} --per-row {per_row}"
        + " --maximize" * maximize
        + f" --cost-limit {limit}" * bool(limit)
    )
    vectors, table = (
        ["\n".join(",".join(map(str, row)) for row in part) for part in parts] for parts in ((a, b), (cost,))
    )
    edges = "".join(f"{i},{j},{cost[i, j]}\n" for i, j in np.ndindex(cost.shape))
    for command, files in (("{} {}", vectors), ("--costs {}", table), ("--edges {}", [edges])):
        assert [(int(i), int(j)) for i, j, _ in pairs(f"{command} {options}", *files)] == expected


def test_a_table_of_floats_is_read_to_the_last_bit():
    cost = np.random.default_rng(0).random((70, 90))
    np.savetxt("cost.csv.gz", cost, delimiter=",")
    expected = [[i, j, cost[i, j]] for i, j in zip(*linear_sum_assignment(cost), strict=True)]
    assert [[*map(float, pair)] for pair in pairs("--costs cost.csv.gz")] == expected


@pytest.mark.parametrize(
    ("command", "text", "message"),
    [
        ("--costs {}", "Costs, 2026\n" + COSTS, "line 1 looks like a title"),
        ("--costs {}", BARE.replace("4.5", "n/a"), "line 1, column 1: 'n/a' is not a number"),
        ("--costs {}", BARE.replace("1.25", "#N/A"), "line 1, column 2: '#N/A' is not a number"),
        ("--costs {}", "Costs,,,\n" + COSTS, "line 1 looks like a title"),
        ("--costs {}", COSTS + "Source: us\n", "line 5 has 1 cells"),
        ("--costs {}", "1,2,3\n4,1,3\n2,0,5\n", "line 1 may be a header of numbers"),
        ("--costs {}", "17,5\n0.5,1.5\n2.5,3.5\n", "line 1 may be a header of numbers"),
        ("--costs {}", ",7,9\n3,1,2\n5,2,1\n", "write id in its empty first cell"),
        ("--costs {}", "who,7,9\nann,1,2\nbo,2,1\n", "pass --id who"),
        ("--costs {}", "key,x,y\n7,1.5,2\n9,2,1\n", "column 'key' may hold ids"),
        ("--costs {}", COSTS.replace("NA", "ann"), "'ann' is repeated, in line 2 and line 4"),
        ("--costs {}", COSTS.replace("weld", "paint"), "'paint' is repeated"),
        ("--costs {}", COSTS.replace("NA", ""), "line 4 has no id"),
        ("--costs {}", COSTS.replace("2.5", "nan"), "line 4, column 'weld': 'nan' is not a number"),
        ("--costs {}", COSTS.replace("2.5", "n/a"), "line 4, column 'weld': 'n/a' is not a number"),
        ("--costs {}", COSTS.replace("NA", '"NA'), "quotation mark"),
        ("--costs {}", "a;b\n1,5;2\n1.234;3\n", "line 3: '1.234' has '.' where other numbers have ','"),
        ("--costs {}", "a;b\n5;2\n1.234;2\n5;1\n", "line 3: '1.234' may hold a thousands separator"),
        ("--costs {}", 'a,b\n5,2\n"1,234",2\n', "line 3: '1,234' may hold a thousands separator"),
        ("--costs {}", "1 2\n3 4\n", "separated by commas"),
        ("--costs {}", "a,b\n", "no lines of numbers"),
        ("--costs {}", "\n,\n", "is empty"),
        ("--costs {}", COSTS.encode("utf-16"), "save it as CSV UTF-8"),
        ("--costs {}", gzip.compress(COSTS.encode(), mtime=0)[:-9], "damaged gzip"),
        ("--costs {}", "a,b\n1,\n1,\n", "infeasible"),
        ("--costs {} --id who", COSTS, "--id names 'who', but the table has 'worker', 'paint'"),
        ("--costs {} --per-row 2", COSTS, "raise --capacity"),
        ("--costs {} --capacity 0", COSTS, "at least 1"),
        ("--costs {} --cost-limit nan", COSTS, "must be finite"),
        ("{0} {0}", COSTS, "line 3, column 'weld': the cell is empty"),
        ("{0} {0}", "1.5,2\n3,inf\n", "line 2, column 2: a vector cannot hold infinity"),
        ("{} {}", "x,w\n1,2\n", "a has a column 'w', but b has none"),
        ("- -", "", "only one file"),
        ("--edges {}", EDGES + "007,paint,1\n", "('007', 'paint') is repeated, in line 4 and line 8"),
        ("--edges {}", EDGES + "bo,,1\n", "line 8, column 'to': the cell is empty"),
        ("--edges {}", EDGES + "bo,paint,x\n", "line 8, column 'cost': 'x' is not a number"),
        ("--edges {}", COSTS, "three columns"),
        ("--edges {}", "0,1,2\na,b,1\n", "may be a header of numbers"),
        ("--edges {}", "a,x,1\nb,x,1\nc,y,1\nc,z,1\n", "--cost-limit"),
    ],
)
def test_a_doubtful_or_bad_table_gets_one_line_that_names_the_cause(capsys, command, text, message):
    assert run(command, text, "x,y\n1,2\n") == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("pairs.csv").exists()


@pytest.mark.parametrize("saved", ["plain", "gzip"])
@pytest.mark.parametrize(("limit", "unit"), [("MAX_BYTES", "bytes"), ("MAX_CELLS", "cells")])
def test_a_table_past_a_limit_is_refused_before_it_is_parsed(monkeypatch, capsys, saved, limit, unit):
    monkeypatch.setattr(_csv, limit, 1000)
    monkeypatch.setattr(_csv.Csv, "numbers", None)
    assert run("--costs {}", SAVED[saved](BARE * 200)) == 2
    assert f"limit of 1,000 {unit}" in capsys.readouterr().err


def test_edges_with_capacities_have_a_limit(monkeypatch, capsys):
    monkeypatch.setattr(_match, "MAX_CELLS", 8)
    assert run("--edges {} --capacity 2", EDGES) == 2
    assert "at most 8 pairs" in capsys.readouterr().err
