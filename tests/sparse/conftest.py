from tests.places import places
from unmat.sparse._cuda import add_batch, table


def force(monkeypatch, words):
    if "shim" in words:
        monkeypatch.setattr(table, "_BLOCKS_PER_MULTIPROCESSOR", 1)
    if "shim" in words or "team" in words:  # Small batches then take several blocks, and several steps.
        monkeypatch.setattr(table, "THREADS", 32)
        monkeypatch.setattr(add_batch, "_MAX_THREADS", 64)
        monkeypatch.setattr(add_batch, "_MAX_ALONE", 64)


place = places(force, "cpu-reference", "cpu", "shim", "cuda", "cuda-team", "cuda-reference")
table_place = places(force, "cpu", "shim", "cuda", "cuda-team")
