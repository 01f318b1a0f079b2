"""What all ops share: how one is called, how it checks its arguments and how it adds a stage."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import axes, index, scalar
from fuser_dsl.ir.dtypes import FLOATS, DataType
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.math import Stage
from fuser_dsl.ir.rewrite import substitute
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.language.builder import Builder, Call
from fuser_dsl.language.complexes import is_complex
from fuser_dsl.language.current import current_definition
from fuser_dsl.language.scalars import Scalar, Tier
from fuser_dsl.language.sizes import literal
from fuser_dsl.language.spellings import respelled
from fuser_dsl.language.tensor import TensorView

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition

Number = Scalar | float
Operand = TensorView | Number
Size = Scalar | int
Dims = int | Sequence[int]
AnyType = DataType | torch.dtype
Function = TypeVar("Function", bound=Callable[..., Any])

COMPLEX_FORMS: dict[str, Callable[..., Any]] = {}  # of the ops that have one, by name
_USE_PARTS = "Work on ops.real and ops.imag, and join results with ops.complex."

# The fusion that the op being called adds to, and that call as the user wrote it.
_running: ContextVar[tuple[FusionDefinition, str] | None] = ContextVar("running", default=None)


def op(function: Function) -> Function:
    """Makes `function` an op: it is recorded, and a refusal names it and changes nothing."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if _running.get():
            return function(*args, **kwargs)
        name = f"ops.{function.__name__}"
        args, kwargs = respelled(function.__name__, args, kwargs)
        args, kwargs = tuple(map(_copied, args)), {k: _copied(v) for k, v in kwargs.items()}
        found = list(handles([*args, *kwargs.values()]))
        owner = found[0]._definition if found else current_definition(name)
        with declaring(owner, name, found):
            has_complex = is_complex(args) or is_complex(list(kwargs.values()))
            result = (_complex_form(function) if has_complex else function)(*args, **kwargs)
            owner._builder.calls.append(Call(name, args, kwargs, _copied(result)))
            return result

    return cast(Function, call)


def _complex_form(function: Callable[..., Any]) -> Callable[..., Any]:
    if function.__name__ not in COMPLEX_FORMS:
        raise DefinitionError(f"it takes no complex values or types. {_USE_PARTS}")
    return COMPLEX_FORMS[function.__name__]


def require_real(x: object) -> None:
    if is_complex(x):
        raise DefinitionError(f"{_shown(x)} is complex, where a real is needed. {_USE_PARTS}")


@contextmanager
def declaring(
    owner: FusionDefinition, name: str, given: Sequence[TensorView | Scalar] = ()
) -> Iterator[None]:
    """Lets a call add to `owner`'s math."""
    names = ", ".join(x.name for x in given[:4] if isinstance(x, TensorView))
    label = f"{name}({names})" if names else name
    token = _running.set((owner, label))
    try:
        for x in given:
            if x._definition is not owner:
                raise DefinitionError(f"{_shown(x)} belongs to another fusion, or to a copy.")
            if isinstance(x, TensorView) and x._made_by and name not in ("ops.shape", "ops.size"):
                raise DefinitionError(f"{x.name} was made by the schedule, so math cannot use it.")
        with owner._builder.editing():
            yield
    except DefinitionError as error:
        # A requirement's message begins with the label already.
        raise DefinitionError(f"{label}: {str(error).removeprefix(f'{label}: ')}") from None
    finally:
        _running.reset(token)


@contextmanager
def user_code() -> Iterator[None]:
    """Calls made in this block are the user's own, though an op is running."""
    token = _running.set(None)
    try:
        yield
    finally:
        _running.reset(token)


def _copied(x: Any) -> Any:
    """The user may change a list after the call."""
    return list(x) if isinstance(x, list | range | Iterator) else x


def handles(values: Iterable[Any]) -> Iterator[TensorView | Scalar]:
    for x in values:
        if isinstance(x, TensorView | Scalar):
            yield x
        elif isinstance(x, list | tuple):
            yield from handles(x)
        elif isinstance(x, slice):
            yield from handles((x.start, x.stop, x.step))


def _context() -> tuple[FusionDefinition, str]:
    running = _running.get()
    assert running, "only an op may call this"
    return running


def fusion() -> FusionDefinition:
    return _context()[0]


def draft() -> Builder:
    return _context()[0]._builder


def require(condition: Expr, message: str, *shown: Expr) -> None:
    """Checks sizes, now if they are known, or else at each call. A {} shows one of `shown`."""
    draft().sizes.require(condition, f"{literal(_context()[1])}: {message}", *shown)


def require_unless_empty(excess: Expr, shape: Iterable[Expr], message: str, *shown: Expr) -> None:
    """Requires `excess <= 0`, unless a tensor of that `shape` has no elements."""
    if index.less(excess, 1) is not TRUE:
        for size in shape:
            excess = index.minimum(excess, size)
        require(index.less(excess, 1), message, *shown)


def same_size(a: Expr, b: Expr, message: str) -> Expr:
    return draft().sizes.unify(a, b, f"{literal(_context()[1])}: {message}")


def _shown(x: object) -> str:
    if isinstance(x, torch.Tensor):
        return (
            "a torch.Tensor. Declare it with define_tensor or from_pytorch, and pass it to execute"
        )
    if isinstance(x, TensorView):
        return f"the tensor {x.name}"
    return repr(x)


def as_tensor(x: object) -> TensorView:
    require_real(x)
    if not isinstance(x, TensorView):
        raise DefinitionError(f"expected a tensor of the fusion, and got {_shown(x)}.")
    return x


def as_scalar(x: object) -> Scalar:
    require_real(x)
    if isinstance(x, Scalar):
        return x
    if isinstance(x, bool) or getattr(getattr(x, "dtype", None), "kind", "") == "b":
        value = scalar.const(bool(x), DataType.Bool)
    elif isinstance(x, Integral):
        if not -(2**63) <= int(x) < 2**64:
            raise DefinitionError(f"{x} does not fit in 64 bits.")
        value = scalar.const(int(x), DataType.Int if int(x) < 2**63 else DataType.UInt64)
    elif isinstance(x, Real):
        value = Expr("const", DataType.Double, value=float(x))
    else:
        raise DefinitionError(f"expected a number or a value of the fusion, and got {_shown(x)}.")
    return Scalar(fusion(), value, Tier.LITERAL)


def as_operand(x: object) -> TensorView | Scalar:
    return as_tensor(x) if isinstance(x, TensorView) else as_scalar(x)


def as_uniform(x: object) -> Scalar:
    """A scalar that has one value in each call."""
    number = as_scalar(x)
    if number._varies:
        raise DefinitionError("an index or an element has a value only inside ops.compute.")
    return number


def as_dtype(dtype: object) -> DataType:
    """The type of a tensor that holds `dtype`."""
    require_real(dtype)
    if isinstance(dtype, torch.dtype):
        known = {member.value: member for member in DataType}
        dtype = known.get(str(dtype).removeprefix("torch."), dtype)
    elif not isinstance(dtype, DataType):
        raise DefinitionError(f"expected a DataType or a torch.dtype, and got {dtype!r}.")
    if not (isinstance(dtype, DataType) and dtype.is_supported):
        raise DefinitionError(
            f"{getattr(dtype, 'name', dtype)} is not supported. "
            f"The types are {', '.join(x.value for x in FLOATS)}, the integers and bool."
        )
    return DataType.Int if dtype is DataType.Index else dtype


def optional_dtype(dtype: object) -> DataType | None:
    return None if dtype is None or dtype is DataType.Null else as_dtype(dtype)


def as_int(x: Any, what: str) -> int:
    if isinstance(x, bool) or not hasattr(x, "__index__"):
        raise DefinitionError(f"{what} must be an integer, not {_shown(x)}.")
    return operator.index(x)


def as_list(xs: Any, what: str) -> list[Any]:
    if not isinstance(xs, list | tuple):
        raise DefinitionError(f"{what} must be a list or a tuple, not {_shown(xs)}.")
    return list(xs)


def as_dim(dim: object, rank: int) -> int:
    """An axis, counted from the start. As in PyTorch, a 0-d tensor takes 0 and -1."""
    number, count = as_int(dim, "an axis"), max(rank, 1)
    if not -count <= number < count:
        raise DefinitionError(f"axis {number} is out of range: it must be in [{-count}, {count}).")
    return number % count


def as_axis(dim: object, tensor: TensorView) -> int:
    """One of the axes that `tensor` really has."""
    if not as_tensor(tensor).ndim:
        raise DefinitionError(f"{tensor.name} has no axes, so it has no axis {dim}.")
    return as_dim(dim, tensor.ndim)


def as_dims(dims: object, rank: int) -> list[int]:
    found = [as_dim(dim, rank) for dim in (dims if isinstance(dims, list | tuple) else [dims])]
    if len(set(found)) < len(found):
        raise DefinitionError(f"{dims} names an axis twice.")
    return found


def with_sizes(x: Expr, signed: bool = True) -> Expr:
    """A model, with the sizes that they bind in place of the scalar inputs in it."""
    parameters = (term for term in find("datum", x) if term.value.value.op == "parameter")
    sizes = {term: draft().size_of(term.value.value, signed) for term in parameters}
    return draft().sizes.resolve(substitute(x, sizes) if sizes else x)


def as_offset(x: object, signed: bool = True) -> Expr:
    """An integer that shapes may depend on."""
    number = as_uniform(x)
    if number.dtype().is_integer:
        offset = with_sizes(number._model, signed or number._model.op != "datum")
        if not find("datum", offset):
            return offset
    raise DefinitionError(
        f"expected an integer, or + - * // of sizes and integer scalars, and got {x!r}."
    )


def as_extent(x: object) -> Expr:
    return nonnegative(as_offset(x, signed=False))


def nonnegative(size: Expr) -> Expr:
    require(index.less(-1, size), "a size cannot be negative, and one is {}.", size)
    return size


def as_shape(shape: object) -> list[Expr]:
    return [as_extent(size) for size in as_list(shape, "a shape")]


def read(tensor: TensorView, indices: Iterable[Expr], condition: Expr = TRUE) -> Expr:
    return scalar.read(tensor._ref, tensor.dtype(), tuple(indices), condition)


def add_stage(stage: Stage) -> TensorView:
    return fusion()._tensor(Ref(draft().add(stage)))


def tabulate(
    name: str, shape: Iterable[Expr], element: Callable[[tuple[Expr, ...]], Expr]
) -> TensorView:
    """A new tensor, whose elements `element` gives in terms of its axes."""
    roots = axes.roots(map(draft().sizes.resolve, shape))
    value = element(roots)
    return add_stage(Stage("", name, roots, (value.dtype,), (value,)))


def broadcast_shape(shapes: Sequence[Sequence[Expr]]) -> list[Expr]:
    """Shapes aligned at their ends. Only a size that can be no more than 1 stretches."""
    result = []
    for axis in range(-max(map(len, shapes)), 0):
        sizes = dict.fromkeys(shape[axis] for shape in shapes if len(shape) >= -axis)
        fixed = [size for size in sizes if size is index.ZERO or index.bounds(size)[1] > 1]
        size = fixed[0] if fixed else next((s for s in sizes if s is not index.ONE), index.ONE)
        for other in sizes:
            if other is not size and other is not index.ONE:
                wanted = index.ONE if fixed and other not in fixed else size
                same_size(wanted, other, f"the sizes of axis {axis} differ: {{}} and {{}}.")
        result.append(size)
    return [draft().sizes.resolve(size) for size in result]


def stretched(tensor: TensorView, roots: Sequence[Expr]) -> Expr:
    """The element of `tensor` that broadcasting gives to a reader with these axes."""
    pairs = zip(tensor._shape, roots[len(roots) - tensor.ndim :], strict=True)
    return read(tensor, (following(size, root) for size, root in pairs))


def following(size: Expr, root: Expr) -> Expr:
    """The index of an operand's axis of that `size`, for the reader's `root`."""
    return index.ZERO if size is index.ONE and axes.extent(root) is not index.ONE else root


def part(tensor: TensorView, name: str) -> TensorView:
    """Names a tensor on the user's behalf."""
    draft().rename(tensor._ref.stage, name, chosen=False)
    return tensor
