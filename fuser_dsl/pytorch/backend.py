"""`torch.compile(model, backend="fuser_dsl")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule, Node

from fuser_dsl.errors import InputError
from fuser_dsl.pytorch import autograd, nodes, substitutes
from fuser_dsl.pytorch.autotuning import TunedProgram
from fuser_dsl.pytorch.program import Program
from fuser_dsl.runtime import builders

_TUNING_SECONDS = 5.0  # that each fusion adds to its graph's budget, unless `options` differs
_LARGE = 100  # nodes
_SPARE_CORES = 4
_MODES: dict[str, dict[str, Any]] = {
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"tuning_seconds": _TUNING_SECONDS},
    "max-autotune-no-cudagraphs": {"tuning_seconds": _TUNING_SECONDS},
}
_DEFAULTS: dict[str, Any] = {"cuda_graphs": False, "tuning_seconds": 0}


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles a graph that Dynamo captured.

    `mode="max-autotune"` tunes each graph once it has run, and so does
    `options={"tuning_seconds": s}`. Each fusion adds `s` to one budget, which is spent where the
    most can be won. `mode="reduce-overhead"` replays CUDA graphs, and so does
    `options={"cuda_graphs": True}`.
    """
    if (preset := _MODES.get(mode or "default")) is None:
        raise InputError(f"fuser_dsl has no mode {mode!r}. Choose from {', '.join(_MODES)}.")
    chosen = {**_DEFAULTS, **preset, **(options or {})}
    if unknown := chosen.keys() - _DEFAULTS.keys():
        raise InputError(
            f"fuser_dsl has no option {min(unknown)!r}. Choose from {', '.join(_DEFAULTS)}."
        )
    seconds = chosen["tuning_seconds"]
    if len(module.graph.nodes) >= _LARGE and builders.count() >= _SPARE_CORES:
        builders.start()  # they import PyTorch while this process traces

    def compile_graph(graph: GraphModule, inputs: Sequence[Any]) -> Program:
        return TunedProgram(graph, seconds) if seconds else Program(graph, ahead=True)

    substitutes.substitute(module)
    compilers = autograd.options(compile_graph, compile_graph)
    if chosen["cuda_graphs"]:
        from fuser_dsl.pytorch.cuda_graphs import CudaGraphs  # which imports Inductor

        graphs = CudaGraphs(compile_graph)
        inference = partial(graphs.forward, is_inference=True)
        compilers = autograd.options(graphs.forward, graphs.backward, inference=inference)
    withheld = _withhold_inputs(module)
    with autograd.outside_autocast():
        run = aot_autograd(**compilers)(module, example_inputs)
    return autograd.returning_inputs(run, withheld)


def _withhold_inputs(module: GraphModule) -> dict[int, int]:
    """Where gradients flow, takes out the results that are inputs, and says which each was."""
    given: list[Any] = [x.meta.get("example_value") for x in nodes.placeholders(module.graph)]
    places = {id(x): n for n, x in enumerate(given) if isinstance(x, Tensor)}
    if not any(given[n].requires_grad for n in places.values()):
        return {}
    results = nodes.results(module.graph)
    found = (id(y.meta.get("example_value")) if isinstance(y, Node) else None for y in results)
    withheld = {n: places[identity] for n, identity in enumerate(found) if identity in places}
    if withheld:
        kept = tuple(None if n in withheld else y for n, y in enumerate(results))
        module.graph.output_node().args = (kept,)
        module.recompile()
    return withheld
