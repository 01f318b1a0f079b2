"""When the variables of a function without branches die, and who gets their memory next."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

_VARIABLE = re.compile(r"\bv\d+\b")


class Buffer(NamedTuple):
    """A tensor with memory of its own."""

    name: str
    bytes: int
    kind: Hashable  # its type and device
    geometry: Hashable
    over: str  # makes a tensor like it in the memory of {}


@dataclass(eq=False)
class Line:
    text: str
    allocates: bool = False
    buffer: Buffer | None = None  # that it defines
    is_free: bool = False  # whether any memory of the right size would do for that buffer
    alias: tuple[str, str] | None = None  # a view that it defines, and the view's base
    is_opaque: bool = False  # it may keep hold of what it is given, or change the stream

    @property
    def variables(self) -> list[str]:
        return _VARIABLE.findall(self.text)


def reuse_buffers(lines: Sequence[Line], budget: int) -> None:
    """Hands dead buffers to later allocations, which spares the host a trip to the allocator.

    While anything else is allocated, those that wait hold at most `budget` bytes.
    """
    bases = dict(line.alias for line in lines if line.alias)
    last: dict[str, int] = {}
    kept: set[str] = set()
    for place, line in enumerate(lines):
        for name in line.variables:
            last[bases.get(name, name)] = place
            if line.is_opaque:
                kept.add(bases.get(name, name))
    dying: dict[int, list[Buffer]] = {}
    for line in lines:
        if line.buffer and line.buffer.name not in kept:
            dying.setdefault(last[line.buffer.name], []).append(line.buffer)

    dead: dict[Hashable, list[Buffer]] = {}
    waiting = [0] * len(lines)
    for place, line in enumerate(lines):
        if line.is_opaque:
            dead.clear()
        if (new := line.buffer) and line.is_free and (found := dead.get((new.kind, new.bytes))):
            old = found.pop()
            between = [n for n in range(last[old.name] + 1, place) if lines[n].allocates]
            if all(waiting[n] + old.bytes <= budget for n in between):
                for n in between:
                    waiting[n] += old.bytes
                source = old.name if old.geometry == new.geometry else new.over.format(old.name)
                line.text, line.allocates = f"{new.name} = {source}", False
        for buffer in dying.get(place, ()):
            dead.setdefault((buffer.kind, buffer.bytes), []).append(buffer)


def with_frees(lines: Sequence[Line]) -> Iterator[str]:
    """The lines, with each variable deleted after its last use."""
    last = {name: line for line in lines for name in line.variables}
    for line in lines:
        yield line.text
        done = [name for name in dict.fromkeys(line.variables) if last[name] is line]
        if done and line is not lines[-1]:
            yield f"del {', '.join(done)}"
