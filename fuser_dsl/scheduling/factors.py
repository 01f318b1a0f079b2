"""The factors of matrix products: which stages they are, and how they lie in memory."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import takewhile
from math import gcd

from fuser_dsl.analysis.inlining import fold, written_out
from fuser_dsl.analysis.instructions import factors
from fuser_dsl.analysis.products import is_product
from fuser_dsl.ir import axes, index
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import TRUE, Expr, find
from fuser_dsl.ir.math import Math, Stage
from fuser_dsl.ir.problem import MAX_ALIGNMENT, Problem
from fuser_dsl.ir.rewrite import Rewriter, substitute
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.scheduling.structure import tensor


def count_products(math: Math) -> int:
    """A quick upper bound: the library's, or else the sums of what may be two tensors' products."""
    stages = math.stages

    def multiplies(stage: Stage) -> bool:
        read = [stages[number] for number in stage.producers]
        return len(read) == 2 or any(x.op == "mul" and len(x.producers) == 2 for x in read)

    sums = (x for x in stages.values() if x.reduction and x.reduction.reducer == "sum")
    return sum(map(is_product, stages.values())) or sum(map(multiplies, sums))


def decomposed(fd: FusionDefinition) -> list[int]:
    """The sums of the library's products, taken back from it; or else those spelled out."""
    math = fd._history.schedule.math
    if library := [n for n, stage in math.stages.items() if is_product(stage)]:
        return [tensor(fd, number).decompose()._number for number in library]
    return [number for number in math.stages if _is_matrix_product(math, number)]


def factor_stages(math: Math, number: int) -> list[int]:
    """The stages behind the broadcasts and casts of a sum of products, if it is one."""
    stage = math.stages[number]
    if (reads := factors(stage)) and number < 0:  # a step has put its operands side by side
        return [read.value.stage for read in reads]
    if len(stage.producers) == 1 and math.stages[stage.producers[0]].is_elementwise:
        stage = fold(math, frozenset(stage.producers)).stages[number]

    def repeats(n: int) -> bool:
        moved, read = math.stages[n], move(math.stages[n])
        used = find("root", *read.args) if read else moved.axes
        unused = any(x not in used and axes.extent(x) is not index.ONE for x in moved.axes)
        return unused or (read is not None and read.dtype is not moved.dtypes[0])

    def behind(read: Expr) -> int:
        chain = list(sources(math, read.value.stage))
        return list(takewhile(lambda n: not repeats(n), reversed(chain)))[-1]

    return list(map(behind, factors(stage) or ()))


def cached(fd: FusionDefinition, factor: int, sums: Sequence[int]) -> int:
    """A new copy of a factor, which only those sums read."""
    math = fd._history.schedule.math
    theirs = [x for number in sums for x in factor_stages(math, number)]
    between = math.upstream(sums) - math.upstream(theirs)
    uses = [tensor(fd, number) for number in math.consumers[factor] if number in between]
    return tensor(fd, factor).cache_after(cached_uses=uses)._number


def move(stage: Stage) -> Expr | None:
    """The read of a stage that only moves or widens one tensor."""
    value = stage.values[0] if stage.is_elementwise else TRUE
    if value.op == "cast" and value.dtype is DataType.Float and value.args[0].dtype.is_narrow:
        value = value.args[0]
    return value if value.op == "read" and value.args[0] is TRUE else None


def sources(math: Math, number: int) -> Iterator[int]:
    """The stage, and each that it was moved or widened from."""
    yield number
    if read := move(math.stages[number]):
        yield from sources(math, read.value.stage)


def _is_matrix_product(math: Math, number: int) -> bool:
    """Each factor lacks an axis of the result, so each of its elements is used many times."""
    if not (behind := factor_stages(math, number)):
        return False
    stage = written_out(math, math.upstream([number]) - math.upstream(behind)).stages[number]
    real = {x for x in stage.axes if axes.extent(x) is not index.ONE}
    return all(real - set(find("root", *read.args)) for read in factors(stage) or stage.values)


def is_plain(math: Math, number: int) -> bool:
    """Whether the stage holds elements of an input, just as they are."""
    value = math.stages[number].values[0]
    is_read = value.op == "read" and value.args[0] is TRUE and not find("read", *value.args)
    return is_read and math.stages[value.value.stage].is_input


@lru_cache(maxsize=256)
def strides_along(
    problem: Problem, math: Math, number: int, terms: tuple[Expr, ...]
) -> tuple[list[int], int] | None:
    """Of an output, or of the input behind a plain stage, along each of its `terms`; or None.

    They come with a number of bytes that divides each address at which those terms are all zero.
    """
    stage, sizes = math.stages[number], {x: index.lift(n) for x, n in problem.sizes.items()}
    indices, source = stage.axes, number
    if number not in math.output_stages:
        if not is_plain(math, number):
            return None
        indices, source = stage.values[0].args[1:], stage.values[0].value.stage
    plain = Rewriter(sizes, axes.arithmetic)
    along = {x: index.var(f"d{n}", plain(axes.extent(x))) for n, x in enumerate(terms)}
    solved = axes.solve(along)
    at = Rewriter(sizes | {x: plain(solved.get(x, x)) for x in stage.axes}, axes.arithmetic)
    strides = Problem(math, problem.sizes, problem.layouts, problem.target).strides(source)
    offset = index.add(*map(index.mul, at.each(indices), strides))
    rest = substitute(offset, dict.fromkeys(along.values(), index.ZERO))
    steps = index.terms(index.sub(offset, rest))
    found = [steps.pop(variable, 0) for variable in along.values()]
    start = index.alignment(rest) * stage.dtypes[0].itemsize
    alignment = problem.layouts[source].alignment if source in problem.layouts else MAX_ALIGNMENT
    return None if steps else (found, gcd(start, alignment))


def contiguous_axis(problem: Problem, math: Math, number: int, *terms: Expr) -> Expr | None:
    """Which of those terms is contiguous in memory, if a bulk copy could take tiles along them."""
    found = strides_along(problem, math, number, terms)
    if found is None or found[1] % MAX_ALIGNMENT:
        return None
    strides = dict(zip(terms, found[0], strict=True))
    inner = next((term for term in reversed(terms) if strides[term] == 1), None)
    others = (strides[x] for x in terms if x is not inner and problem.value(axes.extent(x)) > 1)
    unit = MAX_ALIGNMENT // math.stages[number].dtypes[0].itemsize
    return inner if all(n > 0 and n % unit == 0 for n in others) else None
