"""What a call would run, and why: the report that `explain` gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fuser_dsl.codegen import compiler
from fuser_dsl.codegen.cuda.resources import Resources, resources
from fuser_dsl.display import drawing, graph, markup
from fuser_dsl.display.listings import LoopNest, code
from fuser_dsl.display.loops import loop_nest
from fuser_dsl.display.source import schedule_source
from fuser_dsl.errors import FuserError
from fuser_dsl.ir.problem import Problem
from fuser_dsl.ir.rewrite import evaluate
from fuser_dsl.ir.schedule import MemoryType
from fuser_dsl.lowering.names import kernel_name
from fuser_dsl.lowering.overwrites import without_copied_bases
from fuser_dsl.planning import host, traffic
from fuser_dsl.planning.arguments import Arguments, TargetLike
from fuser_dsl.planning.registry import Params
from fuser_dsl.runtime import binaries, executor

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition


def explain(fusion: executor.Executor, args: Arguments, target: TargetLike | None = None) -> Plan:
    """The plan for `args` on `target`, or where they live. It runs nothing."""
    return Plan(fusion.program(args, target))


class Plan:
    """The kernels, library calls and views of one call, and the host program that orders them."""

    def __init__(self, program: host.HostProgram) -> None:
        self.host_program = program
        body = program.statements
        self.kernels = list(map(Kernel, program.launches))
        self.library_calls = [s.call.name for s in body if isinstance(s, host.Call)]
        cuts = (cut for s in body if isinstance(s, host.Launch | host.Call) for cut in s.cuts)
        self.cuts = list(dict.fromkeys(cuts))

    @property
    def collectives(self) -> list[str]:
        """This process's communication, in order. What is in a loop is listed once."""
        statements = (s for program in self._programs for s in program.statements)
        begun = (s for s in statements if isinstance(s, host.Collective | host.Exchange))
        return [
            x.kind for s in begun for x in ((s,) if isinstance(s, host.Collective) else s.messages)
        ]

    @property
    def bytes_moved(self) -> int:
        """To and from memory. Each launch, copy or library call counts an element once."""
        return sum(map(traffic.moved, self._programs))

    @property
    def least_bytes(self) -> int:
        """What one perfect kernel would move: each input that is used, and each output."""
        return sum(map(traffic.least, self._programs))

    @property
    def copies(self) -> int:
        """How many tensors are copied outside the kernels."""
        statements = (s for program in self._programs for s in program.statements)
        return sum(isinstance(s, host.Copy) for s in statements)

    @property
    def launches(self) -> int:
        """A kernel whose blocks wait for one another's results may take several."""
        return sum(kernel.launches for kernel in self.kernels)

    def precompile(self) -> None:
        """Leaves the kernels in the cache directory."""
        for kernel in self.kernels:
            binaries.library(kernel._launch.variant.program)

    @property
    def _programs(self) -> list[host.HostProgram]:
        return [self.host_program]

    def _repr_mimebundle_(self, **_: object) -> Mapping[str, str]:
        return drawing.picture(self._graph())

    def _graph(self) -> graph.Graph:
        return graph.of_program(self.host_program)

    def __repr__(self) -> str:
        counts = (
            f"{_counted(self.kernels, 'kernel')}, {_counted(self.library_calls, 'library call')}"
        )
        moved, least = self.bytes_moved, self.least_bytes
        share = f" ({moved / least:.2f} times the least, {least:,})" if least else ""
        launches = f"{self.launches} launch{'es' * (self.launches != 1)}"
        copies = f"{self.copies} {'copy' if self.copies == 1 else 'copies'}"
        lines = [counts, str(self.host_program)]
        for number, kernel in enumerate(self.kernels):
            lines += [f"kernel {number}: {kernel}", *(f"  {line}" for line in kernel._costs)]
        return "\n".join([*lines, f"in all: {launches}, {copies}, {moved:,} bytes moved{share}"])


@dataclass(frozen=True)
class TensorReport:
    """What a schedule trades for one tensor."""

    memory_type: MemoryType | None  # None: it is inlined, and has no storage
    storage_shape: tuple[int, ...]
    elements_computed: int


class Kernel:
    """One kernel of a plan. Its texts are made when they are first asked for."""

    def __init__(self, launch: host.Launch) -> None:
        self._launch = launch
        self.name: str = kernel_name(launch.problem.math)  # in a profile
        self.scheduler: str = launch.choice.scheduler
        self.origin: str = launch.choice.origin
        self.origin_reason: str = launch.choice.origin_reason
        self.params: Params | None = launch.choice.params

    @property
    def _problem(self) -> Problem:
        return self._launch.problem

    @property
    def launches(self) -> int:
        """How many grids, or parallel regions on the CPU, it runs one after another."""
        return len(self._launch.variant.program.launches)

    @cached_property
    def bytes_moved(self) -> int:
        """To and from memory, scratch included. Each launch counts an element once."""
        return traffic.moved_by(self._launch)

    @cached_property
    def resources(self) -> list[Resources]:
        """On CUDA, each launch's registers, spills, shared memory and occupancy. It runs NVRTC."""
        return resources(self._launch.variant.program) if self._problem.target.is_cuda else []

    @property
    def _costs(self) -> list[str]:
        phases = f" in {self.launches} launches" * (self.launches > 1)
        try:
            used = list(map(str, self.resources))
        except FuserError as error:
            used = [f"registers and occupancy are unknown. {error}"]
        return [f"{self.name} moves {self.bytes_moved:,} bytes{phases}", *used]

    @cached_property
    def loop_nest(self) -> LoopNest:
        schedule = without_copied_bases(self._launch.choice.schedule, self._problem)
        return LoopNest(loop_nest(schedule, self._problem))

    @cached_property
    def tir(self) -> Any:
        """The `tirx.PrimFunc` that TVM compiles."""
        return compiler.to_tir(self._launch.variant.program)

    @cached_property
    def code(self) -> str:
        """CUDA, or assembly for the CPU."""
        language = self._problem.target.platform.language
        return code(compiler.source(self._launch.variant.program), language)

    @cached_property
    def tensors(self) -> Mapping[str, TensorReport]:
        variant, schedule = self._launch.variant, self._launch.choice.schedule
        sizes = variant.size_arguments(self._problem)
        reports = _ByName()
        for number, storage in variant.program.tensors.items():
            shape = tuple(evaluate(extent, sizes) for extent in storage.shape)
            report = TensorReport(storage.memory_type, shape, evaluate(storage.computed, sizes))
            reports[schedule.name(number)] = report
        return reports

    @cached_property
    def schedule_source(self) -> str:
        """A `def by_hand(fd, knobs)` that gives this loop nest when applied to `definition()`."""
        return code(schedule_source(self._launch.choice.schedule), "python")

    def definition(self) -> FusionDefinition:
        """This kernel's math, unscheduled, as a new definition."""
        from fuser_dsl.language.definition import FusionDefinition

        return FusionDefinition._of(self._problem.math)

    def _repr_html_(self) -> str:
        tir = markup.folded("TIR", code(str(self.tir), "python")._repr_html_())
        summary = "".join(map(markup.paragraph, [repr(self), *self._costs]))
        return summary + self.loop_nest._repr_html_() + tir

    def __repr__(self) -> str:
        reason = f": {self.origin_reason}" if self.origin_reason else ""
        params = "" if self.params is None else f" with {self.params}"
        if not self._launch.variant.program.is_repeatable:
            params += ", with atomic updates in no fixed order"
        return f"{self.scheduler}{params} ({self.origin}{reason})"


class _ByName(dict[str, TensorReport]):
    def __missing__(self, name: str) -> TensorReport:
        raise KeyError(f"This kernel has no tensor {name!r}. It has: {', '.join(self)}.")


def _counted(items: list[Any], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"


executor.dumpers.update(
    params=lambda launch: repr(Kernel(launch)),
    loops=lambda launch: Kernel(launch).loop_nest,
    tir=lambda launch: str(Kernel(launch).tir),
    code=lambda launch: Kernel(launch).code,
)
