"""Index notation: a tensor is declared by what its element at (y, x) is.

While the user's function runs, its indices are `var` nodes, a reduction is a `fold` node, and an
index that is not plain arithmetic is a `lookup` or a `mirrored` node. `compute` then proves each
read in range and turns all of those into ordinary stages.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find, postorder
from fuser_dsl.ir.math import Reduction, Stage
from fuser_dsl.ir.rewrite import Rewriter
from fuser_dsl.language.builder import Call
from fuser_dsl.language.current import current_definition, defining
from fuser_dsl.language.ops import conditions, core, mapping, ranges
from fuser_dsl.language.ops.core import Operand, Size, op
from fuser_dsl.language.scalars import Scalar, Tier
from fuser_dsl.language.sizes import literal
from fuser_dsl.language.tensor import TensorView

_inside: ContextVar[bool] = ContextVar("inside", default=False)
_serials = count()


@dataclass(frozen=True)
class _Variable:
    name: str
    reduces: bool
    serial: int = field(default_factory=_serials.__next__)

    def __repr__(self) -> str:
        return self.name or "k"


@dataclass(frozen=True, eq=False)
class Body:
    """What a user's function did, as the record of a call to `compute` keeps it."""

    names: tuple[str, ...]
    indices: tuple[Scalar, ...]
    result: Any
    spellings: tuple[str, ...] = ()  # of `indices`, where they are not the parameters themselves


def _variable(name: str, extent: Expr, reduces: bool = False) -> Expr:
    return Expr("var", DataType.Index, (extent,), _Variable(name, reduces))


@op
def reduce_axis(extent: Size | tuple[Size, Size], name: str = "") -> Scalar:
    """An index to reduce over, in `range(extent)` or in `range(start, stop)`."""
    if not isinstance(name, str):
        raise DefinitionError(f"a name is text, not {name!r}. Give a range as (start, stop).")
    if not isinstance(extent, list | tuple):
        start, length = index.ZERO, core.as_extent(extent)
    elif len(extent) == 2:
        start = core.as_offset(extent[0])
        length = core.nonnegative(index.sub(core.as_offset(extent[1]), start))
    else:
        raise DefinitionError("give an extent, or (start, stop).")
    return Scalar(core.fusion(), index.add(_variable(name, length, True), start), varies=True)


def folded(reducer: str, value: Expr, dtype: DataType, over: object, where: object) -> Scalar:
    """`value` reduced over some results of `reduce_axis`, at the points that `where` allows."""
    variables = []
    for axis in over if isinstance(over, list | tuple) else [over]:
        terms = index.terms(axis._model) if isinstance(axis, Scalar) else {}
        moving = [(atom, k) for atom, k in terms.items() if ranges.varies(atom)]
        atom, k = moving[0] if len(moving) == 1 else (index.ZERO, 0)
        if k != 1 or atom.op != "var" or not atom.value.reduces or atom in variables:
            raise DefinitionError(f"reduce over distinct axes from ops.reduce_axis, not {axis!r}.")
        variables.append(atom)
    guard, (value,) = conditions.restricting(where, [value])
    fold = Expr("fold", dtype, (value, guard, *variables), reducer)
    return Scalar(core.fusion(), fold, Tier.DIMENSIONED, varies=True)


def means_element(tensor: TensorView, items: Sequence[object]) -> bool:
    if any(isinstance(x, Scalar) and x._varies for x in core.handles(items)):
        return True
    plain = not any(x is None or x is Ellipsis or isinstance(x, slice | TensorView) for x in items)
    return _inside.get() and plain and len(items) == tensor.ndim


def index_operands(tensor: TensorView, items: Sequence[object]) -> list[Scalar]:
    if len(items) != tensor.ndim or any(x is None or isinstance(x, slice) for x in items):
        raise DefinitionError(
            f"an element of {tensor.name} takes {tensor.ndim} indices, and no slices."
        )
    given = map(core.as_operand, items)
    numbers = [x if isinstance(x, Scalar) else mapping.only_element(x) for x in given]
    for number in numbers:
        if not number.dtype().is_integer:
            raise DefinitionError(
                f"an index is an integer, not {number.dtype().name}. Divide with //, or cast."
            )
    return numbers


def position(number: Scalar) -> Expr:
    model = core.with_sizes(number._model)
    if not find("datum", model):
        return model
    return Expr("lookup", DataType.Index, (scalar.cast(number._value, DataType.Int), model))


def element_at(tensor: TensorView, indices: Sequence[Expr]) -> Scalar:
    tier = Tier.DIMENSIONED if indices else Tier.ZERO_DIM
    return Scalar(core.fusion(), core.read(tensor, indices), tier, varies=True)


def element(tensor: TensorView, items: Sequence[object]) -> Scalar:
    """`tensor[items]`. Only a Python number counts from the end when it is negative."""
    indices = [
        index.add(size, x._model) if x._tier is Tier.LITERAL and x._constant < 0 else position(x)
        for x, size in zip(index_operands(tensor, items), tensor._shape, strict=True)
    ]
    return element_at(tensor, indices)


def _parameter_names(function: Callable[..., Operand], rank: int) -> tuple[str, ...]:
    if not callable(function):
        raise DefinitionError(f"expected a function of {rank} indices, and got {function!r}.")
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(rank)).arguments
    except TypeError:
        raise DefinitionError(
            f"the shape has {rank} axes, and the function takes {signature}."
        ) from None
    names = {axis: name for name, axis in bound.items() if isinstance(axis, int)}
    return tuple(names.get(axis, f"i{axis}") for axis in range(rank))


def compute(
    shape: Sequence[Size] | Size, function: Callable[..., Operand], name: str | None = None
) -> TensorView:
    """The tensor whose element at each index is `function(*index)`.

    Its loops are named after the function's parameters. A read that can leave its tensor is
    refused, unless the index is clamped or `ops.where` guards the read.
    """
    with tabulating("ops.compute", shape, function) as (sizes, variables, body):
        tensor = _lowered(element_of(body.result), variables, name)
        core.draft().calls.append(Call("ops.compute", (sizes, body), {}, tensor))
        return tensor


@contextmanager
def tabulating(
    call: str, shape: Sequence[Size] | Size, function: Callable[..., Any], *operands: object
) -> Iterator[tuple[list[Size], list[Expr], Body]]:
    """Calls `function` on an index for each axis of `shape`, and lets `call` add to the fusion."""
    sizes: list[Any] = list(shape) if isinstance(shape, list | tuple) else [shape]
    given = list(core.handles([*operands, *sizes]))
    owner = given[0]._definition if given else _owner(function)
    with core.declaring(owner, call, given):
        extents = core.as_shape(sizes)
        names = _parameter_names(function, len(extents))
        variables = list(map(_variable, names, extents))
        indices = tuple(Scalar(owner, variable, varies=True) for variable in variables)
        yield sizes, variables, Body(names, indices, on_elements(function, indices))


def on_elements(function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """What a user's function gives for single elements, in the fusion of the op being called."""
    owner = core.fusion()
    tokens = _inside.set(True), defining.set(owner)
    try:
        with core.user_code():
            result = function(*arguments)
    finally:
        _inside.reset(tokens[0])
        defining.reset(tokens[1])
    if any(x._definition is not owner for x in core.handles([result])):
        raise DefinitionError("the function reads tensors of another fusion.")
    return result


def element_of(result: object) -> Expr:
    """The value of one element, in a type that a tensor can have."""
    last = core.as_operand(result)
    value = (last if isinstance(last, Scalar) else mapping.only_element(last))._value
    return scalar.cast(value, core.as_dtype(value.dtype))


def _owner(function: Callable[..., Operand]) -> Any:
    """With a constant shape, the fusion is the current one, or that of a tensor in the closure."""
    if defining.get() is None and inspect.isfunction(function):
        seen = inspect.getclosurevars(function)
        for handle in core.handles([*seen.nonlocals.values(), *seen.globals.values()]):
            return handle._definition
    return current_definition("ops.compute")


def _lowered(value: Expr, variables: Sequence[Expr], name: str | None) -> TensorView:
    """The stage for `value`, after one for each reduction that is only a part of it."""
    variables = list(map(core.draft().sizes.resolve, variables))
    value, lift = in_range(value, variables), Lifter()
    whole = value.op == "fold"
    value = Expr("fold", value.dtype, lift.each(value.args), value.value) if whole else lift(value)
    return lift.as_parts_of(_stage(value, variables), name)


def in_range(value: Expr, variables: Sequence[Expr]) -> Expr:
    """`value`, with each of its reads proved in range."""
    check = Rewriter(rule=lambda x: _checked(x, variables) if x.op == "read" else x)
    return check(core.draft().sizes.resolve(value))


class Lifter(Rewriter):
    """Gives each reduction in an expression a stage of its own, and reads that."""

    def __init__(self) -> None:
        super().__init__(rule=self._lifted)
        self._parts: list[TensorView] = []

    def as_parts_of(self, tensor: TensorView, name: str | None) -> TensorView:
        if name is not None:
            tensor.named(name)
        for part in self._parts:
            core.part(part, f"{tensor.name}.{part._stage.op}")
        return tensor

    def _lifted(self, node: Expr) -> Expr:
        if node.op != "fold":
            return node
        free = sorted({*find("var", node)} - {*node.args[2:]}, key=lambda x: x.value.serial)
        self._parts.append(_stage(node, free))
        return core.read(self._parts[-1], free)


def rooted(
    variables: Sequence[Expr], values: Sequence[Expr], first: int = 0
) -> tuple[tuple[tuple[str, Expr], ...], tuple[Expr, ...]]:
    """A named root for each variable, numbered from `first`; and `values` in terms of those."""
    for stray in {*find("var", *values)} - {*variables}:
        cause = "nothing reduces over it" if stray.value.reduces else "another tensor owns it"
        raise DefinitionError(f"the index {stray.value} has no value here: {cause}.")
    roots = {x: axes.root(n, axes.extent(x)) for n, x in enumerate(variables, start=first)}
    loops: dict[str, Expr] = {}
    for variable, root in roots.items():
        name = variable.value.name or f"r{root.value}"
        loops[f"{name}{root.value}" if name in loops else name] = root
    return tuple(loops.items()), Rewriter(roots).each(values)


def _stage(value: Expr, variables: Sequence[Expr]) -> TensorView:
    term, guard, *over = value.args if value.op == "fold" else (value, TRUE)
    loops, (term, guard) = rooted([*variables, *over], (term, guard))
    roots = tuple(root for _, root in loops)
    own, reduced = roots[: len(variables)], roots[len(variables) :]
    reduction = Reduction(value.value, reduced, guard) if over else None
    name = value.value if over else "compute"
    return core.add_stage(Stage("", name, own, (value.dtype,), (term,), reduction, loops=loops))


def _checked(read: Expr, variables: Sequence[Expr]) -> Expr:
    """`read`, proved in range, with real indices and with its guard only if it needs one."""
    tensor = core.fusion()._tensor(read.value)
    known, indices, guarded = read.args[0], [], False
    for axis, (given, size) in enumerate(zip(read.args[1:], tensor._shape, strict=True)):
        real, model, low, high = _meaning(given, size)
        excesses = ranges.smallest(model), ranges.largest(model)
        if index.all_of(_at_most(low, excesses[0]), _at_most(excesses[1], high)) is not TRUE:
            known, guarded = core.with_sizes(known), guarded or given.op != "lookup"
            domain = [axes.extent(x) for x in (*variables, *find("var", model))]
            _require_between(tensor, axis, model, known, (low, high), domain)
        indices.append(real)
    plain = (fact for fact in index.conjuncts(known) if not find("datum", fact))
    return core.read(tensor, indices, index.all_of(*plain) if guarded else TRUE)


def _at_most(a: Expr, b: Expr) -> Expr:
    return index.less(a, index.add(b, 1))


def _meaning(given: Expr, size: Expr) -> tuple[Expr, Expr, Expr, Expr]:
    """The index to read at; and an index whose staying between two bounds makes that right."""
    last = index.sub(size, 1)
    if given.op == "lookup":
        return index.clamped(given.args[0], size), given.args[1], index.ZERO, last
    if given.op == "mirrored":
        (x,), twice = given.args, index.mul(last, 2)
        distance = index.maximum(x, index.mul(x, -1))
        return index.minimum(distance, index.sub(twice, distance)), x, index.mul(last, -1), twice
    return given, given, index.ZERO, last


def _require_between(
    tensor: TensorView,
    axis: int,
    model: Expr,
    known: Expr,
    bounds: tuple[Expr, Expr],
    domain: Sequence[Expr],
) -> None:
    """Refuses the index now if no sizes would do, and otherwise lets each call's sizes decide."""
    size, data = tensor._shape[axis], any(node.op == "datum" for node in postorder([model]))
    # A guard on data is not kept with the read, so it protects only reads that are clamped too.
    facts = (fact for fact in index.conjuncts(known) if data or not find("datum", fact))
    known = index.all_of(*facts)
    low, high = ranges.smallest(model, known), ranges.largest(model, known)
    spelled = core.draft().sizes.spelled
    message = (
        f"the index {literal(spelled(model))} runs from {{}} to {{}}, but axis {axis} of "
        f"{literal(tensor.name)} has size {{}}. Shrink the shape, clamp the index with ops.clamp, "
        f"guard the read with ops.where, or use an edge helper such as ops.repeat_edge."
    )
    for excess in (index.sub(bounds[0], low), index.sub(high, bounds[1])):
        if index.ZERO not in domain and ranges.hopeless(excess, size):
            raise DefinitionError(message.format(*map(spelled, (low, high, size))))
        core.require_unless_empty(excess, domain, message, low, high, size)
