"""What a program would run: the plans of its fusions, and the ops left to PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from fuser_dsl.display.graph import Graph
from fuser_dsl.language.explain import Plan, explain
from fuser_dsl.planning import choice
from fuser_dsl.planning.arguments import TargetLike, resolve_target
from fuser_dsl.planning.host import HostProgram
from fuser_dsl.pytorch import nodes, pictures
from fuser_dsl.pytorch.program import Program
from fuser_dsl.pytorch.regions import meta
from fuser_dsl.pytorch.runners import scheduled
from fuser_dsl.runtime.executor import Executor

if TYPE_CHECKING:
    from fuser_dsl.pytorch.compiled import Compiled


class ProgramPlan(Plan):
    """The plan of several fusions, or none, with library calls between them."""

    def __init__(self, parts: Sequence[Plan], program: Program) -> None:
        self.parts, self._traced = list(parts), program
        self.kernels = [kernel for part in parts for kernel in part.kernels]
        self.library_calls = [*program.library_calls, *(x for p in parts for x in p.library_calls)]
        self.cuts = [cut for part in parts for cut in part.cuts]

    @property
    def _programs(self) -> list[HostProgram]:
        return [program for part in self.parts for program in part._programs]

    def _graph(self) -> Graph:
        return pictures.graph_of(self._traced, self._programs)

    def __repr__(self) -> str:
        counts = f"kernels: {len(self.kernels)}, library calls: {len(self.library_calls)}"
        calls = [f"left to PyTorch: {', '.join(self.library_calls)}"] * bool(self.library_calls)
        reasons = dict.fromkeys(self._traced.products_left.values())
        calls += (f"  the library keeps a product: {reason}" for reason in reasons)
        parts = (f"\nfusion {number}: {part}" for number, part in enumerate(self.parts))
        return "\n".join([counts, *calls, *parts])


def plan_of(program: Program, target: TargetLike | None, inputs: Sequence[Tensor] = ()) -> Plan:
    """For the sizes that were traced. The `inputs` themselves also show how they are aligned."""
    given = dict(zip(nodes.placeholders(program.graph), inputs, strict=False))
    target = target or next((x.device for x in inputs if x.is_meta), None)
    parts, by_hand = [], program.by_hand
    for region, math in program.fusions:
        args = [meta(given.get(x, nodes.value(x))) for x in region.inputs]
        args += [torch.empty((), dtype=torch.int64, device="meta")] * region.needs_seed(math)
        where = resolve_target(target or region.device)
        executor = scheduled(math, by_hand, args, where) if by_hand else Executor(math)
        parts.append(explain(executor, args, where))
    held = [plan_of(inner, target) for inner in program.held]
    if len(parts + held) == 1 and not program.library_calls:
        return (parts + held)[0]
    return ProgramPlan(parts + held, program)


def tuned(compiled: Compiled) -> list[bool]:
    """For each kernel of its passes, whether the store has a winner for it."""
    programs = [compiled.forward, *([compiled.backward()] if compiled.has_backward else [])]
    with choice.tuning_mode("on"):
        kernels = [kernel for program in programs for kernel in plan_of(program, None).kernels]
    return [kernel.origin in ("tuned", "nearest") for kernel in kernels]
