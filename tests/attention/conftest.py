from tests.places import places
from unmat._runtime import gpu
from unmat.attention import _cpu, _training
from unmat.attention._cuda import attend_to_tokens, select_tokens, table


def force(monkeypatch, words):
    if "shim" in words:
        for module in (attend_to_tokens, select_tokens, table):
            monkeypatch.setattr(module, "THREADS", 64)
        monkeypatch.setattr(table, "_TABLE_TIME", 64)
        if "trains" not in words:  # k-means takes long in the shim
            train = _training.train
            monkeypatch.setattr(_training, "train", lambda *arguments: train(*arguments[:-1], _cpu.assign))
    if "survey" in words or "spill" in words:
        monkeypatch.setattr(select_tokens, "MOST_BYTES_ALONE", 0)
    if "spill" in words:
        limits = gpu.limits
        monkeypatch.setattr(gpu, "limits", lambda device: limits(device)._replace(shared_bytes=8600))


KERNELS = [f"{place}{way}" for place in ("shim", "cuda") for way in ("", "-survey", "-spill")]
place = places(force, "cpu-reference", "cpu", "shim", "cuda", "cuda-reference")
selector = places(force, "cpu-reference", "cpu", *KERNELS)
quick_selector = places(force, "cpu", "shim-survey", "cuda", "cuda-survey")  # for tests of many codecs
trainer = places(force, "cpu-reference", "cpu", "shim-trains", "cuda")
