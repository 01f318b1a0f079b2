"""The target that a graph is prepared for, which `explain` may choose."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from fuser_dsl.ir.problem import Target
from fuser_dsl.planning.arguments import TargetLike, resolve_target

_asked_about: ContextVar[Target | None] = ContextVar("asked_about", default=None)


@contextmanager
def asking_about(target: TargetLike | None) -> Iterator[None]:
    """Has graphs prepared for that target, whatever device their tensors are on."""
    token = _asked_about.set(resolve_target(target) if target else None)
    try:
        yield
    finally:
        _asked_about.reset(token)


def target_of(device: torch.device) -> Target:
    return _asked_about.get() or resolve_target(device)
