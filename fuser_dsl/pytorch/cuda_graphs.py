"""`mode="reduce-overhead"`: programs replayed by PyTorch's trees of CUDA graphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch._dynamo.backends.cudagraphs import get_stack_traces
from torch._guards import TracingContext
from torch._inductor import cudagraph_trees, cudagraph_utils
from torch._inductor.compile_fx import cudagraphify
from torch._inductor.utils import count_tangents, get_first_incompatible_cudagraph_node
from torch.fx import GraphModule

from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.program import Program, is_watched

Run = Callable[[list[Any]], Any]


class CudaGraphs:
    """The compilers of one graph's forward and backward passes."""

    def __init__(self, compile_graph: Callable[[GraphModule, Sequence[Any]], Program]) -> None:
        self._compile = compile_graph
        self._device: int | None = None  # if the forward pass is captured

    def forward(
        self, module: GraphModule, inputs: Sequence[Any], is_inference: bool = False
    ) -> Run:
        """Parameters, and tensors that are marked as static, are read where they are."""
        program, metadata = self._compile(module, inputs), TracingContext.get().fw_metadata
        assert metadata is not None
        self._device = _device_of(module)
        if self._device is None:
            return program
        static = metadata.static_input_indices
        return _captured(program, module, static, self._device, is_inference=is_inference)

    def backward(self, module: GraphModule, inputs: Sequence[Any]) -> Run:
        """What a captured forward pass saves is always in the same place."""
        program, device = self._compile(module, inputs), self._device
        if device is None:
            return program
        if _device_of(module) == device:
            saved = range(count_tangents(module))
            return _captured(program, module, saved, device, is_backward=True)

        def run(inputs: list[Any]) -> Any:
            if manager := cudagraph_trees.get_manager(device, create_if_none_exists=False):
                manager.set_to_running_backward()  # or it would wait for this pass for ever
            return program(inputs)

        return _boxed(run)


def _device_of(module: GraphModule) -> int | None:
    """The GPU on which the graph can be captured. PyTorch's log says why there is none."""
    devices = {x.device for node in module.graph.nodes for x in nodes.tensors(node)}
    devices.discard(torch.device("meta"))
    if not any(device.type == "cuda" for device in devices):
        return None
    if len(devices) > 1:
        reason = f"several devices ({', '.join(sorted(map(str, devices)))})"
    elif node := get_first_incompatible_cudagraph_node(module):
        reason = f"an op that cannot be captured ({nodes.op_name(node)})"
    else:
        return devices.pop().index
    cudagraph_utils.log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs due to {reason}")
    return None


def _captured(
    program: Program,
    module: GraphModule,
    static: Sequence[int],
    device: int,
    is_backward: bool = False,
    is_inference: bool = False,
) -> Run:
    graph = module.graph
    written = {nodes.storage(x) for node in graph.nodes for x in nodes.written_by(node)}
    constants = (attrgetter(str(x.target))(module) for x in graph.find_nodes(op="get_attr"))
    replay = cudagraphify(
        lambda inputs: list(program(inputs)),
        list(static),
        device_index=device,
        stack_traces=get_stack_traces(module),
        is_backward=is_backward,
        is_inference=is_inference,
        constants=tuple(x for x in constants if isinstance(x, torch.Tensor)),
        placeholders=cudagraph_utils.get_placeholder_info(graph),
        mutated_input_idxs=tuple(
            place for place, x in enumerate(nodes.placeholders(graph)) if x in written
        ),
    )
    return _boxed(lambda inputs: (program if is_watched() else replay)(inputs))


def _boxed(run: Run) -> Run:
    run._boxed_call = True  # type: ignore[attr-defined]
    return run
