"""`bench`: checks some ways to compute one thing, and then races them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fuser_dsl.display.timings import race
from fuser_dsl.errors import FuserError, InputError
from fuser_dsl.reference.comparison import mismatch
from fuser_dsl.runtime import timing
from fuser_dsl.runtime.timing import Timing
from fuser_dsl.testing import checking
from fuser_dsl.testing.checking import Function, Subject


class Timings(dict[str, Timing]):
    """Each rival's timing by its name. It prints as a table."""

    def _repr_html_(self) -> str:
        first = next(iter(self.values()))
        rivals = {name: (taken.seconds, f"±{taken.spread:.1%}") for name, taken in self.items()}
        return race(rivals, first.seconds * (first.share_of_limit or 0))

    def __repr__(self) -> str:
        width = max(len(str(name)) for name in self)
        return "\n".join(f"{name!s:<{width}}  {taken}" for name, taken in self.items())


def bench(
    rivals: Mapping[str, Subject], args: Sequence[Any], reference: Function | None = None
) -> Timings:
    """Times definitions, fused functions and plain functions side by side, on copies of `args`.

    Each must first match `reference` in float64, which by default is the first rival's math.
    Every timing has `seconds`, `spread` and `share_of_limit`.
    """
    if not isinstance(rivals, Mapping) or not rivals:
        raise InputError('bench takes its rivals by name, as in bench({"mine": fd}, [x]).')
    args = checking.as_arguments(args)
    functions = {name: checking.as_function(rival) for name, rival in rivals.items()}
    expected = None
    for name, function in functions.items():
        actual = checking.results(function, args)
        expected = expected or checking.expectations(rivals[name], args, reference)
        if fault := mismatch(actual, *expected, checking.labels(len(actual), args)):
            source = "the reference" if reference else f"the math of {next(iter(rivals))!r}"
            raise FuserError(f"{name!r} does not match {source}, so nothing was timed: {fault}.")
    with torch.no_grad():
        timings = timing.race(functions, args, traffic=timing.traffic((), actual))
    return Timings({name: timings[name] for name in rivals})
