"""A kernel's arguments and constants, as read from its source, against what a compiler makes of them."""

import subprocess
import sys

import pytest
import torch

from unmat._runtime import launch, source, tuning

from .places import places

KERNEL = """#include "_runtime/ptx/common.cuh"
constexpr int A = 7, B = (A + SCALE) * 3 / 2;  // constexpr int A = 0;
constexpr double RATE = 0.5;
enum Mode { FIRST = B, SECOND, THIRD };
struct Side { i64 size; double weight; };
struct Extra { i64 shift; };
struct CopyArgs {
  double* out;  // a comment; with a semicolon
  Side left;
  Side right;
  Extra extra;
};
extern "C" __global__ void copy(const __grid_constant__ CopyArgs args) {
  const double all[] = {1.0 * args.left.size, args.left.weight, 1.0 * args.right.size, args.right.weight,
                        1.0 * args.extra.shift, A, B, THIRD};
  if (threadIdx.x < 8) args.out[threadIdx.x] = all[threadIdx.x];
}
"""
FIELDS = {"left_size": 1, "left_weight": 2.5, "right_size": -3, "right_weight": 4.5, "shift": 5}

place = places(lambda *_: None, "shim", "cuda")


def kernel_of(folder, text=KERNEL):
    (folder / "copy.cu").write_text(text)
    return launch.Kernel(str(folder / "copy.py"), "copy", SCALE=4)


def test_fields_arrive_by_name_whether_bound_or_given_at_the_launch(place, tmp_path):
    kernel, out = kernel_of(tmp_path), torch.zeros(8, dtype=torch.float64, device=place)
    bound = kernel.bind(out.device, 1, 32, shift=0, right_weight=4.5, left_size=1)
    bound(right_size=-3, shift=5, out=out.data_ptr(), left_weight=2.5)
    assert out.tolist() == [*FIELDS.values(), kernel.constants.A, kernel.constants.B, kernel.constants.THIRD]


@pytest.mark.cuda
@pytest.mark.parametrize(("fields", "named"), [({}, "out"), ({"out": 0, "size": 1}, "size")])
def test_a_missing_or_unknown_field_is_named(tmp_path, fields, named):
    with pytest.raises(TypeError, match=rf"\['{named}'\]"):
        kernel_of(tmp_path).bind(torch.device("cuda", 0), 1, 32, **FIELDS)(**fields)


@pytest.mark.parametrize(
    ("member", "fault"),
    [
        ("int shift;", "only addresses"),
        ("i64 shift, more;", "only addresses"),
        ("i64 out;", "different names"),
    ],
)
def test_a_struct_that_could_be_misread_is_refused(tmp_path, member, fault):
    with pytest.raises(TypeError, match=fault):
        kernel_of(tmp_path, KERNEL.replace("i64 shift;", member))


@pytest.mark.parametrize("file", sorted(source.PACKAGE.rglob("*.json")), ids=lambda file: file.stem)
def test_a_tuning_table_names_its_card_and_is_written_as_it_is_read(file):
    text = file.read_text()
    assert (card := text.split('"')[3]).startswith("NVIDIA")
    assert tuning.format_table(card, tuning.read_table(str(file.with_suffix(".py")))) == text


@pytest.mark.cuda
def test_the_switch_logs_each_kernel_and_its_shape(monkeypatch):
    monkeypatch.setenv("UNMAT_LOG_KERNELS", "1")
    program = (
        "import torch, unmat; x = torch.rand(3, 2100, 8, device='cuda'); unmat.assignment.solve(x[:, :300]); "
        "unmat.transport.dual_ascent_implicit(x, x, epsilon=1.0, max_iterations=1, tolerance=None)"
    )
    log = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
    assert "unmat: solve_by_paths<ELEMENT=float, IS_INTEGER=0> cuda:0 grid=3 block=" in log
    assert log.count("unmat: reduce_lines cuda:0 grid=") == 4
