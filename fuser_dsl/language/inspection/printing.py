"""Values in nvFuser's notation, as in `T2_g_float[iS2{10}]`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from fuser_dsl import primitives
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr, postorder
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.schedule import BLOCK, GRID, ParallelType, Placement, Schedule

if TYPE_CHECKING:
    from fuser_dsl.language.tensor import TensorView

_TYPES = {
    DataType.Float: "float",
    DataType.Double: "double",
    DataType.Half: "__half",
    DataType.BFloat16: "__bfloat",
    DataType.Int32: "int",
    DataType.Bool: "bool",
}
_TAGS = {
    ParallelType.serial: "S",
    ParallelType.vectorize: "V",
    ParallelType.unroll: "UR",
    ParallelType.unswitch: "US",
    ParallelType.stream: "streamIdx",
    **{kind: f"blockIdx.{kind.value[-1]}" for kind in GRID},
    **{kind: f"threadIdx.{kind.value[-1]}" for kind in BLOCK},
    **{ParallelType(f"mesh_{axis}"): f"deviceIdx.{axis}" for axis in "xyz"},
}
_SIGNS = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "mod": "%"},
    **{"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="},
    **{"product": "*", "quotient": "/", "residue": "%"},
}
_REDUCERS = {"sum": ("add", 0), "prod": ("mul", 1), "max": ("max", "-inf"), "min": ("min", "inf")}
_LONGEST_SCALAR = 64  # nodes; text grows exponentially with what they share

_ids: WeakKeyDictionary[Schedule, dict[tuple[int, Expr], int]] = WeakKeyDictionary()


class Printable:
    def to_string(self, indent_size: int = 0) -> str:
        return "  " * indent_size + str(self)


def root_terms(stage: Stage) -> tuple[Expr, ...]:
    """The axes of a reshape's or a permutation's operand, in terms of the result's."""
    return stage.reads[0].args[1:] if stage.op in ("reshape", "permute") and stage.reads else ()


def logical_terms(stage: Stage) -> list[Expr]:
    looped = [root for _, root in stage.named_loops]
    return [*looped, *(root for root in stage.axes if root not in looped)]


def placement(tensor: TensorView) -> Placement:
    return tensor._history.schedule.placements[tensor._number]


def binding(tensor: TensorView, term: Expr) -> ParallelType:
    kinds = (loop.kind for loop in placement(tensor).loops if loop.axis is term)
    return next(kinds, ParallelType.serial)


def is_broadcast(term: Expr) -> bool:
    return all(x.op == "phantom" or axes.extent(x) is index.ONE for x in axes.leaves(term))


def _axis_ids(schedule: Schedule) -> dict[tuple[int, Expr], int]:
    """Every axis that a stage has had, numbered in the order in which they were made."""
    if schedule not in _ids:
        states = [Schedule.initial(schedule.original)]
        for step in schedule.steps:
            states.append(primitives.apply(states[-1], step))
        ids: dict[tuple[int, Expr], int] = {}
        for state in states:
            for number, stage in state.math.stages.items():
                terms = [*root_terms(stage), *logical_terms(stage), *state.placements[number].axes]
                for term in axes.lineage(terms):
                    for made in axes.parts(term) if term.op in axes.PARTS else (term,):
                        ids.setdefault((number, made), len(ids))
        _ids[schedule] = ids
    return _ids[schedule]


def scalar_text(x: Expr) -> str:
    if len(postorder([x])) > _LONGEST_SCALAR:
        return f"{x.op}( ... )"
    if x.op == "const":
        return str(x.value).lower()
    if x.op == "size":
        return f"i{x.value}" if x.value >= 0 else f"k{-x.value}"
    if x.op == "parameter":
        return f"s{x.value}"
    operands = list(map(scalar_text, x.args))
    if x.op == "linear":
        scaled = zip(x.args, operands, x.value, strict=True)
        terms = [
            str(k) if a is index.ONE else t if k == 1 else f"( {t} * {k} )" for a, t, k in scaled
        ]
        return terms[0] if len(terms) == 1 else f"( {' + '.join(terms)} )"
    if x.op in _SIGNS:
        return f"( {f' {_SIGNS[x.op]} '.join(operands)} )"
    return str(x.value) if x.op in ("var", "datum") else f"{x.op}({', '.join(operands)})"


def _extent_text(term: Expr) -> str:
    extent = axes.extent(term)
    if extent.op != "const" and term.op == "join" and extent is index.mul(*term.args[2:4]):
        return f"( {_extent_text(term.args[0])} * {_extent_text(term.args[1])} )"
    if extent.op not in ("const", "size") and term.op in axes.PARTS:
        whole, factor = term.args[:2]
        if factor.op == "const" and extent is index.ceildiv(axes.extent(whole), factor):
            return f"( ceilDiv({_extent_text(whole)}, {factor.value}) )"
    return scalar_text(extent)


def axis_text(tensor: TensorView, term: Expr) -> str:
    schedule, number = tensor._history.schedule, tensor._number
    kind = "r" if schedule.math.reduces(number, term) else "b" if is_broadcast(term) else "i"
    roots = root_terms(tensor._scheduled)
    reshaped = "rf" if term not in roots and term in axes.lineage(roots) else ""
    identity = _axis_ids(schedule).get((number, term), "")
    return f"{kind}{_TAGS[binding(tensor, term)]}{identity}{{{_extent_text(term)}}}{reshaped}"


def domain_text(tensor: TensorView) -> str:
    return f"[{', '.join(axis_text(tensor, term) for term in placement(tensor).axes)}]"


def tensor_text(tensor: TensorView) -> str:
    schedule, number, placed = tensor._history.schedule, tensor._number, placement(tensor)
    math, dtype = schedule.math, tensor.dtype()
    terminal = math.stages[number].is_input or number in math.output_stages
    memory = "g" if terminal else placed.memory.value[0] if placed.memory else "l"
    producers = (schedule.placements[n].position for n in math.stages[number].producers)
    positions = {"ca_pos": placed.position, "produce_pos": max(producers, default=0)}
    identity = number if number >= 0 else len(schedule.original.stages) - number - 1
    component = f".{tensor._ref.component}" if tensor._ref.component else ""
    return (
        f"T{identity}{component}_{memory}_{_TYPES.get(dtype, f'{dtype.value}_t')}"
        + domain_text(tensor)
        + "".join(f" {name}( {position} )" for name, position in positions.items() if position)
        + (f" (DeviceMesh{placed.mesh.tolist()})" if placed.mesh else "")
    )


def operation_text(
    op: str, stage: Stage | None, inputs: Sequence[Any], outputs: Sequence[Any]
) -> str:
    operands = [str(x) for x in inputs]
    if op in _SIGNS and len(operands) == 2:
        right = f"{operands[0]}\n   {_SIGNS[op]} {operands[1]};"
    elif stage and len(operands) == 1:
        right = _unary_text(stage, operands[0])
    else:
        right = f"{op}( {', '.join(operands)} )"
    return f"{', '.join(map(str, outputs))}\n   = {right}"


def _unary_text(stage: Stage, operand: str) -> str:
    dtype = stage.dtypes[0]
    if stage.reduction and stage.reduction.reducer in _REDUCERS:
        op, start = _REDUCERS[stage.reduction.reducer]
        initial = f"{_TYPES.get(dtype, f'{dtype.value}_t')}({start})"
        return f"reduction( {operand}, op = {op}, initial value = {initial}, allreduce = false )"
    if stage.op in ("broadcast", "broadcast_in_dim", "expand"):
        flags = ", ".join(str(root not in stage.reads[0].args).lower() for root in stage.axes)
        return f"broadcast( {operand}, flags = {{{flags}}} )"
    if stage.op == "set":
        return f"Set( {operand}, cache_op=Streaming )"
    if stage.values and stage.values[0].op == stage.op != "cast" and dtype.is_float:
        return f"{stage.op}{'f' * (dtype is DataType.Float)}({operand});"
    return f"{stage.op}( {operand} )"
