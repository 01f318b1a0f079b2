"""How AOTAutograd is set up, for `fuse` and the `torch.compile` backend alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import TracingContext
from torch.fx import GraphModule

from fuser_dsl.pytorch import (
    aliasing,
    alignment,
    attention,
    convolutions,
    nodes,
    pooling,
    products,
    refusals,
    rewrites,
    sizes,
)

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
Parts = tuple[GraphModule, GraphModule]


def options(
    forward: Compiler,
    backward: Compiler,
    part: Callable[..., Parts] | None = None,
    inference: Compiler | None = None,
) -> dict[str, Any]:
    def keeping_saved(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        # No saved tensor is ever overwritten, so `retain_graph=True` must always be allowed.
        if metadata := TracingContext.get().fw_metadata:
            metadata.bw_donated_idxs = []
            _keep_watching(metadata, nodes.results(module.graph))
        return forward(module, inputs)

    return {
        "fw_compiler": keeping_saved,
        "inference_compiler": partial(_without_gradients, inference or forward),
        "bw_compiler": backward,
        "partition_fn": part or least_saved,
        "decompositions": refusals.decompositions(),
        "keep_inference_input_mutations": True,
    }


def _keep_watching(metadata: Any, results: Sequence[Any]) -> None:
    """AOTAutograd would give a saved result that is a view a new count of its writes."""
    shown = results[len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices :]
    views = metadata.unsafe_view_out_indices
    metadata.unsafe_view_out_indices = [n for n in views if shown.count(shown[n]) == 1]


def _without_gradients(forward: Compiler, module: GraphModule, inputs: Sequence[Any]) -> Any:
    aliasing.view_updated_inputs(module.graph, is_joint=False)
    module.graph.eliminate_dead_code()
    return forward(module, inputs)


def outside_autocast() -> Any:
    """Traces backward passes as PyTorch says to run them. Left to itself, AOTAutograd would cast
    the gradients of ops for which the forward pass turned autocast off.
    """
    return config.patch(backward_pass_autocast="off")


def returning_inputs(run: Callable[..., Any], withheld: Mapping[int, int]) -> Callable[..., Any]:
    """Fills in the results that are updated inputs, which `run` leaves as None.

    Where AOTAutograd updates some inputs after the graph, it would put such a result in the place
    of another, or of an input's new value.
    """

    def filled(*given: Any) -> list[Any]:
        return [given[withheld[n]] if n in withheld else y for n, y in enumerate(run(*given))]

    return filled if withheld else run


def adds_nothing() -> bool:
    """Whether the graph that is being compiled makes all its own writes, and returns no views."""
    found = TracingContext.get().fw_metadata
    return found is not None and not (
        found.num_mutated_inp_runtime_indices or found.num_outputs_aliased or found.tokens
    )


def least_saved(joint: GraphModule, inputs: Any, **given: Any) -> Parts:
    """Parts forward from backward where the least goes through memory."""
    updated = {x.name for x in aliasing.updated_afterwards(joint.graph).values()}
    aliasing.view_updated_inputs(joint.graph, is_joint=True)
    products.expose_scores(joint.graph)
    rewrites.simplify(joint)
    pooling.save_less(joint.graph)
    attention.prepare_joint(joint, given["num_fwd_outputs"])
    convolutions.arrange(joint.graph)
    alignment.pad_products(joint.graph)
    aliasing.draw_once(joint.graph)
    joint.recompile()
    owners = aliasing.owners(joint.graph, given["num_fwd_outputs"])
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **given)
    aliasing.restore(forward.graph, owners, updated)
    aliasing.watch(forward.graph, backward.graph, len(owners))
    _save_symbols(forward, backward)
    return forward, backward


def _save_symbols(forward: GraphModule, backward: GraphModule) -> None:
    """The partitioner may save n - 1 and not n, though backward makes a tensor of n elements."""
    had, known = rewrites.symbols(backward.graph), rewrites.symbols(forward.graph)
    output = forward.graph.output_node()
    for symbol in sizes.unbound(backward.graph.nodes, ()):
        if symbol in known and symbol not in had:
            # Forward returns numbers last, and backward takes them first.
            inputs = nodes.placeholders(backward.graph)
            with backward.graph.inserting_before(next(filter(nodes.tensors, inputs))):
                backward.graph.placeholder(str(symbol)).meta["val"] = nodes.value(known[symbol])
            output.args = ((*nodes.results(forward.graph), known[symbol]),)
    for module in (forward, backward):
        module.graph.eliminate_dead_code()
        module.recompile()


def inputs_saved(joint: GraphModule, inputs: Any, **given: Any) -> Parts:
    """Leaves forward as it is without gradients. Backward repeats it, unless it is random."""
    is_random = any(map(nodes.is_random, joint.graph.nodes))
    with config.patch(activation_memory_budget=1.0 if is_random else 0.0):
        return least_saved(joint, inputs, **given)
