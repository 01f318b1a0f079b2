"""Works out which sizes of a fusion are the same, and what each call must check."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir import index
from fuser_dsl.ir.expr import FALSE, TRUE, Expr, postorder
from fuser_dsl.ir.math import Requirement
from fuser_dsl.ir.rewrite import Rewriter


@dataclass(frozen=True)
class Equalities:
    """Sizes known to be equal. `resolve` writes them all the same way, so that their axes match.

    A symbol is replaced outright: the input that it came from then checks the equality. Two
    compound sizes need a requirement, which must therefore be spelled with `substitute` alone.
    """

    symbols: dict[Expr, Expr] = field(default_factory=dict)
    compounds: tuple[tuple[Expr, Expr], ...] = ()

    @cached_property
    def substitute(self) -> Rewriter:
        return Rewriter(self.symbols)

    @cached_property
    def _respell(self) -> Rewriter:
        spelling: dict[Expr, Expr] = {}
        for pair in self.compounds:
            a, b = Rewriter(spelling).each(self.substitute.each(pair))
            old, new = sorted((a, b), key=lambda x: -len(postorder([x])))
            if old.args and old is not new:
                spelling = _replacing(spelling, old, new)
        return Rewriter(spelling)

    def resolve(self, x: Expr) -> Expr:
        x = self.substitute(x) if self.symbols else x
        return self._respell(x) if self.compounds else x

    def without(self, symbol: Expr, value: Expr) -> Equalities:
        return replace(self, symbols=_replacing(self.symbols, symbol, value))

    def joining(self, a: Expr, b: Expr) -> Equalities:
        return replace(self, compounds=(*self.compounds, (a, b)))


def _replacing(known: dict[Expr, Expr], old: Expr, new: Expr) -> dict[Expr, Expr]:
    rewrite = Rewriter({old: new})
    return {size: rewrite(value) for size, value in known.items()} | {old: new}


class Sizes:
    def __init__(self) -> None:
        self.count = 0
        self.equalities = Equalities()
        self.requirements: dict[Expr, Requirement] = {}  # by condition
        self.labels: dict[Expr, str] = {}  # of symbols, for messages

    def new(self, signed: bool = False) -> Expr:
        self.count += 1
        return index.size(-self.count if signed else self.count - 1)

    def resolve(self, x: Expr) -> Expr:
        return self.equalities.resolve(x)

    def require(self, condition: Expr, message: str, *shown: Expr) -> None:
        """Makes every call check `condition`. Each {} in `message` shows one of `shown`."""
        condition = self.resolve(condition)
        if condition is FALSE:
            raise DefinitionError(message.format(*(self.spelled(self.resolve(x)) for x in shown)))
        if condition is not TRUE:
            self.requirements.setdefault(condition, Requirement(condition, message, shown))

    def unify(self, a: Expr, b: Expr, message: str) -> Expr:
        """Declares two sizes equal, and returns the one to use. `message` has a {} for each."""
        a, b = self.resolve(a), self.resolve(b)
        if a is b:
            return a
        symbols = (x for x in (a, b) if x.op == "size")
        for old in sorted(symbols, key=lambda x: (x.value >= 0, -abs(x.value))):
            new = b if old is a else a
            if old not in postorder([new]):
                self.equalities = self.equalities.without(old, new)
                return self.resolve(new)
        self.require(index.equal(a, b), message, a, b)
        self.equalities = self.equalities.joining(a, b)
        return self.resolve(a)

    def checks(self) -> tuple[Requirement, ...]:
        substitute = self.equalities.substitute
        return tuple(
            Requirement(substitute(check.condition), check.message, substitute.each(check.shown))
            for check in self.requirements.values()
            if substitute(check.condition) is not TRUE
        )

    def spelled(self, x: Expr) -> str:
        """A size or an index, as a user would write it."""

        def operand(part: Expr) -> str:
            compound = part.op in ("linear", "quotient", "residue")
            return f"({self.spelled(part)})" if compound else self.spelled(part)

        match x.op:
            case "size":
                return self.labels.get(x, f"size{x.value}")
            case "linear":
                terms = (
                    str(k) if a is index.ONE else {1: "", -1: "-"}.get(k, f"{k} * ") + operand(a)
                    for a, k in index.terms(x).items()
                )
                return " + ".join(terms).replace("+ -", "- ")
            case "product" | "quotient" | "residue":
                sign = {"product": " * ", "quotient": " // ", "residue": " % "}[x.op]
                return sign.join(map(operand, x.args))
            case "least" | "greatest":
                operands = ", ".join(map(self.spelled, x.args))
                return f"{'min' if x.op == 'least' else 'max'}({operands})"
        return str(x.value)


def literal(text: str) -> str:
    """`text` as a part of a requirement's message that shows no size."""
    return text.replace("{", "{{").replace("}", "}}")
