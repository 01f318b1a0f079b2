"""A schedule as the loops that it stands for."""

from __future__ import annotations

import textwrap
from collections.abc import Iterator, Mapping

from fuser_dsl.analysis.inlining import computed
from fuser_dsl.analysis.ordering import Nest, Tree, loop_tree, members_of, restricted
from fuser_dsl.analysis.sibling_problems import problem_of
from fuser_dsl.analysis.siblings import Family, families
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import Expr, find
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.schedule import BLOCK, GRID, ParallelType, Schedule
from fuser_dsl.lowering.windows import narrowed

_SIGNS = {"sum": "+=", "prod": "*=", "rescaled": "online+=", "rescaled_total": "online+="}


def loop_nest(schedule: Schedule, problem: Problem | None = None) -> str:
    """Extents are numbers given a problem, and otherwise in terms of the inputs' shapes."""
    if schedule.families:
        pairs = zip(schedule.families, families(schedule.math), strict=True)
        return "\n".join(_family(own, family, problem) for own, family in pairs)
    math = computed(schedule)
    names = _size_names(schedule)
    hardware = problem.target.platform.hardware if problem else GRID + BLOCK
    narrow, windows = narrowed(schedule, problem.compiled_sizes if problem else {}, hardware)

    def extent(x: Expr) -> str:
        return str(problem.value(x)) if problem else size_text(x, names)

    def storage(number: int) -> Iterator[str]:
        placement = schedule.placements[number]
        notes = [placement.memory.value] if placement.memory else []
        if placement.pipeline:
            notes.append(f"{placement.pipeline.stages} slots, {placement.pipeline.prefetch} ahead")
        if number in windows and windows[number].slide:
            notes.append("sliding")
        if placement.padding:
            notes.append(f"padded by {placement.padding}")
        if placement.swizzle:
            notes.append(f"swizzled by {placement.swizzle} bytes")
        in_register = 0 < placement.position == len(placement.loops)
        if number in math.bases.values():
            return  # it lies where its base does
        if notes or (math.consumers[number] and not in_register):
            yield f"allocate {schedule.name(number)}" + (f"  # {', '.join(notes)}" if notes else "")

    def statement(number: int) -> str:
        stage = math.stages[number]
        operands = ", ".join(map(schedule.name, stage.producers))
        folded = stage.producers != schedule.math.stages[number].producers
        value = f"f({operands})" if folded else operands
        if stage.reduction:
            reducer, reads = stage.reduction.reducer, find("read", stage.guard)
            condition = "  # where its condition holds" if reads else ""
            return f"{stage.name} {_SIGNS.get(reducer, f'{reducer}=')} {value}{condition}"
        if update := stage.update:
            at, given = (_tensors(schedule, *x) for x in (update.place, stage.values))
            sign = _SIGNS.get(update.combiner or "", f"{update.combiner or ''}=")
            return f"{stage.name}[{at or '...'}] {sign} f({given})"
        if stage.scan:
            return f"{stage.name} = {stage.op}({value})"
        function = "f" if folded else stage.op
        return f"{stage.name} = " + (operands if stage.is_copy else f"{function}({operands})")

    def lines(tree: Tree, depth: int) -> Iterator[str]:
        indent = "  " * depth
        for item in tree:
            for member in members_of(item):
                if schedule.placements[member].storage_position == depth:
                    yield from (indent + line for line in storage(member))
            if isinstance(item, Nest):
                loop = narrow.placements[item.members[-1]].loops[depth]
                binding = "" if loop.kind is ParallelType.serial else f"  # {loop.kind.name}"
                yield f"{indent}for {loop.name} in {extent(loop.extent)}:{binding}"
                yield from lines(item.body, depth + 1)
            else:
                yield indent + statement(item)

    live = math.upstream(math.output_stages) if problem and problem.overwrites else math.stages
    return "\n".join(lines(restricted(loop_tree(schedule), live), 0))


def _family(schedule: Schedule, family: Family, whole: Problem | None) -> str:
    """A flat family shows the extents of its longest member."""
    count, loops = len(family.members), loop_nest(schedule, whole and problem_of(family, whole))
    return f"for each of {count} siblings:\n{textwrap.indent(loops, '  ')}" if count > 1 else loops


def _tensors(schedule: Schedule, *values: Expr) -> str:
    return ", ".join(dict.fromkeys(schedule.name(x.value.stage) for x in find("read", *values)))


def _size_names(schedule: Schedule) -> dict[Expr, str]:
    names: dict[Expr, str] = {}
    for given in schedule.math.inputs:
        if isinstance(given, int):
            for axis, size in enumerate(schedule.math.stages[given].shape):
                if size.op == "size":
                    names.setdefault(size, f"{schedule.name(given)}.size({axis})")
        elif given.size is not None:
            names.setdefault(given.size, given.name)
    return names


def size_text(x: Expr, names: Mapping[Expr, str]) -> str:
    def operand(y: Expr) -> str:
        return (
            f"({size_text(y, names)})"
            if y.op in ("linear", "quotient", "residue")
            else size_text(y, names)
        )

    match x.op:
        case "const":
            return str(x.value)
        case "linear":
            terms = (
                str(k)
                if atom is index.ONE
                else size_text(atom, names)
                if k == 1
                else f"{k} * {operand(atom)}"
                for atom, k in index.terms(x).items()
            )
            return " + ".join(terms).replace("+ -", "- ")
        case "product":
            return " * ".join(map(operand, x.args))
        case "quotient":
            whole = index.sub(x.args[0], index.sub(x.args[1], 1))
            if x.args[0].op == "linear" and index.ONE not in index.terms(whole):
                return f"ceil({operand(whole)} / {operand(x.args[1])})"
            return f"{operand(x.args[0])} // {operand(x.args[1])}"
        case "residue":
            return f"{operand(x.args[0])} % {operand(x.args[1])}"
        case "least" | "greatest":
            both = ", ".join(size_text(arg, names) for arg in x.args)
            return f"{'min' if x.op == 'least' else 'max'}({both})"
    return names.get(x, f"size{x.value}")
