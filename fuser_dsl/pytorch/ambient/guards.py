"""Compiles a record into straight-line Python that reads the same places again.

A guard keeps no user's object alive. It comes to containers, plain records and tensors by the path
that the function took, so an equal one may take their place, and it refers to other objects weakly.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from enum import Enum
from keyword import iskeyword
from types import BuiltinMethodType, MethodWrapperType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor

from fuser_dsl.pytorch.ambient import places
from fuser_dsl.pytorch.ambient.places import Place, is_constant, is_native
from fuser_dsl.pytorch.ambient.record import Record

# From a call's arguments to the tensors that the function would now find elsewhere; or to None, if
# something that it read has changed.
Guard = Callable[[Sequence[Any]], list[Tensor] | None]


def guard(record: Record, captured: Sequence[Tensor], expire: Callable[[], None]) -> Guard:
    """`expire` is called when an object that the guard needs is collected."""
    writer = _Writer(expire)
    read = [place for place in record.places.values() if place.is_read]
    owners = {id(place.owner) for place in read}
    owners |= {id(x) for pair in record.compared for x in pair}
    for position, x in enumerate(record.arguments):
        if id(x) in owners or not isinstance(x, Tensor):
            writer.expect(f"given[{position}]", x)
    for place in read:
        writer.expect(writer.source(place), place.value)
    for a, b in record.compared:
        if a is not b:
            writer.require(f"{writer.variable(a)} is not {writer.variable(b)}")
    found = list(map(writer.variable, captured))
    for name, x in zip(found, captured, strict=True):
        writer.require(f"form({name}) == {writer.constant(_form(x))}")
    return writer.function(f"[{', '.join(found)}]")


class _Writer:
    def __init__(self, expire: Callable[[], None]) -> None:
        self._lines: list[str] = []
        self._variables: dict[int, str] = {}
        self._scope: dict[str, Any] = {"MISSING": places.MISSING, "entry": dict.get, "form": _form}
        self._scope |= {"contents": places.contents, "same": places.same}
        self._expire = expire

    def constant(self, x: object) -> str:
        self._scope[name := f"c{len(self._scope)}"] = x
        return name

    def variable(self, x: object) -> str:
        """The name of an object. One that no path leads to is held."""
        if id(x) not in self._variables:
            self._variables[id(x)] = self.constant(x)
        return self._variables[id(x)]

    def source(self, place: Place) -> str:
        owner, access, key = self.variable(place.owner), place.access, place.key
        if place.value is places.MISSING and access is places.CELL:
            return f"contents({owner})[0]"
        if place.value is not places.MISSING and access is places.ATTRIBUTE and _is_name(key):
            return f"{owner}.{key}"
        return access.source.format(owner=owner, key=self.constant(key))

    def require(self, condition: str) -> None:
        self._lines.append(f"if not ({condition}): return None")

    def expect(self, source: str, x: Any) -> None:
        kind = type(x)
        if id(x) in self._variables:
            self.require(f"{source} is {self._variables[id(x)]}")
        elif x is None or x is places.MISSING or kind is bool:
            self.require(f"{source} is {self.constant(x)}")
        elif is_constant(x):
            name = self.constant(x)
            self.require(f"(x := {source}) is {name} or same(x, {name})")
        elif kind in (BuiltinMethodType, MethodWrapperType):  # bound anew at each read
            self.require(f"{source} == {self.constant(x)}")
        elif _is_replaceable(x):
            name = self._variables[id(x)] = f"v{len(self._lines)}"
            self.require(f"type({name} := {source}) is {self.constant(kind)}")
        elif kind.__weakrefoffset__ and not issubclass(kind, ModuleType):
            name, expire = f"v{len(self._lines)}", self._expire
            self._variables[id(x)] = name
            weak = self.constant(weakref.ref(x, lambda _: expire()))
            self.require(f"({name} := {source}) is {weak}() is not None")
        else:
            self.require(f"{source} is {self.variable(x)}")

    def function(self, result: str) -> Guard:
        body = "\n        ".join([*self._lines, f"return {result}"])
        source = f"def guard(given):\n    try:\n        {body}\n    except Exception:\n        pass"
        exec(compile(source, "<guard>", "exec"), self._scope)
        return self._scope.pop("guard")  # type: ignore[no-any-return]


def _is_name(text: str) -> bool:
    return text.isascii() and text.isidentifier() and not iskeyword(text)


def _is_replaceable(x: object) -> bool:
    """Whether all that matters of it is what is read from it."""
    kind = type(x)
    if issubclass(kind, (*places.CONTAINERS, Tensor, SimpleNamespace)):
        return True
    has_identity = kind.__hash__ is object.__hash__ or callable(x) or is_native(kind)
    return not has_identity and not isinstance(x, Enum)


def _form(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad
