"""What the cost model sees of a candidate: numbers read off its loop nest and its params."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from math import asinh, ceil, log2

from fuser_dsl.ir import index
from fuser_dsl.ir.expr import TRUE, Expr, postorder
from fuser_dsl.ir.problem import WARP, Problem
from fuser_dsl.ir.scalar import ELEMENTWISE, TRANSCENDENTAL
from fuser_dsl.ir.schedule import MemoryType, ParallelType
from fuser_dsl.lowering import nest
from fuser_dsl.store.records import Point

# What one multiprocessor holds, which has barely changed across generations.
RESIDENT_THREADS, RESIDENT_BLOCKS, REGISTERS = 2048, 32, 65536
SPARE_REGISTERS = 24  # a thread's, for addresses and temporaries

Features = Mapping[str, float]
PARAM, TURN = "param ", "turn "  # what begins the name of a param's value, and of its change
_OF_THE_PROBLEM = frozenset({"bytes", "row", "itemsize", "tensors"})


def io_bytes(problem: Problem) -> int:
    """The least traffic possible: every input read once, and every output written once."""
    math = problem.math
    total = 0
    for number, layout in problem.layouts.items():
        elements = 1
        for extent, stride in zip(problem.shape(number), layout.strides, strict=True):
            elements *= extent if stride else min(extent, 1)
        total += elements * math.stages[number].dtypes[0].itemsize
    for ref in {*math.outputs, *math.updates.values()}:
        total += problem.elements(ref.stage) * math.stages[ref.stage].dtypes[ref.component].itemsize
    return total


def kernel_features(problem: Problem, program: nest.Program) -> dict[str, float]:
    """Work is counted for each byte that must move, so that it compares across shapes."""
    target, needed = program.target, max(1, io_bytes(problem))
    tallies = [_Tally(launch) for launch in program.launches]
    work: Counter[str] = sum((tally.work for tally in tallies), Counter())
    widest = max(problem.layouts, key=problem.elements, default=problem.math.outputs[0].stage)
    found = {
        "bytes": log2(needed),
        "row": log2(max(1, (1, *problem.shape(widest))[-1])),
        "itemsize": problem.math.stages[widest].dtypes[0].itemsize,
        "tensors": len(program.inputs) + len(program.outputs),
        "launches": len(program.launches),
        "scratch": sum(map(_bytes, program.scratch)) / needed,
        "access width": work["global bytes"] / max(1, work["global accesses"]),
        **{name: work[name] / needed for name in _Tally.COUNTED},
    }
    if tallies:
        main = max(tallies, key=lambda tally: tally.work["global bytes"])
        registers = SPARE_REGISTERS + main.allocated[MemoryType.local] / 4
        shared = main.allocated[MemoryType.shared]
        resident = 1
        if target.is_cuda:
            threads = WARP * ceil(main.threads / WARP)
            fitting = [RESIDENT_THREADS / threads, REGISTERS / (registers * threads)]
            resident = max(1, int(min(RESIDENT_BLOCKS, target.near_bytes / (shared + 1), *fitting)))
        waves = max(1, main.blocks) / (resident * target.processors)
        active = resident * main.threads * min(1, waves)  # threads on one processor
        each = max(1, main.blocks) / target.processors
        burst = main.work["burst bytes"] / max(1, main.work["loaded bytes"])
        steps = main.work["iterations"] / max(1, main.blocks * main.threads)
        found |= {
            "blocks": log2(max(1, main.blocks)),
            "threads": main.threads,
            "registers": registers,
            "shared bytes": shared,
            "occupancy": active / RESIDENT_THREADS,
            "waves": waves,
            "idle share": 1 - waves / ceil(waves),
            "bytes a thread": needed / max(1, main.blocks * main.threads),
            "code size": main.code_size,
            "imbalance": 1 - each / ceil(each),
            "burst": burst,
            "bytes in flight": burst * active,
            "serial steps": (1 + steps) * ceil(waves),
            "adjacent bytes": main.adjacent_threads * found["access width"],
        }
    return {name: float(f"{value:.4g}") for name, value in found.items()}


def param_features(params: Point, first: Point) -> dict[str, float]:
    """Each param's value, and how far it has been turned from where the search began."""
    found, turned = {}, 0
    for name, value in params.items():
        start = first.get(name, value)
        turned += value != start
        found[TURN + name] = float(value != start)
        if isinstance(value, int | float) and abs(value) < 2**63:
            found[PARAM + name] = float(value)
            if isinstance(start, int | float) and abs(start) < 2**63:
                found[TURN + name] = round(asinh(value) - asinh(start), 3)
        else:
            found[f"{PARAM}{name}={value}"] = 1
    return found | {TURN: turned}


def is_of_params(name: str) -> bool:
    return name.startswith((PARAM, TURN))


def is_of_outline(name: str) -> bool:
    """Whether a feature is known before a candidate is lowered."""
    return is_of_params(name) or name in _OF_THE_PROBLEM


class _Tally:
    """What all the threads of one launch do, counting masked lanes: those are its waste."""

    COUNTED = (
        "global bytes",
        "global accesses",
        "shared accesses",
        "local accesses",
        "asynchronous copies",
        "arithmetic",
        "transcendentals",
        "divisions",
        "guards",
        "iterations",
        "barriers",
        "shuffles",
    )

    def __init__(self, launch: nest.Launch) -> None:
        self.blocks, self.threads = _most(launch.block_count), launch.thread_count
        self.adjacent_threads = next((n for t in launch.threads if (n := _most(t.args[0])) > 1), 1)
        self.work: Counter[str] = Counter()
        self.allocated: Counter[MemoryType] = Counter()
        self.code_size = 0
        self._visit(launch.body, self.blocks * self.threads, 1)

    def _visit(self, body: nest.Body, runs: int, copies: int) -> None:
        for statement in body:
            match statement:
                case nest.For(start=start, stop=stop, var=var):
                    trips = min(_most(index.sub(stop, start)), _most(var.args[0]))
                    unrolled = statement.kind is ParallelType.unroll
                    self.work["iterations"] += 0 if unrolled else runs * trips
                    self._visit(statement.body, runs * trips, copies * (trips if unrolled else 1))
                case nest.If():  # `otherwise` is the rare case: a ragged tile
                    self.work["guards"] += runs
                    self._visit(statement.body, runs, copies)
                case nest.LastBlock(count=count):
                    self.work["barriers"] += runs
                    self._visit(statement.body, runs // max(1, _most(count)), copies)
                case nest.Allocate(buffer=buffer):
                    self.allocated[buffer.memory] += _bytes(buffer)
                case nest.Barrier():
                    self.work["barriers"] += runs
                case nest.Store():
                    self._store(statement, runs, copies)

    def _store(self, store: nest.Store, runs: int, copies: int) -> None:
        nodes = postorder(nest.expressions(store))
        self.code_size += copies * len(nodes)
        self.work["guards"] += runs * (store.guard is not TRUE)
        self.work["asynchronous copies"] += runs * store.asynchronous
        accesses = [nest.Access(buffer, store.width) for buffer in store.buffers]
        for node in nodes:
            if node.op == "load":
                accesses.append(node.value)
                self._load(node.value.buffer, store.lanes, runs, copies)
            elif node.op == "shuffle":
                self.work["shuffles"] += runs
            elif node.op in ("quotient", "residue"):
                self.work["divisions"] += runs
            elif node.op in ELEMENTWISE:
                kind = "transcendentals" if node.op in TRANSCENDENTAL else "arithmetic"
                self.work[kind] += runs * store.lanes
        for buffer, width in accesses:
            self.work[f"{buffer.memory.value} accesses"] += runs * ceil(store.lanes / width)
            self.work[f"{buffer.memory.value} bytes"] += runs * store.lanes * buffer.dtype.itemsize

    def _load(self, buffer: nest.Buffer, lanes: int, runs: int, copies: int) -> None:
        """The unrolled copies of a load are a burst: a thread issues them all before it waits."""
        if buffer.memory.value == "global":
            size = lanes * buffer.dtype.itemsize
            self.work["loaded bytes"] += runs * size
            self.work["burst bytes"] += runs * size * size * copies


def _most(size: Expr) -> int:
    return int(max(0, min(index.bounds(size)[1], 2**62)))


def _bytes(buffer: nest.Buffer) -> int:
    return _most(buffer.size) * buffer.dtype.itemsize
