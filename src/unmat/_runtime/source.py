"""Reads the package's CUDA files, the one place where a kernel's arguments and constants are declared."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

PACKAGE = Path(__file__).parent.parent
ENTRY = re.compile(r"(\w+)\(const __grid_constant__ (\w+) \w+\)")  # a kernel's name, and its struct's

_INCLUDE = re.compile(r'#include "(.+)"')
_COMMENT = re.compile(r"//.*")
_MEMBER = re.compile(r"(?:const )?(\w+\*?) (\w+)")
_FORMATS = {"i64": "q", "double": "d", "TensorMap": "128s"}  # as the struct module has them
_CONSTEXPR = re.compile(r"constexpr (?:int|u32|i64) ([^;]+);")
_DEFINITION = re.compile(r"(\w+)(?: = ((?:[^,()]|\([^()]*\))+))?")
_ENUM = re.compile(r"enum (?:\w+ )?{([^}]+)}")


@functools.cache
def expanded(path: str) -> str:
    """Return the file at ``path`` (from the package root) with each of its includes pasted in once."""
    seen = set()

    def lines_of(name: str) -> Iterator[str]:
        seen.add(name)
        yield f'#line 1 "{name}"'
        for number, line in enumerate((PACKAGE / name).read_text("utf-8").splitlines(), 1):
            if (include := _INCLUDE.match(line)) is None:
                yield line
            else:
                yield from () if include[1] in seen else lines_of(include[1])
                yield f'#line {number + 1} "{name}"'

    return "\n".join(lines_of(path)) + "\n"


@functools.cache
def argument_fields(path: str, kernel: str) -> dict[str, str]:
    """Return the name and format of each field of a kernel's struct, with nested structs flattened.

    Where one struct is nested twice, its fields take the member's name as a prefix.
    """
    code = _COMMENT.sub("", expanded(path))

    def fields_of(struct: str) -> Iterator[tuple[str, str]]:
        body = re.search(rf"struct {struct} {{(.*?)}};", code, re.DOTALL)
        members = [_MEMBER.fullmatch(text.strip()) for text in body[1].split(";")[:-1]] if body else [None]
        if not all(members):
            raise TypeError(f"{struct} in {path} must have only addresses, i64, double and TensorMap.")
        kinds, names = zip(*(member.groups() for member in members if member), strict=True)
        for kind, name in zip(kinds, names, strict=True):
            if kind in _FORMATS or kind.endswith("*"):
                yield name, _FORMATS.get(kind, "q")
            else:
                prefix = f"{name}_" if kinds.count(kind) > 1 else ""
                yield from ((prefix + inner, form) for inner, form in fields_of(kind))

    fields = list(fields_of(dict(ENTRY.findall(code))[kernel]))
    if len(dict(fields)) < len(fields):
        raise TypeError(f"The fields of {kernel} in {path} must have different names.")
    return dict(fields)


class Constants:
    """The enumerators and integer ``constexpr``s that a file sees, as attributes, under some ``defines``."""

    def __init__(self, path: str, **defines: str) -> None:
        self._path, self._defines = path, defines

    @functools.cached_property
    def _expressions(self) -> dict[str, str]:
        code, found = _COMMENT.sub("", expanded(self._path)), dict(self._defines)
        for statement in _CONSTEXPR.findall(code):
            found.update((name, value) for name, value in _DEFINITION.findall(statement) if value)
        for body in _ENUM.findall(code):
            following = "0"
            for name, value in _DEFINITION.findall(body):
                found[name], following = value or following, f"{name} + 1"
        return found

    def __getitem__(self, name: str) -> int:
        # On positive integers, C's arithmetic is Python's but for the sign of division.
        return int(eval(self._expressions[name].replace("/", "//"), {}, self))  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> int:
        if name.startswith("_"):
            raise AttributeError(name)
        return vars(self).setdefault(name, self[name])
