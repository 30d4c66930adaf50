"""What ``unmat.distributed`` costs on one rank, beside the same call in one process.

With one rank nothing is sent, so the difference is the fixed cost in the model of docs/distributed.md.
"""

import functools
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from unmat import distributed, lattice, sketch, transport
from unmat.sparse import SparseAccumulator

from .harness import Call, Row, wall_time

PACKAGES = ()
SHAPE = (10**6, 10**6)

Pair = tuple[Call, Call]  # ours, and one process's


def _sinkhorn(count: int, device: torch.device) -> Pair:
    q, k = torch.nn.functional.normalize(torch.randn(2, count, 64, device=device), dim=2).bfloat16()
    options = {"epsilon": 0.05, "max_iterations": 20, "tolerance": None, "check": False}
    ours, one = (
        functools.partial(family.sinkhorn_implicit, q, k, **options) for family in (distributed, transport)
    )
    torch.testing.assert_close(ours().g, one().g, rtol=0, atol=1e-4)
    return ours, one


def _add(count: int, device: torch.device) -> Pair:
    batch = torch.randint(SHAPE[0], (2, count), device=device), torch.ones(count, device=device)
    tables = distributed.ShardedAccumulator(SHAPE, device=device), SparseAccumulator(SHAPE, device=device)
    ours, one = (functools.partial(table.add, *batch) for table in tables)
    ours(), one()
    torch.testing.assert_close(*(table.to_coo() for table in tables))
    return ours, one


def _search(count: int, device: torch.device) -> Pair:
    w, query = lattice.quantize(torch.randn(count, 384, device=device)), torch.randn(384, device=device)
    ours, one = (functools.partial(family.search, query, w, 10) for family in (distributed, lattice))
    torch.testing.assert_close(ours(), one())
    return ours, one


def _sketch(count: int, device: torch.device) -> Pair:
    module, x = sketch.SRHTSketch(count, 1024, device=device), torch.randn(count, device=device)
    ours, one = functools.partial(distributed.sketch, module, x), functools.partial(module, x)
    torch.testing.assert_close(ours(), one())
    return ours, one


def run(device: torch.device, wanted: Callable[[str], bool]) -> Iterator[Row]:
    torch.manual_seed(0)
    dist.init_process_group(
        "nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )
    for name, make, counts in (
        ("Sinkhorn, {:,} points a side", _sinkhorn, (4096, 16_384, 65_536, 262_144)),
        ("add, {:,} updates", _add, (10**3, 10**7)),
        ("search, {:,} rows", _search, (10**4, 10**6)),
        ("sketch, {:,} coordinates", _sketch, (10**4, 10**8)),
    ):
        for count in counts if device.type == "cuda" else counts[:1]:
            if wanted(name.format(count)):
                ours, one = (wall_time([call], device, 0.2) for call in make(count, device))
                yield Row(name.format(count), "One rank", ours, {"one process": one})
    dist.destroy_process_group()
