"""The key under which a call finds its plan."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import cache

import torch

from fuser_dsl import settings
from fuser_dsl.ir.math import Math, ScalarInput
from fuser_dsl.planning.arguments import sharing_memory


def key_function(math: Math) -> Callable[..., Hashable]:
    """Maps the arguments to a key. Those with equal keys pass the same checks and share a plan."""
    tensors = "".join(f"x{n}, " for n, x in enumerate(math.inputs) if isinstance(x, int))
    more = [f"sharing_memory(({tensors}))"] if math.updates else []
    return _key_function(tuple(map(_key_text, math.inputs)), tuple(more))


def _key_text(given: int | ScalarInput) -> str:
    if isinstance(given, int):
        alignment = "(address := {x}.data_ptr()) and address % 16 + 1"  # null is apart
        return "{x}.shape, {x}.stride(), {x}.dtype, {x}.device, {x}.is_neg(), " + alignment
    if given.size is not None:
        return "type({x}), {x}"
    if given.value.dtype.is_integer:
        low, high = given.value.dtype.limits
        return f"type({{x}}), {low} <= {{x}} <= {high}"
    return "type({x})"


@cache
def _key_function(texts: tuple[str, ...], more: tuple[str, ...]) -> Callable[..., Hashable]:
    names = [f"x{place}" for place in range(len(texts))]
    parts = [text.format(x=name) for text, name in zip(texts, names, strict=True)]
    parts += more
    if not any(".shape" in text for text in texts):
        parts.append("default_device()")
    scope = {
        "state": settings.state,
        "threads": torch.get_num_threads,
        "default_device": torch.get_default_device,
        "sharing_memory": sharing_memory,
    }
    source = f"lambda {', '.join(['device', *names])}: (device, state(), threads(), "
    function: Callable[..., Hashable] = eval(f"{source}{', '.join(parts)})", scope)
    return function
