"""Runs one random schedule on one back end, and shrinks it if it fails."""

import json
import random
import re
import tempfile
import traceback
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from fuser_dsl import FusionDefinition, ScheduleError, ops, reference, schedule
from fuser_dsl.codegen import compiler
from fuser_dsl.display.loops import loop_nest
from fuser_dsl.display.source import schedule_source
from fuser_dsl.ir.problem import H100
from fuser_dsl.ir.schedule import Step
from fuser_dsl.lowering import lower
from fuser_dsl.planning import registry
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.runtime import kernels
from fuser_dsl.runtime.verification import longest_chain
from support import emulator
from support.fuzzing import features
from support.fuzzing.families import FAMILIES
from support.fuzzing.fusions import Drawing, Value, eagerly, sample
from support.fuzzing.steps import RECIPES, SCAN_RECIPES, STENCIL_RECIPES, Scheduling
from support.simulator import simulate

# The simulator runs a CUDA program's loop nest, and the emulator its text.
# "nvrtc" compiles for CUDA and runs nothing.
BACK_ENDS = ("cpu", "simulator", "emulator", "cuda", "nvrtc")
MAX_WORK = {
    "simulator": 400_000,
    "emulator": 20_000_000,
}  # statements run, beyond which a schedule is cut short
MAX_STATEMENTS = 1500  # after unrolling, likewise


@dataclass(frozen=True)
class Case:
    values: tuple[Value, ...]
    outputs: tuple[Value, ...]
    dynamic: tuple[int, ...] = ()  # the symbolic sizes that the kernel takes as arguments
    steps: tuple[str, ...] = ()

    def definition(self):
        def line(v):
            made = v.ours if re.fullmatch(r"[\w.]+\([^()]*\)", v.ours) else f"({v.ours})"
            return f"{v} = {made}" + ("" if v.shape is None else f".named({v.name!r})")

        lines = [*map(line, self.values), *(f"fd.add_output({v})" for v in self.outputs)]
        return "\n    ".join(["with FusionDefinition() as fd:", *lines])

    def opening(self, back_end):
        arguments = ", ".join(v.argument for v in self.values if v.argument)
        problem = f"problem_of(fd, args, {back_end!r}, {list(self.dynamic)})"
        return f"{self.definition()}\nargs = [{arguments}]\nproblem = {problem}"

    def script(self, back_end):
        header = "from support.fuzzing.trials import *"
        check = f"check(fd, args, {back_end!r}, {list(self.dynamic)})"
        return "\n".join([header, self.opening(back_end), *self.steps, check])

    def start(self, back_end):
        names = {"FusionDefinition": FusionDefinition, "ops": ops, "schedule": schedule}
        names |= {"torch": torch, "sample": sample}
        names |= {"problem_of": problem_of, "use_scheduler": use_scheduler}
        exec(self.opening(back_end), names)
        return names


@dataclass
class Outcome:
    seed: int
    accepted: bool = False
    counts: Counter = field(default_factory=Counter)  # of steps, and the features it had
    kind: str | None = None  # of failure; equal for those that are likely to be one bug
    report: str = ""


def trial(seed, back_end, mode="hand", shrink=lambda kind: True):
    generator, outcome = random.Random(seed), Outcome(seed)
    choose, weights, most = MODES[mode]
    family = generator.choices(list(weights), list(weights.values()))[0]
    drawing = Drawing(
        generator, most * (1 if back_end == "simulator" else generator.choice([1, 16]))
    )
    values, outputs = drawing.draw(FAMILIES[family])
    dynamic = [n for n in range(6) if drawing.chance(0.5)] if drawing.chance(0.7) else []
    case, steps = Case(tuple(values), tuple(outputs), tuple(dynamic * drawing.symbolic)), []
    try:
        names = case.start(back_end)
        fd = names["fd"]
        for line in choose(names, drawing, family):
            steps.append(line)
            if not _take(line, names):
                steps.pop()
                outcome.counts["steps refused"] += 1
        # Some schedules are refused only as a whole. What is left of them is still worth running.
        while (program := _lowered(fd, names["args"], back_end, case.dynamic)) is None:
            outcome.counts["schedules cut short"] += 1
            if not (taken := len(fd._history.steps)) or mode == "schedulers":
                return outcome
            steps.append(f"fd.undo({generator.randint(1, (taken + 3) // 4)})")
            exec(steps[-1], names)
        if not fd._history.steps:
            return outcome
        _verify(case, names, back_end, program)
    except Exception as error:
        case, outcome.kind = replace(case, steps=tuple(steps)), kind_of(error)
        if shrink(outcome.kind):
            case, error = _shrunk(case, back_end, error)
        frames = traceback.format_exception(error, limit=-3, chain=False)
        outcome.report = f"# seed {seed}\n{case.script(back_end)}\n{''.join(frames)}"
        return outcome
    outcome.accepted = True
    outcome.counts["steps taken"] += len(fd._history.steps)
    outcome.counts.update(features.of(fd._history.schedule, program))
    outcome.counts.update(re.findall(r"^use_scheduler\(fd, problem, '(\w+)'", "".join(steps)))
    return outcome


def survey(seeds, back_end, mode):
    """Counts what was accepted, and fails at the first failure."""
    counts = Counter()
    for seed in seeds:
        outcome = trial(seed, back_end, mode)
        if outcome.kind:
            raise AssertionError(outcome.report)
        counts += outcome.counts + Counter(accepted=outcome.accepted)
    print(f"Of {len(seeds)} schedules: {dict(counts.most_common())}")
    return counts


def _by_hand(names, drawing, family):
    special = {"stencil": STENCIL_RECIPES, "image": STENCIL_RECIPES, "scans": SCAN_RECIPES}
    recipes = special.get(family, RECIPES)
    return Scheduling(names["fd"], drawing.random, drawing.softmaxes).lines(recipes)


def _by_a_scheduler(names, drawing, _):
    """One that accepts, with its suggestion or with other params from its space."""
    problem, generator = names["problem"], drawing.random
    willing = [s for s in registry.schedulers().values() if not registry.refusal(s, problem)]
    if willing:
        # The first is the one that would be used, and the least often willing.
        scheduler = willing[0] if drawing.chance(0.7) else generator.choice(willing)
        share = generator.choice([0, 0, 0.4, 1, 1])
        space = scheduler.space(problem).items()
        params = {name: generator.choice(xs) for name, xs in space if drawing.chance(share)}
        yield f"use_scheduler(fd, problem, {scheduler.name!r}, {params})"


def use_scheduler(fd, problem, name, params):
    """A scheduler may refuse params that it did not suggest, and sizes that it cannot see."""
    scheduler = registry.schedulers()[name]
    if registry.refusal(scheduler, problem):
        return
    try:
        scheduled = scheduler.apply(problem, replace(scheduler.suggest(problem), **params))
        lower(scheduled, problem)
    except ScheduleError as error:
        assert params or problem.dynamic, f"{name} refuses its own suggestion: {error}"
        raise
    fd._history.adopt(scheduled)


# Who schedules, the weights of the families of fusions, and the most elements in a simulated input.
MODES = {
    "hand": (_by_hand, {"any": 38, "stencil": 8, "rows": 2, "gradient": 1, "empty": 1}, 1500),
    "writes": (_by_hand, {"scans": 3, "updates": 3, "ragged": 2, "selection": 1}, 1500),
    "siblings": (_by_a_scheduler, {"optimizer": 2, "heads": 1}, 5000),
    "stencils": (_by_hand, {"stencil": 2, "image": 1}, 1500),
    "schedulers": (_by_a_scheduler, dict.fromkeys(FAMILIES, 4) | {"empty": 1}, 5000),
}


def check(fd, args, back_end, dynamic=(), expected=None, program=None):
    """Runs the schedule of `fd`, and compares it with the reference, and that with `expected`."""
    math = fd._history.schedule.original
    wanted = reference.evaluate(math, args)
    rough = reference.evaluate(math, args, float64=False)
    if expected is not None:
        _compare("the reference", wanted, expected, rough)
    if (results := execute(fd, args, back_end, dynamic, program)) is not None:
        assert [x.dtype for x in results] == [x.dtype for x in rough]
        _compare("the kernel", results, wanted, rough, _serial_drift(fd, args, back_end))


def _serial_drift(fd, args, back_end):
    """The relative error to allow where a schedule has one accumulator add over 1024 values."""
    longest = longest_chain(fd._history.schedule, problem_of(fd, args, back_end, ()))
    return longest * 2.0**-25 if longest > 1024 else 0  # half of the worst case


def execute(fd, args, back_end, dynamic=(), program=None):
    """The outputs of `fd` as scheduled, on the CPU."""
    scheduled, problem = fd._history.schedule, problem_of(fd, args, back_end, dynamic)
    args = _placed(args, back_end)
    if back_end == "simulator":
        return simulate(program or lower(scheduled, problem), problem, args)
    if back_end == "nvrtc":
        with tempfile.TemporaryDirectory() as directory:
            compiler.build(program or lower(scheduled, problem), Path(directory, "kernel.so"))
        return None
    # A second run shows what the first left behind, and that the bits repeat.
    if back_end == "emulator":
        runs = [emulator.compiled(program or lower(scheduled, problem), problem)] * 2
    else:
        poisoned = kernels.compiled(scheduled, problem, poison=True)
        runs = poisoned, poisoned if problem.dynamic else fd.manual_execute
    first, second = ([x.cpu() for x in run(args)] for run in runs)
    torch.testing.assert_close(second, first, rtol=0, atol=0, equal_nan=True)
    return first


def _placed(args, back_end):
    def moved(x):
        flat = x.as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
        return flat.cuda().as_strided(x.shape, x.stride(), x.storage_offset())

    return [moved(x) if back_end == "cuda" and torch.is_tensor(x) else x for x in args]


def problem_of(fd, args, back_end, dynamic):
    target = H100 if back_end in ("simulator", "emulator", "nvrtc") else None
    problem = problem_for(fd._history.schedule.original, _placed(args, back_end), target)
    sizes = [(s, 2 * n + 9) for s, n in problem.sizes.items() if s.value in dynamic and n > 0]
    return replace(problem, dynamic=tuple(sizes))


def _compare(what, results, wanted, rough, drift=0):
    """Allows a few times the error that PyTorch makes in the types that the math names."""
    for number, (result, want, own) in enumerate(zip(results, wanted, rough, strict=True)):
        rtol = atol = 0
        if own.is_floating_point() and own.numel():
            rtol = 2 * torch.finfo(own.dtype).eps
            error = (own - want).nan_to_num(0, 0, 0).abs().max() * (own.itemsize > 2)
            atol = float(1e-4 + (2e-6 + drift) * want.nan_to_num(0, 0, 0).abs().max() + 20 * error)
        torch.testing.assert_close(
            result.to(want.dtype),
            want,
            rtol=rtol,
            atol=atol,
            equal_nan=True,
            msg=f"{what} is wrong, in output {number}\n{{}}".format,
        )


def _take(line, names):
    """Whether the call is accepted. One that is not must change nothing."""
    history = names["fd"]._history
    before = history.schedule
    try:
        exec(line, names)
    except ScheduleError:
        assert history.schedule is before and history.steps == before.steps, "a refusal had effect"
        return False
    return True


def _lowered(fd, args, back_end, dynamic):
    """The program, unless it is refused or would take too long."""
    problem = problem_of(fd, args, back_end, dynamic)
    with suppress(ScheduleError):
        program = lower(fd._history.schedule, problem)
        statements, work = features.cost(program, problem)
        if statements <= MAX_STATEMENTS and work <= MAX_WORK.get(back_end, 10**8):
            return program
    return None


def _verify(case, names, back_end, program):
    fd, args = names["fd"], names["args"]
    values = eagerly(case.values, args, torch.float64)
    check(fd, args, back_end, case.dynamic, [values[v.name] for v in case.outputs], program)

    scheduled = fd._history.schedule
    stored = json.loads(json.dumps([(step.primitive, step.arguments) for step in scheduled.steps]))
    assert tuple(Step(*step) for step in stored) == scheduled.steps, "JSON changes the steps"
    fresh, text = case.start(back_end), loop_nest(scheduled)
    exec(schedule_source(scheduled), fresh)
    fresh["by_hand"](fresh["fd"], None)
    assert loop_nest(fresh["fd"]._history.schedule) == text, "schedule_source does not replay"


def kind_of(error):
    frame = traceback.extract_tb(error.__traceback__)[-1]
    particulars = r"\S*\d\S*|buffer \S+|(thread|element|block) \S+|[^a-zA-Z ]|\bof\b"
    words = re.sub(particulars, "", str(error).split("\n")[0]).split()
    cause = " ".join(words[:12]) if isinstance(error, AssertionError | ScheduleError) else ""
    return f"{type(error).__name__} in {Path(frame.filename).stem}.{frame.name} {cause}".strip()


def _failure(case, back_end):
    try:
        names = case.start(back_end)
        if all(_take(line, names) for line in case.steps) and (
            program := _lowered(names["fd"], names["args"], back_end, case.dynamic)
        ):
            _verify(case, names, back_end, program)
    except Exception as error:
        return error
    return None


def _shrunk(case, back_end, error):
    kind, shrinking = kind_of(error), True
    while shrinking:
        shrinking, tried = False, 0
        while smaller := next(iter(_smaller(case)[tried:]), None):
            if (found := _failure(smaller, back_end)) and kind_of(found) == kind:
                case, error, shrinking = smaller, found, True
            else:
                tried += 1
    return case, error


def _smaller(case):
    """Each case that has one thing less, the likeliest first."""

    def without(items):
        return [items[:n] + items[n + 1 :] for n in reversed(range(len(items)))]

    def giving(outputs):
        needed = {v.name for v in outputs}
        for value in reversed(case.values):
            if value.name in needed:
                needed.update(re.findall(r"\b[xt]\d+\b", value.ours))
        values = tuple(v for v in case.values if v.name in needed)
        return replace(case, values=values, outputs=outputs)

    computed = [v for v in case.values[:-1] if not v.argument and (v,) != case.outputs]
    return [
        *(replace(case, dynamic=()) for _ in case.dynamic[:1]),
        *(replace(case, steps=case.steps[:n]) for n in range(0, len(case.steps), 4)),
        *(replace(case, steps=steps) for steps in without(case.steps)),
        *(giving(outputs) for outputs in without(case.outputs) if outputs),
        *(giving((value,)) for value in computed),
    ]
