"""Training, growing, reordering, cropping and saving an index, and the arguments that it refuses."""

import copy
import math
from pathlib import Path

import pytest
import scipy.cluster.vq
import torch

from unmat._core import saving
from unmat.attention import PQIndex, _files

from .oracle import assert_codes, assert_selects, reconstruction, stored

VERSION_1 = Path(__file__).with_name("version_1.safetensors")


def assert_same_contents(index, other):
    torch.testing.assert_close(stored(index), stored(other), rtol=0, atol=0)


def distortion(index, keys):
    return float((reconstruction(index, keys.shape[3]) - keys.cpu()).square().mean())


@pytest.mark.parametrize("metric", ["euclidean", "ip"])
def test_an_index_of_no_rows_counts_its_tokens_and_can_be_saved(device, metric, tmp_path):
    keys = torch.ones(0, 2, 300, 16, device=device)
    index = PQIndex.build(keys[:, :, :20], subvectors=4, metric=metric)
    index.append(keys[:, :, 20:])
    index.retrain(keys)
    index.crop(290)
    index.save(tmp_path / "index")
    loaded = PQIndex.load(tmp_path / "index", device)
    assert loaded.length == 290
    assert loaded.select(keys[:, :, 0], top_k=5, rerank_keys=keys).indices.shape == (0, 2, 73)


@pytest.mark.parametrize("kind", ["gaussian", "clusters"])
def test_k_means_fits_as_well_as_scipys(trainer, kind):
    keys = torch.randn(1, 1, 500, 4)
    if kind == "clusters":
        keys = 0.5 * keys + 3 * torch.randn(40, 4)[torch.randint(40, (500,))]
    points = keys[0, 0].double().numpy()
    runs = [scipy.cluster.vq.kmeans2(points, 16, 20, minit="++", seed=seed) for seed in range(5)]
    typical = sum(((points - centroids[codes]) ** 2).mean() for centroids, codes in runs) / 5
    index = PQIndex.build(keys.to(trainer), subvectors=1)
    assert_codes(index, keys)
    assert distortion(index, keys) < (1.05 if kind == "gaussian" else 1.3) * typical


@pytest.mark.parametrize("tokens", [1, 2, 11, 16])
@pytest.mark.parametrize("metric", ["euclidean", "ip"])
def test_fewer_keys_than_centroids_are_kept_exactly(trainer, tokens, metric):
    keys = torch.randn(2, 1, tokens, 4).to(trainer)
    index = PQIndex.build(keys, subvectors=2, metric=metric)
    torch.testing.assert_close(reconstruction(index, 4).float(), keys.cpu())


def test_a_few_distinct_keys_each_get_a_centroid(device):
    keys = torch.randn(1, 2, 16, 8, device=device).repeat(1, 1, 64, 1)  # Evenly spaced starts all coincide.
    assert distortion(PQIndex.build(keys, subvectors=2), keys) < 1e-12


def test_a_sample_covers_a_long_context(device):
    keys = (torch.randn(1, 1, 30_000, 2) + 10 * (torch.arange(30_000) // 1875)[:, None]).to(device)
    assert distortion(PQIndex.build(keys, subvectors=1), keys) < 1.05


def test_phi_is_the_greatest_squared_norm_of_the_real_keys(device):
    keys, mask = torch.randn(2, 2, 300, 8, device=device), torch.rand(2, 300, device=device) < 0.5
    norms = keys.view(2, 2, 300, 2, 4).square().sum(4) * mask[:, None, :, None]
    index = PQIndex.build(keys, subvectors=2, metric="ip", mask=mask)
    torch.testing.assert_close(stored(index)["phi"], norms.amax(2).cpu())
    index.append(3 * keys)  # past φ
    assert_codes(index, torch.cat([keys, 3 * keys], 2))


@pytest.mark.parametrize("metric", ["euclidean", "ip"])
def test_keys_that_are_not_finite_spoil_no_centroid(trainer, metric):
    keys = torch.randn(1, 1, 100, 4)
    keys[0, 0, ::7, 0], keys[0, 0, 3, 3] = math.nan, -math.inf
    index = PQIndex.build(keys.to(trainer), subvectors=2, metric=metric)
    assert index.scores(torch.ones(1, 1, 4, device=trainer)).isfinite().all()
    assert (reconstruction(index, 4) - keys)[keys.isfinite().all(3)].square().mean() < 0.3


def test_the_seed_alone_decides_the_result(device):
    keys, state = torch.randn(2, 2, 5000, 16, device=device), torch.get_rng_state()
    index = PQIndex.build(keys, subvectors=4)
    with torch.autocast(device.type), torch.inference_mode():
        again = PQIndex.build(keys, subvectors=4)
    assert_same_contents(index, again)
    again.append(keys)
    again.retrain(keys.repeat(1, 1, 2, 1))
    assert not torch.equal(stored(PQIndex.build(keys, subvectors=4, seed=1))["codes"], stored(index)["codes"])
    assert torch.equal(torch.get_rng_state(), state)


def test_appending_grows_it_and_retraining_equals_building(place):
    keys, mask = torch.randn(2, 2, 400, 16).to(place), (torch.rand(2, 400) < 0.8).to(place)
    keys[:, :, 100:] += 2
    index = PQIndex.build(keys[:, :, :100], mask=mask[:, :100], capacity=100, seed=5)
    for tokens in torch.arange(100, 400).split([1, 0, 1, 40, 258]):
        index.append(keys[:, :, tokens], mask=mask[:, tokens])
    assert index.length == 400 <= index.capacity
    assert_codes(index, keys)
    stale = (reconstruction(index, 16) - keys.cpu()).square().transpose(1, 2)[mask.cpu()].mean()
    index.retrain(torch.cat([keys, keys], 2))
    assert_same_contents(index, PQIndex.build(keys, mask=mask, seed=5))
    assert (reconstruction(index, 16) - keys.cpu()).square().transpose(1, 2)[mask.cpu()].mean() < stale / 4


def test_unchecked_keys_that_do_not_fit_are_left_out_and_reported_once(place):
    keys = torch.randn(1, 2, 30, 16).to(place)
    index = PQIndex.build(keys[:, :, :20], capacity=25)
    for tokens in (slice(20, 23), slice(23, 30), slice(23, 25), slice(25, 26)):
        index.append(keys[:, :, tokens], check=False)
    assert index.select(keys[:, :, 0], top_k=99).lengths.tolist() == [[25, 25]]
    with pytest.raises(ValueError, match="left out 8 tokens"):
        index.append(keys)
    assert (index.length, index.capacity) == (25, 25)
    assert_codes(index, keys[:, :, :25])


@pytest.mark.parametrize("rows", [[2, 2, 0], [1], [0, 1, 1, 2, 2]], ids=str)
def test_reordering_moves_codes_centroids_and_padding(place, rows):
    keys, mask = torch.randn(3, 2, 200, 16).to(place), (torch.rand(3, 200) < 0.7).to(place)
    index = PQIndex.build(keys, mask=mask, metric="ip")
    expected = {name: tensor[rows] for name, tensor in stored(index).items()}
    index.reorder(rows)
    torch.testing.assert_close(stored(index), expected, rtol=0, atol=0)
    index.append(keys[rows, :, :3])
    assert_selects(index, keys[rows, :, 0], 9, mask=torch.cat([mask, mask[:, :3] | True], 1)[rows])


@pytest.mark.parametrize("length", [0, 1, 77, 200, 999])
def test_cropping_forgets_the_later_tokens(place, length):
    keys, mask = torch.randn(2, 1, 200, 16).to(place), (torch.rand(2, 200) < 0.7).to(place)
    index, new = PQIndex.build(keys, mask=mask), torch.randn(2, 1, 30, 16).to(place)
    index.crop(length)
    assert index.length == min(length, 200)
    assert_selects(index, new[:, :, 0], 9, mask=mask[:, :length])
    index.append(new)
    assert_codes(index, torch.cat([keys[:, :, :length], new], 2))


@pytest.mark.parametrize("options", [{}, {"subvectors": 2, "bits": 6, "metric": "ip"}, {"bits": 3}], ids=str)
def test_a_file_loads_on_any_device_and_goes_on(device, tmp_path, options):
    keys, mask = torch.randn(2, 2, 300, 16), torch.rand(2, 300) < 0.7
    index = PQIndex.build(keys.to(device), mask=mask.to(device), seed=3, **options)
    index.save(tmp_path / "index")
    for target in (None, device):
        loaded = PQIndex.load(tmp_path / "index", target)
        assert repr(loaded) == repr(index).replace(str(index.device), str(loaded.device))
        assert_same_contents(loaded, index)
        assert_selects(loaded, keys[:, :, 0].to(loaded.device), 20, mask=mask)
    twin, more = copy.deepcopy(index), keys.repeat(1, 1, 2, 1).to(device)
    for each in (loaded, twin):
        each.append(more[:, :, 300:])
        each.retrain(more)
    assert_same_contents(loaded, twin)
    assert index.length == 300


def test_a_shallow_copy_is_an_index_of_its_own(device):
    keys, query = torch.randn(1, 2, 50, 16, device=device), torch.randn(1, 2, 16, device=device)
    index, untouched = PQIndex.build(keys), PQIndex.build(keys)
    twin = copy.copy(index)
    twin.append(keys[:, :, :7])
    for each in (index, untouched):
        each.append(-keys[:, :, :3])
    assert (index.length, twin.length) == (53, 57)
    assert torch.equal(index.scores(query), untouched.scores(query))


def test_version_1_loads(device):
    index = PQIndex.load(VERSION_1, device)
    scores = index.scores(torch.tensor([[[1.0, 10.0, 100.0, 1000.0]]], device=device))
    assert scores.tolist() == [[[4321, -math.inf, 8765]]]


def test_no_damaged_file_loads(tmp_path):
    whole, path = VERSION_1.read_bytes(), tmp_path / "damaged"
    for at in range(0, len(whole), 5):
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(ValueError, match=r"Cannot load .*damaged"):
                PQIndex.load(path)


@pytest.mark.parametrize(
    ("version", "settings", "tensors"),
    [
        (2, {}, {}),
        (1, {"capacity": 2}, {}),
        (1, {}, {"codes": torch.full((1, 1, 3, 2), 2, dtype=torch.uint8)}),
        (1, {}, {"mask": torch.ones(1, 4, dtype=torch.bool)}),
        (1, {}, {"centroids": torch.ones(1, 1, 2, 3, 3)}),
        (1, {}, {"centroids": torch.ones(3)}),
        (1, {}, {"phi": torch.ones(1)}),
    ],
)
def test_a_newer_or_inconsistent_file_is_refused_by_name(tmp_path, version, settings, tensors):
    sound = saving.load(VERSION_1, _files.FORMAT)
    saving.save(
        tmp_path / "odd", _files.FORMAT._replace(version=version), sound[0] | settings, sound[1] | tensors
    )
    with pytest.raises(ValueError, match=r"Cannot load .*odd"):
        PQIndex.load(tmp_path / "odd")


KEYS = torch.ones(2, 2, 10, 16)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: PQIndex(), TypeError, "PQIndex.build"),
        (lambda _: PQIndex.build(KEYS[0]), ValueError, r"keys must be \[B, Hkv, N, D\]"),
        (lambda _: PQIndex.build(KEYS[:, :, :0]), ValueError, "no size 0"),
        (lambda _: PQIndex.build(KEYS[:, :, :1].expand(2, 2, 2**31, 16)), ValueError, r"2\^30"),
        (lambda _: PQIndex.build(KEYS.long()), TypeError, "keys must be float"),
        (lambda _: PQIndex.build(KEYS, subvectors=3), ValueError, "divides the keys' 16"),
        (lambda _: PQIndex.build(KEYS, bits=9), ValueError, "bits"),
        (lambda _: PQIndex.build(KEYS, metric="dot"), ValueError, "metric"),
        (lambda _: PQIndex.build(KEYS, capacity=9), ValueError, "capacity must be at least"),
        (lambda _: PQIndex.build(KEYS, mask=torch.ones(2, 10)), TypeError, "mask must be boolean"),
        (lambda _: PQIndex.build(KEYS, seed=0.5), TypeError, "seed"),
        (lambda _: PQIndex.build(KEYS, backend="fast"), ValueError, "backend"),
        (lambda index: index.append(KEYS[:1]), ValueError, r"= \[2, 2, any, 16\]"),
        (lambda index: index.append(KEYS.to("meta")), ValueError, "same device"),
        (lambda index: index.append(KEYS, mask=torch.ones(2, 9) > 0), ValueError, "mask must have shape"),
        (lambda index: index.append(KEYS[:, :, :1].expand(2, 2, 2**30, 16)), ValueError, r"2\^30"),
        (lambda index: index.retrain(KEYS[:, :, :9]), ValueError, "10 tokens or more"),
        (lambda index: index.reorder([0, 2]), ValueError, "from 0 to 1"),
        (lambda index: index.reorder([]), ValueError, "one or more"),
        (lambda index: index.reorder(torch.ones(2)), TypeError, "batch_indices"),
        (lambda index: index.crop(-1), ValueError, "length"),
        (lambda index: index.scores(KEYS), ValueError, r"query must be \[B, H, D\]"),
        (lambda index: index.scores(KEYS[:, 0, :3]), ValueError, "multiple of the 2 KV heads"),
        (lambda index: index.select(KEYS[:, 0], top_k=-1), ValueError, "top_k"),
        (lambda index: index.select(KEYS[:, 0], top_k=2**30), ValueError, r"sink \+ top_k \+ window"),
        (lambda index: index.select(KEYS[:, 0], top_k=1, window=1.5), TypeError, "window"),
        (
            lambda index: index.select(KEYS[:, 0], top_k=1, rerank_keys=KEYS[:, :, :9]),
            ValueError,
            "10 tokens",
        ),
    ],
)
def test_a_bad_argument_is_named_and_changes_nothing(call, error, message):
    index = PQIndex.build(KEYS)
    with pytest.raises(error, match=message):
        call(index)
    assert_same_contents(index, PQIndex.build(KEYS))
