"""What a function reads besides its arguments: globals, closures and the attributes of objects.

A trace holds their values, so it serves only for as long as they stay the same.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_LIBRARIES = sys.stdlib_module_names - {"argparse", "collections", "types"} | {"torch", "fuser_dsl"}
_MODULE_STATE = ("_parameters", "_buffers", "_modules")
_MOST_ITEMS = 4096  # a longer list or dict is data, and only its length is watched


class Ambient:
    """A snapshot of the variables that can be reached from some functions and objects."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._variables: list[tuple[Any, object, object]] = []  # holder[key] was value
        seen: dict[int, object] = {}
        pending = list(roots)
        while pending:
            holder = pending.pop()
            if id(holder) in seen or isinstance(holder, (*_PLAIN, torch.Tensor, ModuleType, type)):
                continue
            seen[id(holder)] = holder
            pending += _parts(holder)
            for scope, keys in _scopes(holder):
                for key in keys:
                    pending.append(found := scope[key])
                    if not isinstance(found, ModuleType | type):
                        self._variables.append((scope, key, found))

    def unchanged(self) -> bool:
        try:
            for scope, key, before in self._variables:
                if (now := scope[key]) is not before and not _same_constant(now, before):
                    return False
        except (LookupError, ValueError):  # the variable is gone
            return False
        return True

    def restore(self, unwanted: Callable[[object], bool]) -> bool:
        """Undoes each assignment of an unwanted value, and says whether there was one."""
        found = False
        for scope, key, before in self._variables:
            with suppress(LookupError, ValueError):
                if unwanted(scope[key]) and not unwanted(before):
                    scope[key], found = before, True
        return found


class _Cell:
    """A variable of a closure, as a scope."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, key: object) -> object:
        return self._cell.cell_contents

    def __setitem__(self, key: object, value: object) -> None:
        self._cell.cell_contents = value


class _Length:
    """The length of a list or dict, as a scope."""

    def __init__(self, container: Sized) -> None:
        self._container = container

    def __getitem__(self, key: object) -> int:
        return len(self._container)


def _same_constant(a: object, b: object) -> bool:
    return type(a) is type(b) and isinstance(a, _PLAIN) and repr(a) == repr(b)


def _parts(holder: Any) -> list[object]:
    """What `holder` holds for good."""
    if isinstance(holder, MethodType):
        return [holder.__func__, holder.__self__]
    if isinstance(holder, partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if isinstance(holder, FunctionType):
        return [*(holder.__defaults__ or ()), *(holder.__kwdefaults__ or {}).values()]
    if isinstance(holder, torch.nn.Module):
        return [type(holder).forward, *(vars(holder)[name] for name in _MODULE_STATE)]
    if isinstance(holder, tuple):
        return list(holder[:_MOST_ITEMS])
    return [vars(holder)["__wrapped__"]] if "__wrapped__" in getattr(holder, "__dict__", ()) else []


def _scopes(holder: Any) -> Iterator[tuple[Any, Iterable[object]]]:
    """The variables of `holder`: things to subscript, each with its keys."""
    if isinstance(holder, FunctionType):
        if not _is_library(holder):
            cells = (cell for cell in holder.__closure__ or () if cell != CellType())
            yield from ((_Cell(cell), [None]) for cell in cells)
            yield holder.__globals__, _global_names(holder.__code__) & holder.__globals__.keys()
    elif isinstance(holder, list | dict):
        yield _Length(holder), [None]
        if len(holder) <= _MOST_ITEMS:
            yield holder, list(holder) if isinstance(holder, dict) else range(len(holder))
    elif isinstance(holder, torch.nn.Module):
        yield vars(holder), vars(holder).keys() - _module_machinery()
    elif hasattr(holder, "__dict__") and not _is_library(type(holder)):
        yield vars(holder), list(vars(holder))


def _global_names(code: CodeType) -> set[str]:
    inner = (_global_names(c) for c in code.co_consts if isinstance(c, CodeType))
    return set(code.co_names).union(*inner)


def _is_library(definition: Any) -> bool:
    home = getattr(definition, "__globals__", {}).get("__name__", definition.__module__)
    return str(home).partition(".")[0] in _LIBRARIES


@cache
def _module_machinery() -> set[str]:
    return vars(torch.nn.Module()).keys() - {"training"}
