"""``LatticeIndex`` against a dictionary of its true vectors."""

import copy
import pickle
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from unmat.lattice import LatticeIndex, _index, _index_ids, quantize

from .conftest import use_small_pieces

METRICS = ["dot", "sqeuclidean", "cosine"]
HERE = Path(__file__).parent


def true_scores(queries, rows, metric):
    queries, rows = queries.double(), rows.double()
    if metric == "cosine":
        return 1 - torch.nn.functional.normalize(queries) @ torch.nn.functional.normalize(rows).T
    return queries @ rows.T if metric == "dot" else torch.cdist(queries, rows).square()


def recall(found, queries, rows, metric):
    expected = true_scores(queries, rows, metric).topk(found.shape[1], largest=metric == "dot").indices
    return (found[:, :, None] == expected[:, None]).any(1).double().mean().item()


def index_of(rows, metric="dot", ids=None, **options):
    index = LatticeIndex(rows.shape[1], metric=metric, device=rows.device, **options)
    index.add(rows, ids)
    return index


def held(index):
    return sorted(index.search(torch.ones(index.dim, device=index.device), len(index))[1].tolist())


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("count", [1, 9])
def test_scores_are_near_the_true_ones_and_in_order(place, monkeypatch, metric, count):
    use_small_pieces(monkeypatch)
    rows, queries = (torch.randn(size, 100) + 2 for size in (300, count))
    index = index_of(rows, metric, 7 * torch.arange(300)).to(place)
    index.remove([0, 14])
    (scores, ids), expected = index.search(queries.to(place), 305), true_scores(queries, rows, metric)
    assert ids[:, :298].sort().values.tolist() == [[7, *range(21, 2100, 7)]] * count
    assert (ids[:, 298:] == -1).all()
    assert (scores[:, 298:] == (-torch.inf if metric == "dot" else torch.inf)).all()
    assert ((scores[:, :298].diff() * (-1 if metric == "dot" else 1)) >= 0).all()
    errors = scores[:, :298].cpu() - expected.gather(1, ids[:, :298].cpu() // 7)
    assert errors.square().mean().sqrt() < 0.11 * expected.std(1).mean()
    torch.testing.assert_close(index.search(queries.to(place), 5), (scores[:, :5], ids[:, :5]))


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("kept", [0, 3, 700])
def test_a_filter_gives_the_allowed_part_of_the_whole_list(searching, metric, kept):
    index, queries = (
        index_of(torch.randn(900, 64).to(searching), metric, bits=3),
        torch.randn(3, 64).to(searching),
    )
    queries[0], allowed = 0, torch.randperm(900)[:kept].tolist()
    scores, ids = index.search(queries, 6, allowed=[*allowed, *allowed[:2], -5, 10**12])
    whole_scores, whole = index.search(queries, 900, backend="reference")
    is_allowed, count = torch.isin(whole, whole.new_tensor(allowed)), min(6, kept)
    torch.testing.assert_close(scores[:, :count], whole_scores[is_allowed].view(3, kept)[:, :count])
    assert torch.equal(ids[1:, :count], whole[is_allowed].view(3, kept)[1:, :count])
    assert set(ids[0, :count].tolist()) <= set(allowed)
    assert (ids[:, count:] == -1).all()


@pytest.mark.parametrize("seed", range(4))
def test_any_run_of_changes_leaves_each_row_under_its_id(fast, tmp_path, seed):
    rng, index, model, next_id = (
        random.Random(seed),
        LatticeIndex(16, metric="sqeuclidean", device=fast),
        {},
        0,
    )
    for _ in range(70):
        action, count = rng.random(), rng.choice([0, 1, 1, 5, 40])
        if action < 0.55:
            vectors, free = torch.randn(count, 16, device=fast), sorted(set(range(next_id + 50)) - set(model))
            ids = rng.sample(free, count) if rng.random() < seed / 3 else None
            index.add(vectors, ids)
            model |= zip(ids or range(next_id, next_id + count), vectors, strict=True)
            next_id = max([next_id, *(key + 1 for key in model)])
        elif action < 0.93:
            index.remove(gone := rng.sample(sorted(model), min(count, len(model))))
            model = {key: vector for key, vector in model.items() if key not in gone}
        else:
            index.save(tmp_path / "index")
            index = LatticeIndex.load(tmp_path / "index", fast)
        assert (len(index), held(index)) == (len(model), sorted(model))
        if model:
            assert index.search(torch.stack([*model.values()]), 1)[1][:, 0].tolist() == [*model]
            some = rng.sample(range(next_id), min(next_id, 9))
            found = index.search(torch.ones(16, device=fast), 9, allowed=some)[1].tolist()
            assert set(found) - {-1} == set(some) & set(model)


def test_small_changes_seldom_move_the_rows_and_removal_frees_memory():
    index, moves = index_of(torch.randn(2000, 8), bits=1), 0
    for key in torch.randperm(300).tolist():
        before = index._contents.used.codes.data_ptr()
        index.add(torch.randn(8), [5000 + key]), index.remove([key])
        moves += index._contents.used.codes.data_ptr() != before
    assert moves == 1
    assert len(index._contents.table.runs) <= 8
    index.remove(range(300, 2000))
    assert index.nbytes <= 300 * (8 + 20 + 16) + 64


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("start", ["together", "one by one", "with an outlier"])
def test_a_large_common_part_costs_no_recall(fast, metric, start):
    rows, queries = (torch.randn(size, 64, device=fast) + 30 for size in (1500, 100))
    rows[0] *= -1e5 if start == "with an outlier" else 1
    index, first = LatticeIndex(64, metric=metric, device=fast), 40 * (start == "one by one")
    for batch in (*rows[:first], rows[first:]):
        index.add(batch)
    assert recall(index.search(queries, 10)[1], queries, rows, metric) > 0.86


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("bits", "least"), [(4, 0.99), (3, 0.99), (2, 0.97), (1, 0.95)])
def test_reranking_gives_true_scores_and_nearly_all_true_neighbours(fast, metric, bits, least):
    rows, queries = torch.randn(6000, 64, device=fast), torch.randn(100, 64, device=fast)
    scores, ids = index_of(rows, metric, bits=bits).search(queries, 10, rerank=rows)
    torch.testing.assert_close(scores, true_scores(queries, rows, metric).gather(1, ids).float())
    assert recall(ids, queries, rows, metric) >= least


@pytest.mark.parametrize("metric", METRICS)
def test_reranking_asks_for_more_only_where_rows_are_closer_than_their_codes_error(fast, metric):
    rows = torch.randn(3000, 64, device=fast)
    rows[:300] = rows[0] + 0.05 * rows[:300]
    index, queries, asked = index_of(rows, metric), rows[280:320].clone().requires_grad_(), []
    scores, ids = index.search(queries, 10, rerank=rows)
    assert recall(ids, queries, rows, metric) >= 0.99
    expected = true_scores(queries, rows, metric).gather(1, ids).float()
    torch.testing.assert_close(
        *((own, torch.autograd.grad(own.sum(), queries)) for own in (scores, expected))
    )
    index.search(-rows[0], 1, rerank=lambda wanted: asked.append(len(wanted)) or rows[wanted])
    assert sum(asked) < 50


def test_rerank_may_be_a_function_which_gets_only_real_ids(fast):
    rows, queries, asked = torch.randn(50, 20), torch.randn(2, 3, 20, device=fast, requires_grad=True), []
    index = index_of(rows.to(fast))

    def fetch(ids):
        asked.append(ids.tolist())
        return rows.numpy()[ids.tolist()]

    scores, ids = index.search(queries, 4, allowed=[9, 3], rerank=fetch)
    assert asked == [[3, 9]]
    torch.testing.assert_close((scores, ids), index.search(queries, 4, allowed=[9, 3], rerank=rows))
    assert (ids[..., 2:] == -1).all()
    scores[..., :2].sum().backward()
    torch.testing.assert_close(queries.grad.cpu(), (rows[3] + rows[9]).expand(2, 3, 20))
    assert (index.search(queries, 4, allowed=[], rerank=fetch)[1] == -1).all()
    assert index.search(queries[:0], 4, rerank=fetch)[1].shape == (0, 3, 4)
    assert index.search(queries, 0, rerank=fetch)[1].shape == (2, 3, 0)


@pytest.mark.parametrize("metric", METRICS)
def test_the_estimates_have_their_gradient(fast, metric):
    index = index_of(torch.randn(50, 9, device=fast) + 1, metric)
    queries = torch.randn(2, 9, device=fast, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: index.search(x, 4, allowed=[3, 1, 8])[0][:, :3], queries)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("size", [0, 1e-25, 1e25])
def test_vectors_of_any_size(place, metric, size):
    rows = torch.randn(40, 64, device=place)
    scores, ids = index_of(size * rows, metric).search((size * rows[:3]).double(), 2)
    assert scores.isfinite().all()
    assert ids[:, 0].tolist() == [0, 1, 2] if size else (ids >= 0).all()


@pytest.mark.parametrize("rows", [5, 50])
def test_a_bad_batch_changes_nothing(fast, monkeypatch, rows):
    index, good = index_of(torch.randn(rows, 8, device=fast)), torch.randn(2, 8, device=fast)
    index.remove([4])
    before = copy.deepcopy(index).__getstate__()
    for kind, message, arguments in (
        (ValueError, "vectors holds NaN", [good.log()]),
        (ValueError, "vectors holds NaN", [good.double() * 1e300]),
        (ValueError, r"vectors must be \[N, 8\]", [good[:, 1:]]),
        (ValueError, r"vectors must be \[N, 8\]", [good[None]]),
        (TypeError, "vectors must be float", [good.long()]),
        (ValueError, "same device as the index", [good.to("meta")]),
        (ValueError, "ids holds 3, which the index has", [good, [99, 3]]),
        (ValueError, "99 is repeated", [good, [99, 99]]),
        (ValueError, "must not be negative", [good, [99, -1]]),
        (ValueError, "must not be negative", [good, np.array([99, 2**63], np.uint64)]),
        (ValueError, "one id for each of the 2", [good, [99]]),
        (ValueError, "ids must be a vector", [good, [[98, 99]]]),
        (TypeError, "ids must be integers", [good, [98.0, 99.0]]),
        (TypeError, "ids must be integers", [good, ["a", "b"]]),
        (TypeError, "ids must be integers", [good, [99, 2**70]]),
    ):
        with pytest.raises(kind, match=message):
            index.add(*arguments)
    for message, ids in (("4, which the index does not have", [0, 4]), ("1 is repeated", [1, 1])):
        with pytest.raises(ValueError, match=message):
            index.remove(ids)
    with monkeypatch.context() as patch:
        patch.setattr(_index_ids.IdTable, "extended", lambda *_: signal_interrupt())
        with pytest.raises(KeyboardInterrupt):
            index.add(good)
    assert index.__getstate__()[0] == before[0]
    torch.testing.assert_close(index.__getstate__()[1], before[1], rtol=0, atol=0)


def signal_interrupt():
    raise KeyboardInterrupt


def test_bad_arguments_are_named():
    index, query = index_of(torch.randn(5, 8), ids=[0, 1, 2, 3, 2**63 - 1]), torch.ones(8)
    for kind, message, call in (
        (ValueError, "dim must be", lambda: LatticeIndex(0)),
        (ValueError, "bits must be", lambda: LatticeIndex(8, bits=5)),
        (ValueError, "metric must be", lambda: LatticeIndex(8, metric="l2")),
        (ValueError, "cannot count up", lambda: index.add(query)),
        (ValueError, r"queries must be \[\.\.\., 8\]", lambda: index.search(query[1:], 1)),
        (ValueError, "k must be", lambda: index.search(query, -1)),
        (TypeError, "allowed must hold ids, not a mask", lambda: index.search(query, 1, allowed=query > 0)),
        (TypeError, "rerank must be a tensor", lambda: index.search(query, 1, rerank=True)),
        (ValueError, r"rerank must be \[ids, 8\]", lambda: index.search(query, 1, rerank=query)),
        (ValueError, "rerank has 4 rows", lambda: index.search(query, 1, rerank=torch.ones(4, 8))),
        (
            ValueError,
            r"rerank must return \[5, 8\]",
            lambda: index.search(query, 1, rerank=lambda ids: query),
        ),
        (TypeError, "device must be a device", lambda: index.to(torch.float16)),
    ):
        with pytest.raises(kind, match=message):
            call()


def test_it_is_changed_in_any_mode_and_from_several_threads(fast):
    rows = torch.randn(120, 8, device=fast, requires_grad=True)
    with torch.inference_mode(), torch.autocast(fast):
        index = index_of(rows[:40], "sqeuclidean")
        index.add(rows[40]), index.remove([0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda key: (index.add(rows[key], key), index.search(rows[key], 3)), range(41, 120)))
    index.remove(1)
    assert index.search(rows[2:], 1)[1][:, 0].tolist() == held(index) == list(range(2, 120))


@pytest.mark.parametrize("rows", [0, 5, 60])
def test_files_pickles_and_copies_are_whole_and_apart(fast, tmp_path, rows):
    index, more = (
        index_of(torch.randn(rows + 1, 20, device=fast), "cosine", seed=-3),
        torch.randn(40, 20).to(fast),
    )
    index.remove([rows])
    index.save(tmp_path / "index")
    others = [
        LatticeIndex.load(tmp_path / "index").to(fast),
        pickle.loads(pickle.dumps(index)),
        copy.copy(index),
    ]
    for one in (index, *others):
        one.add(more), one.remove([rows + 1])
        assert (repr(one), held(one)) == (repr(index), [*range(rows), *range(rows + 2, rows + 41)])
        torch.testing.assert_close(one.search(more, 4), index.search(more, 4), rtol=0, atol=0)


def test_a_damaged_or_foreign_file_is_refused(tmp_path):
    index, path = index_of(torch.randn(50, 8)), tmp_path / "index"
    index.save(path)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(ValueError, match="checksum does not match"):
        LatticeIndex.load(path)
    quantize(torch.ones(2, 8)).save(path)
    with pytest.raises(ValueError, match=r"not a saved unmat\.lattice\.LatticeIndex"):
        LatticeIndex.load(path)
    settings, tensors = index.__getstate__()
    _index.saving.save(path, _index._FILE, settings, tensors | {"ids": tensors["ids"][1:]})
    with pytest.raises(ValueError, match="its tensors do not agree"):
        LatticeIndex.load(path)


def test_version_1_gives_what_it_gave(fast):
    index = LatticeIndex.load(HERE / "version_1_index.safetensors", fast)
    stored = safetensors.torch.load_file(HERE / "version_1_index_results.safetensors", fast)
    torch.testing.assert_close(index.search(stored["queries"], 40), (stored["scores"], stored["ids"]))
    assert (index.dim, index.bits, index.metric, len(index)) == (70, 3, "cosine", 38)
