"""Finds the objects that a function can reach, under names that are the same on every worker."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_MOST_OBJECTS = 50_000
_LONGEST_CONTAINER = 1000
"""Anything longer is taken to be data, and is not searched."""
_LEAVES = (type(None), int, float, str, bytes, type, ModuleType)


def reachable_from(function: object) -> Iterator[tuple[str, Any]]:
    """Yields each object once, the nearest first, with the path of variables and keys that leads to it."""
    queue = deque([("", function)])
    seen = {id(function): function}
    while queue:
        path, parent = queue.popleft()
        yield path, parent
        for name, child in _children(parent):
            if len(seen) < _MOST_OBJECTS and id(child) not in seen and not issubclass(type(child), _LEAVES):
                seen[id(child)] = child
                queue.append((f"{path}/{name!r}", child))


def _children(parent: Any) -> Iterable[tuple[object, Any]]:
    kind = type(parent)  # With `isinstance`, a lazy proxy would load what it stands for.
    if kind is FunctionType:
        return variables_of(parent)
    if kind is MethodType:
        return [("self", parent.__self__), ("function", parent.__func__)]
    if kind is partial:
        return [("function", parent.func), *enumerate(parent.args), *parent.keywords.items()]
    if issubclass(kind, dict | list | tuple) and len(parent) > _LONGEST_CONTAINER:
        return []
    if issubclass(kind, dict):
        return [(key, value) for key, value in list(dict.items(parent)) if isinstance(key, str | int)]
    if issubclass(kind, list | tuple):
        return enumerate(parent)
    try:
        return list(object.__getattribute__(parent, "__dict__").items())
    except (AttributeError, TypeError):
        return []


def variables_of(function: FunctionType) -> Iterator[tuple[object, Any]]:
    """The names and values of the variables outside a function that it uses, and its defaults."""
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    for name in _names_in(function.__code__):
        yield name, function.__globals__.get(name)
    yield from enumerate(function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
