"""The places in Python objects that hold a value, and how each is read, compared and put back."""

from __future__ import annotations

import weakref
from array import array
from collections import deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import chain
from operator import getitem, is_, setitem
from types import BuiltinMethodType, CellType, MappingProxyType, MethodType, MethodWrapperType
from typing import Any

import numpy

MISSING: Any = object()  # what a place that does not exist holds

_VIEWS: tuple[type, ...] = (MappingProxyType, type({}.keys()), type({}.values()), type({}.items()))
SIZED: tuple[type, ...] = (
    list,
    tuple,
    dict,
    set,
    frozenset,
    deque,
    bytearray,
    array,
    memoryview,
    *_VIEWS,
)
FIELDS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
}
CONTAINERS: tuple[type, ...] = (*SIZED, *FIELDS, numpy.ndarray, CellType, ContextVar, weakref.ref)
_BOUND = (MethodType, BuiltinMethodType, MethodWrapperType)  # made anew at each read
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_native(kind: type) -> bool:
    """Whether a type is written in C."""
    return not kind.__flags__ & _HEAP_TYPE or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_constant(x: object) -> bool:
    """Whether it is a value that cannot change, such as a number, a dtype or a tuple of them."""
    kind = type(x)
    if issubclass(kind, tuple | frozenset):
        return is_native(kind) and all(map(is_constant, x))  # type: ignore[call-overload]
    if x is None or x is MISSING or kind is slice or issubclass(kind, numpy.dtype):
        return True
    by_value = kind.__hash__ not in (None, object.__hash__)
    return by_value and is_native(kind) and not callable(x) and not issubclass(kind, CONTAINERS)


def same(a: Any, b: Any) -> bool:
    """Whether no program could tell them apart, but by identity. 1 is not 1.0, nor 0.0 -0.0."""
    kind = type(a)
    if a is b or kind is not type(b):
        return a is b
    if kind is tuple:
        return len(a) == len(b) and (all(map(is_, a, b)) or all(map(same, a, b)))
    if issubclass(kind, float | complex | numpy.inexact):
        return repr(a) == repr(b)
    return (kind in _BOUND or is_constant(a)) and bool(a == b)


def contents(x: Any) -> tuple[Any, ...]:
    """All that C code can see in one of `CONTAINERS`. A subclass's own methods do not run."""
    kind = type(x)
    if issubclass(kind, dict | MappingProxyType):
        items = x.items() if is_native(kind) else _native_base(kind).items(x)
        return tuple(chain.from_iterable(items))
    if issubclass(kind, numpy.ndarray):
        return x.dtype, x.shape, tuple(x.flat) if x.dtype.hasobject else x.tobytes()
    if issubclass(kind, bytearray | array | memoryview):
        return (bytes(x),)
    if issubclass(kind, SIZED):
        return tuple(_native_base(kind).__iter__(x))
    if fields := fields_of(kind):
        return tuple(getattr(x, name) for name in fields)
    if kind is CellType:
        return (CELL.get(x, None),)
    try:
        return (x.get() if kind is ContextVar else x(),)
    except LookupError:
        return ()


def fields_of(kind: type) -> tuple[str, ...]:
    return FIELDS.get(_native_base(kind), ())


def _native_base(kind: type) -> Any:
    return next(filter(is_native, kind.__mro__))


def _refill(x: Any, _: None, before: tuple[Any, ...]) -> None:
    base = _native_base(type(x))
    if isinstance(x, dict):
        base.clear(x)
        for key, value in zip(before[::2], before[1::2], strict=True):
            base.__setitem__(x, key, value)
    elif isinstance(x, list | set | deque):
        base.clear(x)
        (base.update if isinstance(x, set) else base.extend)(x, before)
    elif isinstance(x, numpy.ndarray):
        x.flat[:] = before[2] if x.dtype.hasobject else numpy.frombuffer(before[2], x.dtype)
    elif isinstance(x, bytearray | array):
        x[:] = array(x.typecode, before[0]) if isinstance(x, array) else before[0]
    elif isinstance(x, ContextVar) and before:
        x.set(before[0])


def _put_entry(owner: Any, key: object, value: object) -> None:
    base = _native_base(type(owner))
    base.__delitem__(owner, key) if value is MISSING else base.__setitem__(owner, key, value)


def _in_cell(cell: CellType, _: None) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _put_attribute(owner: object, name: str, value: object) -> None:
    delattr(owner, name) if value is MISSING else setattr(owner, name, value)


@dataclass(frozen=True)
class Access:
    """One way to get a value out of an owner, with a key if it needs one."""

    get: Callable[[Any, Any], Any]
    source: str  # `get`, as an expression in a guard
    shown: str = "{owner}"  # for people
    put: Callable[[Any, Any, Any], None] | None = None


ATTRIBUTE = Access(
    lambda owner, name: getattr(owner, name, MISSING),
    "getattr({owner}, {key}, MISSING)",
    "{owner}.{key}",
    _put_attribute,
)
ENTRY = Access(
    lambda owner, key: dict.get(owner, key, MISSING),
    "entry({owner}, {key}, MISSING)",
    "{owner}[{key!r}]",
    _put_entry,
)
CELL = Access(
    _in_cell,
    "{owner}.cell_contents",
    put=lambda cell, _, value: _put_attribute(cell, "cell_contents", value),
)
GLOBAL = Access(ENTRY.get, ENTRY.source, "{key}", _put_entry)
ELEMENT = Access(getitem, "{owner}[{key}]", "{owner}[{key!r}]", setitem)
CONTENTS = Access(lambda owner, _: contents(owner), "contents({owner})", put=_refill)
PART = Access(getitem, "{owner}[{key}]", "an item of {owner}")  # of what CONTENTS gave
LENGTH = Access(lambda owner, _: len(owner), "len({owner})", "len({owner})")
CLASS = Access(lambda owner, _: type(owner), "type({owner})", "type({owner})")
IDENTITY = Access(lambda owner, _: id(owner), "id({owner})", "id({owner})")
METHOD = Access(lambda owner, name: getattr(owner, name)(), "getattr({owner}, {key})()")
RESULT = Access(lambda owner, _: owner(), "{owner}()", "{owner}()")


@dataclass(eq=False)
class Place:
    """With the value that it had when the function first came to it."""

    access: Access
    owner: Any
    key: Any
    value: Any
    name: str
    is_read: bool = False
    is_written: bool = False

    def now(self) -> Any:
        try:
            return self.access.get(self.owner, self.key)
        except Exception:  # it is gone
            return MISSING

    def restore(self) -> None:
        if self.access.put and not same(self.now(), self.value):
            self.access.put(self.owner, self.key, self.value)
