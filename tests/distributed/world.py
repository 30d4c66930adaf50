"""Local ranks that outlive a test, since starting them takes seconds."""

import datetime
import multiprocessing.connection
import os
import pickle
import subprocess
import sys
import traceback
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from tests import cards

SECONDS_FOR_A_TEST = 600
LOOPBACK = dict.fromkeys(
    ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0"
)


class Here(NamedTuple):
    """What a test's function is given on each rank. All draw the same random numbers."""

    group: object
    rank: int
    size: int
    device: str

    def cut(self, count, how="uneven"):
        """Return this rank's slice. With "empty", the first rank of several has nothing."""
        shares = [1 + 2 * rank if how == "uneven" or self.size == 1 else rank for rank in range(self.size)]
        return slice(*(count * sum(shares[:end]) // sum(shares) for end in (self.rank, self.rank + 1)))

    @property
    def is_last(self):
        return self.rank == self.size - 1

    def assert_same_everywhere(self, tensor):
        copies = [torch.empty_like(tensor.contiguous()) for _ in range(self.size)]
        dist.all_gather(copies, tensor.detach().contiguous(), self.group)
        torch.testing.assert_close(copies, [tensor.detach()] * self.size, rtol=0, atol=0, equal_nan=True)


def _serve(rank, size, backend, folder, seconds, pipe):
    os.environ.update(LOOPBACK)
    os.environ.pop("UNMAT_BACKEND", None)
    torch.set_num_threads(1)
    cards.emulate_if_asked()
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)
    limit = datetime.timedelta(seconds=seconds)
    # A smaller group is of the last ranks, so that its own numbering differs from the world's.
    groups = {count: dist.new_group(range(size - count, size), limit) for count in range(1, size + 1)}
    dist.barrier()
    while job := pipe.recv_bytes():
        try:
            function, arguments, count, device = pickle.loads(job)
            torch.manual_seed(0)
            function(Here(groups[count], rank - size + count, count, device), *arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())


class World:
    def __init__(self, size, backend, folder, seconds=120):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "numba", "unmat.distributed"])  # once for all the ranks
        self.pipes, theirs = zip(*(context.Pipe() for _ in range(size)), strict=True)
        self.processes = [
            context.Process(target=_serve, args=(rank, size, backend, folder, seconds, pipe), daemon=True)
            for rank, pipe in enumerate(theirs)
        ]
        for process, pipe in zip(self.processes, theirs, strict=True):
            process.start()
            pipe.close()
        self.is_open = True

    def start(self, function, arguments, count, device):
        for pipe in self.pipes[-count:]:
            pipe.send_bytes(pickle.dumps((function, arguments, count, device)))

    def run(self, function, arguments, count, device):
        """Run it on the last ``count`` ranks. After a failure they may be out of step, so the world ends."""
        waiting = list(self.pipes[-count:])
        self.start(function, arguments, count, device)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, SECONDS_FOR_A_TEST)
            failure = reply(ready[0]) if ready else "The ranks hang."
            if failure:
                self.close()
                pytest.fail(failure, pytrace=False)
            waiting.remove(ready[0])

    def close(self):
        self.is_open = False
        for process in self.processes:
            process.kill()
            process.join()


def reply(pipe):
    """Return what went wrong on a rank, or None."""
    try:
        return pipe.recv() if pipe.poll(SECONDS_FOR_A_TEST) else "A rank hangs."
    except EOFError:
        return "A rank died."


def torchrun(script):
    """Run it on two CPU ranks, and return what they print."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", script]
    variables = os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=SECONDS_FOR_A_TEST)
    assert done.returncode == 0, done.stderr
    return done.stdout
