"""Turns a plain PyTorch function into graphs of ATen ops, by running it on tensors with no data.

Sizes are symbols. Where the function looks at one, PyTorch records a guard, and the trace serves
every shape that meets its guards.
"""

from __future__ import annotations

import logging
import re
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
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
from torch.fx import GraphModule, _symbolic_trace
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental import symbolic_shapes as shapes
from torch.utils import _pytree as pytree

from fuser_dsl.errors import DefinitionError, InputError
from fuser_dsl.pytorch import ambient, effects, nodes, refusals
from fuser_dsl.pytorch.calls import Call
from fuser_dsl.pytorch.lifting import Lifting
from fuser_dsl.pytorch.naming import named, namer
from fuser_dsl.pytorch.sizes import expression

_NEEDS_DATA = (
    shapes.GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, Enum, torch.dtype, torch.device)
_FRAMEWORK = (Path(torch.__file__).parent, Path(__file__).parents[1])

_BELOW_AUTOGRAD = (
    torch._C.DispatchKey.AutogradFunctionality,
    torch._C.DispatchKey.AutogradOther,
    torch._C.DispatchKey.AutogradNestedTensor,
    torch._C.DispatchKey.ADInplaceOrView,
    torch._C.DispatchKey.Python,
    torch._C.DispatchKey.PythonTLSSnapshot,
)

# Whether the function that is being traced takes in all the fused functions that it calls.
inlining: ContextVar[bool] = ContextVar("inlining", default=False)

# A tensor without data logs a traceback for an error that we are about to raise in better words.
logging.getLogger(fake_tensor.__name__).addFilter(lambda _: namer.get() is None)


class Trace:
    """One function, as seen on one kind of call.

    The inputs of `graph` are the tensors of the call and then `captured`, those that the function
    found elsewhere. `assemble` makes the function's result from the graph's. Unless it is
    `symbolic`, the trace serves these sizes alone.
    """

    guard: ambient.Guard
    mentions: frozenset[object]

    def __init__(self, call: Call, symbolic: bool = True) -> None:
        self._call, self._is_symbolic = call, symbolic
        self._shapes = shapes.ShapeEnv(duck_shape=False)
        self._mode = fake_tensor.FakeTensorMode(shape_env=self._shapes)
        self._record = ambient.Record(
            call.function, [*zip(call.names, call.tensors, strict=True), *call.objects]
        )
        for name, key in call.keys:
            self._record.adopt(key, name)
        self._has_run = False
        self._with_history: list[int] = []  # the inputs whose stand-ins are not leaves
        self._after_forward: dict[Any, object] = {}
        self.captured: list[Tensor] = []
        self.names = list(call.names)
        self._inputs = [self._symbolic(x, number) for number, x in enumerate(call.tensors)]
        self._arguments = list(self._inputs)
        self.sizes: dict[Any, int] = {  # the traced value of each symbol
            expression(size): nodes.example(size)
            for x in self._inputs
            for size in x.shape
            if isinstance(size, torch.SymInt)
        }
        self.assemble: Callable[[Sequence[Any]], Any] = tuple
        self.has_gradient = False  # whether one flows from a result to an input
        self.differentiable: list[bool] = []  # for each result
        self.has_python_backward = False
        self.returned: dict[int, int] = {}  # for each result that is an input, which one
        with self.running():
            self.graph = self._final_graph()
            effects.check_updates(call.name, self.graph.graph)

    @property
    def written(self) -> list[int]:
        """The positions of the inputs that the function overwrites."""
        writes = filter(nodes.is_mutation, self.graph.graph.nodes)
        memory = {nodes.storage(x) for write in writes for x in nodes.written_by(write)}
        return [n for n, x in enumerate(nodes.placeholders(self.graph.graph)) if x in memory]

    @property
    def guards(self) -> list[Any]:
        return [self._shapes.replace(guard.expr) for guard in self._shapes.guards]

    def settle(self, expire: Callable[[], None]) -> str | None:
        """Makes `guard`, and lets go of the call. The function's last run is the one that counts.

        Returns what the function has changed, if that makes this the only call that it serves.
        """
        record = self._record
        self.guard = ambient.guard(record, self.captured, expire)
        self.mentions = record.mentions()
        del self._call, self._record, self._after_forward, self.captured
        if not record.is_complete:
            return "the debugger's state"
        if record.has_filled_a_cache():
            return "a cache"
        if self.guard(record.arguments) is None:
            return next((p.name for p in record.changed() if p.is_read), "what it reads")
        return None

    def has_effects(self) -> bool:
        """Whether the function has changed something that it reads."""
        return any(place.is_read for place in self._record.changed())

    def undo(self) -> None:
        """Puts back all that the function has written in Python objects."""
        self._record.undo()

    def serves(self, tensors: Sequence[Tensor]) -> bool:
        """Whether arguments of the traced ranks and types have sizes and strides that fit."""
        code = self._guard_code
        return code is None or bool(self._shapes.evaluate_guards_expression(code, tensors))

    def stand_ins(self) -> list[Tensor]:
        """New tensors without data, to run `flat` on."""
        made = list(map(self._fresh, self._inputs))
        with self._mode, enable_python_dispatcher():
            for n in self._with_history:
                made[n] = self._fresh(made[n].detach()).copy_(made[n])
        return made

    def flat(self, *inputs: Tensor) -> tuple[Any, ...]:
        """The function, from flat inputs to flat results."""
        _leave_other_threads_alone()
        self.undo()
        call, record, count = self._call, self._record, len(self._arguments)
        known = list(zip(self.captured, inputs[count:], strict=True))
        lifting = Lifting(record, known, self._capture)
        for position, real in enumerate(call.tensors):
            lifting.stand_in(position, inputs[position], real)
        watching = nullcontext() if self._has_run else ambient.watching(record)
        with _naming(), self._explaining(), effects.keeping_modes(call.name):
            for tensor, name in zip(inputs, self.names, strict=True):
                named(tensor, name)
            given = list(inputs[:count])
            if record.has_twins:
                first = dict(reversed(list(zip(map(id, call.tensors), given, strict=True))))
                given = [first[id(x)] for x in call.tensors]
            with lifting, watching:
                result = call.run(given)
            result = pytree.tree_map(lifting.swap, result)
        effects.check_leaks(call.name, record)
        flat = self._flatten(result)
        places = {id(x): number for number, x in enumerate(inputs)}
        self.returned = {n: places[id(y)] for n, y in enumerate(flat) if id(y) in places}
        steps = effects.backward_steps(call.name, flat, inputs)
        self.has_gradient |= any(hasattr(step, "variable") for step in steps)
        self.has_python_backward |= bool(lifting.hooked) or any(map(effects.is_python, steps))
        if not self._has_run:
            effects.check_histories(call.name, [inputs[n] for n in self._with_history])
            effects.check_views(call.name, flat, inputs, lifting.hooked)
        if self.has_python_backward:
            self._after_forward = record.snapshot()
        self.differentiable = [isinstance(y, Tensor) and y.requires_grad for y in flat]
        self._has_run = True
        return flat

    @contextmanager
    def running(self) -> Iterator[None]:
        """For as long as `flat` may be called. If anything fails, the function has done nothing."""
        try:
            with self._shapes.ignore_fresh_unbacked_symbols(), effects.without_saving_hooks():
                yield
        except BaseException:
            self.undo()
            raise

    @contextmanager
    def watching(self) -> Iterator[None]:
        """For a backward pass, which may run the user's own Python."""
        if not self.has_python_backward:
            yield
            return
        name = self._call.name
        with effects.explaining_backward(name), ambient.watching(self._record):
            yield
        effects.check_backward(name, self._record, self._after_forward)

    @cached_property
    def _guard_code(self) -> str | None:
        arguments: Any = self._arguments
        return self._shapes.produce_guards_expression(arguments, ignore_static=False)

    def _final_graph(self) -> GraphModule:
        """A run that finds more inputs, or that two arguments must be one, is taken again."""
        while True:
            known = len(self.captured), self._record.has_twins
            try:
                graph = self._graph()
            except Exception as error:
                is_new = known != (len(self.captured), self._record.has_twins)
                if not (is_new or self._gives_history(error)):
                    raise
                continue
            if known == (len(self.captured), self._record.has_twins):
                return graph
            self._has_run = known[1] == self._record.has_twins  # or else it may take another path

    def _gives_history(self, error: Exception) -> bool:
        """Autograd lets the function update a tensor with a gradient, unless that is a leaf."""
        computed = [n for n, x in enumerate([*self._call.tensors, *self.captured]) if x.grad_fn]
        if "a leaf Variable" not in str(error) or computed == self._with_history:
            return False
        self._with_history, self._has_run = computed, False
        return True

    def _graph(self) -> GraphModule:
        inputs = self.stand_ins()
        record = proxy_tensor.make_fx(lambda *x: self.flat(*x), refusals.decompositions())
        with self._mode, enable_python_dispatcher():
            graph: GraphModule = record(*inputs)
        return graph

    def _symbolic(self, x: Tensor, number: int) -> Tensor:
        """A tensor like `x`, with a new symbol for each size if the trace is symbolic."""
        sizes: Any = x.shape
        strides: Any = x.stride()
        if self._is_symbolic:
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

    def _fresh(self, like: Tensor, device: str | None = None) -> Tensor:
        with self._mode, enable_python_dispatcher():
            shape, strides = like.shape, like.stride()
            fake = torch.empty_strided(
                shape, strides, dtype=like.dtype, device=device or like.device
            )
            return fake.requires_grad_(like.requires_grad)

    def _capture(self, tensor: Tensor) -> Tensor:
        """A user's meta tensor stands for one on the CPU, as among the arguments."""
        with torch.utils._python_dispatch._disable_current_modes():
            is_example = tensor.is_meta and self._record.is_outside(tensor)
            self._inputs.append(self._fresh(tensor, "cpu" if is_example else None))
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
        except ambient.UnwatchableError as error:
            raise DefinitionError(
                f"{self._call.name} {error}, at {_line_of(error)}\nLater calls would not do that "
                "again. Do it outside the function, and pass the result as an argument."
            ) from None
        except torch._dynamo.exc.Unsupported as error:
            raise DefinitionError(
                f"{self._call.name} calls something that runs torch.compile itself, as "
                f"flex_attention does, at {_line_of(error)}\n"
                'Use torch.compile(..., backend="fuser_dsl") on the whole function.'
            ) from error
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
    if (node := nodes.recorded(tensor)) is not None:
        node.meta.setdefault(nodes.NAMES, []).append(name)


@contextmanager
def aside() -> Iterator[None]:
    """Leaves, for a while, the tracers and the op that this thread is in the middle of."""
    keys = torch._C.DispatchKey
    included = torch._C._dispatch_tls_local_include_set()
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.Functionalize, keys.PythonDispatcher, keys.PreDispatch):
        included = included.remove(key)
    for key in _BELOW_AUTOGRAD:
        excluded = excluded.remove(key)
    modes = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    with ExitStack() as stack:
        for _ in modes:
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        for mode in modes:
            if not type(mode).__module__.startswith(("fuser_dsl.", "torch.fx.", "torch._")):
                torch._C._push_on_torch_function_stack(mode)
                stack.callback(torch._C._pop_torch_function_stack)
        stack.enter_context(torch._C._ForceDispatchKeyGuard(included, excluded))
        stack.enter_context(torch.utils._python_dispatch._disable_current_modes())
        stack.enter_context(torch._guards.tracing(None))
        stack.callback(namer.reset, namer.set(None))
        yield


def _leave_other_threads_alone() -> None:
    """FX patches `nn.Module` and raises a flag, for all threads. Tracing ops needs neither."""
    if patcher := _symbolic_trace.CURRENT_PATCHER:
        patcher.revert_all_patches()
        patcher.patches_made.clear()
        _symbolic_trace._is_fx_tracing_flag = False
