"""The places outside a function that one run of it read and wrote.

An object is *outside* if the function came to it through such a place, and did not make it. Once
it is *exposed*, it has been handed to code that is not followed, or has been lost sight of. Then
all the contents of a container count as read, and any other object may be the unknown owner of an
attribute that is read later.
"""

from __future__ import annotations

import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partialmethod
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy
from torch import Tensor

from fuser_dsl.errors import DefinitionError
from fuser_dsl.pytorch.ambient import caches, libraries, places
from fuser_dsl.pytorch.ambient.places import (
    ATTRIBUTE,
    CLASS,
    CONTAINERS,
    CONTENTS,
    ELEMENT,
    ENTRY,
    MISSING,
    Access,
    Place,
    is_constant,
    is_native,
    same,
)

UNKNOWN: Any = object()  # a value that only running the code would give

_ADDERS = {"append", "appendleft", "extend", "add"}
_MUTATORS = _ADDERS | {"clear", "discard", "fill", "insert", "move_to_end", "pop", "popitem", "set"}
_MUTATORS |= {"popleft", "remove", "reverse", "rotate", "setdefault", "sort", "update"}


class UnwatchableError(DefinitionError):
    """The function uses something whose changes a warm call could not notice."""


class Record:
    def __init__(self, function: object, arguments: Sequence[tuple[str, object]]) -> None:
        self.places: dict[tuple[Access, int, object], Place] = {}  # in the order of first use
        self.arguments = [x for _, x in arguments]
        self.is_complete = True  # a debugger has not taken over
        self.needs_numbers = False  # it did to a symbolic size what only a number does right
        self.compared: list[tuple[object, object]] = []  # tensors, by identity
        self.has_twins = False  # it has compared two stand-ins of one tensor
        self.refusal: Exception | None = None  # kept, since the function may catch it
        self._outside: dict[int, tuple[object, str]] = {}
        self._exposed: dict[int, object] = {}
        self._owners: list[object] = []  # exposed, and with attributes
        self._opened: set[tuple[int, bool]] = set()  # all of whose attributes count
        self._searched: dict[tuple[str, bool], int] = {}  # how many owners, for each attribute
        self._functions: dict[CodeType, list[FunctionType]] = defaultdict(list)
        self._methods: dict[CodeType, list[tuple[type, str]]] = defaultdict(list)
        self._cells: dict[str, list[Place]] = defaultdict(list)
        self._memoised: list[tuple[Any, int]] = []
        self._stand_ins: dict[int, Tensor] = {}
        self._latest: dict[int, Tensor] = {}  # the stand-ins of this run, by position
        for name, x in (("self", function), *arguments):
            self.adopt(x, name)
        self.expose(function)
        if not libraries.is_followed(function):
            self.expose(self.arguments)

    # What the function does

    def adopt(self, x: object, name: str) -> None:
        """It is outside."""
        if not is_constant(x) and id(x) not in self._outside:
            self._outside[id(x)] = x, name
            if type(x) is FunctionType:
                self._functions[x.__code__].append(x)

    def read(self, access: Access, owner: Any, key: Any = None, writing: bool = False) -> Any:
        """The value in a place of an owner that is outside."""
        place = self._place(access, owner, key)
        is_first = not (place.is_read or place.is_written)
        place.is_read, place.is_written = True, place.is_written or writing
        self.adopt(place.value, place.name)
        return place.value if is_first or same(now := place.now(), place.value) else now

    def variable(self, scope: dict[str, Any], name: str, writing: bool = False) -> Any:
        self.adopt(scope, "globals()")
        return self.read(places.GLOBAL, scope, name, writing)

    def cell_written(self, name: str) -> None:
        for place in self._cells[name]:
            place.is_written = True

    def attribute(self, owner: Any, name: str, writing: bool = False) -> Any:
        if owner is UNKNOWN:
            return self._any_attribute(name, writing)
        kind = type(owner)
        if issubclass(kind, Tensor):
            if hasattr(Tensor, name):
                return UNKNOWN  # PyTorch tells the tracer
            if id(owner) in self._stand_ins:
                owner = self._stand_ins[id(owner)]
                kind = type(owner)
                if writing:
                    self._refuse(f"assigns to {self.name(owner)}.{name}, on an argument")
        if issubclass(kind, type | ModuleType):
            self.adopt(owner, owner.__name__)
        if not self.is_outside(owner):
            self.expose(owner)
            return self._any_attribute(name, writing) if kind is super else UNKNOWN
        if name in ("__reduce_ex__", "__reduce__", "__getstate__"):
            self.everything(owner)
        found = _in_class(kind, name)
        if is_native(kind) and callable(found) and issubclass(kind, CONTAINERS):
            return getattr(owner, name)
        if issubclass(kind, numpy.ndarray) and name not in ("shape", "ndim", "size", "dtype"):
            self.expose(owner)
            return UNKNOWN
        own = _own(owner)
        is_missing = found is MISSING and name not in own
        if _runs_code(found) or (is_missing and _runs_code(_in_class(kind, "__getattr__"), True)):
            self.expose(owner)
            self.read(ATTRIBUTE, kind, name)
            if type(own) is dict and not hasattr(type(found), "__set__"):
                self.read(ATTRIBUTE, owner, "__dict__")
                self.expose(self.read(ENTRY, own, name, writing))
            return UNKNOWN
        try:
            value = self.read(ATTRIBUTE, owner, name, writing)
        except Exception:  # the function is about to meet it too
            return UNKNOWN
        if writing and type(own) is dict:  # put back first, and behind any `__setattr__`
            self._place(ENTRY, own, name).is_written = True
        return UNKNOWN if value is MISSING else value

    def item(self, owner: Any, key: Any, writing: bool = False) -> Any:
        """`owner[key]`, or MISSING."""
        kind = type(owner)
        if self.is_outside(owner) and is_constant(key) and not self._has_grown(owner):
            if _in_class(kind, "__getitem__") is dict.__getitem__ and type(key) is not slice:
                value = self.read(ENTRY, owner, key, writing)
                if value is MISSING and hasattr(kind, "__missing__"):
                    self.read(ENTRY, owner, key, writing=True)
                    self.expose(self.attribute(owner, "default_factory"))
                return value
            if kind in (list, tuple, numpy.ndarray) and type(key) is int:
                is_flat = kind is not numpy.ndarray or (owner.ndim == 1 and not owner.dtype.names)
                if is_flat and -len(owner) <= key < len(owner):
                    return self.read(ELEMENT, owner, key, writing)
        self.expose(key)
        self.overwritten(owner) if writing else self.expose(owner)
        return UNKNOWN

    def length(self, owner: Any) -> None:
        """Its length or its truth is asked for."""
        is_plain = issubclass(type(owner), places.SIZED) and is_native(type(owner))
        if is_plain and self.is_outside(owner) and not self._has_grown(owner):
            self.read(places.LENGTH, owner)
        else:
            self.expose(owner)

    def overwritten(self, container: Any) -> None:
        self.expose(container)
        for x in list(self._exposed.values()) if container is UNKNOWN else [container]:
            if place := self.places.get((CONTENTS, id(x), None)):
                place.is_written = True

    def everything(self, owner: Any, writing: bool = False) -> None:
        """Some of its attributes are used, by names that are not known."""
        self.expose(owner)
        if owner is UNKNOWN:
            for x in [x for x in self._owners if not issubclass(type(x), ModuleType)]:
                self.everything(x, writing)
        elif self.is_outside(owner) and (id(owner), writing) not in self._opened:
            self._opened.add((id(owner), writing))
            kinds = owner.__mro__ if issubclass(type(owner), type) else type(owner).__mro__
            for kind in (
                kind for kind in kinds if not (is_native(kind) or issubclass(kind, Tensor))
            ):
                for name, found in list(vars(kind).items()):
                    if not (callable(found) or name.startswith("__")):
                        self.expose(self.attribute(owner, name, writing))
            if type(_own(owner)) is dict:
                own = self.read(ATTRIBUTE, owner, "__dict__")
                self.overwritten(own) if writing else self.expose(own)

    def use(self, x: Any) -> None:
        """It is called, or is the operand of something that is not followed."""
        kind = type(x)
        if (self.is_outside(x) or kind is FunctionType) and (state := libraries.hidden_state(x)):
            self._refuse(f"uses {state}")
        owner = x.__self__ if kind is BuiltinMethodType and x.__name__ in _MUTATORS else None
        if issubclass(type(owner), CONTAINERS) and self.is_outside(owner):
            self._place(CONTENTS, owner, None).is_written = True
            if x.__name__ in _ADDERS:  # as with a log, nothing is read
                return
        if kind is SimpleNamespace:  # its text and its equality are made in C
            self.everything(x)
        if kind is MethodType and x.__func__ is threading.Event.is_set and self.is_outside(x):
            self.read(places.RESULT, x)
        if id(x) in libraries.SETTINGS:
            self.adopt(x, x.__name__)
            self.read(places.RESULT, x)
        self.expose(x)

    def expose(self, value: Any) -> None:
        pending = [value]
        while pending:
            x = pending.pop()
            if not (x is UNKNOWN or id(x) in self._exposed or is_constant(x)):
                self._exposed[id(x)] = x
                pending += self._inside(x)

    def enter(self, code: CodeType) -> None:
        """A frame begins. It does not say which function it runs, so all with that code count."""
        for home, name in self._methods.get(code, ()):
            for kind in self._owners:
                if issubclass(type(kind), type) and home in kind.__mro__:  # type: ignore[attr-defined]
                    self.expose(self.read(ATTRIBUTE, kind, name))
        waiting = self._functions.get(code, [])
        while waiting:
            function = waiting.pop()
            self.read(ATTRIBUTE, function, "__code__")
            if function.__defaults__:
                self._parts(self.read(ATTRIBUTE, function, "__defaults__"))
            if function.__kwdefaults__:
                self._parts(self.read(ATTRIBUTE, function, "__kwdefaults__"))
            self._closure(function)

    def compare(self, a: object, b: object) -> None:
        """`a is b`. Of two arguments, the stand-ins differ even where the tensors do not."""
        first, second = (self._stand_ins.get(id(x), x) for x in (a, b))
        if not all(isinstance(x, Tensor) and self.is_outside(x) for x in (first, second)):
            return
        if first is second and a is not b and (a is first or b is second):
            self._refuse(f"asks whether the argument {self.name(first)} is a tensor outside it")
        self.has_twins |= first is second and a is not b
        self.compared.append((first, second))

    def identify(self, x: object) -> None:
        """It is hashed, as a key or a member, and so told apart from all other tensors."""
        if id(x) in self._stand_ins:
            for other in [*self._latest.values(), *self._kept_tensors()]:
                self.compare(x, other)

    def address(self, x: object) -> None:
        """`id(x)`"""
        if id(x) in self._stand_ins:
            self._refuse(f"takes the id of the argument {self.name(self._stand_ins[id(x)])}")
        if isinstance(x, Tensor) and self.is_outside(x):
            self.read(places.IDENTITY, x)

    def stand_in(self, position: int, stand_in: Tensor, real: Tensor) -> None:
        self._latest[position] = stand_in
        self._stand_ins[id(stand_in)] = real
        self._exposed[id(stand_in)] = stand_in

    # What came of it

    def is_outside(self, x: object) -> bool:
        return id(x) in self._outside

    def knows(self, code: CodeType) -> bool:
        return code in self._functions

    def name(self, x: object) -> str:
        return self._outside[id(x)][1] if self.is_outside(x) else type(x).__name__

    def changed(self) -> list[Place]:
        return [p for p in self.places.values() if not same(p.now(), p.value)]

    def mentions(self) -> frozenset[object]:
        """The names that it read, and the identities of the objects that it read from."""
        read = [place for place in self.places.values() if place.is_read]
        names = {"cell_contents" if p.access is places.CELL else p.key for p in read}
        return frozenset({x for x in names if type(x) is str} | {id(p.owner) for p in read})

    def snapshot(self) -> dict[Place, object]:
        """What it has written so far."""
        return {place: place.now() for place in self.changed()}

    def changed_since(self, snapshot: dict[Place, object]) -> list[Place]:
        read = (place for place in self.places.values() if place.is_read)
        return [p for p in read if not same(p.now(), snapshot.get(p, p.value))]

    def has_filled_a_cache(self) -> bool:
        """If so, it has read objects that were new to this run and are outside the next."""
        return any(function.cache_info().currsize > size for function, size in self._memoised)

    def undo(self) -> None:
        for place in reversed(self.places.values()):
            if place.is_written:
                place.restore()

    def leaks(self, is_traced: Callable[[object], bool]) -> list[Place]:
        """The places where it has left a traced value. A cache that has one is just emptied."""
        for function, _ in self._memoised:
            if any(map(is_traced, self._new(caches.held(function)))):
                function.cache_clear()
        found = [p for p in self.changed() if any(map(is_traced, self._new([p.now()])))]
        for place in found:
            place.is_written = True
        return found

    # Helpers

    def _refuse(self, what: str) -> None:
        self.refusal = UnwatchableError(what)
        raise self.refusal

    def _place(self, access: Access, owner: Any, key: Any) -> Place:
        if (place := self.places.get((access, id(owner), key))) is None:
            name = access.shown.format(owner=self.name(owner), key=key).replace(".__dict__", "")
            place = Place(access, owner, key, access.get(owner, key), name)
            self.places[access, id(owner), key] = place
        return place

    def _kept_tensors(self) -> list[Tensor]:
        """Those that it has found in containers."""
        parts = (place.value for place in self.places.values() if place.access is places.PART)
        return [x for x in parts if isinstance(x, Tensor)]

    def _has_grown(self, container: object) -> bool:
        """If so, only the contents that it began with can be compared with a later call's."""
        place = self.places.get((CONTENTS, id(container), None))
        return place is not None and place.is_written

    def _any_attribute(self, name: str, writing: bool) -> Any:
        while (done := self._searched.get((name, writing), 0)) < len(self._owners):
            self._searched[name, writing] = done + 1
            owner = self._owners[done]
            home: Any = owner if issubclass(type(owner), type) else type(owner)
            found = _in_class(home, name)
            exists = name in _own(owner) or found is not MISSING
            if writing or (exists and not (is_native(home) and callable(found))):
                self.expose(self.attribute(owner, name, writing))
        return UNKNOWN

    def _parts(self, container: Any) -> Sequence[Any]:
        if not self.is_outside(container):
            return places.contents(container)
        if fields := places.fields_of(type(container)):
            return [self.read(ATTRIBUTE, container, name) for name in fields]
        self.read(CONTENTS, container)
        first: tuple[Any, ...] = self.places[CONTENTS, id(container), None].value
        if not is_constant(first):
            self.read(places.LENGTH, first)
            for position in range(len(first)):
                self.read(places.PART, first, position)
        return first

    def _closure(self, function: FunctionType) -> list[Any]:
        values, cells = [], function.__closure__ or ()
        for position, name in enumerate(function.__code__.co_freevars):
            self.adopt(cell := cells[position], name)
            self.read(places.PART, self.read(ATTRIBUTE, function, "__closure__"), position)
            values.append(self.read(places.CELL, cell))
            self._cells[name].append(self.places[places.CELL, id(cell), None])
        return values

    def _inside(self, x: Any) -> list[Any]:
        """What is exposed along with `x`."""
        kind = type(x)
        if issubclass(kind, type | ModuleType):
            self.adopt(x, x.__name__)
        if kind in (BuiltinMethodType, MethodWrapperType):
            is_bound = not issubclass(type(x.__self__), type | ModuleType)
            return [x.__self__] * is_bound
        found = list(self._parts(x)) if issubclass(kind, CONTAINERS) else []
        if not self.is_outside(x) or kind is BuiltinMethodType:
            return found
        if kind is FunctionType and not libraries.is_followed(x):  # it may be a decorator
            return [part for part in self._closure(x) if callable(part)]
        if issubclass(kind, type):
            found += self._index(x)
        elif not is_native(kind) and not issubclass(kind, Tensor):
            found.append(self.read(CLASS, x))
        elif kind is caches.Memoised:
            self._memoised.append((x, x.cache_info().currsize))
            if is_kept := caches.witness(x):
                self.adopt(is_kept, f"the cache of {self.name(x)}")
                self.read(places.RESULT, is_kept)
            for result in (results := caches.held(x)):
                self.adopt(result, f"{self.name(x)}()")
            found += results
        if "__wrapped__" in _own(x):
            found.append(self.read(ATTRIBUTE, x, "__wrapped__"))
        is_ours = kind.__module__.startswith("fuser_dsl.")
        if not (is_ours or (is_native(x) if issubclass(kind, type) else kind in CONTAINERS)):
            self._owners.append(x)
        return found

    def _index(self, kind: type) -> Sequence[type]:
        """Its methods may be called with no instruction that names them."""
        for name, found in vars(kind).items():
            for function in _functions_in(found):
                self._methods[function.__code__].append((kind, name))
                self.adopt(function, f"{kind.__name__}.{name}")
        return kind.__bases__

    def _new(self, values: Iterable[object]) -> Iterator[object]:
        """These, and all that they hold, apart from what was outside before."""
        pending, seen = list(values), {}
        for x in pending:
            if id(x) not in seen and not self.is_outside(x):
                seen[id(x)] = x
                yield x
                if type(x) is FunctionType:
                    pending += *(x.__closure__ or ()), x.__defaults__
                elif not issubclass(type(x), type | ModuleType | Tensor):
                    pending += gc.get_referents(x)


def _own(x: object) -> Any:
    try:
        return object.__getattribute__(x, "__dict__")
    except (AttributeError, TypeError):
        return {}


def _in_class(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), MISSING)


def _runs_code(found: object, is_called: bool = False) -> bool:
    """Whether getting an attribute through this runs code that will be followed."""
    if not is_called:
        found = found.fget if type(found) is property else _in_class(type(found), "__get__")
    return libraries.is_followed(found)


def _functions_in(found: Any) -> list[FunctionType]:
    kind = type(found)
    if kind is property:
        inside = [found.fget, found.fset, found.fdel]
    elif kind in (staticmethod, classmethod):
        inside = [found.__func__]
    else:
        inside = [found.func if kind in (cached_property, partialmethod) else found]
    for x in inside:
        if x is not None and "__wrapped__" in _own(x):
            inside.append(x.__wrapped__)
    return [x for x in inside if type(x) is FunctionType]
