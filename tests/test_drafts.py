"""What ``save`` and ``unmat match --output`` may replace, and what they leave behind."""

import errno
import os
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

from unmat._core.drafts import replacing
from unmat.attention import PQIndex
from unmat.cli import main
from unmat.lattice import quantize
from unmat.nn import save_model
from unmat.sparse import SparseAccumulator

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX modes, pipes and signals")

SAVES = {
    "accumulator": lambda path: SparseAccumulator((3,)).save(path),
    "index": lambda path: PQIndex.build(torch.randn(1, 1, 20, 16)).save(path),
    "matrix": lambda path: quantize(torch.randn(2, 64)).save(path),
    "model": lambda path: save_model(torch.nn.Linear(2, 2), path),
}
PAIRS = "row,column,cost\n0,1,1.0\n1,0,1.0\n"


@pytest.mark.parametrize("save", SAVES.values(), ids=SAVES)
def test_a_save_replaces_no_read_only_file_pipe_or_folder(tmp_path, save):
    kept, pipe, folder = (tmp_path / name for name in ("kept", "pipe", "folder"))
    kept.write_text("precious")
    kept.chmod(0o444)
    os.mkfifo(pipe)
    folder.mkdir()
    for path, cause in ((kept, "read-only"), (pipe, "not a regular file"), (folder, "is a folder")):
        with pytest.raises(OSError, match=f"{cause}.*{path.name}"):
            save(path)
    assert (kept.read_text(), stat.S_ISFIFO(pipe.stat().st_mode)) == ("precious", True)
    assert set(tmp_path.iterdir()) == {kept, pipe, folder}


def test_the_next_save_removes_a_killed_ones_draft_and_no_living_ones(tmp_path):
    program = (
        "import os, signal, sys, safetensors.torch; from unmat.sparse import SparseAccumulator; "
        "safetensors.torch.save_file = lambda *_: os.kill(os.getpid(), signal.SIGKILL); "
        "SparseAccumulator((3,), backend='reference').save(sys.argv[1])"
    )
    with replacing(tmp_path / "slow") as draft:
        draft.write_text("slow")
        assert (
            subprocess.run([sys.executable, "-c", program, tmp_path / "killed"]).returncode == -signal.SIGKILL
        )
        assert len(list(tmp_path.iterdir())) == 2
        SAVES["accumulator"](tmp_path / "next")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["next", "slow"]


@pytest.mark.parametrize(("hours", "stays"), [(1, True), (25, False)])
def test_another_hosts_draft_is_removed_after_a_day(tmp_path, hours, stays):
    draft = tmp_path / ".unmat-elsewhere" / "draft"
    draft.parent.mkdir()
    draft.touch()
    os.utime(draft, (time.time() - 3600 * hours,) * 2)
    SAVES["accumulator"](tmp_path / "next")
    assert draft.parent.exists() == stays


@pytest.fixture
def match(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("cost.npy", np.array([[2.0, 1.0], [1.0, 3.0]]))
    return lambda output, costs="cost.npy": main(["match", "--costs", costs, "--output", output])


def test_a_failed_output_leaves_the_previous_file(match, capsys, monkeypatch):
    def fill_the_disk(path, text, *_):
        path.write_bytes(text[:5].encode())
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("pairs.csv").write_text("previous")
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    assert match("pairs.csv") == 2
    assert "pairs.csv: cannot be written: No space left" in capsys.readouterr().err
    assert Path("pairs.csv").read_text() == "previous"
    assert sorted(path.name for path in Path().iterdir()) == ["cost.npy", "pairs.csv"]


@pytest.mark.parametrize("names", [("x" * 300,), ("pairs.csv", "x" * 300), ("pairs.csv", "x" * 300 + ":a")])
def test_a_name_that_is_too_long_gets_one_line(match, capsys, names):
    assert match(*names) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "File name too long" in line


def test_the_longest_name_works_and_a_read_only_output_is_refused(match, capsys):
    output = Path("x" * 255)
    assert match(output.name) == 0
    output.chmod(0o444)
    assert match(output.name) == 2
    assert "read-only" in capsys.readouterr().err
    assert output.read_text() == PAIRS


def test_a_pipe_and_an_open_descriptor_are_written_through(match):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert match("pipe") == 0
    assert os.read(reader, 1000).decode() == PAIRS
    os.close(reader)
    with Path("redirected").open("w+") as file:
        assert match(f"/dev/fd/{file.fileno()}") == 0
        file.seek(0)
        assert file.read() == PAIRS
