"""Thins the cases that run in an emulator, where each costs a hundred times what it does on a card."""

import collections
import itertools
import os


def _is_emulated(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(isinstance(value, str) and value.startswith("shim") for value in values)


def _pairs(item):
    """A value is a fixture's parameter or a whole row of a ``parametrize``, and is known by identity."""
    params = item.callspec.params
    marks = [mark.args[0] for mark in item.iter_markers("parametrize")]
    rows = [tuple(names) for names in marks if not isinstance(names, str)]
    axes = rows + [(name,) for name in params if not any(name in row for row in rows)]
    values = [(axis, *(id(params[name]) for name in axis)) for axis in axes]
    return set(itertools.combinations_with_replacement(values, 2))


def repeats(items):
    """Return the emulated cases that can go, while any two values of a test's parameters still meet."""
    if os.environ.get("UNMAT_TEST_ALL_VARIANTS"):
        return set()
    tests, spare = collections.defaultdict(dict), set()
    for item in filter(_is_emulated, items):
        tests[item.function][item] = _pairs(item)
    for cases in tests.values():
        left = set().union(*cases.values())
        while left:
            left -= cases.pop(max(cases, key=lambda item: len(cases[item] & left)))
        spare.update(cases)
    return spare
