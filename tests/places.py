"""Fixtures that run one test through several implementations, whatever size would normally choose them.

A place is named for where it runs (``cpu``, ``shim`` or ``cuda``), and then for what it forces there.
"""

import zlib

import pytest

from unmat._runtime import launch

from . import shim


def enter(monkeypatch, place, backwards=False):
    """Set up what all families share. Returns the device for a test's tensors, and the name's words."""
    words = place.split("-")
    launch.forget_shapes()
    if "reference" in words:
        monkeypatch.setenv("UNMAT_BACKEND", "reference")
    if words[0] == "shim":
        shim.install(monkeypatch, backwards)
    return "cuda" if words[0] == "cuda" else "cpu", words


def places(force, *names):
    """Return a fixture that gives the device of each place, after ``force(monkeypatch, words)``."""

    @pytest.fixture(params=[pytest.param(n, marks=[pytest.mark.cuda] * n.startswith("cuda")) for n in names])
    def place(request, monkeypatch):
        device, words = enter(monkeypatch, request.param, bool(zlib.crc32(request.node.name.encode()) & 1))
        force(monkeypatch, words)
        return device

    return place
