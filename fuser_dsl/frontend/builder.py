"""Collects stages as a user declares them, and works out which sizes are the same."""

from __future__ import annotations

from dataclasses import replace

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import FALSE, TRUE, Expr, find
from fuser_dsl.ir.math import Math, Requirement, ScalarInput, Stage
from fuser_dsl.ir.rewrite import Rewriter, substitute
from fuser_dsl.ir.scalar import Ref


class Builder:
    """The mutable draft of a `Math`. Stages keep the numbers that `add` gives them."""

    def __init__(self) -> None:
        self.stages: dict[int, Stage] = {}
        self.inputs: list[int | ScalarInput] = []
        self.outputs: list[Ref] = []
        self.updates: dict[int, Ref] = {}
        self._requirements: list[Requirement] = []
        self._size_count = 0
        self._same_as: dict[Expr, Expr] = {}
        self.resolve = Rewriter()  # writes an expression in the sizes that remain
        self._math: Math | None = None

    @staticmethod
    def of(math: Math) -> Builder:
        """A draft that continues from `math`."""
        builder = Builder()
        builder.stages, builder.inputs = dict(math.stages), list(math.inputs)
        builder.outputs, builder.updates = list(math.outputs), dict(math.updates)
        builder._requirements = list(math.requirements)
        held = [x for n in math.inputs for x in _bound_sizes(math, n)]
        builder._size_count = 1 + max((size.value for size in find("size", *held)), default=-1)
        builder._math = math
        return builder

    def math(self) -> Math:
        """What has been declared so far: the same object until something changes."""
        if self._math is None:
            resolve = self.resolve
            self._math = Math(
                {number: stage.rewritten(resolve) for number, stage in self.stages.items()},
                tuple(
                    replace(x, size=resolve(x.size)) if isinstance(x, ScalarInput) and x.size else x
                    for x in self.inputs
                ),
                tuple(self.outputs),
                tuple(
                    Requirement(resolve(r.condition), r.message, resolve.each(r.shown))
                    for r in self._requirements
                ),
                dict(self.updates),
            )
        return self._math

    def changed(self) -> None:
        """Call after editing any public attribute."""
        self._math = None

    def add(self, stage: Stage) -> int:
        number = next(reversed(self.stages), -1) + 1
        self.stages[number] = stage
        self.changed()
        return number

    def new_size(self) -> Expr:
        self._size_count += 1
        return index.size(self._size_count - 1)

    def require(self, condition: Expr, message: str, *shown: Expr) -> None:
        """Makes every call check `condition`. Each {} in `message` shows one of `shown`."""
        condition, shown = self.resolve(condition), self.resolve.each(shown)
        if condition is FALSE:
            raise DefinitionError(
                message.format(*(x.value if x.op == "const" else "?" for x in shown))
            )
        if condition is not TRUE:
            self._requirements.append(Requirement(condition, message, shown))
            self.changed()

    def same_size(self, a: Expr, b: Expr, message: str) -> Expr:
        """Declares two sizes equal, and returns the one to use. `message` has a {} for each."""
        a, b = self.resolve(a), self.resolve(b)
        if a is b:
            return a
        symbols = sorted((x for x in (a, b) if x.op == "size"), key=lambda x: -x.value)
        for old in symbols:
            new = b if old is a else a
            if old not in find("size", new):
                known = {size: substitute(x, {old: new}) for size, x in self._same_as.items()}
                self._same_as = known | {old: new}
                self.resolve = Rewriter(self._same_as)
                self.changed()
                return new
        self.require(index.equal(a, b), message, a, b)
        return b if b.op == "const" else a


def _bound_sizes(math: Math, given: int | ScalarInput) -> tuple[Expr, ...]:
    if isinstance(given, int):
        return math.stages[given].shape
    return (given.size,) if given.size else ()
