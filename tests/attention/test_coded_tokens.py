"""Keys and values as lattice codes, against the tensors that went in and a decoder built from the format."""

import math

import pytest
import scipy.linalg
import torch

from unmat._kv import CodedTokens
from unmat._runtime import backend
from unmat.attention import Selection
from unmat.attention._internal import COUNTS, LENGTH, Logits
from unmat.lattice import quantize
from unmat.lattice._format import Rotation, centre, codewords

from .oracle import softmax_attention

SINK, WINDOW = 3, 10
KINDS = [(torch.bfloat16, 128, 4), (torch.float32, 48, 3), (torch.float16, 16, 2)]
ERRORS = {4: 0.1, 3: 0.19, 2: 0.37}  # of Gaussian vectors, over their size


def vectors(batch, tokens, dimensions, dtype, device):
    """The keys have a large mean that drifts, as a rotary embedding makes of a bias."""
    keys, values = torch.randn(2, batch, 1, tokens, dimensions)
    drift = 8 * (torch.arange(tokens)[:, None] / 4000 + torch.arange(dimensions)).cos()
    return (keys + drift).to(device, dtype), values.to(device, dtype)


def counters_at(length, real, device):
    counters = torch.zeros(COUNTS + len(real), dtype=torch.int64, device=device)
    counters[LENGTH], counters[COUNTS:] = length, real[:, :length].sum(1)
    return counters


def filled(keys, values, real, bits, steps, window=WINDOW):
    """A step of one token goes the way of decoding."""
    tokens, start = CodedTokens(keys, keys.shape[2] + 5, False, None, bits, SINK, window), 0
    for size in steps:
        new, counters = slice(start, start + size), counters_at(start, real, keys.device)
        if size == 1:
            tokens.append(keys[:, :, new], values[:, :, new], real[:, new], counters)
        else:
            tokens.write(keys[:, :, new], values[:, :, new], real[:, new], start, counters if start else None)
        start += size
    return tokens


def decoded(state, count):
    """Return float64 keys and values from the codes alone."""
    codes, dimensions, bits = (
        state.codes[:, :, :count].cpu().long(),
        state.exact.shape[4],
        state.codes.shape[5],
    )
    integers = sum(2**level * codewords()[codes[..., level]] for level in range(bits)) - torch.tensor(
        centre(bits)
    )
    rotated = integers.transpose(3, 4).flatten(4) * state.scales[:, :, :count, :, None].cpu().double()
    lengths = [2**bit for bit in range(8, 2, -1) if dimensions >> bit & 1]
    mixing = torch.block_diag(*(torch.tensor(scipy.linalg.hadamard(n) / math.sqrt(n)) for n in lengths))
    keys, values = (rotated @ mixing * Rotation(256, 0, True).signs("cpu")[:dimensions]).unbind(3)
    return keys + state.means.cpu().double().repeat_interleave(64, 2)[:, :, :count], values


def error(found, expected):
    return float((found.double().cpu() - expected.double().cpu()).square().mean().sqrt())


@pytest.mark.parametrize(("dtype", "dimensions", "bits"), KINDS)
def test_a_token_is_exact_in_the_sink_and_the_window_and_near_elsewhere(place, dtype, dimensions, bits):
    length, steps = (80, [2, 1, 70, 1, 1, 5]) if dimensions > 64 else (150, [2, 1, 1, 90, 42, 1, 1, 1, 11])
    keys, values = vectors(1 + (dimensions < 64), length, dimensions, dtype, place)
    real = torch.ones(len(keys), length, dtype=torch.bool, device=place)
    real[1:, :5] = False
    tokens, coded = filled(keys, values, real, bits, steps), (length - WINDOW) // 64 * 64
    is_exact = (real & (real.cumsum(1) <= SINK) | (torch.arange(length, device=place) >= coded))[:, None]
    for found, given, defined in zip(
        tokens.read(length), (keys, values), decoded(tokens.state, coded), strict=True
    ):
        assert torch.equal(found[is_exact], given[is_exact])
        assert error(defined, given[:, :, :coded]) < ERRORS[bits]
        is_coded = ~is_exact[:, :, :coded]
        torch.testing.assert_close(found[:, :, :coded][is_coded], defined.to(found)[is_coded])


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_codes_are_as_near_as_those_that_a_beam_search_finds_for_weights(place, monkeypatch, bits):
    values = torch.randn(1, 1, 74, 128 if place == "cuda" else 48).to(place)
    tokens = filled(values, values, torch.ones(1, 74, device=place) > 0, bits, [74])
    found, given = decoded(tokens.state, 64)[1][0, 0], values[0, 0, :64].double().cpu()
    found *= (found * given).sum(1, keepdim=True) / found.square().sum(1, keepdim=True)
    rows = torch.randn(256, 64)
    monkeypatch.undo()  # The shim and the reference take long to search.
    assert error(found, given) < 1.05 * error(quantize(rows, bits=bits).dequantize(), rows)


@pytest.mark.parametrize("rule", ["plain", "capped, with sinks"])
@pytest.mark.parametrize(("dtype", "dimensions", "bits"), KINDS)
def test_attention_is_that_over_the_decoded_tokens(place, monkeypatch, dtype, dimensions, bits, rule):
    length, (keys, values) = (
        400,
        (
            part.repeat(1, 2, 1, 1).add(torch.randn(2, 1, 1))
            for part in vectors(2, 400, dimensions, dtype, "cpu")
        ),
    )
    real = torch.arange(length) >= torch.tensor([[0], [70]])
    with monkeypatch.context() as patch:
        patch.setitem(backend._BY_DEVICE, "cpu", "cpu")  # The shim and the reference take long to search.
        patch.delenv("UNMAT_BACKEND", raising=False)
        tokens = filled(keys.to(place, dtype), values.to(place, dtype), real.to(place), bits, [length])
    keys, values = keys.to(dtype).double(), values.to(dtype).double()
    is_coded = (real.cumsum(1) > SINK)[:, None, :384, None]
    for given, defined in zip((keys, values), decoded(tokens.state, 384), strict=True):
        given[:, :, :384] = torch.where(is_coded, defined, given[:, :, :384])
    listed = (torch.rand(2, 4, length) < 0.9) & real[:, None] | (real & (real.cumsum(1) <= SINK))[:, None]
    indices = torch.where(listed, torch.arange(length), length).sort(2).values
    selection = Selection(indices.masked_fill(indices == length, -1).to(place), listed.sum(2).to(place))
    query = torch.randn(2, 4, dimensions).to(dtype)
    logits = Logits(0.2) if rule == "plain" else Logits(0.2, 3.0, torch.randn(4).add(5).to(place))
    found = tokens.attend(query.to(place), selection, logits, counters_at(length, real, place))
    expected = softmax_attention(query, keys, values, listed, *logits)
    torch.testing.assert_close(
        found.cpu(), expected.to(dtype), atol=2e-4 if dtype is torch.float32 else 4e-3, rtol=0.01
    )


@pytest.mark.parametrize("window", [0, WINDOW])
def test_cropping_keeps_what_is_exact_and_decodes_the_rest(device, window):
    (keys, values), real = vectors(2, 500, 16, torch.float32, device), torch.ones(2, 500, device=device) > 0
    tokens, length = filled(keys, values, real, 4, [500], window), 500
    before = tokens.read(500)
    for kept in (468, 440, 400, 399, 130, 70, 2):
        tokens.crop(length, kept)
        for found, given, earlier in zip(tokens.read(length := kept), (keys, values), before, strict=True):
            assert ((found == given[:, :, :kept]) | found.isclose(earlier[:, :, :kept], atol=1e-5)).all()
            assert kept != 468 or torch.equal(found[:, :, -WINDOW:], given[:, :, kept - WINDOW : kept])
    new = vectors(2, 200, 16, torch.float32, device)
    tokens.write(*new, None, 2, counters_at(2, real, device))
    assert torch.equal(tokens.read(202)[1][:, :, :3], torch.cat([values[:, :, :2], new[1][:, :, :1]], 2))


def test_a_vector_that_is_not_finite_spoils_no_other_and_sizes_do_not_matter(place):
    (keys, values), real = vectors(1, 75, 16, torch.float32, place), torch.ones(1, 75, device=place) > 0
    sizes = torch.ones(75, 1, device=place)
    sizes[20], sizes[21], sizes[22] = 0, 1e-30, 1e30
    keys[0, 0, 10, 3], values[0, 0, 11, 0] = torch.nan, torch.inf
    found_keys, found_values = (part[0, 0] for part in filled(keys, values * sizes, real, 4, [75]).read(75))
    assert found_keys.isnan().any(1).nonzero().flatten().tolist() == [10]
    assert found_values.isnan().any(1).nonzero().flatten().tolist() == [11]
    assert error(found_keys[12:], keys[0, 0, 12:]) < 0.11
    assert not found_values[20].any()
    assert error(found_values[21:23] / sizes[21:23], values[0, 0, 21:23]) < 0.2
