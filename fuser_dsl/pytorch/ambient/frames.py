"""Follows the bytecode of a running function, and tells a record what it reads and writes.

Python does not show a frame's operands, so each frame gets a shadow of the top of its stack. The
few instructions that load a variable, an attribute or an item keep it exact. Any other exposes all
that is on it, and empties it: an instruction that is new to Python costs precision, not safety.
"""

from __future__ import annotations

import dis
import gc
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib.util import resolve_name
from itertools import pairwise
from numbers import Integral, Number
from operator import attrgetter, methodcaller
from types import BuiltinMethodType, CodeType, FrameType
from typing import Any

from torch import SymInt, Tensor

from fuser_dsl.pytorch.ambient.libraries import Role, is_followed, role
from fuser_dsl.pytorch.ambient.places import MISSING, RESULT, is_constant, is_native
from fuser_dsl.pytorch.ambient.record import UNKNOWN, Record

# Functions that take an object and the name of an attribute, and whether each writes it.
_BY_NAME = {id(getattr): False, id(hasattr): False, id(setattr): True, id(delattr): True}
_BY_NAME |= {id(object.__getattribute__): False, id(object.__setattr__): True}
_BY_ANY_NAME = (attrgetter, methodcaller)


@contextmanager
def watching(record: Record) -> Iterator[None]:
    """Records what this thread does meanwhile."""
    watcher = _Watcher(record)
    sys._getframe().f_trace_opcodes = True  # or Python 3.12 reports no instruction of any frame
    before = sys.gettrace()
    gc.callbacks[:] = [watcher.look_away, *gc.callbacks, watcher.look_back]
    sys.settrace(watcher)
    try:
        yield
    finally:
        record.is_complete &= sys.gettrace() is watcher
        sys.settrace(before)
        gc.callbacks[:] = [x for x in gc.callbacks if getattr(x, "__self__", None) is not watcher]
        if record.refusal:
            raise record.refusal


@contextmanager
def paused() -> Iterator[None]:
    """For PyTorch's own work, which is slow while anything watches."""
    if not isinstance(watcher := sys.gettrace(), _Watcher):
        yield
        return
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(watcher)


def depends_on(setting: Callable[[], object]) -> None:
    """What is being watched holds only while this function of ours gives the same."""
    if isinstance(watcher := sys.gettrace(), _Watcher):
        watcher._record.read(RESULT, setting)


class _Watcher:
    def __init__(self, record: Record) -> None:
        self._record = record
        self._is_quiet = self._is_collecting = False

    def look_away(self, phase: str, _: object) -> None:
        """The collector runs callbacks and finalizers at any moment, but not for the function."""
        if phase == "start":
            self._is_collecting = sys.gettrace() is self  # it may be another thread that collects

    def look_back(self, phase: str, _: object) -> None:
        if phase == "stop":
            self._is_collecting = False

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        if self._is_quiet or self._is_collecting:
            return None
        kind = role(frame.f_globals.get("__name__"))
        is_wanted = frame.f_back is not None and isinstance(frame.f_back.f_trace, _Shadow)
        if kind is Role.QUIET or (kind is not Role.MACHINERY and _prints(frame)):
            self._is_quiet, frame.f_trace_lines = True, False
            return self._until_return
        if kind is Role.USER or (kind is Role.STANDARD and (is_wanted or self._is_known(frame))):
            self._record.enter(frame.f_code)
            frame.f_trace = shadow = _Shadow(self._record, frame.f_code)
            frame.f_trace_lines, frame.f_trace_opcodes = False, True
            return shadow
        if is_wanted:
            if frame.f_code.co_name == "__round__":  # a symbol ignores the digits
                self._record.needs_numbers |= (frame.f_locals.get("ndigits") or 0) < 0
            if frame.f_code is Tensor.__hash__.__code__:
                self._record.identify(frame.f_locals["self"])
            for x in list(frame.f_locals.values()):
                if not callable(x) and role(type(x).__module__) is Role.USER:
                    self._record.everything(x)
        return None

    def _is_known(self, frame: FrameType) -> bool:
        """Whether it is a method of an object that the function came by, or such a function."""
        if frame.f_code.co_varnames[:1] == ("self",):
            return self._record.is_outside(frame.f_locals.get("self"))
        return self._record.knows(frame.f_code)

    def _until_return(self, frame: FrameType, event: str, argument: object) -> Any:
        self._is_quiet = event != "return"
        return self._until_return


def _prints(frame: FrameType) -> bool:
    """A notebook's output stream is written in Python."""
    if frame.f_code.co_name not in ("write", "flush"):
        return False
    return any(frame.f_locals.get("self") is stream for stream in (sys.stdout, sys.stderr))


class _Shadow:
    """The top of one frame's stack. It leaves out the nulls that calls push."""

    def __init__(self, record: Record, code: CodeType) -> None:
        self._record, self._steps = record, _steps(code)
        self._stack: list[Any] = []
        self._extended: dis.Instruction | None = None
        self._importing = ""
        self._reflects = False  # it has something that may get any attribute of any object

    def __call__(self, frame: FrameType, event: str, argument: object) -> _Shadow:
        if event == "opcode":
            step, instruction = self._steps[frame.f_lasti]
            if instruction is not self._extended:  # some versions report it after its prefix too
                step(self, frame, instruction.argval)
            self._extended = instruction if instruction.offset != frame.f_lasti else None
        return self

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else UNKNOWN

    def _push(self, value: Any) -> None:
        self._stack.append(UNKNOWN if value is MISSING else value)

    def anything(self, frame: FrameType, argument: Any) -> None:
        stack, self._stack = self._stack, []
        self._record.needs_numbers |= _tells_symbols_apart(stack)
        for x, following in zip(stack, [*stack[1:], UNKNOWN], strict=False):
            self._record.use(x)
            if id(x) in _BY_NAME or x is vars or x is dir:
                self._record.everything(following, _BY_NAME.get(id(x), False))
            elif any(x is kind or type(x) is kind for kind in _BY_ANY_NAME):
                self._reflects = True
            elif x is id:
                self._record.address(following)
            elif x is globals:
                self._record.variable(frame.f_globals, "__name__")
                self._record.expose(frame.f_globals)
        if self._reflects:
            self._record.everything(UNKNOWN)

    def nothing(self, frame: FrameType, argument: Any) -> None:
        pass

    def drop(self, frame: FrameType, argument: Any) -> None:
        self._pop()

    def compare_identities(self, frame: FrameType, argument: Any) -> None:
        self._record.compare(self._pop(), self._pop())
        self._push(UNKNOWN)

    def test(self, frame: FrameType, argument: Any) -> None:
        self._record.length(self._pop())

    def to_bool(self, frame: FrameType, argument: Any) -> None:
        self.test(frame, argument)
        self._push(UNKNOWN)

    def load_constant(self, frame: FrameType, value: Any) -> None:
        self._push(value)

    def load_local(self, frame: FrameType, names: str | tuple[str, ...]) -> None:
        for name in [names] if isinstance(names, str) else names:
            self._push(frame.f_locals.get(name, UNKNOWN))

    def store_and_load(self, frame: FrameType, names: tuple[str, str]) -> None:
        if names[0] != names[1]:
            self._pop()
            self.load_local(frame, names[1])

    def load_global(self, frame: FrameType, name: str) -> None:
        if (value := self._record.variable(frame.f_globals, name)) is MISSING:
            value = self._record.variable(frame.f_builtins, name)
        self._push(value)

    def load_name(self, frame: FrameType, name: str) -> None:
        is_local = frame.f_locals is not frame.f_globals and name in frame.f_locals
        self.load_local(frame, name) if is_local else self.load_global(frame, name)

    def store_global(self, frame: FrameType, name: str) -> None:
        self._record.variable(frame.f_globals, name, writing=True)
        self.anything(frame, name)

    def store_cell(self, frame: FrameType, name: str) -> None:
        self._record.cell_written(name)
        self.anything(frame, name)

    def load_attribute(self, frame: FrameType, name: str) -> None:
        owner = self._pop()
        self._reflects |= type(owner) is str and bool(re.search(r"{\w*\.", owner))  # "{0.a}".format
        self._push(self._record.attribute(owner, name))

    def match_class(self, frame: FrameType, argument: Any) -> None:
        self._record.everything(self._stack[-3] if len(self._stack) > 2 else UNKNOWN)
        self.anything(frame, argument)

    def load_inherited(self, frame: FrameType, name: str) -> None:
        self.anything(frame, name)
        self._record.attribute(UNKNOWN, name)

    def store_attribute(self, frame: FrameType, name: str) -> None:
        self._record.attribute(owner := self._pop(), name, writing=True)
        self._record.expose(owner)
        self.anything(frame, name)

    def load_item(self, frame: FrameType, argument: Any) -> None:
        key, owner = self._pop(), self._pop()
        self._push(self._record.item(owner, key))

    def store_item(self, frame: FrameType, argument: Any) -> None:
        key, owner = self._pop(), self._pop()
        self._record.item(owner, key, writing=True)
        self.anything(frame, argument)

    def store_slice(self, frame: FrameType, argument: Any) -> None:
        self._record.overwritten(self._stack[-3] if len(self._stack) > 2 else UNKNOWN)
        self.anything(frame, argument)

    def update_in_place(self, frame: FrameType, argument: Any) -> None:
        if len(self._stack) > 1 and self._stack[-2] is not UNKNOWN:
            self._record.overwritten(self._stack[-2])
        self.anything(frame, argument)

    def copy(self, frame: FrameType, depth: int) -> None:
        self._push(self._stack[-depth] if len(self._stack) >= depth else UNKNOWN)

    def contains(self, frame: FrameType, argument: Any) -> None:
        owner, key = self._pop(), self._pop()
        if issubclass(type(owner), dict) and is_native(type(owner)):
            self._record.item(owner, key)
        else:
            self._record.use(owner)
            self._record.use(key)
        self._push(UNKNOWN)

    def import_module(self, frame: FrameType, name: str) -> None:
        level = self._stack[-2] if len(self._stack) > 1 else 0
        self._importing = resolve_name("." * level + name, frame.f_globals.get("__package__"))
        self.anything(frame, name)

    def import_name(self, frame: FrameType, name: str) -> None:
        self._record.attribute(sys.modules.get(self._importing, UNKNOWN), name)

    def call(self, frame: FrameType, count: int) -> None:
        if len(self._stack) > count and self._understands(*self._stack[-count - 1 :]):
            del self._stack[-count - 1 :]
            self._push(UNKNOWN)
        else:
            self.anything(frame, count)

    def _understands(self, function: Any, *args: Any) -> bool:
        """Records a call whose arguments need not be exposed."""
        record = self._record
        if is_followed(function):
            record.use(function)
        elif function is len and args:
            record.length(args[0])
        elif id(function) in _BY_NAME and len(args) > 1 and type(args[1]) is str:
            for x in (record.attribute(args[0], args[1], _BY_NAME[id(function)]), *args[2:]):
                record.use(x)
        elif _is_lookup(function) and args and is_constant(args[0]):
            for x in (record.item(function.__self__, args[0]), *args[1:]):
                record.expose(x)
        else:
            return False
        return True


def _tells_symbols_apart(stack: list[Any]) -> bool:
    """Whether it is about to ask a size for its type, and a number would give another answer."""
    for position, (function, x) in enumerate(pairwise(stack)):
        if type(x) is SymInt and (function is type or function is isinstance):
            given = (k if type(k) is tuple else (k,) for k in stack[position + 2 :])
            kinds = [kind for each in given for kind in each]
            is_number = any(kind is int or kind is Integral or kind is Number for kind in kinds)
            return function is type or (is_number and not any(kind is SymInt for kind in kinds))
    return False


def _is_lookup(x: Any) -> bool:
    return type(x) is BuiltinMethodType and x.__name__ == "get" and isinstance(x.__self__, dict)


_Step = Callable[[_Shadow, FrameType, Any], None]
_NAMES: dict[_Step, str] = {
    _Shadow.nothing: "NOP RESUME PRECALL PUSH_NULL NOT_TAKEN JUMP_FORWARD JUMP_BACKWARD",
    _Shadow.drop: """POP_TOP STORE_FAST POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE
        POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE""",
    _Shadow.compare_identities: "IS_OP",
    _Shadow.test: """POP_JUMP_IF_TRUE POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE
        POP_JUMP_FORWARD_IF_FALSE POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE""",
    _Shadow.to_bool: "TO_BOOL UNARY_NOT",
    _Shadow.load_constant: "LOAD_CONST LOAD_SMALL_INT",
    _Shadow.load_local: """LOAD_FAST LOAD_FAST_CHECK LOAD_FAST_BORROW LOAD_DEREF LOAD_CLASSDEREF
        LOAD_FAST_LOAD_FAST LOAD_FAST_BORROW_LOAD_FAST_BORROW""",
    _Shadow.store_and_load: "STORE_FAST_LOAD_FAST",
    _Shadow.load_global: "LOAD_GLOBAL",
    _Shadow.load_name: "LOAD_NAME",
    _Shadow.store_global: "STORE_GLOBAL DELETE_GLOBAL",
    _Shadow.store_cell: "STORE_DEREF DELETE_DEREF",
    _Shadow.load_attribute: "LOAD_ATTR LOAD_METHOD",
    _Shadow.match_class: "MATCH_CLASS",
    _Shadow.load_inherited: "LOAD_SUPER_ATTR",
    _Shadow.store_attribute: "STORE_ATTR DELETE_ATTR",
    _Shadow.load_item: "BINARY_SUBSCR",
    _Shadow.store_item: "STORE_SUBSCR DELETE_SUBSCR",
    _Shadow.store_slice: "STORE_SLICE",
    _Shadow.copy: "COPY",
    _Shadow.contains: "CONTAINS_OP",
    _Shadow.import_module: "IMPORT_NAME",
    _Shadow.import_name: "IMPORT_FROM",
    _Shadow.call: "CALL",
}
_STEPS = {name: step for step, names in _NAMES.items() for name in names.split()}


@lru_cache(maxsize=1024)
def _steps(code: CodeType) -> dict[int, tuple[_Step, dis.Instruction]]:
    """By offset. A prefix stands for the instruction that it extends."""
    found = {}
    for instruction in reversed(list(dis.get_instructions(code))):
        if instruction.opname != "EXTENDED_ARG":
            step = _step(instruction), instruction
        found[instruction.offset] = step
    return found


def _step(instruction: dis.Instruction) -> _Step:
    if instruction.opname == "BINARY_OP" and instruction.argrepr == "[]":
        return _Shadow.load_item
    if instruction.opname == "BINARY_OP" and instruction.argrepr.endswith("="):
        return _Shadow.update_in_place
    return _STEPS.get(instruction.opname, _Shadow.anything)
