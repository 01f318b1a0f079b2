"""`torch.compile(model, backend="fuser_dsl")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from fuser_dsl.errors import InputError
from fuser_dsl.pytorch import autograd, interpolation
from fuser_dsl.pytorch.program import Program
from fuser_dsl.pytorch.runners import Tuned
from fuser_dsl.runtime.executor import Executor

_TUNING_MODES = ("max-autotune", "max-autotune-no-cudagraphs")
_TUNING_SECONDS = 5.0  # for each fusion, unless `options` says otherwise


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo captured.

    `mode="max-autotune"` tunes each fusion when it first runs, and so does
    `options={"tuning_seconds": s}`, for that long.
    """
    if mode not in (None, "default", *_TUNING_MODES):
        raise InputError(f"fuser_dsl has no mode {mode!r}. Choose 'default' or 'max-autotune'.")
    chosen = dict(options or {})
    seconds = chosen.pop("tuning_seconds", _TUNING_SECONDS if mode in _TUNING_MODES else 0)
    if chosen:
        raise InputError(f"fuser_dsl has no option {min(chosen)!r}. It has only 'tuning_seconds'.")

    def compile_graph(graph: GraphModule, inputs: Sequence[Any]) -> Program:
        return Program(graph, partial(Tuned, seconds) if seconds else Executor)

    interpolation.substitute(module)
    return aot_autograd(**autograd.options(compile_graph, compile_graph))(module, example_inputs)
