"""What a batch does to the entries."""

import math

import pytest
import torch

from unmat.sparse import SparseAccumulator

from .oracle import DTYPES, Both, contents, random_indices, small_integers


def bits(values):
    return values.cpu().view(torch.int32 if values.element_size() == 4 else torch.int64).tolist()


@pytest.mark.parametrize("dense_shape", [(), (3,)], ids=["numbers", "rows"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_reduction_matches_a_dict(place, dtype, dense_shape):
    both = Both((5, 7, 11), place, dense_shape, dtype)
    for reduce, length in (("min", 90), ("sum", 33), ("max", 130), ("sum", 700), ("min", 1)):
        both.add_random(length, reduce=reduce)
        both.assert_match()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    "dense_shape", [(0,), (1,), (1, 1), (2,), (2, 3), (31,), (32,), (33,), (5, 14)], ids=str
)
def test_rows_of_any_width(place, dense_shape, deterministic):
    both = Both((60,), place, dense_shape, capacity=5, deterministic=deterministic)
    for reduce, clamp_min in (("sum", None), ("max", None), ("sum", -2)):
        both.add_random(45, reduce=reduce, clamp_min=clamp_min)
    both.assert_match()
    found = both.acc.lookup(torch.arange(60, device=place))
    assert torch.equal(found.cpu(), both.model.values_at([(cell,) for cell in range(60)]))


@pytest.mark.parametrize("dimensions", range(1, 9))
def test_every_number_of_dimensions(place, dimensions):
    both = Both((3, 2, 5, 1, 4, 3, 2, 7)[:dimensions], place)
    both.add_random(200)
    both.assert_match()


@pytest.mark.parametrize(
    "shape", [(2**63 - 1,), (3, (2**63 - 1) // 3), (2**31, 2**32 - 1), (233,) * 8], ids=str
)
def test_the_largest_shapes_keep_their_corners_apart(place, shape):
    both, last = Both(shape, place), torch.tensor(shape)[:, None] - 1
    both.add(torch.cat([last, last - 1, last * 0, last, random_indices(shape, 20)], 1), small_integers(24))
    both.assert_match()


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dense_shape", [(), (2,)], ids=["numbers", "rows"])
@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([[2, 0], [2, 3]], r"indices\[1, 1\] is 3"),
        ([[2, 1], [2, -1]], r"indices\[1, 1\] is -1"),
        ([[-(2**63), 2], [0, 2]], r"indices\[0, 0\] is -9223372036854775808"),
        ([[2, 2**32], [2, 0]], r"indices\[0, 1\] is 4294967296"),
    ],
)
def test_an_index_out_of_range_rejects_the_whole_batch(place, indices, message, dense_shape, deterministic):
    both = Both((3, 3), place, dense_shape, deterministic=deterministic)
    both.add(torch.tensor([[1, 0], [0, 2]]), small_integers(2, dense_shape))  # where PyTorch merges them
    good = random_indices((3, 3), 300)
    batch = torch.cat([torch.tensor(indices), good], 1).to(place), torch.ones(302, *dense_shape, device=place)
    for reduce in ("sum", "max"):
        with pytest.raises(ValueError, match=message):
            both.acc.add(*batch, reduce=reduce)
        with pytest.raises(ValueError, match="out of range"):
            both.acc.add(batch[0].flip(1), batch[1], reduce=reduce)
        both.assert_match()
    both.add(good, small_integers(300, dense_shape))
    both.assert_match()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_halves_are_summed_in_float32(place, dtype):
    acc = SparseAccumulator((2,), dtype=dtype, device=place)
    index, ones = (
        torch.ones(4096, dtype=torch.int64, device=place),
        torch.ones(4096, dtype=dtype, device=place),
    )
    acc.add(index, ones)
    assert contents(acc) == {(1,): 4096}
    for _ in range(32):  # each too small to change a half
        acc.add(index[:1], ones[:1])
    assert acc.lookup(index[:1]).tolist() == [4128]
    assert acc.to_coo().dtype == acc.lookup(index).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_float32_accumulator_takes_halves(place, dtype):
    both = Both((500,), place)
    both.add(torch.randperm(500), torch.randn(500).to(dtype))
    both.assert_match()


def test_an_empty_batch_changes_nothing(place):
    both = Both((4, 4), place, (2,))
    for check in (True, False):
        both.add_random(0, check=check, clamp_min=5)
        both.assert_match()
        both.add_random(3)
    assert both.acc.lookup(torch.zeros(2, 0, dtype=torch.int64, device=place)).shape == (0, 2)


def test_a_zero_stays_until_pruned(place):
    acc, index = SparseAccumulator((3,), device=place), torch.tensor([2], device=place)
    acc.add(index, torch.ones(1, device=place))
    acc.add(index, -torch.ones(1, device=place))
    assert contents(acc) == {(2,): 0}
    acc.prune()
    assert contents(acc) == {}


@pytest.mark.parametrize("dense_shape", [(), (2,)], ids=["numbers", "rows"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_nan_wins_and_infinities_are_numbers(place, dtype, dense_shape):
    special = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 2, -2], dtype=dtype)
    both = Both((150,), place, dense_shape, dtype)
    for reduce, clamp_min in (("sum", None), ("min", None), ("max", None), ("sum", 0), ("min", -1)):
        values = special[torch.randint(10, (100, *dense_shape))]
        both.add(torch.randint(150, (100,)), values, reduce=reduce, clamp_min=clamp_min)
        both.assert_match()


@pytest.mark.parametrize(("reduce", "negative"), [("min", True), ("max", False)])
def test_the_sign_of_a_zero_does_not_depend_on_the_order(table_place, reduce, negative):
    acc = SparseAccumulator((2,), device=table_place)
    values = torch.tensor([0.0, -0.0, -0.0, 0.0], device=table_place)
    acc.add(torch.tensor([0, 0, 1, 1], device=table_place), values, reduce=reduce)
    assert acc.to_coo().values().signbit().tolist() == [negative] * 2


@pytest.mark.parametrize("dense_shape", [(), (2,)], ids=["numbers", "rows"])
def test_subnormal_numbers_are_not_flushed(table_place, dense_shape):
    both = Both((40,), table_place, dense_shape)
    for scale in (2.0**-149, 0, 2.0**-140, 2.0**-134):
        both.add(torch.randint(40, (300,)), small_integers(300, dense_shape) * scale)
        both.assert_match()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integers_are_exact_to_their_ends_and_wrap(place, dtype):
    info, both = torch.iinfo(dtype), Both((6,), place, dtype=dtype)
    both.add(torch.tensor([0, 0, 1, 1]), torch.tensor([info.max - 1, 1, info.max, 1], dtype=dtype))
    both.add(torch.tensor([2, 3]), torch.tensor([info.max, info.min], dtype=dtype), reduce="min")
    both.add(torch.tensor([4, 5]), torch.tensor([info.max, info.min], dtype=dtype), reduce="max")
    both.add(torch.tensor([3]), torch.tensor([0], dtype=dtype), clamp_min=info.max - 2)
    assert [*contents(both.acc).values()] == [info.max, info.min, info.max, info.max - 2, info.max, info.min]


@pytest.mark.parametrize("dense_shape", [(), (3,)], ids=["numbers", "rows"])
@pytest.mark.parametrize(("reduce", "sign"), [("min", 1), ("max", -1)])
def test_a_new_key_starts_from_its_updates_not_from_zero(place, reduce, sign, dense_shape):
    both = Both((40,), place, dense_shape)
    both.add(torch.randint(40, (1500,)), sign * (1 + torch.rand(1500, *dense_shape)), reduce=reduce)
    both.assert_match()


@pytest.mark.parametrize("deterministic", [False, True])
def test_clamp_min_comes_after_the_batch_and_only_where_it_touched(place, deterministic):
    both = Both((4,), place, deterministic=deterministic)
    both.add(torch.tensor([0, 1]), torch.tensor([-5.0, -5.0]))
    both.add(torch.tensor([1, 2, 2, 3]), torch.tensor([1.0, -3.0, 4.0, -1.0]), clamp_min=0)
    assert contents(both.acc) == {(0,): -5, (1,): 0, (2,): 1, (3,): 0}


@pytest.mark.parametrize("shift", [1, 10, 20, 32, 52])
def test_keys_that_are_multiples_of_a_power_of_two(place, shift):
    both = Both((2**62,), place, capacity=600)
    both.add((torch.arange(600) << shift).repeat(2), small_integers(1200))
    both.assert_match()


@pytest.mark.parametrize("dense_shape", [(), (3,)], ids=["numbers", "rows"])
@pytest.mark.parametrize("reduce", ["sum", "min"])
def test_hot_keys(place, reduce, dense_shape):
    both = Both((2000,), place, dense_shape)
    for indices in (torch.full((1500,), 7), (2000 ** torch.rand(1500)).long() - 1, torch.arange(1500) // 3):
        both.add(indices, small_integers(1500, dense_shape), reduce=reduce)
    both.assert_match()


def test_float_sums_agree_with_coalesce(place):
    indices, values = random_indices((9, 9), 2000), torch.randn(2000)
    acc = SparseAccumulator((9, 9), device=place)
    acc.add(indices.to(place), values.to(place))
    expected = torch.sparse_coo_tensor(indices, values.double(), (9, 9), check_invariants=True).coalesce()
    assert torch.equal(acc.to_coo().indices().cpu(), expected.indices())
    torch.testing.assert_close(acc.to_coo().values().cpu().double(), expected.values(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("dense_shape", [(), (3,), (35,)], ids=["numbers", "rows", "wide rows"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_deterministic_sums_have_the_bits_of_adding_one_by_one(place, dtype, dense_shape):
    both = Both((400,), place, dense_shape, dtype, capacity=16, deterministic=True)
    runs = torch.arange(8).repeat_interleave(torch.tensor([31, 32, 33, 1, 256, 289, 600, 2]))
    one_key = [torch.full((length,), 9) for length in (64, 96, 97)]
    for indices in (runs[torch.randperm(len(runs))], torch.randint(400, (901,)), *one_key):
        size = len(indices), *dense_shape
        both.add(indices, torch.randn(size, dtype=dtype) * 10 ** (6 * torch.rand(size, dtype=dtype)))
    special = torch.tensor([-0.0, math.nan], dtype=dtype).view(2, *[1] * len(dense_shape))
    both.acc.resize((402,))
    both.add(torch.tensor([400, 401]), special.expand(2, *dense_shape))
    got, expected = both.acc.to_coo().values(), both.model.values_at(sorted(both.model.entries))
    assert bits(got[:-1]) == bits(expected[:-1])
    assert got[-1].isnan().all()


def test_the_global_switch_makes_sums_deterministic(place):
    both = Both((5,), place)
    torch.use_deterministic_algorithms(True)
    try:
        both.add(torch.randint(5, (500,)), torch.randn(500))
        both.assert_match()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("deterministic", [False, True])
def test_strided_expanded_and_misaligned_inputs_are_read_and_left_alone(place, deterministic):
    both = Both((9, 9), place, (2, 3), deterministic=deterministic)
    pairs, values = torch.randint(9, (101, 4), device=place), small_integers(101, (3, 4)).to(place)
    before = pairs.clone(), values.clone()
    both.add(pairs[1:, ::2].T, values[1:, :, ::2].mT)
    both.add(pairs.int()[1::2, 1:3].T, values[1::2, 1:, 1:])
    both.add(pairs[:1, :2].T.expand(2, 70), values[0, 0, 1].expand(70, 2, 3))
    both.add(pairs.short()[:, :2].T, values.half().view(-1)[1:607].view(101, 2, 3))
    both.add(pairs.byte()[:, :2].T, values[:, 0, :1, None].expand(101, 2, 3))
    both.assert_match()
    assert torch.equal(pairs, before[0])
    assert torch.equal(values, before[1])


def test_wide_rows_are_summed_in_order_from_any_view(place):
    both = Both((9,), place, (40,), deterministic=True)
    indices, values = (torch.rand(300) ** 3 * 9).long(), small_integers(300, (80,)).to(place)
    for view in (values[:, 1::2], values.T.contiguous().T[:, :40], values.half()[:, 3:43]):
        both.add(indices, view)
    both.add(indices, values[0, 0].expand(300, 40), clamp_min=-2)
    both.assert_match()


def test_a_lazily_negated_view_keeps_its_sign(place):
    acc = SparseAccumulator((2,), device=place)
    negated = torch.tensor([1j, 2j], device=place).conj().imag
    for check in (True, False):
        acc.add(torch.arange(2, device=place), negated, check=check)
    assert contents(acc) == {(0,): -2, (1,): -4}


def test_values_are_detached(place):
    acc = SparseAccumulator((2,), device=place)
    acc.add(torch.arange(2, device=place), torch.nn.Parameter(torch.ones(2, device=place)))
    assert contents(acc) == {(0,): 1, (1,): 1}
    assert not acc.to_coo().requires_grad
