"""Turns a plain PyTorch function into graphs of ATen ops, by running it on tensors with no data.

Sizes are symbols. Where the function looks at one, PyTorch records a guard, and the trace serves
every shape that meets its guards.
"""

from __future__ import annotations

import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import LocalSource
from torch._subclasses import fake_tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental import symbolic_shapes as shapes
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from fuser_dsl.errors import DefinitionError, InputError
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.ambient import Ambient
from fuser_dsl.pytorch.calls import Call, is_real
from fuser_dsl.pytorch.decompositions import decompositions
from fuser_dsl.pytorch.interpolation import SUBSTITUTES
from fuser_dsl.pytorch.naming import named, namer
from fuser_dsl.pytorch.sizes import expression

_NEEDS_DATA = (
    shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, Enum, torch.dtype, torch.device)
_FRAMEWORK = (Path(torch.__file__).parent, Path(__file__).parents[1])


class Trace:
    """One function, as seen on one kind of call.

    The inputs of `graph` are the tensors of the call and then `captured`, those that the function
    found elsewhere. `assemble` makes the function's result from the graph's.
    """

    def __init__(self, call: Call) -> None:
        self._call = call.without_tensors()
        self._shapes = shapes.ShapeEnv(duck_shape=False)
        self._mode = fake_tensor.FakeTensorMode(shape_env=self._shapes)
        self.captured: list[Tensor] = []
        self.names = list(call.names)
        self._inputs = [self._symbolic(x, number) for number, x in enumerate(call.tensors)]
        self.sizes: dict[Any, int] = {  # the traced value of each symbol
            expression(size): nodes.example(size)
            for x in self._inputs
            for size in x.shape
            if isinstance(size, torch.SymInt)
        }
        self.assemble: Callable[[Sequence[Any]], Any] = tuple
        self.graph = self._record()
        if self.captured:  # found on the way, and inputs from now on
            self.graph = self._record()
        self._ambient = Ambient(self._call.objects)
        self._forms = list(map(_form, self.captured))

    @property
    def written(self) -> list[int]:
        """The positions of the inputs that the function overwrites."""
        writes = filter(nodes.is_mutation, self.graph.graph.nodes)
        memory = {nodes.storage(x) for write in writes for x in nodes.written_by(write)}
        return [n for n, x in enumerate(nodes.placeholders(self.graph.graph)) if x in memory]

    @property
    def guards(self) -> list[Any]:
        return [self._shapes.replace(guard.expr) for guard in self._shapes.guards]

    def is_current(self) -> bool:
        """Whether all that the function found outside its arguments is as it was."""
        if self.captured and self._forms != list(map(_form, self.captured)):
            return False
        return self._ambient.unchanged()

    def serves(self, tensors: Sequence[Tensor]) -> bool:
        """Whether arguments of the traced ranks and types have sizes and strides that fit."""
        code = self._guard_code
        return code is None or bool(self._shapes.evaluate_guards_expression(code, tensors))

    def stand_ins(self) -> list[Tensor]:
        """New tensors without data, to run `flat` on."""
        return list(map(self._fresh, self._inputs))

    def flat(self, *inputs: Tensor) -> tuple[Any, ...]:
        """The function, from flat inputs to flat results."""
        count = len(self._call.names)
        lifting = _Lifting(dict(zip(self.captured, inputs[count:], strict=True)), self._capture)
        before = Ambient(self._call.objects)
        with _naming(), self._explaining():
            for tensor, name in zip(inputs, self.names, strict=True):
                named(tensor, name)
            with lifting:
                result = self._call.run(inputs[:count])
            result = pytree.tree_map(lifting.swap, result)
        if before.restore(lambda now: isinstance(now, Tensor) and not is_real(now)):
            raise DefinitionError(
                f"{self._call.name} assigns a tensor to a variable outside itself, which later "
                "calls would not do. Return it, or update the old tensor in place with copy_."
            )
        flat = self._flatten(result)
        if _reaches_real_leaf(flat):
            raise DefinitionError(
                f"{self._call.name} gives a torch.autograd.Function a tensor that is not among its "
                "own arguments, which would get no gradient. Pass that tensor as an argument."
            )
        return flat

    @cached_property
    def _guard_code(self) -> str | None:
        arguments: Any = self._inputs[: len(self._call.names)]
        return self._shapes.produce_guards_expression(arguments, ignore_static=False)

    def _record(self) -> GraphModule:
        inputs = self.stand_ins()
        record = proxy_tensor.make_fx(lambda *x: self.flat(*x), decompositions())
        with self._mode, enable_python_dispatcher(), self.tracing():
            graph: GraphModule = record(*inputs)
        return graph

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self._shapes.ignore_fresh_unbacked_symbols():
            yield

    def _symbolic(self, x: Tensor, number: int) -> Tensor:
        """A tensor like `x`, with a new symbol for each size."""
        dynamic = [shapes.DimDynamic.DYNAMIC] * x.ndim
        sizes, strides, _ = self._shapes.create_symbolic_sizes_strides_storage_offset(
            x,
            LocalSource(f"t{number}"),
            symbolic_context=shapes.StatelessSymbolicContext(dynamic_sizes=dynamic),
        )
        device = "cpu" if x.is_meta else x.device
        with self._mode, enable_python_dispatcher():
            fake = torch.empty_strided(sizes, strides, dtype=x.dtype, device=device)
            fake.requires_grad_(x.requires_grad)
        return fake

    def _fresh(self, like: Tensor) -> Tensor:
        with self._mode, enable_python_dispatcher():
            shape, strides = like.shape, like.stride()
            fake = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
            return fake.requires_grad_(like.requires_grad)

    def _capture(self, tensor: Tensor) -> Tensor:
        with torch.utils._python_dispatch._disable_current_modes():
            self._inputs.append(self._fresh(tensor))
            self.names.append(f"captured{len(self.captured)}")
            self.captured.append(tensor)
            return self._fresh(self._inputs[-1])

    def _flatten(self, result: Any) -> tuple[Any, ...]:
        result = pytree.tree_map_only(torch.Size, tuple, result)
        leaves, structure = pytree.tree_flatten(result)
        computed = [isinstance(leaf, (Tensor, *nodes.SYMBOLIC)) for leaf in leaves]
        for leaf, is_computed in zip(leaves, computed, strict=True):
            if not is_computed and not isinstance(leaf, _CONSTANTS):
                raise DefinitionError(
                    f"{self._call.name} returns a {type(leaf).__name__}. A fused function returns "
                    "tensors and constants, in tuples, lists, dicts and named tuples."
                )
        constants = [None if c else leaf for leaf, c in zip(leaves, computed, strict=True)]

        def assemble(values: Sequence[Any]) -> Any:
            given = iter(values)
            filled = (next(given) if c else k for k, c in zip(constants, computed, strict=True))
            return pytree.tree_unflatten(filled, structure)

        if all(computed) and structure.is_leaf():
            self.assemble = itemgetter(0)
        elif all(computed) and type(result) is tuple and not any(map(_is_nest, result)):
            self.assemble = tuple
        else:
            self.assemble = assemble
        return tuple(leaf for leaf, c in zip(leaves, computed, strict=True) if c)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except _NEEDS_DATA as error:
            raise DefinitionError(
                f"{self._call.name} branches on the values in a tensor, at {_line_of(error)}\n"
                "One trace must serve any values. Use torch.where, or torch.compile(..., "
                'backend="fuser_dsl"), which splits the function there.'
            ) from None
        except RuntimeError as error:
            if type(error) is not RuntimeError or not _is_framework(_frames(error)[-1]):
                raise
            message = re.sub(r"\bs\d+\b", lambda found: self._traced(found[0]), str(error))
            given = ", ".join(
                f"{name} {tuple(map(nodes.example, x.shape))} {x.dtype} on {x.device}"
                for name, x in zip(self._call.names, self._inputs, strict=False)
            )
            raise InputError(
                f"{self._call.name}: {message}, at {_line_of(error)}\nThe tensors are: {given}."
            ) from error

    def _traced(self, symbol: str) -> str:
        return next((str(n) for s, n in self.sizes.items() if s.name == symbol), symbol)


def _frames(error: Exception) -> traceback.StackSummary:
    return traceback.extract_tb(error.__traceback__)


def _is_framework(frame: traceback.FrameSummary) -> bool:
    return any(map(Path(frame.filename).is_relative_to, _FRAMEWORK))


def _line_of(error: Exception) -> str:
    """The last line of the user's own that ran."""
    frames = _frames(error)
    frame = next((f for f in reversed(frames) if not _is_framework(f)), frames[-1])
    return f"{frame.filename}, line {frame.lineno}:\n    {frame.line}"


def _reaches_real_leaf(results: Sequence[Any]) -> bool:
    """`Function.apply` takes its operands without a word to `_Lifting`."""
    steps = list({x.grad_fn for x in results if isinstance(x, Tensor) and x.grad_fn})
    seen = set(steps)
    for step in steps:
        if is_real(getattr(step, "variable", None)):
            return True
        earlier = {found for found, _ in step.next_functions if found} - seen
        seen |= earlier
        steps += earlier
    return False


def _form(x: Tensor) -> tuple[object, ...]:
    return x.shape, x.stride(), x.dtype, x.device, x.requires_grad


class _Lifting(TorchFunctionMode):
    """Puts a stand-in for each real tensor that the function comes by."""

    def __init__(self, known: dict[Tensor, Tensor], capture: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._stand_ins = {id(real): stand_in for real, stand_in in known.items()}
        self._capture = capture

    def swap(self, x: Any) -> Any:
        if not is_real(x):
            return x
        if id(x) not in self._stand_ins:
            self._stand_ins[id(x)] = self._capture(x)
        return self._stand_ins[id(x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__self__", None) is Tensor.grad:
            raise DefinitionError("a fused function cannot use .grad. Pass gradients as arguments.")
        swapped, options = pytree.tree_map(self.swap, (args, kwargs or {}))
        result = SUBSTITUTES.get(func, func)(*swapped, **options)
        # `self.total += x` assigns what the op returns, which must stay the real tensor.
        return args[0] if args and is_real(args[0]) and result is swapped[0] else result


def _is_nest(x: Any) -> bool:
    return not isinstance(x, (Tensor, *nodes.SYMBOLIC))


@contextmanager
def _naming() -> Iterator[None]:
    token = namer.set(_write_name)
    try:
        yield
    finally:
        namer.reset(token)


def _write_name(tensor: Tensor, name: str) -> None:
    if (mode := proxy_tensor.get_proxy_mode()) is not None:
        inner = tensor.from_functional() if isinstance(tensor, FunctionalTensor) else tensor
        if (slot := proxy_tensor.get_proxy_slot(inner, mode.tracer, None)) is not None:
            slot.proxy.node.meta.setdefault(nodes.NAMES, []).append(name)
