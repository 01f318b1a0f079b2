"""A schedule's recorded steps, as the Python that would take them again."""

from __future__ import annotations

from typing import Any

from fuser_dsl.ir.schedule import MemoryType, Schedule, Step


def schedule_source(schedule: Schedule) -> str:
    """A whole `def by_hand(fd, knobs)`. Names appear only as string literals."""
    names = {number: stage.name for number, stage in schedule.original.stages.items()}
    names |= {number: name for number, (_, name) in schedule.origins.items()}
    body = [] if schedule.steps else ["pass"]
    for step in schedule.steps:
        body.append(_line(step, names))
        if step.primitive == "name_tensor":
            names[step.arguments["stage"]] = step.arguments["name"]
    return "\n    ".join(["def by_hand(fd, knobs):", *body]) + "\n"


def _line(step: Step, names: dict[int, str]) -> str:
    given: Any = step.arguments

    def tensor(key: str) -> str:
        return f"fd[{names[given[key]]!r}]"

    def tensors(key: str) -> str:
        return f"[{', '.join(f'fd[{names[number]!r}]' for number in given[key] or ())}]"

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
                given["axis"], given["factor"], unless(True, "inner_split", "inner_split")
            )
        case "merge":
            return method(given["outer"], given["inner"])
        case "reorder":
            return method(list(given["order"]))
        case "tile":
            return method(dict(map(tuple, given["tiles"])))
        case "parallelize":
            return method(given["axis"], repr(given["kind"]))
        case "name_axis":
            return f"{tensor('stage')}.axis({given['axis']}).named({given['name']!r})"
        case "name_tensor":
            return f"{tensor('stage')}.named({given['name']!r})"
        case "compute_at":
            return method(tensor("consumer"), given["position"])
        case "compute_with":
            return method(given["position"])
        case "compute_root" | "bypass_cache" | "cache_before" | "cache_fork":
            return method()
        case "cache_after":
            return method(unless(None, "consumers", "cached_uses", tensors("consumers")))
        case "recompute":
            return method(tensors("consumers"))
        case "rfactor":
            return method(list(given["loops"]))
        case "set_memory_type":
            return method(repr(MemoryType(given["memory"]).value))
        case "set_allocation_domain":
            return method(list(given["loops"]), unless(0, "pad", "pad"))
        case "set_device_mesh":
            return method(given["devices"])
        case "circular_buffer":
            return method(given["stages"], unless(None, "prefetch", "prefetch"))
        case "compute_inline" | "group_reductions":
            return function(tensors("stages"))
        case "share_loops":
            return function(tensors("stages"), given["position"])
        case "inline_most":
            return function(selected())
        case "online":
            return function(tensor("maximum"), tensor("total"))
    anchor = tensor("reference"), f"pos={given['position']}"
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


def _listed(arguments: tuple[object, ...]) -> str:
    return ", ".join(str(argument) for argument in arguments if argument is not None)
