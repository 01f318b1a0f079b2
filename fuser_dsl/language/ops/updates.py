"""Ops that write at computed places in a copy of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.math import Stage, Update
from fuser_dsl.ir.reducers import COMBINERS
from fuser_dsl.language.builder import Call
from fuser_dsl.language.ops import conditions, core, indexing, library, notation
from fuser_dsl.language.ops.core import Number, Size, op
from fuser_dsl.language.tensor import TensorView


def update(
    base: TensorView,
    shape: Sequence[Size] | Size,
    function: Callable[..., tuple[Any, ...]],
    combine: str | None = None,
    name: str | None = None,
) -> TensorView:
    """A copy of `base`, written at the place that `function` gives for each point of `shape`.

    `function(*point)` returns `(place, value)`, or `(place, value, condition)` to skip some points.
    With `combine` ("sum", "prod", "max" or "min") the value is combined with the element that is
    there. Otherwise it overwrites that, and of several values for one place any one stays.
    A coordinate that comes from data counts from the end if it is negative, and is then clamped.

    >>> import torch
    >>> from fuser_dsl import FusionDefinition, ops
    >>> with FusionDefinition() as fd:
    ...     bins = fd.define_tensor([-1], dtype=torch.int64)
    ...     zeros = ops.full([3], 0, torch.int64)
    ...     fd.add_output(ops.update(zeros, bins.shape(), lambda i: (bins[i], 1), combine="sum"))
    >>> fd.execute([torch.tensor([2, 0, 2])])
    [tensor([1, 0, 2])]
    """
    with notation.tabulating("ops.update", shape, function, base) as (sizes, variables, body):
        if not isinstance(body.result, tuple | list) or len(body.result) not in (2, 3):
            raise DefinitionError(f"the function must return (place, value), not {body.result!r}.")
        place, value, where = [*body.result, None][:3]
        items = list(place) if isinstance(place, tuple | list) else [place]
        variables = list(map(core.draft().sizes.resolve, variables))
        element = scalar.cast(notation.element_of(value), core.as_tensor(base).dtype())
        guard, terms = conditions.restricting(where, [element, *_place(base, items, variables)])
        guard, element, target, *data = (notation.in_range(x, variables) for x in (guard, *terms))
        coordinates = [
            y if y.op == "clamped" else x for x, y in zip(target.args[1:], data, strict=True)
        ]
        lift = notation.Lifter()
        lifted = lift.each([element, guard, *coordinates])
        loops, (element, guard, *indices) = notation.rooted(variables, lifted, first=base.ndim)
        tensor = written(base, loops, indices, element, combine, guard)
        lift.as_parts_of(tensor, name)
        _name_base(tensor)
        options = {"combine": combine} if combine else {}
        core.draft().calls.append(Call("ops.update", (base, sizes, body), options, tensor))
        return tensor


def _place(base: TensorView, items: Sequence[object], variables: Sequence[Expr]) -> list[Expr]:
    """A read of the element, to prove it in range by; and then each coordinate that is data."""
    numbers, domain = notation.index_operands(base, items), list(map(axes.extent, variables))
    is_data = [bool(find("datum", x._model)) for x in numbers]
    plain = [0 if data else x for x, data in zip(numbers, is_data, strict=True)]
    each = zip(numbers, base._shape, is_data, strict=True)
    data = (
        indexing.position(x._value, size, domain) if data else index.ZERO for x, size, data in each
    )
    return [notation.element(base, plain)._value, *data]


def written(
    base: TensorView,
    loops: Sequence[tuple[str, Expr]],
    place: Sequence[Expr],
    value: Expr,
    combiner: str | None,
    guard: Expr = TRUE,
    name: str = "update",
) -> TensorView:
    """An update over the roots in `loops`, which are numbered after the axes of `base`."""
    if combiner not in (None, *COMBINERS):
        raise DefinitionError(f"combine is {', '.join(COMBINERS)} or None, not {combiner!r}.")
    domain = tuple(root for _, root in loops)
    for size in base._shape:
        indexing.require_indexable(size, list(map(axes.extent, domain)))
    copy = core.tabulate("set", base._shape, lambda roots: core.read(base, roots))
    own = copy._stage.axes
    how = Update(core.read(copy, own), domain, tuple(place), combiner, guard)
    stage = Stage("", name, own, (base.dtype(),), (value,), loops=tuple(loops), update=how)
    return _name_base(core.add_stage(stage))


def _name_base(tensor: TensorView) -> TensorView:
    assert tensor._stage.update is not None
    core.part(tensor._handle(tensor._stage.update.base.value), f"{tensor.name}.base")
    return tensor


def domain_for(base: TensorView, shape: Sequence[Expr]) -> tuple[tuple[str, Expr], ...]:
    return tuple((f"i{n}", axes.root(base.ndim + n, size)) for n, size in enumerate(shape))


@op
def scatter(
    arg: TensorView,
    index: TensorView,
    src: TensorView | Number,
    dim: int,
    combine: str | None = None,
) -> TensorView:
    """As `torch.scatter`, or `scatter_reduce` with `combine`. Indices wrap and are clamped."""
    axis = indexing.indexed_axis(arg, index, dim)
    indexing.require_no_larger(index, arg, axis)
    loops = domain_for(arg, index._shape)
    place = [root for _, root in loops]
    if isinstance(src, TensorView):
        if src.ndim != arg.ndim:
            raise DefinitionError(f"the source must have {arg.ndim} axes, and has {src.ndim}.")
        indexing.require_no_larger(index, src)
        value = scalar.cast(core.read(src, place), library.shared_type(arg, src))
    else:
        value = scalar.cast(core.as_uniform(src)._value, arg.dtype())
    place[axis] = indexing.position(core.read(index, place), arg._shape[axis], index._shape)
    return written(arg, loops, place, value, combine, name="scatter")
