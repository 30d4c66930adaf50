import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

from unmat._runtime import gpu, nvrtc
from unmat.nn import SKLinear
from unmat.sketch import SRHTSketch
from unmat.tensor_cores import _evidence, _profile, aligned, diagnose, profile
from unmat.transport._cuda import logsumexp_sm90, route_tokens

from .shim import require


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (torch.float16, (1000, 504, 256)),
        (torch.bfloat16, (1000, 504, 256)),
        (torch.float32, (1000, 500, 252)),
        (torch.float64, (1000, 500, 250)),
        (torch.int8, (1008, 512, 256)),
    ],
)
def test_sizes_round_up_to_16_bytes(dtype, expected):
    assert aligned(1000, 500, 250, dtype) == aligned(*expected, dtype) == expected


@pytest.fixture
def card(monkeypatch):
    """Makes new tensors claim to be on a GPU, whose capability is the list that it yields."""
    capability = [9, 0]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: tuple(capability))
    with FakeTensorMode():
        yield capability


def on_card(*shape, dtype=torch.float16):
    return torch.empty(shape, dtype=dtype, device="cuda")


def assert_findings(obj, *expected):
    lines = [f"{found.effect} {found.problem} {found.fix}" for found in diagnose(obj).findings]
    assert len(lines) == len(expected), lines
    for line, words in zip(lines, expected, strict=True):
        assert all(word in line for word in words.split()), line


@pytest.mark.parametrize(
    ("capability", "dtype", "expected"),
    [
        ((9, 0), torch.float16, []),
        ((8, 0), torch.bfloat16, []),
        ((9, 0), torch.float8_e4m3fn, []),
        ((7, 5), torch.bfloat16, ["blocks sm_80 float16"]),
        ((6, 1), torch.float16, ["blocks newer"]),
        ((9, 0), torch.float32, ["blocks TF32 autocast"]),
        ((9, 0), torch.float64, ["slows float64"]),
        ((8, 9), torch.float64, ["blocks sm_89"]),
        ((9, 0), torch.int64, ["blocks int64"]),
    ],
)
def test_types_are_judged_for_the_card(card, capability, dtype, expected):
    card[:] = capability
    assert_findings(on_card(128, 1024, dtype=dtype), *expected)
    assert diagnose(on_card(128, 1024, dtype=dtype)).usable == ("blocks" not in str(expected))


def test_autocast_and_tf32_unblock_float32(card, request):
    x = on_card(128, 1004, dtype=torch.float32)
    request.addfinalizer(lambda: torch.set_autocast_enabled("cuda", False))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")
    assert_findings(x, "slows TF32")
    torch.set_autocast_enabled("cuda", True)
    assert_findings(x, "slows 1004 1008")


@pytest.mark.parametrize(
    ("shape", "strides", "offset", "expected"),
    [
        ((13, 1000), (1000, 1), 0, []),
        ((1000, 13), (1, 1000), 8, []),
        ((4, 16, 64), (0, 64, 1), 0, []),
        ((16, 500), (500, 1), 0, ["slows 500 columns 504"]),
        ((500, 16), (1, 500), 0, ["slows 500 rows 504"]),
        ((16, 64), (64, 1), 1, ["slows start clone"]),
        ((16, 64), (65, 1), 0, ["slows start clone"]),
        ((16, 64), (128, 2), 0, ["slows contiguous"]),
        ((1, 64), (64, 1), 0, ["slows more vectors"]),
        ((64,), (1,), 0, ["slows more vectors"]),
    ],
)
def test_only_the_adjacent_dimension_has_to_be_aligned(card, shape, strides, offset, expected):
    assert_findings(on_card(20_000).as_strided(shape, strides, offset), *expected)


def test_a_model_lists_each_problem_once_with_its_layers():
    layers = (
        nn.Embedding(1001, 500),
        nn.Linear(500, 64),
        nn.Linear(500, 64),
        SKLinear(64, 10, 5),
        nn.LayerNorm(10),
    )
    model = nn.Sequential(*layers).half()
    assert_findings(model, "blocks cpu Move", "slows 500 input 504", "slows 10 output 16")
    assert [found.where for found in diagnose(model).findings] == [("1", "2", "3"), ("1", "2"), ("3",)]
    assert "slows: 1 and 1 more: Its 500 input features" in str(diagnose(model))


def test_convolutions_attention_and_sparse_tensors_are_covered():
    assert_findings(
        nn.Conv2d(3, 64, 3), "blocks cpu", "slows TF32", "slows 3 input channels 4", "slows channels_last"
    )
    assert_findings(nn.Conv2d(8, 64, 3).to(torch.float16, memory_format=torch.channels_last), "blocks cpu")
    assert_findings(torch.eye(8).half().to_sparse(), "blocks cpu", "blocks to_dense")
    assert "36 rows" in str(diagnose(nn.MultiheadAttention(12, 2).half()))


def test_a_module_with_no_matrix_is_not_called_usable():
    for module in (nn.ReLU(), SRHTSketch(8, 8), nn.LazyLinear(8)):
        assert not diagnose(module).usable
        assert "use profile" in str(diagnose(module))


@pytest.mark.parametrize(
    ("name", "verdict"),
    [
        ("nvjet_sm90_tst_128x8_64x12_4x1_v_bz_splitK_TNT", "used"),
        ("ampere_fp16_s16816gemm_fp16_128x128_ldg8_f2f_stages_32x5_tn", "used"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x64_16x6_tn_align4>(Params)", "used"),
        ("cutlass::device_kernel<GemmUniversal<MainloopSm90TmaGmmaWarpSpecialized>>", "used"),
        (
            "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize32x32x8_stage3_warpsize1x2x1_ffma_aligna4",
            "not used",
        ),
        ("void cutlass::Kernel2<cutlass_80_simt_sgemm_256x128_8x4_tn_align1>(Params)", "not used"),
        ("void at::native::vectorized_elementwise_kernel<4, FillFunctor<c10::Half>>", "not used"),
        ("sm90_xmma_gemm_f32f32_tf32f32_f32_nn_n_tilesize64x128x32_warpgroupsize1x1x1_execute", "used"),
        ("fmha_cutlassF_f32_aligned_64x64_rf_sm80", "used"),
        ("void softmax_warp_forward<c10::Half, c10::Half, float, 10, false, false>", "not used"),
        ("sm80_xmma_gemm_half", "unknown"),
        ("tensorop_with_a_simt_epilogue", "unknown"),
    ],
)
def test_library_kernels_are_judged_by_name(name, verdict):
    assert _evidence.by_name(name)[0] == verdict


def _event(name, microseconds, device=DeviceType.CUDA, **options):
    return FunctionEvent(0, name, 0, 100, 100 + microseconds, device_type=device, **options)


def test_a_profile_totals_kernels_and_nothing_else():
    result = _profile.summarise(
        [
            *(_event("mystery", 1), _event("nvjet_a", 3), _event("nvjet_a", 4), _event("ffma_b", 5)),
            _event("Memcpy HtoD (Pageable -> Device)", 50),
            _event("cudaLaunchKernel", 50, DeviceType.CPU),
            _event("Optimizer.step", 50, is_user_annotation=True),
        ]
    )
    assert [(use.name, use.calls, use.microseconds, use.verdict) for use in result.kernels] == [
        ("nvjet_a", 2, 7, "used"),
        ("ffma_b", 1, 5, "not used"),
        ("mystery", 1, 1, "unknown"),
    ]
    assert (result.microseconds(), result.microseconds("used")) == (13, 7)
    assert "its name has 'ffma'" in str(result)


MODULE = r"""
__device__ __noinline__ void product(double* p) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%0}, {%1}, {%0, %1};"
               : "+d"(p[0]), "+d"(p[1]));
}
extern "C" __global__ void gamma_first(double* p) { asm volatile("// mma.sync"); p[0] *= p[1]; }
extern "C" __global__ void calls(double* p) { product(p); }
extern "C" __global__ void plain_last(double* p) { p[0] += p[1]; }
"""


def test_each_kernel_of_a_module_is_judged_by_its_own_ptx():
    require(importlib.util.find_spec("cuda"), "cuda-bindings")
    ptx = nvrtc.compile_source(MODULE, 80, output="PTX")[0].decode()
    verdicts = [_evidence.by_ptx(name, [ptx])[0] for name in ("gamma_first", "calls", "plain_last")]
    assert verdicts == ["not used", "used", "not used"]
    assert _evidence.by_ptx("calls", [ptx, ptx.replace("mma.sync", "fma.sync")])[0] == "unknown"


def test_our_own_kernels_are_judged_by_their_ptx(monkeypatch):
    require(importlib.util.find_spec("cuda"), "cuda-bindings")
    monkeypatch.setattr(gpu, "limits", lambda _: gpu.Limits(90, 132, 0))
    kernels = logsumexp_sm90.kernel(False, 16), route_tokens.kernel()
    for kernel in kernels:
        monkeypatch.setattr(kernel, "_functions", {torch.device("cuda", 0): None})
    hopper, route = _profile.summarise([_event(kernel.name, 1) for kernel in kernels]).kernels
    assert (hopper.verdict, route.verdict) == ("used", "not used")
    assert "PTX has wgmma.mma_async" in hopper.evidence


def _judge_triton_kernels():
    import triton
    import triton.language as tl
    from triton.backends.compiler import GPUTarget

    @triton.jit
    def square(p):
        places = p + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)
        tl.store(
            places, tl.dot(tl.load(places), tl.load(places), input_precision="ieee").to(p.dtype.element_ty)
        )

    for kind, verdict in (
        ("*fp16", "used"),
        ("*fp32", "unknown"),
    ):  # The first stays alive beside the second.
        compiled = triton.compile(triton.compiler.ASTSource(square, {"p": kind}), GPUTarget("cuda", 90, 32))
        assert _profile.summarise([_event("square", 1)]).kernels[0].verdict == verdict
        yield compiled


def test_triton_kernels_are_judged_by_their_ptx():
    require(importlib.util.find_spec("triton"), "Triton")
    program = f"import {__name__} as tests; list(tests._judge_triton_kernels())"
    environment = {**os.environ, "TRITON_INTERPRET": "0"}
    subprocess.run(
        [sys.executable, "-c", program], cwd=Path(__file__).parents[1], env=environment, check=True
    )


def test_work_on_the_cpu_is_run_once_and_lists_no_kernel():
    x = torch.zeros(4)
    assert str(profile(lambda: x.add_(1))) == "No GPU kernel was recorded."
    assert x.tolist() == [1] * 4


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "verdict"), [(torch.float16, "used"), (torch.float32, "not used")])
def test_a_real_product_is_judged(dtype, verdict):
    x = torch.ones(2048, 2048, dtype=dtype, device="cuda")
    assert profile(lambda: x @ x).kernels[0].verdict == verdict
    assert diagnose(x).usable == (verdict == "used")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: aligned(8, -1, 8, torch.float16), ValueError, "n must"),
        (lambda: aligned(8, 8, 8, "H100"), TypeError, "dtype must"),
        (lambda: diagnose([1]), TypeError, "obj must"),
        (lambda: profile(torch.ones(1)), TypeError, "fn must"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
