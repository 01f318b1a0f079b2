"""A schedule's recorded steps, as the Python that would take them again.

It should outlast a small edit to the math. So it calls loops by name, and finds a tensor that has
only a numbered name by its op or its place among the outputs.
"""

from __future__ import annotations

import keyword
import re
import textwrap
from itertools import count
from typing import Any

from fuser_dsl import primitives
from fuser_dsl.analysis.inlining import computed
from fuser_dsl.ir.math import Math
from fuser_dsl.ir.schedule import MemoryType, Schedule, Step


def schedule_source(schedule: Schedule) -> str:
    """A whole `def by_hand(fd, knobs)`. Users' names are in string literals, or else made plain."""
    if not schedule.families:
        return _function("by_hand(fd, knobs)", _body(schedule)) + "\n"
    names = [f"family{number}" for number in range(len(schedule.families))]
    each = map(_function, (f"{name}(fd)" for name in names), map(_body, schedule.families))
    body = [*each, f"fd.sched.side_by_side(fd, {', '.join(names)})"]
    return _function("by_hand(fd, knobs)", body) + "\n"


def _function(signature: str, body: list[str]) -> str:
    return f"def {signature}:\n" + textwrap.indent("\n".join(body or ["pass"]), "    ")


def _body(schedule: Schedule) -> list[str]:
    states = [Schedule.initial(schedule.original)]
    for step in schedule.steps:
        states.append(primitives.apply(states[-1], step))
    variables = _Variables(schedule)
    lines = [_line(*pair, variables) for pair in zip(schedule.steps, states, strict=False)]
    math = schedule.original
    body = [f"{variables[n]} = {_finder(math, n)}" for n in math.stages if n in variables]
    for line, before, after in zip(lines, states, states[1:], strict=False):
        new = sorted(after.placements.keys() - before.placements.keys())  # it returns the first
        returned = [] if line.startswith("fd.sched.") else new[:1]
        body.append("".join(f"{variables[n]} = " for n in returned if n in variables) + line)
        others = (n for n in new[len(returned) :] if n in variables)
        body += (f"{variables[n]} = fd[{after.name(n)!r}]" for n in others)
    return body


class _Variables(dict[int, str]):
    """A variable for each stage that is mentioned."""

    def __init__(self, schedule: Schedule) -> None:
        self._math, self._origins = schedule.original, schedule.origins

    def __missing__(self, number: int) -> str:
        if number in self._origins:
            name = self._origins[number][1]
        else:
            name = self._math.stages[number].name
            if number in self._math.output_stages and _is_numbered(self._math, number):
                name = "output"
        word = "_".join(re.findall(r"[A-Za-z][A-Za-z0-9]*", name)) or "tensor"
        word += "_" * (
            keyword.iskeyword(word) or word in ("fd", "knobs", "sum", "max", "min", "input")
        )
        choices = (f"{word}{n if n > 1 else ''}" for n in count(1))
        return self.setdefault(number, next(x for x in choices if x not in self.values()))


def _is_numbered(math: Math, number: int) -> bool:
    stage = math.stages[number]
    return bool(re.fullmatch(rf"{re.escape(stage.op)}(_\d+)+", stage.name))


def _finder(math: Math, number: int) -> str:
    stage = math.stages[number]
    if not _is_numbered(math, number):
        return f"fd[{stage.name!r}]"
    op = "output" if number in math.output_stages and stage.is_elementwise else stage.op
    return f"fd.find({op!r}, {made_by(math, op).index(number)})"


def made_by(math: Math, op: str) -> list[int]:
    """In the order of their definition, which unlike that of the outputs is a segment's too."""
    stages = math.stages.items()
    if op == "output":
        return [n for n, stage in stages if n in math.output_stages and not stage.is_input]
    return [n for n, stage in stages if stage.op == op]


def _line(step: Step, before: Schedule, variables: _Variables) -> str:
    given: Any = step.arguments

    def tensor(key: str) -> str:
        return variables[given[key]]

    def listed(numbers: Any) -> str:
        return f"[{', '.join(variables[number] for number in numbers or ())}]"

    def tensors(key: str) -> str:
        return listed(given[key])

    def loop(depth: int, stage: int | None = None) -> str:
        """Of two loops with one name, the name means the inner."""
        names = [
            x.name for x in before.placements[given["stage"] if stage is None else stage].loops
        ]
        return repr(depth if names[depth] in names[depth + 1 :] else names[depth])

    def loops(key: str) -> str:
        return f"[{', '.join(map(loop, given[key]))}]"

    def position(stage: int) -> str:
        name = loop(given["position"] - 1, stage) if given["position"] > 0 else "0"
        return str(given["position"]) if name.isdigit() else name

    def method(*arguments: object) -> str:
        return f"{tensor('stage')}.{step.primitive}({_listed(arguments)})"

    def function(*arguments: object, name: str = step.primitive) -> str:
        return f"fd.sched.{name}({_listed(arguments)})"

    def unless(default: object, key: str, keyword: str, text: str | None = None) -> str | None:
        return None if given[key] == default else f"{keyword}={text or repr(given[key])}"

    def selected() -> str | None:
        return unless(None, "stages", "selected_tensors", tensors("stages"))

    match step.primitive:
        case "split":
            return method(
                loop(given["axis"]), given["factor"], unless(True, "inner_split", "inner_split")
            )
        case "merge":
            return method(loop(given["outer"]), loop(given["inner"]))
        case "reorder":
            return method(loops("order"))
        case "tile":
            return method(f"{{{', '.join(f'{loop(a)}: {n}' for a, n in given['tiles'])}}}")
        case "parallelize":
            return method(loop(given["axis"]), repr(given["kind"]))
        case "tensorize":
            return method(loop(given["axis"]))
        case "name_axis":
            return f"{tensor('stage')}.axis({loop(given['axis'])}).named({given['name']!r})"
        case "name_tensor":
            return f"{tensor('stage')}.named({given['name']!r})"
        case "compute_at" | "store_at":
            return method(tensor("consumer"), position(given["consumer"]))
        case "compute_with":
            readers = computed(before).consumers.get(given["stage"]) or [given["stage"]]
            return method(position(readers[0]))
        case "compute_root" | "bypass_cache" | "cache_before" | "cache_fork" | "decompose":
            return method()
        case "cache_after":
            return method(unless(None, "consumers", "cached_uses", tensors("consumers")))
        case "recompute":
            return method(tensors("consumers"))
        case "rfactor":
            return method(loops("loops"))
        case "set_memory_type":
            return method(repr(MemoryType(given["memory"]).value))
        case "set_allocation_domain":
            swizzle = f"swizzle={given['swizzle']}" if "swizzle" in given else None
            return method(loops("loops"), unless(0, "pad", "pad"), swizzle)
        case "set_device_mesh":
            return method(given["devices"])
        case "circular_buffer":
            return method(given["stages"], unless(None, "prefetch", "prefetch"))
        case "compute_inline" if (kept := _left_stored(before, given["stages"])) is not None:
            return function(f"fd.intermediates({f'besides={listed(kept)}' if kept else ''})")
        case "compute_inline" | "group_reductions" | "skip_masked":
            return function(tensors("stages"))
        case "share_loops":
            return function(tensors("stages"), position(given["stages"][0]))
        case "align_vectors":
            return function()
        case "inline_most":
            return function(selected())
        case "online" if "axis" in given:
            sums = (variables[number] for number in (given["total"], *given["weighted"]))
            return function(tensor("maximum"), *sums, f"axis={loop(given['axis'], given['total'])}")
        case "online":
            return function(tensor("maximum"), tensor("total"))
    anchor = tensor("reference"), f"pos={position(given['reference'])}"
    match step.primitive:
        case "transform_like":
            return function(*anchor, selected())
        case "parallelize_like":
            return function(*anchor, selected(), unless(None, "kinds", "selected_parallel_types"))
        case "inline_at":
            return function(*anchor, unless(False, "best_effort", "best_effort"), selected())
    assert step.primitive == "bounded_transform", step.primitive
    ends = f"backward_to={tensors('backward')}", f"forward_to={tensors('forward')}"
    flags = (
        unless(False, "bindings", "propagate_parallel_type"),
        unless(False, "boundary", "transform_boundary"),
    )
    return function(*anchor, *ends, *flags, name="bounded_transform_both")


def _left_stored(schedule: Schedule, inlined: list[int]) -> list[int] | None:
    """The other intermediates, if this first step is better told by what it leaves out."""
    every = intermediates(schedule.math)
    kept = [number for number in every if number not in inlined]
    is_told = not schedule.steps and [n for n in every if n in inlined] == list(inlined)
    return kept if is_told and len(kept) <= len(inlined) + 1 else None


def intermediates(math: Math) -> list[int]:
    """The elementwise stages that are not outputs."""
    stages = math.stages.items()
    return [n for n, s in stages if s.is_elementwise and n not in math.output_stages]


def _listed(arguments: tuple[object, ...]) -> str:
    return ", ".join(str(argument) for argument in arguments if argument is not None)
