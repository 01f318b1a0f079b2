"""A definition as Python that declares it again, and a script that also runs it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import isfinite
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch

from fuser_dsl.display.source import schedule_source
from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.language.builder import Call
from fuser_dsl.language.ops.core import handles
from fuser_dsl.language.ops.notation import Body
from fuser_dsl.language.scalars import Scalar
from fuser_dsl.language.tensor import TensorView
from fuser_dsl.planning.layouts import span

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition


def is_printable(definition: FusionDefinition) -> bool:
    """Whether calls declared all of it. The math of one kernel of a plan has no such record."""
    return not definition._builder.adopted


def _key(handle: TensorView | Scalar) -> object:
    """Copies of a definition share its record, but not its tensors' handles."""
    return handle._ref if isinstance(handle, TensorView) else id(handle)


def _given(call: Call) -> Iterator[TensorView | Scalar]:
    return handles([*call.args, *call.kwargs.values()])


def _is_varying(call: Call) -> bool:
    varies = isinstance(call.result, Scalar) and call.result._varies
    return varies and call.function != "ops.reduce_axis"


class _Source:
    def __init__(self, definition: FusionDefinition) -> None:
        self._builder = definition._builder
        self._variables: dict[object, str] = {}
        self._calls = self._builder.calls
        self._makers = {
            _key(x): call for call in reversed(self._calls) for x in handles([call.result])
        }
        self._places = {call: place for place, call in enumerate(self._calls)}

    def lines(self) -> list[str]:
        calls = (call for call in self._in_order() if not _is_varying(call))
        return [line for call in calls for line in self._statement(call)]

    def _in_order(self) -> list[Call]:
        """Inputs come first if `add_input` listed them in another order than they were made in."""
        inputs = [
            self._makers.get((x, 0)) if isinstance(x, int) else self._scalar_maker(x.value)
            for x in self._builder.inputs
        ]
        listed = [call for call in inputs if call]
        early = listed if listed != sorted(listed, key=self._places.__getitem__) else []
        return list(dict.fromkeys([*early, *self._calls]))

    def _scalar_maker(self, parameter: object) -> Call | None:
        """An imaginary part has none of its own."""
        makers = (c for c in self._calls if getattr(c.result, "_value", None) is parameter)
        return next(makers, None)

    def _statement(self, call: Call) -> list[str]:
        lines = [line for x in call.args if isinstance(x, Body) for line in self._function(x)]
        arguments = [*map(self._text, call.args)]
        arguments += [f"{name}={self._text(x)}" for name, x in call.kwargs.items()]
        text = f"fd.{call.function}({', '.join(arguments)})"
        results = list(handles([call.result]))
        targets = ", ".join(map(self._variable, results))
        if isinstance(call.result, list | tuple) and len(results) == 1:
            targets = f"({targets},)"
        lines.append(f"{targets} = {text}" if results else text)
        for x in results:
            fresh = self._makers[_key(x)] is call
            if fresh and isinstance(x, TensorView) and x._ref.stage in self._builder.chosen:
                name = self._builder.stages[x._ref.stage].name
                lines.append(f"{self._variable(x)}.named({name!r})")
        return lines

    def _function(self, body: Body) -> list[str]:
        names = [f"{n}_" if n in ("fd", *self._variables.values()) else n for n in body.names]
        self._variables.update(zip(map(_key, body.indices), body.spellings or names, strict=True))
        needed: set[Call] = set()
        pending = list(handles([body.result]))
        while pending:
            call = self._makers.get(_key(pending.pop()))
            if call and call not in needed and _is_varying(call):
                needed.add(call)
                pending += _given(call)
        calls = sorted(needed, key=self._places.__getitem__)
        lines = [line for call in calls for line in self._statement(call)]
        lines.append(f"return {self._text(body.result)}")
        return [f"def element({', '.join(names)}):", *(f"    {line}" for line in lines)]

    def _variable(self, x: TensorView | Scalar) -> str:
        if isinstance(x, Scalar):
            return self._variables.setdefault(_key(x), f"s{len(self._variables)}")
        name = f"tv{x._ref.stage}" + (f"_{x._ref.component}" if x._ref.component else "")
        return self._variables.setdefault(_key(x), name)

    def _text(self, x: Any) -> str:
        if isinstance(x, TensorView | Scalar) and _key(x) in self._variables:
            return self._variables[_key(x)]
        if isinstance(x, TensorView):
            return f"fd[{self._builder.stages[x._ref.stage].name!r}]"
        if isinstance(x, Body):
            return "element"
        if isinstance(x, slice):
            return f"slice{self._text((x.start, x.stop, x.step))}"
        if isinstance(x, list | tuple):
            items = ", ".join(map(self._text, x))
            return f"[{items}]" if isinstance(x, list) else f"({items}{',' * (len(x) == 1)})"
        return _literal(x)


def _literal(x: Any) -> str:
    if isinstance(x, DataType):
        return f"DataType.{x.name}"
    if isinstance(x, torch.dtype):
        return _literal(DataType.from_torch(x))
    if isinstance(x, Real) and not isinstance(x, bool):
        number = int(x) if isinstance(x, Integral) else float(x)
        return repr(number) if isfinite(number) else f'float("{number}")'
    return repr(x)


def source(definition: FusionDefinition) -> str:
    lines = _Source(definition).lines() or ["pass"]
    return "\n    ".join(["def nvfuser_fusion(fd : FusionDefinition) -> None :", *lines]) + "\n"


def described(inputs: Sequence[Any]) -> list[str]:
    """Python that makes arguments with the same shapes, strides and types, but other values."""
    return [_tensor_source(x) if isinstance(x, torch.Tensor) else _plain(x) for x in inputs]


def _plain(x: Any) -> str:
    return f"[{', '.join(described(x))}]" if isinstance(x, list | tuple) else _literal(x)


def _tensor_source(x: torch.Tensor) -> str:
    length, like = span(x.shape, x.stride()), f"dtype={x.dtype}, device={str(x.device)!r}"
    if x.is_floating_point() or x.is_complex():
        memory = f"torch.randn({length}, {like})"
    else:
        memory = f"torch.randint(0, {2 if x.dtype is torch.bool else 10}, ({length},), {like})"
    return f"{memory}.as_strided({tuple(x.shape)}, {x.stride()})"


def script(definition: FusionDefinition, inputs: Sequence[str] | None) -> str:
    if not is_printable(definition):
        raise DefinitionError("This math was cut from another fusion. Make the script from that.")
    scheduled = bool(definition._history.steps)
    lines = [
        f"# torch {torch.__version__}",
        "import torch",
        "from fuser_dsl import DataType, FusionDefinition, MemoryType, ParallelType",
        "",
        source(definition),
        *([schedule_source(definition._history.schedule)] if scheduled else []),
        "with FusionDefinition() as fd:",
        "    nvfuser_fusion(fd)",
        *(["by_hand(fd, None)"] if scheduled else []),
    ]
    if inputs is not None:
        lines += ["", "inputs = [", *(f"    {x}," for x in inputs), "]", "fd.execute(inputs)"]
    return "\n".join(lines) + "\n"
