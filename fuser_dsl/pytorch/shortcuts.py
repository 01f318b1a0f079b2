"""Takes a repeated call of a fused function straight to its host program.

The long way describes each tensor twice in Python: to find the trace, and then the plan. A shortcut
is for a function that is one fusion. It compares the tensors with an earlier call's once, in C++.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fuser_dsl import settings
from fuser_dsl.ir.problem import MAX_ALIGNMENT
from fuser_dsl.pytorch.calls import is_real
from fuser_dsl.runtime import executor

if TYPE_CHECKING:
    from fuser_dsl.pytorch.compiled import Compiled

_REPEATS = 2  # of one call, after which its shortcut is made

_modes, _function_modes = torch._C._len_torch_dispatch_stack, torch._C._len_torch_function_stack
_is_tracing = torch._C._is_tracing

_Places = tuple[int, ...]

_SOURCE = """
def take(args):
    if len(args) == {given} and (captured := guard(args)) is not None:
        [{names}] = [*args, *captured]
        if alike({names}) and circumstances() == before:
            if {well_placed} and not (observers or recorders):
                {checks}y = plan({operands})
                return (assemble([{results}]),)
"""


class Shortcut:
    def __init__(self) -> None:
        # A tuple of the result; or None, unless the arguments are like those of the repeated call.
        self.take: Callable[[tuple[Any, ...]], Any] = lambda args: None
        self._last: object = None
        self._repeats = 0

    def note(
        self, compiled: Compiled, key: object, args: Sequence[Any], captured: list[Tensor]
    ) -> None:
        """Hears of a call that has gone the long way."""
        call = compiled, key, _circumstances()
        self._last, self._repeats = call, self._repeats + 1 if call == self._last else 0
        is_due = self._repeats == _REPEATS and args and not is_intercepted()
        is_due = is_due and forward_ad._current_level < 0  # the guards do not see tangents
        tensors = [*args, *captured] if is_due else []
        if tensors and all(is_real(x) and x.data_ptr() % MAX_ALIGNMENT == 0 for x in tensors):
            self.take = _taker(compiled, tensors, len(args))


def _taker(compiled: Compiled, tensors: Sequence[Tensor], given: int) -> Any:
    from fuser_dsl.pytorch import nodes, program

    whole, args = compiled.forward, compiled.operands(tensors)
    ((region, math),), (runner,) = whole.fusions, whole.runners.values()
    assert isinstance(runner, executor.Executor)
    if math.updates and len({x.untyped_storage().data_ptr() for x in tensors}) < len(tensors):
        return Shortcut().take
    inputs = nodes.placeholders(whole.graph)
    operands = tuple(map(inputs.index, region.inputs))
    results = tuple(map(region.outputs.index, nodes.results(whole.graph)))
    checked = tuple(inputs.index(check.subject) for check in whole.checks)
    sizes: Any = [list(x.shape) for x in tensors]
    strides: Any = [list(x.stride()) for x in tensors]
    guards = torch._C._dynamo.guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    )
    scope: dict[str, Any] = {
        "alike": guards.check,
        "circumstances": _circumstances,
        "before": _circumstances(),
        "guard": compiled.trace.guard,
        "observers": program.observers,
        "recorders": executor.whole_recorders,
        "plan": runner.plan([args[n] for n in operands], region.device),
        "assemble": compiled.trace.assemble,
    }
    scope |= {f"x{n}": args[n] for n in range(len(tensors), len(args))}  # sizes
    for n, check in enumerate(whole.checks):
        scope[f"check{n}"], scope[f"limits{n}"] = check.function, check.limits(inputs, tensors)
    exec(_code(given, len(tensors), operands, results, checked, bool(math.updates)), scope)
    return scope.pop("take")


def is_intercepted() -> bool:
    """Whether a mode or a tracer sees PyTorch's ops."""
    return bool(_modes() or _function_modes() or _is_tracing())


def _circumstances() -> tuple[object, ...]:
    modes = torch.is_grad_enabled(), torch._C._is_any_autocast_enabled(), forward_ad._current_level
    return (
        modes,
        is_intercepted(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        settings.state(),
    )


@cache
def _code(
    given: int, count: int, operands: _Places, results: _Places, checked: _Places, writes: bool
) -> CodeType:
    tests = [f"(p := x{n}.data_ptr()) and not p % {MAX_ALIGNMENT}" for n in range(count)]
    if writes:
        memories = ", ".join(f"x{n}.untyped_storage().data_ptr()" for n in range(count))
        tests.append(f"len({{{memories}}}) == {count}")
    source = _SOURCE.format(
        given=given,
        names=", ".join(f"x{n}" for n in range(count)),
        well_placed=" and ".join(tests),
        checks="".join(f"check{n}(x{place}, *limits{n}); " for n, place in enumerate(checked)),
        operands=", ".join(f"x{n}" for n in operands),
        results=", ".join(f"y[{n}]" for n in results),
    )
    return compile(source, "<shortcut>", "exec")
