"""Runs one random fusion at a real size, as the schedulers would, and compares it with float64.

It is drawn, planned and compiled without data. Only the run needs memory, and the largest runs
take turns, so that many processes can share one GPU.
"""

import fcntl
import random
import traceback
from collections import Counter, defaultdict
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from math import log2, prod

import torch
from sympy import nextprime

from fuser_dsl import FusionDefinition, ops, settings
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.planning.planner import Planner
from fuser_dsl.reference.comparison import fault_of
from fuser_dsl.runtime import binaries, evaluator, generalisation, kernels
from fuser_dsl.runtime.verification import longest_chain
from support import emulator
from support.fuzzing import features
from support.fuzzing.families import FAMILIES
from support.fuzzing.fusions import HALVES, Drawing, sample
from support.fuzzing.trials import Case, Outcome, kind_of

ELEMENTS = 1e5, 1e8
# The float64 reference takes up to 200 bytes an element. So many runs above that size go at once.
SMALL, TURNS = 6e6, 3
_SHAPES_SEEN = 0, generalisation.SPECIALISED, generalisation.SPECIALISED_ROWS
_NOTED = {"last block", "several launches", "dynamic size", "asynchronous copy", "wide access"}

_SCRIPT = """\
from support.fuzzing.large import *
{definition}
def arguments(sample):
    return [{arguments}]
check(fd, arguments, {back_end!r}, whole={whole}, shapes_seen={shapes_seen})
"""


def trial(seed, back_end, elements=ELEMENTS):
    generator, outcome, script = random.Random(seed), Outcome(seed), ""
    try:
        case, largest = _drawn(generator, *elements)
        script = _SCRIPT.format(
            definition=case.definition(),
            arguments=", ".join(v.argument for v in case.values if v.argument),
            back_end=back_end,
            whole=generator.random() < 0.5,
            shapes_seen=generator.choice(_SHAPES_SEEN),
        )
        *opening, call = script.splitlines()
        exec("\n".join(opening), names := {})
        outcome.counts = eval(call, names) + Counter([f"1e{len(str(largest)) - 1} elements"])
        outcome.accepted = True
    except torch.OutOfMemoryError:
        outcome.counts["out of memory"] += 1
    except Exception as error:
        frames = traceback.format_exception(error, limit=-3, chain=False)
        outcome.kind, outcome.report = kind_of(error), f"# seed {seed}\n{script}{''.join(frames)}"
    return outcome


def check(fd, arguments, back_end, whole, shapes_seen):
    """Returns what the kernels exercised. `whole` data are small integers, whose sums are exact."""
    math, device = fd._math(), "cpu" if back_end == "cpu" else "cuda"
    problem = problem_for(math, arguments(_without_data), device)
    program = Planner(problem, None, partial(_variant, shapes_seen)).program()
    counts = Counter()
    for launch in program.launches:
        counts[launch.choice.scheduler] += 1
        counts.update(features.of(launch.choice.schedule, launch.variant.program) & _NOTED)
    if back_end == "emulator":
        run, device = emulator.function_of(program), "cpu"
    elif back_end == "nvrtc":
        for launch in program.launches:
            binaries.library(launch.variant.program)
        return counts
    else:
        allocate = partial(kernels.poisoned, problem.target)
        run = evaluator.function_of(program, problem.target, allocate)
    largest = max(map(problem.elements, math.stages))
    chain = max([0, *(longest_chain(k.choice.schedule, k.problem) for k in program.launches)])
    with _turn() if largest > SMALL else nullcontext():
        device = torch.empty(0, device=device).device
        _compare(partial(run, device), math, arguments(partial(_filled, device, whole)), chain)
    return counts


def _compare(run, math, args, chain):
    first = run(*args)
    fault = fault_of(first, math, args, chain=chain)
    assert not fault, f"the kernels are wrong\n{fault}"
    # A second run shows what the first left behind. Only atomics may give it other bits.
    second = run(*args)
    if any(stage.update for stage in math.stages.values()):
        fault = fault_of(second, math, args, chain=chain)
        assert not fault, f"a second run is wrong\n{fault}"
        return
    for x, y in zip(first, second, strict=True):
        assert ((x == y) | ((x != x) & (y != y))).all(), "a second run differs"


def _variant(shapes_seen, problem, choice, scheduler):
    """The kernel that the runtime would take after so many shapes, in which every size changed."""

    def family():
        return generalisation._Family({(-n,) for n in range(shapes_seen)}, {}, set(problem.sizes))

    return generalisation._History(families=defaultdict(family)).variant(problem, choice, scheduler)


@contextmanager
def _turn():
    """A lock on a file is let go even if its process crashes."""
    settings.cache_dir().mkdir(exist_ok=True)
    attempts = [(n, fcntl.LOCK_NB) for n in range(TURNS)] + [(random.randrange(TURNS), 0)]
    for number, flags in attempts:
        with (settings.cache_dir() / f"turn-{number}").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | flags)
            except BlockingIOError:
                continue
            try:
                yield
            finally:
                torch.cuda.empty_cache()
            return


def _without_data(*described, nan=False, **options):
    with torch.device("meta"):
        return sample(*described, **options)


def _filled(device, whole, shape, dtype, seed, low=-4, high=4, nan=False, **layout):
    like = _without_data(shape, dtype, seed, **layout)
    generator = torch.Generator(device).manual_seed(seed)
    data = torch.empty(like.untyped_storage().nbytes() // like.itemsize, dtype=dtype, device=device)
    if whole or not dtype.is_floating_point:
        data.random_(low, high + 1, generator=generator)
    else:
        data.uniform_(low, high, generator=generator)
    if nan:
        data[torch.randint(len(data), (2,), generator=generator, device=device)] = torch.nan
    return data.as_strided(shape, like.stride(), like.storage_offset())


class _Drawing(Drawing):
    """Values may be of any magnitude, since the comparison works out what rounding can do."""

    def __init__(self, random, most, shape):
        super().__init__(random, most)
        self._first_shape, self._data["sample"] = shape, _without_data

    def input(self, shape, dtype=None, **options):
        if not self.values:
            shape, dtype = self._first_shape, self.random.choice([*HALVES, None, None, None])
        return super().input(shape, dtype, **options)

    def op(self, ours, eager, *operands, dtype=None, exact=True):
        exact = exact and all(x.exact for x in operands)
        return self.record(ours, eager, None, dtype or operands[0].dtype, exact)


def _drawn(generator, least, most):
    """A case, and the number of elements in its largest tensor."""
    families = [family for family in FAMILIES.values() if not (family.empty or family.copies)]
    while True:
        family = replace(generator.choice(families), least=0)
        shape = _shape(generator, generator.choice(family.ranks), least, most)
        with torch.device("meta"):
            values, outputs = _Drawing(generator, min(3 * prod(shape), most), shape).draw(family)
        if (largest := max(prod(v.shape or ()) for v in values)) <= most:
            return Case(tuple(values), tuple(outputs)), largest


def _shape(generator, rank, least, most):
    """Its size is log-uniform, and so is each axis's share of that."""
    while True:
        bits = generator.uniform(log2(least), log2(most))
        shares = [generator.expovariate(1) + 0.15 for _ in range(rank)]
        shape = [_awkward(generator, 2 ** (bits * share / sum(shares))) for share in shares]
        if least <= prod(shape) <= most:
            return shape


def _awkward(generator, about):
    """An extent near `about`: any, a prime, a multiple of a vector, or near a power of two."""
    n, power = round(about), 2 ** round(log2(about))
    choices = [n, nextprime(n), n - n % -8, n - n % -64, power, power - 1, power + 1]
    return max(1, generator.choice(choices))


__all__ = ["FusionDefinition", "check", "ops", "torch"]  # what a script uses
