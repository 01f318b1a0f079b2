"""How AOTAutograd is set up, for `fuse` and the `torch.compile` backend alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._functorch import config
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule

from fuser_dsl.pytorch import rewrites
from fuser_dsl.pytorch.decompositions import decompositions

Compiler = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
Parts = tuple[GraphModule, GraphModule]


def settings() -> AbstractContextManager[Any]:
    """No saved tensor is ever overwritten, so `retain_graph=True` always works."""
    patched: AbstractContextManager[Any] = config.patch(donated_buffer=False)
    return patched


def options(
    forward: Compiler, backward: Compiler, part: Callable[..., Parts] | None = None
) -> dict[str, Any]:
    return {
        "fw_compiler": forward,
        "inference_compiler": forward,
        "bw_compiler": backward,
        "partition_fn": part or least_saved,
        "decompositions": decompositions(),
        "keep_inference_input_mutations": True,
    }


def least_saved(joint: GraphModule, inputs: Any, **given: Any) -> Parts:
    """Parts forward from backward where the least goes through memory."""
    rewrites.simplify(joint)
    joint.recompile()
    return min_cut_rematerialization_partition(joint, inputs, **given)


def inputs_saved(joint: GraphModule, inputs: Any, **given: Any) -> Parts:
    """Leaves forward as it is without gradients. Backward computes it again, if it is not random."""
    tags = (tag for node in joint.graph.nodes for tag in getattr(node.target, "tags", ()))
    is_random = torch.Tag.nondeterministic_seeded in tags
    with config.patch(activation_memory_budget=1.0 if is_random else 0.0):
        return least_saved(joint, inputs, **given)
