"""How many measurements the tuner needs, beside Optuna alone and random search.

    python benchmarks/search.py time spaces.json --device cuda     # times every legal point
    python benchmarks/search.py replay spaces.json --plot search.png

Replay measures nothing: each search looks its times up. The tuner's history holds only searches
of other shapes, of the same length as the one being judged.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import multiprocessing
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import torch

from fuser_dsl import ScheduleError, fuse, lowering, timing
from fuser_dsl.runtime.registry import schedulers
from fuser_dsl.runtime.store_records import Trial, hardware
from tuning.binaries import Binary, Kernel
from tuning.checking import Judge
from tuning.cli import reading
from tuning.features import kernel_features, param_features
from tuning.runner import Runner
from tuning.spaces import Candidate
from tuning.tasks import tasks_of
from tuning.workers import Failure, describe
from tuning.workloads import WORKLOADS

VERSION = 1
CLOSE = 1.03
PROBLEMS = {
    "cuda": """
        layer_norm:16384x768:bf16 add_rms_norm:8192x3001:bf16 softmax:8192x5120:bf16
        column_sum:16384x1600:bf16 column_sum:8192x3001:bf16 column_sum:8192x5120:bf16
        bias_gelu_backward:16384x768:bf16 bias_gelu_backward:512x4096:bf16 row_sum:8192x3001:f32
        layer_norm_backward:16384x1600:bf16 layer_norm_backward:8192x5120:bf16
        rms_norm_backward:16384x1600:bf16
    """.split(),  # noqa: SIM905
    "cpu": """
        softmax:256x768:f32 softmax:512x3001:bf16 softmax:1024x1600:f32
        row_sum:2x1048576:f32 column_sum:1024x3001:bf16 column_sum:256x768:f32
    """.split(),  # noqa: SIM905
}


def time_spaces(options):
    """Saves after each problem, and skips those that the file already has."""
    saved = json.loads(options.file.read_text()) if options.file.exists() else {"spaces": {}}
    deadline = time.monotonic() + 60 * options.minutes
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for _ in range(options.jobs):
            pool.submit(Runner)  # imports TVM while the first problem is being traced
        for label in options.problem or PROBLEMS[options.device]:
            if label not in saved["spaces"] and time.monotonic() < deadline:
                started = time.monotonic()
                saved["spaces"][label] = time_space(label, options.device, options.points, pool)
                text = json.dumps({**saved, "version": VERSION}, separators=(",", ":"))
                options.file.write_text(text + "\n")
                space = SavedSpace(label, saved["spaces"][label])
                print(f"{space} ({time.monotonic() - started:.0f} s)", flush=True)


def time_space(label, device, most_points, pool):
    name, shape, dtype = label.split(":")
    args = WORKLOADS[name].make_inputs(reading.shape(shape), reading.dtype(dtype), device)
    task = tasks_of(fuse(WORKLOADS[name].function), args, None)[0]
    problem, first = task.problem, dict(task.heuristic().params)
    knobs = narrowed(task.space.knobs, first, most_points)
    points = [dict(zip(knobs, x, strict=True)) for x in itertools.product(*knobs.values())]
    bench = Bench(task)
    digests, kernels = [], {}
    with tempfile.TemporaryDirectory() as claims:
        builds = pool.map(partial(build, bench.problem, task.scheduler.name, claims), points)
        # A GPU does not mind the compilers running beside it. The CPU does.
        for digest, features, binary in builds if device == "cuda" else list(builds):
            digests.append(digest)
            if binary:
                kernels[digest] = {"features": features, "binary": binary}
                kernels[digest]["ratio"] = bench.ratio(binary, rounds=3)
    # The least of many noisy times flatters, so the leaders are timed again at length.
    retimed = set()
    while pending := set(sorted(kernels, key=lambda d: kernels[d]["ratio"])[:8]) - retimed:
        for digest in pending:
            kernels[digest]["ratio"] = bench.ratio(kernels[digest]["binary"], rounds=15)
        retimed |= pending
    names = sorted({name for kernel in kernels.values() for name in kernel["features"]})
    numbers = {digest: number for number, digest in enumerate(kernels)}
    seconds = [kernel["ratio"] * median(bench.heuristic_samples) for kernel in kernels.values()]
    return {
        "hardware": hardware(problem.target),
        "scheduler": task.scheduler.name,
        "knobs": knobs,
        "first": first,
        "points": [numbers.get(digest) for digest in digests],  # null: illegal
        "seconds": [float(f"{x:.5g}") if x < math.inf else None for x in seconds],  # null: wrong
        "feature_names": names,
        "features": [[kernel["features"].get(n, 0) for n in names] for kernel in kernels.values()],
    }


def narrowed(knobs, first, most_points):
    """The grid, less the values farthest from the heuristic's until it is small enough."""
    knobs = {name: list(values) for name, values in knobs.items()}
    while math.prod(map(len, knobs.values())) > most_points:
        name = max(knobs, key=lambda name: len(knobs[name]))
        is_high = knobs[name].index(first[name]) >= len(knobs[name]) // 2
        knobs[name].pop(0 if is_high else -1)
    return knobs


def build(problem, scheduler_name, claims, point):
    """Of the points that make one kernel, only the first to claim its digest compiles it."""
    scheduler = schedulers()[scheduler_name]
    try:
        params = replace(scheduler.suggest(problem), **point)
        program = lowering.lower(scheduler.apply(problem, params), problem)
        Path(claims, program.digest).mkdir()
        return program.digest, kernel_features(problem, program), Binary.of(program, problem)
    except FileExistsError:
        return program.digest, None, None
    except Exception as error:
        if not isinstance(error, ScheduleError):
            print(f"  {point} does not compile: {describe(error)}", flush=True)
        return None, None, None


class Bench:
    """Times each kernel in turn with the heuristic's, so that drift over the minutes cancels."""

    def __init__(self, task):
        self.problem, self.device = replace(task.problem), task.args[0].device
        self.sets = timing.rotation(task.args)
        self.judge = Judge(self.problem.math, task.args, self.device)
        scheduler = task.scheduler
        schedule = scheduler.apply(self.problem, scheduler.suggest(self.problem))
        binary = Binary.of(lowering.lower(schedule, self.problem), self.problem)
        self.heuristic, self.heuristic_samples = self.stopwatch(binary), []

    def stopwatch(self, binary):
        kernel = Kernel(binary, self.problem, self.device)
        self.judge.check(kernel)
        return timing.Stopwatch(lambda *args: kernel(args), self.sets, round_seconds=0.002)

    def ratio(self, binary, rounds):
        try:
            watch = self.stopwatch(binary)
        except Failure as failure:
            print(f"  {failure}", flush=True)
            return math.inf
        if (first := watch.sample() / self.heuristic.sample()) > 1.5 and rounds < 15:
            return first
        ours, theirs = timing.interleaved([watch.sample, self.heuristic.sample], rounds)
        self.heuristic_samples += theirs.samples
        return median(a / b for a, b in zip(ours.samples, theirs.samples, strict=True))


class SavedSpace:
    """A `tuning.spaces.Space` that answers from a file."""

    def __init__(self, label, saved):
        self.label, self.saved = label, saved
        self.workload, shape, self.dtype = label.split(":")
        self.shape = reading.shape(shape)
        self.name, self.knobs = saved["scheduler"], saved["knobs"]
        self.first = {name: saved["first"][name] for name in self.knobs}
        points = itertools.product(*self.knobs.values())
        self.kernels = dict(zip(points, saved["points"], strict=True))
        self.best = min(filter(None, saved["seconds"]))

    def candidate(self, point):
        number = self.kernels[tuple(point[name] for name in self.knobs)]
        if number is None:
            raise ScheduleError("illegal")
        params = self.saved["first"] | point
        features = zip(self.saved["feature_names"], self.saved["features"][number], strict=True)
        return Candidate(params, (), str(number), dict(features) | param_features(params))

    def measure(self, candidate):
        seconds = self.saved["seconds"][int(candidate.digest)]
        return Trial(candidate.params, seconds, None if seconds else "wrong", candidate.features)

    def __str__(self):
        legal = sum(number is not None for number in self.kernels.values())
        seconds = list(filter(None, self.saved["seconds"]))
        off = self.measure(self.candidate(self.first)).seconds / self.best - 1
        return (
            f"{self.label:32} {legal:4} legal points, {len(seconds):4} kernels, "
            f"{sum(x <= CLOSE * self.best for x in seconds):3} within 3% of the best; "
            f"the heuristic is {off:.1%} off"
        )


def searched(space, budget, seed, history=None, starts=(), batch=1):
    """The trials of one search. With no history, not even an empty one, it uses no model."""
    from tuning.model import CostModel
    from tuning.search import Search

    model = None if history is None else CostModel(history, seed)
    search, trials = Search(space, model, [space.first, *starts], seed), []
    while len(trials) < budget:
        size = min(batch, budget - len(trials)) if trials else 1
        if not (asked := list(filter(None, (search.ask() for _ in range(size))))):
            break
        for candidate in asked:
            trials.append(space.measure(candidate))
            search.tell(candidate, trials[-1])
    return trials


def at_random(space, budget, seed):
    legal = [values for values, number in space.kernels.items() if number is not None]
    random.Random(seed).shuffle(legal)
    points = [space.first, *(dict(zip(space.knobs, values, strict=True)) for values in legal)]
    distinct = {candidate.digest: candidate for candidate in map(space.candidate, points)}
    return [space.measure(candidate) for candidate in list(distinct.values())[:budget]]


def replay_seed(spaces, budget, batch, seed):
    """For each strategy and space, the best time after each measurement, over the best of all."""
    from tuning.session import NEAR_STARTS

    cold = {space: searched(space, budget, seed, [], batch=batch) for space in spaces}

    def warm(space):
        others = [other for other in spaces if other.shape != space.shape]
        near = [o for o in others if (o.workload, o.dtype, o.name) == identity(space)]
        near.sort(
            key=lambda o: sum(
                abs(math.log(a / b)) for a, b in zip(o.shape, space.shape, strict=True)
            )
        )
        starts = [min(cold[o], key=lambda t: t.seconds or math.inf).params for o in near]
        history = [cold[other] for other in others]
        return searched(space, budget, seed, history, starts[:NEAR_STARTS], batch)

    def identity(space):
        return space.workload, space.dtype, space.name

    def curve(space, trials):
        ratios = [(trial.seconds or math.inf) / space.best for trial in trials]
        return list(itertools.accumulate(ratios + [math.inf] * (budget - len(ratios)), min))

    strategies = {
        "tuner": warm,
        "tuner, empty store": cold.get,
        "Optuna alone": lambda space: searched(space, budget, seed),
        "random": lambda space: at_random(space, budget, seed),
    }
    return {name: [curve(s, search(s)) for s in spaces] for name, search in strategies.items()}


def replay(options):
    saved = json.loads(options.file.read_text())
    spaces = [SavedSpace(label, space) for label, space in saved["spaces"].items()]
    print(*spaces, sep="\n")
    work = partial(replay_seed, spaces, options.measurements, options.batch)
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        seeds = list(pool.map(work, range(options.seeds)))
    curves = {name: torch.tensor([c for seed in seeds for c in seed[name]]) for name in seeds[0]}
    print(f"\nAfter {options.measurements} measurements, over {options.seeds} seeds:")
    for name, runs in curves.items():
        close, excess = (runs[:, -1] <= CLOSE).float().mean(), runs[:, -1].mean() - 1
        print(f"{name:20} within 3% of the best: {close:4.0%}; above the best by {excess:.1%}")
    if options.plot:
        plot(curves, f"{len(spaces)} problems on {spaces[0].saved['hardware']}", options.plot)


def plot(curves, title, file):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    close, excess = figure.subplots(1, 2)
    for name, runs in curves.items():
        counts = range(1, runs.shape[1] + 1)
        close.plot(counts, 100 * (runs <= CLOSE).float().mean(0), label=name)
        excess.plot(counts, 100 * (runs.mean(0) - 1))
    close.set(xlabel="measurements", ylabel="searches within 3% of the best (%)", ylim=(0, 102))
    excess.set(xlabel="measurements", ylabel="mean time above the best (%)", ylim=(0, None))
    close.legend(frameon=False)
    figure.suptitle(title)
    figure.savefig(file, dpi=110)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    modes = parser.add_subparsers(required=True)
    timer, replayer = modes.add_parser("time"), modes.add_parser("replay")
    for mode, run in ((timer, time_spaces), (replayer, replay)):
        mode.set_defaults(run=run)
        mode.add_argument("file", type=Path)
        mode.add_argument("--jobs", type=int, default=max(2, len(os.sched_getaffinity(0)) - 2))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    timer.add_argument("--device", choices=PROBLEMS, default=device)
    timer.add_argument("--problem", action="append", help="as in softmax:4096x768:bf16")
    timer.add_argument("--points", type=int, default=600, help="narrow larger grids to this")
    timer.add_argument("--minutes", type=float, default=math.inf, help="start no problem after")
    replayer.add_argument("--measurements", type=int, default=24)
    replayer.add_argument("--seeds", type=int, default=10)
    replayer.add_argument("--batch", type=int, default=4, help="candidates that compile at once")
    replayer.add_argument("--plot", type=Path)
    options = parser.parse_args(argv)
    options.run(options)


if __name__ == "__main__":
    main()
