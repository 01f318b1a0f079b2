"""A region as its graph's host calls it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from fuser_dsl.errors import FuserError
from fuser_dsl.ir.math import Math
from fuser_dsl.pytorch.regions import Region
from fuser_dsl.runtime.executor import Planned


class Runner(Protocol):
    """What runs the math of a region."""

    def __call__(self, args: Sequence[Any], device: torch.device) -> list[torch.Tensor]: ...

    def planned(self, args: Sequence[Any], device: torch.device) -> Planned: ...


class Fusion:
    def __init__(self, region: Region, math: Math, runner: Runner) -> None:
        self.__name__ = "fusion"  # in the host's source
        self.region, self.math, self.runner, self.device = region, math, runner, region.device

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        try:
            return self.runner(inputs, self.device)
        except Exception:
            with reporting(self.region):
                raise

    def plan(self, inputs: Sequence[Any]) -> Planned:
        return self.runner.planned(inputs, self.device)


@contextmanager
def reporting(region: Region) -> Iterator[None]:
    """Adds a script that reproduces it to any error that we did not raise on purpose."""
    try:
        yield
    except (FuserError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        note = "This is a bug in fuser-dsl. Please report it with this script:"
        error.add_note(f"{note}\n\n{region.script()}")
        raise
