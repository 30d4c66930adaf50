"""Compares the verdicts of ``tensor_cores.profile`` with the GPU's own counters. Needs ``ncu``.

Run it as ``python -m tests.check_counters``. It fails if a counter contradicts a verdict.
"""

import collections
import csv
import subprocess
import sys

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from unmat.nn import SKLinear
from unmat.sketch import GaussianSketch, RademacherSketch, SparseSignSketch, SRHTSketch, hadamard
from unmat.tensor_cores import _profile

# The compiler also sends plain half-precision instructions down the Tensor Cores' pipe, in any kernel.
COUNTERS = {
    "sm__inst_executed_pipe_tensor.sum": 1,
    "sm__inst_executed_pipe_tensor_op_hmma_type_hfma2.sum": -1,
}


@torch.no_grad()
def work():
    for dtype, tf32 in (
        (torch.float16, False),
        (torch.bfloat16, False),
        (torch.float32, False),
        (torch.float32, True),
        (torch.float64, False),
    ):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
        x = torch.ones(1024, 1024, dtype=dtype, device="cuda")
        x @ x, x[:1001, :1001].contiguous() @ x[:1001, :501].contiguous(), x @ x[0], x.softmax(1).sum()
        images = x.view(16, 64, 32, 32)
        functional.conv2d(images, images.new_ones(64, 64, 3, 3))
        functional.scaled_dot_product_attention(*[x.view(2, 8, 1024, 64)] * 3)
    x = x.half()
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        functional.scaled_dot_product_attention(*[x.view(2, 8, 1024, 64)] * 3)
    hadamard(x), SKLinear(1024, 1024, 64, dtype=x.dtype, device="cuda")(x)
    for kind in (GaussianSketch, RademacherSketch, SRHTSketch, SparseSignSketch):
        kind(1024, 256, device="cuda")(x[:32])
    torch.cuda.synchronize()


def counted_products():
    """Say for each launch of ``work``, in order, whether it ran a matrix instruction."""
    options = "--csv --print-units base --clock-control none --profile-from-start off --metrics"
    command = ["ncu", *options.split(), ",".join(COUNTERS), sys.executable, "-m", __spec__.name, "--counted"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    counts = collections.Counter()
    for row in csv.DictReader(line for line in lines if line.startswith('"')):
        counts[row["ID"]] += COUNTERS[row["Metric Name"]] * int(row["Metric Value"].replace(",", ""))
    return [count > 0 for count in counts.values()]


def main():
    work()
    if "--counted" in sys.argv:
        with torch.cuda.profiler.profile():
            return work()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as recording:
        work()
    uses = {use.name: use for use in _profile.summarise(recording.events()).kernels}
    events = sorted(recording.events(), key=lambda event: event.time_range.start)
    names = [event.name for event in events if event.name in uses]

    seen = set(zip(names, counted_products(), strict=True))  # The two tools spell names differently.
    wrong = 0
    for name, active in sorted(seen):
        verdict = uses[name].verdict
        wrong += verdict == ("not used" if active else "used")
        print(f"{verdict:9} counter {'above 0' if active else 'at 0':8} {name:.110}")
    unknown = sum(use.verdict == "unknown" for use in uses.values())
    print(f"{len(uses)} kernels, {unknown} unknown, {wrong} wrong")
    return wrong > 0


if __name__ == "__main__":
    sys.exit(main())
