"""``unmat compile``."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from .. import assignment, attention, lattice, sketch, sparse, transport
from .._core import progress
from .._runtime import gpu, nvrtc, registry

_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.float16
_SKETCHES = sketch.GaussianSketch, sketch.RademacherSketch, sketch.SRHTSketch, sketch.SparseSignSketch


def run_cpu_loops(dtype: torch.dtype) -> None:
    """Make small calls that reach the Numba loops, since those are compiled for the arrays that they meet."""
    x = torch.rand(2100, 64, dtype=dtype, generator=torch.Generator().manual_seed(0), device="cpu")
    few, keys = x[:64], x[None, None, :256]
    for cost in (few, x[:1300] @ x[-1300:].T, x[:1300, :2] @ x[-1300:, :2].T):
        assignment.solve(cost, backend="kernel")
    for q, k in ((few, few), (x, x), (x[:, :2], x[:, 2:4])):
        assignment.solve_implicit(q, k, backend="kernel")
    for cost in (few, x @ x.T):
        transport.emd(cost, backend="kernel")
    assignment.solve(few.to_sparse(), backend="kernel")
    if dtype.itemsize >= 4:
        assignment.lapjv(few.numpy(), backend="kernel")
    for cost in (few, few.view(2, 32, 64)):
        transport.dual_ascent(cost, epsilon=1.0, max_iterations=2, check=False, backend="kernel")
        transport.dual_ascent_implicit(
            cost, cost, epsilon=1.0, max_iterations=2, check=False, backend="kernel"
        )
    for cost in (few, x[:1500] @ x[-1500:].T):
        transport.sinkhorn(cost, epsilon=1e-4, max_iterations=2, check=False, backend="kernel")
    transport.barycenter(
        few, few[:2].softmax(1), epsilon=1.0, max_iterations=2, check=False, backend="kernel"
    )
    for values in (few[0], few):
        table = sparse.SparseAccumulator(
            (64, 64), dense_shape=values.shape[1:], dtype=dtype, device="cpu", backend="kernel"
        )
        table.add(cells := (64 * x[:2]).long().clamp_(max=63), values)
        table.scale_(2).lookup(cells)
        table.to_coo()
    if dtype != torch.float64:
        selection = attention.PQIndex.build(keys, backend="kernel").select(keys[:, :, 0], top_k=8)
        attention.sparse_attention(keys[:, :, 0], keys, keys, selection, backend="kernel")
    for module in (kind(64, 8, device="cpu", backend="kernel") for kind in _SKETCHES):
        module.transpose(module(few[:2]))
    sketch.hadamard(few, backend="kernel")
    lattice.nearest_point(few, backend="kernel")
    codes = (nested := lattice.HierarchicalQuantizer(q=3, levels=2, scale=1.0)).encode(few, backend="kernel")
    nested.dot(nested.decode(codes, dtype, backend="kernel"), codes, backend="kernel")
    w = lattice.quantize(few, backend="kernel")
    (index := lattice.LatticeIndex(64, device="cpu")).add(few)
    for vectors in (few[:1], few[:4], few):
        lattice.matmul(vectors, w, backend="kernel")
        lattice.search(vectors, w, 1, metric="cosine", backend="kernel")
        index.search(vectors, 1, backend="kernel")
    lattice.inner_products(w, w, backend="kernel")


def _capabilities(architectures: Sequence[int] | None) -> list[int]:
    present = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    found = sorted(set(architectures or (gpu.limits(torch.device("cuda", at)).capability for at in present)))
    if found and found[0] < gpu.TURING:
        raise ValueError(f"--arch must be {gpu.TURING} or more, such as 90 for an H100; got {found[0]}.")
    try:
        for capability in found:
            nvrtc.target_for(capability)
            nvrtc.cache_folder().mkdir(parents=True, exist_ok=True)
    except (RuntimeError, OSError) as error:
        raise ValueError(f"Cannot fill the kernel cache: {error}") from error
    if found and not os.access(nvrtc.cache_folder(), os.W_OK):
        raise ValueError(f"Cannot write to {nvrtc.cache_folder()}. Set UNMAT_CACHE_DIR to another folder.")
    return found


def run_compile(architectures: Sequence[int] | None) -> int:
    """Fill the caches, for the given architectures or else for this machine's GPUs."""
    capabilities = _capabilities(architectures)
    jobs = dict.fromkeys(
        (kernel.source(), capability)
        for capability in capabilities
        for kernel in registry.kernels(only_usual=True)
        if kernel.runs_on(capability)
    )
    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        steps: list[Callable[[], object]] = [functools.partial(run_cpu_loops, dtype) for dtype in _DTYPES]
        steps += [pool.submit(nvrtc.cached_cubin, *job).result for job in jobs]
        with progress.showing_progress("compiling", "steps"):
            for done, step in enumerate(steps):
                progress.report(done, len(steps))
                with progress.silenced():
                    step()
    finally:
        pool.shutdown(cancel_futures=True)
    targets = ", ".join(f"sm_{capability}" for capability in capabilities)
    print("The CPU's loops are in Numba's cache.")
    report = f"{len(jobs)} CUDA modules for {targets} are in {nvrtc.cache_folder()}."
    print(report if jobs else "There is no GPU. To compile for one, pass --arch.")
    return 0
