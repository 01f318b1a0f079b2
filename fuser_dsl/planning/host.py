"""The host program: what runs around the kernels, as statements that print.

A program is made for one problem and one process, so its shapes and strides are plain numbers.
Each statement defines or uses values, and `evaluator` has one rule for each kind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from textwrap import indent
from typing import Any, NoReturn

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.math import LibraryCall
from fuser_dsl.ir.mesh import Team
from fuser_dsl.ir.problem import Problem
from fuser_dsl.planning.choice import Choice
from fuser_dsl.planning.layouts import Shape, is_packed
from fuser_dsl.planning.registry import Scheduler
from fuser_dsl.planning.variants import Variant


@dataclass(frozen=True, eq=False)
class Variable:
    name: str

    def __str__(self) -> str:
        return self.name


def _operator(sign: str, reflected: bool = False) -> Callable[[Any, Number], Formula]:
    def apply(self: Any, other: Number) -> Formula:
        if not isinstance(other, int | float | Scalar | Formula):
            raise DefinitionError(f"{sign} takes numbers of the host, not {other!r}.")
        return Formula(other, sign, self) if reflected else Formula(self, sign, other)

    return apply


class _Arithmetic:
    """Python's, put off until the program runs. `==` means identity, so there is `equals`."""

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __floordiv__, __mod__ = _operator("//"), _operator("%")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("<", "<=", ">", ">="))
    equals = _operator("==")

    def __bool__(self) -> NoReturn:
        raise DefinitionError(f"{self} has no value until the program runs. Branch with `when`.")


@dataclass(frozen=True, eq=False)
class Tensor(Variable):
    dtype: DataType
    shape: Shape


@dataclass(frozen=True, eq=False)
class Scalar(Variable, _Arithmetic):
    dtype: DataType


@dataclass(frozen=True, eq=False)
class Formula(_Arithmetic):
    left: Number
    sign: str
    right: Number

    def __str__(self) -> str:
        left, right = (f"({x})" if isinstance(x, Formula) else x for x in (self.left, self.right))
        return f"{left} {self.sign} {right}"


class Work(Variable):
    """Communication that has begun. Its tensors must be left alone until it is waited for."""


class SavedStream(Variable):
    """The stream that was current at some point."""


@dataclass(frozen=True)
class PooledStream:
    """One of the streams that a process keeps for each device."""

    number: Number

    def __str__(self) -> str:
        return f"streams[{self.number}]"


Value = Tensor | Scalar
Number = Scalar | Formula | float
Operand = Tensor | Number | None
Stream = SavedStream | PooledStream


@dataclass(frozen=True)
class Cut:
    """A tensor that goes through memory between two parts of a plan, and why it has to."""

    tensor: str
    bytes: int
    reason: str

    def __str__(self) -> str:
        return f"cut at {self.tensor} ({self.bytes:,} bytes): {self.reason}"


@dataclass(frozen=True)
class Let:
    scalar: Scalar
    value: Number

    def __str__(self) -> str:
        return f"{self.scalar} = {self.value}"


@dataclass(frozen=True)
class Allocate:
    tensor: Tensor
    strides: Shape

    def __str__(self) -> str:
        return f"{self.tensor} = allocate {_described(self.tensor, self.strides)}"


@dataclass(frozen=True)
class Counters:
    """Borrows the stream's zeroed workspace."""

    tensor: Tensor

    def __str__(self) -> str:
        return f"{self.tensor} = workspace {_described(self.tensor)}"


@dataclass(frozen=True)
class Free:
    """Lets go of a tensor. Its memory is reused once no view of it is left."""

    tensor: Tensor

    def __str__(self) -> str:
        return f"free {self.tensor}"


@dataclass(frozen=True)
class View:
    tensor: Tensor
    base: Tensor
    strides: Shape
    offset: int  # in elements, from the first of `base`

    def __str__(self) -> str:
        start = f" + {self.offset}" if self.offset else ""
        return f"{self.tensor} = view {self.base}{start} as {_described(self.tensor, self.strides)}"


@dataclass(frozen=True)
class Select:
    """A view of one index along the first axis."""

    tensor: Tensor
    base: Tensor
    index: Number

    def __str__(self) -> str:
        return f"{self.tensor} = {self.base}[{self.index}]"


@dataclass(frozen=True)
class Copy:
    destination: Tensor
    source: Tensor

    def __str__(self) -> str:
        return f"copy {self.source} into {self.destination}"


@dataclass(frozen=True)
class Launch:
    """Runs one of our kernels."""

    problem: Problem
    scheduler: Scheduler | None  # None: the schedule is the user's
    choice: Choice
    variant: Variant
    arguments: tuple[Value, ...]  # one for each input of the problem's math
    outputs: tuple[Tensor, ...]
    temporaries: tuple[Tensor, ...]  # the scratch, then the counters
    cuts: tuple[Cut, ...] = ()  # before it

    def __str__(self) -> str:
        results = _listed((*self.outputs, *self.temporaries))
        call = f"launch {self.choice.scheduler}({_listed(self.arguments)}) -> {results}"
        return _after(self.cuts, call)


@dataclass(frozen=True)
class Call:
    """Leaves one op to PyTorch."""

    tensor: Tensor
    strides: Shape | None  # None: the tensor exists already, and the result is written into it
    call: LibraryCall
    operands: tuple[Operand, ...]
    cuts: tuple[Cut, ...] = ()
    reason: str = ""  # why the library keeps a product

    def __str__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.call.options)
        call = f"library {self.call.name}({_listed((*self.operands, *options))})"
        text = f"{call} -> {self.tensor}" if self.strides is None else f"{self.tensor} = {call}"
        reasons = [f"the library keeps it: {self.reason}"] if self.reason else []
        return _after((*self.cuts, *reasons), text)


@dataclass(frozen=True)
class Post:
    """Runs a whole fusion on the current stream, by a plan of its own."""

    execute: Callable[..., Any]  # takes the arguments and a device
    arguments: tuple[Operand, ...]
    outputs: tuple[Tensor, ...]

    def __str__(self) -> str:
        call = f"post fusion({_listed(self.arguments)})"
        return f"{_listed(self.outputs)} = {call}" if self.outputs else call


@dataclass(frozen=True)
class For:
    index: Scalar
    count: Number
    body: Body

    def __str__(self) -> str:
        return _block(f"for {self.index} in range({self.count})", self.body)


@dataclass(frozen=True)
class If:
    condition: Number
    body: Body
    otherwise: Body = ()

    def __str__(self) -> str:
        text = _block(f"if {self.condition}", self.body)
        return f"{text}\n{_block('else', self.otherwise)}" if self.otherwise else text


@dataclass(frozen=True)
class GetStream:
    stream: SavedStream

    def __str__(self) -> str:
        return f"{self.stream} = current stream"


@dataclass(frozen=True)
class SetStream:
    stream: Stream

    def __str__(self) -> str:
        return f"switch to {self.stream}"


@dataclass(frozen=True)
class Synchronize:
    """Makes the current stream wait for what is on another so far. The host goes on."""

    stream: Stream

    def __str__(self) -> str:
        return f"synchronize with {self.stream}"


@dataclass(frozen=True)
class Collective:
    """A tensor with a piece for each member of the team has them along its first axis."""

    work: Work
    kind: str  # one of `communication.COLLECTIVES`
    team: Team
    destination: Tensor | None  # None: this process gets nothing
    source: Tensor | None  # None: it gives nothing
    root: Number | None = None  # a place in the team
    reducer: str | None = None

    def __str__(self) -> str:
        given = {"op": self.reducer, "team": list(self.team), "root": self.root}
        options = (f"{name}={value}" for name, value in given.items() if value is not None)
        call = f"{self.kind}({_listed([*filter(None, [self.source]), *options])})"
        return f"{self.work} = {call}" + (f" -> {self.destination}" if self.destination else "")


@dataclass(frozen=True)
class Message:
    kind: str  # "send" or "receive"
    tensor: Tensor
    peer: Number  # a rank

    def __str__(self) -> str:
        return f"{self.kind} {self.tensor} {'to' if self.kind == 'send' else 'from'} {self.peer}"


@dataclass(frozen=True)
class Exchange:
    """Begins one send or receive; or a team's, coalesced, so that they progress in any order."""

    work: Work
    messages: tuple[Message, ...]
    team: Team | None = None

    def __str__(self) -> str:
        if len(self.messages) == 1:
            return f"{self.work} = {self.messages[0]}"
        return _block(f"{self.work} = coalesced", self.messages)


@dataclass(frozen=True)
class Wait:
    """Makes the current stream wait for communication; or on the CPU, the host."""

    work: Work

    def __str__(self) -> str:
        return f"wait {self.work}"


@dataclass(frozen=True)
class Return:
    tensors: tuple[Tensor, ...]

    def __str__(self) -> str:
        return f"return {_listed(self.tensors)}".rstrip()


Statement = (Let | Allocate | Counters | Free | View | Select | Copy | Launch | Call | Post) | (
    For | If | GetStream | SetStream | Synchronize | Collective | Exchange | Wait | Return
)
Body = tuple[Statement, ...]


@dataclass(frozen=True)
class HostProgram:
    arguments: tuple[Value, ...]
    body: Body
    processes: int = 1  # the least that must be running

    @property
    def statements(self) -> list[Statement]:
        """Those inside loops and branches too, each once."""
        return list(_walk(self.body))

    @property
    def results(self) -> tuple[Tensor, ...]:
        last = self.body[-1]
        assert isinstance(last, Return)
        return last.tensors

    @property
    def launches(self) -> list[Launch]:
        return [statement for statement in self.statements if isinstance(statement, Launch)]

    def __str__(self) -> str:
        declared = (
            f"{x}: {_described(x) if isinstance(x, Tensor) else x.dtype.value}"
            for x in self.arguments
        )
        return _block(f"program({', '.join(declared)})", self.body)


def _walk(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If):
            yield from _walk(statement.body)
        if isinstance(statement, If):
            yield from _walk(statement.otherwise)


def _block(header: str, body: Iterable[object]) -> str:
    return "\n".join([f"{header}:", *(indent(str(statement), "  ") for statement in body)])


def _described(tensor: Tensor, strides: Shape | None = None) -> str:
    text = f"{tensor.dtype.value}[{_listed(tensor.shape)}]"
    if strides is None or is_packed(tensor.shape, strides, None):
        return text
    return f"{text} with strides ({_listed(strides)})"


def _listed(items: Iterable[object]) -> str:
    return ", ".join(map(str, items))


def _after(notes: Iterable[object], text: str) -> str:
    return "\n".join([*(f"# {note}" for note in notes), text])
