"""Integer arithmetic on sizes and indices, kept in a canonical form.

An index is a sum of atoms with integer coefficients. An atom is a leaf (a size, an axis, a loop
variable), a product of atoms, or a quotient, residue, minimum or maximum that would not simplify.
Division rounds down, and division by zero gives zero, so that empty tensors need no special case.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from math import gcd, inf, lcm

from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import FALSE, TRUE, Expr

Index = Expr | int
Terms = dict[Expr, int]  # atom -> coefficient; the constant is the coefficient of ONE

# Ops whose last argument is an extent, and whose value lies in [0, extent).
RANGED = frozenset({"root", "phantom", "outer", "inner", "join", "var", "lane", "clamped"})


def lift(x: Index) -> Expr:
    return x if isinstance(x, Expr) else Expr("const", DataType.Index, value=int(x))


ZERO, ONE = lift(0), lift(1)


def size(number: int) -> Expr:
    """A symbolic size, bound by the arguments of a call. With a negative number, it may be too."""
    return Expr("size", DataType.Index, value=number)


def argument(number: int, limit: int) -> Expr:
    """A size in [1, limit] that a kernel takes as an argument."""
    return Expr("argument", DataType.Index, value=(number, limit))


def var(name: str, extent: Index) -> Expr:
    """The variable of a loop, or a thread's or block's own index."""
    return Expr("var", DataType.Index, (lift(extent),), name)


def clamped(value: Expr, extent: Index) -> Expr:
    """An int64 datum used as an index, clamped to [0, extent)."""
    assert value.dtype is DataType.Int
    return Expr("clamped", DataType.Index, (value, lift(extent)))


def constant(x: Expr) -> int | None:
    """The value of `x`, if it is known."""
    return x.value if x.op == "const" else None


def terms(x: Expr) -> Terms:
    if x.op == "linear":
        return dict(zip(x.args, x.value, strict=True))
    if x.op == "const":
        return {ONE: x.value} if x.value else {}
    return {x: 1}


def from_terms(sum_: Terms) -> Expr:
    sum_ = {atom: coefficient for atom, coefficient in sum_.items() if coefficient}
    if (rejoined := _rejoin(sum_)) is not None:
        return rejoined
    if sum_.keys() <= {ONE}:
        return lift(sum_.get(ONE, 0))
    atoms = sorted(sum_, key=lambda atom: (atom is ONE, -abs(sum_[atom]), atom.rank))
    if len(atoms) == 1 and sum_[atoms[0]] == 1:
        return atoms[0]
    return Expr("linear", DataType.Index, tuple(atoms), tuple(sum_[atom] for atom in atoms))


def _rejoin(sum_: Terms) -> Expr | None:
    """x // d * d + x % d = x, and x // d % e * d + x % d = x % (d * e)."""
    for low, scale in sum_.items():
        if low.op != "residue" or (d := constant(low.args[1])) is None:
            continue
        x = low.args[0]
        quotient = floordiv(x, d)
        for high, coefficient in sum_.items():
            if coefficient != scale * d:
                continue
            if high is quotient:
                whole = x
            elif high.op == "residue" and high.args[0] is quotient:
                whole = mod(x, mul(d, high.args[1]))
            else:
                continue
            return add(from_terms({**sum_, low: 0, high: 0}), mul(whole, scale))
    return None


def add(*addends: Index) -> Expr:
    total: Terms = {}
    for addend in addends:
        for atom, coefficient in terms(lift(addend)).items():
            total[atom] = total.get(atom, 0) + coefficient
    return from_terms(total)


def sub(a: Index, b: Index) -> Expr:
    return add(a, mul(b, -1))


def mul(*factors: Index) -> Expr:
    product: Terms = {ONE: 1}
    for factor in factors:
        expanded: Terms = {}
        for b, k in terms(lift(factor)).items():
            for a, j in product.items():
                atom = b if a is ONE else a if b is ONE else _monomial(_factors(a) + _factors(b))
                expanded[atom] = expanded.get(atom, 0) + j * k
        product = expanded
    return from_terms(product)


def _factors(atom: Expr) -> list[Expr]:
    return [] if atom is ONE else list(atom.args) if atom.op == "product" else [atom]


def _monomial(factors: list[Expr]) -> Expr:
    if len(factors) < 2:
        return factors[0] if factors else ONE
    return Expr("product", DataType.Index, tuple(sorted(factors, key=lambda atom: atom.rank)))


def floordiv(x: Index, d: Index) -> Expr:
    return _divmod(lift(x), lift(d))[0]


def mod(x: Index, d: Index) -> Expr:
    return _divmod(lift(x), lift(d))[1]


def ceildiv(x: Index, d: Index) -> Expr:
    quotient, residue = _divmod(lift(x), lift(d))
    return quotient if residue is ZERO else floordiv(add(x, d, -1), d)


@lru_cache(maxsize=1 << 14)
def _divmod(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    d = constant(divisor)
    if d is None:
        return _divmod_symbolic(x, divisor)
    if d == 0:
        return ZERO, ZERO
    if d < 0:
        quotient, residue = _divmod(mul(x, -1), lift(-d))
        return quotient, mul(residue, -1)
    whole, rest = _separate(terms(x), d)
    low, high = bounds(rest)
    if high - low < d and low // d == high // d:
        return add(whole, int(low // d)), add(rest, -int(low // d) * d)
    for g, coarse, fine in _digits(rest, d):
        # (g * a + b) // (g * e) = a // e, where 0 <= b < g
        quotient, residue = _divmod(coarse, lift(d // g))
        return add(whole, quotient), add(mul(residue, g), fine)
    quotient = Expr("quotient", DataType.Index, (rest, divisor))
    residue = Expr("residue", DataType.Index, (rest, divisor))
    if rest.op in ("quotient", "residue") and (e := constant(rest.args[1])) is not None:
        y = rest.args[0]
        if rest.op == "quotient":
            quotient = floordiv(y, e * d)
        elif e % d == 0:
            quotient, residue = mod(floordiv(y, d), e // d), mod(y, d)
    return add(whole, quotient), residue


def _divmod_symbolic(x: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    if x is divisor:
        return ONE, ZERO
    whole: Terms = {}
    rest = terms(x)
    if len(divisor_terms := terms(divisor)) == 1:
        ((unit, scale),) = divisor_terms.items()
        for atom, coefficient in terms(x).items():
            factors, needed = _factors(atom), _factors(unit)
            if coefficient % scale == 0 and all(
                factors.count(f) >= needed.count(f) for f in needed
            ):
                for factor in needed:
                    factors.remove(factor)
                whole[_monomial(factors)] = rest.pop(atom) // scale
    residue = from_terms(rest)
    if residue is ZERO or (bounds(residue)[0] >= 0 and less(residue, divisor) is TRUE):
        return from_terms(whole), residue
    operands = (x, divisor)
    return Expr("quotient", DataType.Index, operands), Expr("residue", DataType.Index, operands)


def _separate(sum_: Terms, g: int) -> tuple[Expr, Expr]:
    """`a` and `b` such that the sum is g * a + b, with all that g divides in `a`."""
    whole = {atom: k // g for atom, k in sum_.items() if k % g == 0 or atom is ONE}
    rest = {atom: k % g if atom is ONE else k for atom, k in sum_.items() if k % g}
    return from_terms(whole), from_terms(rest)


def _digits(x: Expr, multiple: int) -> Iterator[tuple[int, Expr, Expr]]:
    """Each (g, a, b), largest g first, such that g divides `multiple`, x = g * a + b and b < g."""
    sum_ = terms(x)
    g = multiple
    for atom, coefficient in sum_.items():
        if atom is ONE or (g := gcd(g, coefficient)) == 1:
            return
        coarse, fine = _separate(sum_, g)
        low, high = bounds(fine)
        if low >= 0 and high < g:
            yield g, coarse, fine


def minimum(a: Index, b: Index) -> Expr:
    return _extremum("least", lift(a), lift(b))


def maximum(a: Index, b: Index) -> Expr:
    return _extremum("greatest", lift(a), lift(b))


def _extremum(op: str, a: Expr, b: Expr) -> Expr:
    for small, large in ((a, b), (b, a)):
        if less(large, small) is FALSE:
            return small if op == "least" else large
    return Expr(op, DataType.Index, tuple(sorted((a, b), key=lambda x: x.rank)))


def less(a: Index, b: Index) -> Expr:
    """The condition a < b."""
    return negative(sub(a, b))


@lru_cache(maxsize=1 << 14)
def negative(x: Expr) -> Expr:
    """The condition x < 0, which is how every inequality of indices is stored."""
    low, high = bounds(x)
    if high < 0 or bounds(_largest(x))[1] < 0:
        return TRUE
    if low >= 0 or bounds(_largest(mul(x, -1)))[1] <= 0:
        return FALSE
    for _, coarse, _ in _digits(x, 0):
        return negative(coarse)  # g * a + b < 0 just when a < 0, where 0 <= b < g
    return Expr("negative", DataType.Bool, (x,))


def _largest(x: Expr) -> Expr:
    """An upper bound of `x` that keeps symbolic extents, so that they can cancel."""

    def top(atom: Expr) -> Expr:
        return add(atom.args[-1], -1) if atom.op in RANGED else atom

    return add(*(mul(top(atom) if k > 0 else atom, k) for atom, k in terms(x).items()))


def equal(a: Index, b: Index) -> Expr:
    return all_of(less(a, add(b, 1)), less(b, add(a, 1)))


def within(x: Index, extent: Index) -> Expr:
    """The condition 0 <= x < extent."""
    return all_of(less(-1, x), less(x, extent))


def all_of(*conditions: Expr) -> Expr:
    """The conjunction of `conditions`."""
    parts = dict.fromkeys(part for condition in conditions for part in conjuncts(condition))
    if FALSE in parts:
        return FALSE
    if len(parts) < 2:
        return next(iter(parts), TRUE)
    return Expr("all", DataType.Bool, tuple(sorted(parts, key=lambda part: part.rank)))


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    return () if condition is TRUE else condition.args if condition.op == "all" else (condition,)


def bounds(x: Expr) -> tuple[float, float]:
    """The least and the greatest value that `x` may take; either may be infinite."""
    if x.bounds is None:
        x.bounds = _bounds(x)
    return x.bounds


def _bounds(x: Expr) -> tuple[float, float]:
    if x.op in RANGED:
        return 0, max(0, bounds(x.args[-1])[1] - 1)
    match x.op:
        case "const":
            return x.value, x.value
        case "size":
            return 0 if x.value >= 0 else -inf, inf
        case "argument":
            return 1, x.value[1]
        case "linear":
            spans = [_times(bounds(atom), (k, k)) for atom, k in terms(x).items()]
            return sum(low for low, _ in spans), sum(high for _, high in spans)
        case "product":
            span: tuple[float, float] = (1, 1)
            for factor in x.args:
                span = _times(span, bounds(factor))
            return span
        case "least" | "greatest":
            pick = min if x.op == "least" else max
            (a, b), (c, d) = map(bounds, x.args)
            return pick(a, c), pick(b, d)
        case "quotient" | "residue" if bounds(x.args[1])[0] >= 0:
            (low, high), (least, most) = map(bounds, x.args)
            if x.op == "residue":
                return 0, max(0, min(most - 1, high if low >= 0 else inf))
            if least == most:
                return _floor(low, least), _floor(high, least)
            return min(low, 0), max(0, _floor(high, max(least, 1)))
    return -inf, inf


def _times(a: tuple[float, float], b: tuple[float, float]) -> tuple[float, float]:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _floor(x: float, d: float) -> float:
    return x if abs(x) == inf else x // d


def alignment(x: Expr) -> int:
    """A number that is sure to divide `x`; 0 if `x` is zero."""
    found = gcd(*terms(x).values())
    for atom, k in terms(x).items():
        if atom.op == "residue" and k < 0 and (d := constant(atom.args[1])):  # as in y - y % d
            found = lcm(found, gcd(k * d, *terms(_congruent(x, k * d)).values()))
    return found


def _congruent(x: Expr, modulus: int) -> Expr:
    """`x` without the residues that change it only by multiples of `modulus`."""
    parts = []
    for atom, k in terms(x).items():
        d = constant(atom.args[1]) if atom.op == "residue" else None
        is_needless = d and k * d % modulus == 0
        parts.append(_congruent(mul(atom.args[0], k), modulus) if is_needless else mul(atom, k))
    return add(*parts)
