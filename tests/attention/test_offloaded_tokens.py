"""Keys and values on the host, against the tensors that went in."""

import copy

import pytest
import torch

from tests.places import places
from unmat._kv import CodedTokens, PlainTokens, _cuda
from unmat.attention import Selection
from unmat.attention._internal import COUNTS, Logits

from .conftest import force
from .oracle import softmax_attention

kernel_place = places(force, "shim", "cuda")


def offloaded(keys, values):
    tokens = PlainTokens(keys, keys.shape[2] + 3, True, None)
    tokens.write(keys, values, None, 0, None)
    return tokens


def overlapping_lists(batch, heads, size, tokens, device):
    """They favour early tokens. The first is empty, and the second full."""
    picks = (torch.rand(batch, heads, tokens) * torch.arange(1, tokens + 1)).topk(size, largest=False).indices
    lengths = torch.randint(size + 1, (batch, heads))
    lengths[0, :2] = torch.tensor([0, size])
    indices = picks.sort().values.masked_fill(torch.arange(size) >= lengths[..., None], -1)
    return Selection(indices.to(device), lengths.to(device))


@pytest.mark.parametrize("tokens", [20, 90], ids=["fewer tokens than entries", "more"])
@pytest.mark.parametrize(("dtype", "dimensions"), [(torch.bfloat16, 128), (torch.float32, 7)], ids=str)
def test_a_step_attends_to_the_listed_tokens(place, dtype, dimensions, tokens):
    keys, values = torch.randn(2, 2, 2, tokens, dimensions).to(place, dtype)
    query = torch.randn(2, 6, dimensions).to(place, dtype)
    selection = overlapping_lists(2, 6, 11, tokens, place)
    found = offloaded(keys, values).attend(query, selection, Logits(0.2), None)
    listed = (selection.indices.cpu()[..., None] == torch.arange(tokens)).any(2)
    expected = softmax_attention(query, keys, values, listed, 0.2).nan_to_num()
    tolerance = 1e-5 if dtype is torch.float32 else 0.02
    torch.testing.assert_close(found.cpu().double(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("size", [11, 60], ids=["more tokens than entries", "fewer"])
@pytest.mark.parametrize(("dtype", "dimensions", "bits"), [(torch.bfloat16, 128, 4), (torch.float32, 48, 3)])
def test_offloaded_codes_give_the_bits_of_those_on_the_device(place, dtype, dimensions, bits, size):
    keys, values = torch.randn(2, 1, 2, 80, dimensions).to(place, dtype)
    query, counters = (
        torch.randn(1, 6, dimensions).to(place, dtype),
        torch.full((COUNTS + 1,), 80, device=place),
    )
    selection, outputs = overlapping_lists(1, 6, size, 80, place), []
    for offload in (False, True):
        (tokens := CodedTokens(keys, 85, offload, None, bits, 2, 5)).write(keys, values, None, 0, None)
        outputs.append(tokens.attend(query, selection, Logits(0.2), counters))
    assert torch.equal(*outputs)


@pytest.mark.parametrize("group", [1, 4, 35])
def test_the_heads_that_list_a_token_share_one_copy(kernel_place, group):
    keys, values = torch.randn(2, 1, 2, 400, 8, device=kernel_place)
    indices, _ = selection = overlapping_lists(1, 2 * group, 9, 400, kernel_place)
    *staged, (spots, _) = _cuda.stage(offloaded(keys, values).arrays, selection)
    for head, (listed, own) in enumerate(zip(indices.view(2, -1), spots.view(2, -1), strict=True)):
        listed, own = listed[listed >= 0], own[listed >= 0]
        assert len(own.unique()) == len(listed.unique())
        for copies, originals in zip(staged, (keys, values), strict=True):
            assert torch.equal(copies[0, head, own], originals[0, head, listed])


@pytest.mark.parametrize("change", ["none", "room", "rows", "crop", "copy"])
def test_a_prefetch_serves_only_the_read_that_it_was_for(device, change):
    both = torch.randn(2, 3, 2, 50, 8, device=device)
    tokens, room = offloaded(*both), 9 if change == "room" else 4
    tokens.prefetch(50, 4)
    if change == "rows":
        tokens.take_rows(rows := torch.tensor([2, 0, 0], device=device), 50)
        both = both[:, rows]
    if change == "crop":
        tokens.crop(50, 20)
        tokens.write(*both[..., 20:, :].neg_(), None, 20, None)
    found = torch.stack(list((copy.deepcopy(tokens) if change == "copy" else tokens).read(50, room)))
    assert found.shape[3] == 50 + room
    assert torch.equal(found[..., :50, :], both)
