"""Races the kernels that models need against eager PyTorch, torch.compile and the copy limit.

    python benchmarks/kernels.py --jobs 14 --json kernels.jsonl
    python benchmarks/kernels.py moe_route decay_scan --without eager compile
    python benchmarks/kernels.py --device cpu --scale 1/16
    python benchmarks/kernels.py --show kernels.jsonl

Each case has a process of its own, so a crash loses nothing else. All of them compile first. Then
one at a time checks its rivals against float64 and times them, interleaved. Compile times are those
of a first call, so they are cold only if the caches are empty.
"""

import argparse
import json
import multiprocessing
import os
import signal
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from fractions import Fraction
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import race
import torch
from kernel_cases import FP8, KERNELS, Data
from torch.utils._pytree import tree_leaves, tree_map_only

import fuser_dsl
from fuser_dsl import settings, testing
from fuser_dsl.codegen.targets import cpu_target
from fuser_dsl.pytorch.program import observing
from fuser_dsl.runtime import timing
from fuser_dsl.runtime.executor import recording

RIVALS = {
    "fuse": fuser_dsl.fuse,
    "backend": partial(torch.compile, backend="fuser_dsl", dynamic=False, fullgraph=True),
    "eager": lambda function: function,
    "compile": partial(torch.compile, dynamic=False, fullgraph=True),
}
OURS, THEIRS = ("fuse", "backend"), ("eager", "compile")


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("cases", nargs="*", metavar="CASE", help=f"all by default: {', '.join(KERNELS)}")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", type=race.dtype_name, choices=race.DTYPES, default="bfloat16")
    add("--scale", type=Fraction, default=1, help="of the tokens, images or layers, such as 1/16")
    add("--ours", choices=OURS, default="fuse", help="how our kernels are called")
    add("--without", nargs="+", default=[], choices=THEIRS, help="rivals to leave out")
    add("--tuned", action="store_true", help="use the tuned results that are stored")
    add("--jobs", type=int, default=1, help="how many cases compile at once")
    add("--timeout", type=float, default=240, help="seconds for a case to compile, or to be timed")
    add("--rounds", type=int, default=7)
    add("--round-seconds", type=float, help="5 ms on a GPU and 20 ms on the CPU by default")
    add("--json", type=Path, metavar="FILE", help="gets a line for each case, as it ends")
    add("--show", type=Path, metavar="FILE", help="only print earlier results")
    options = parser.parse_args()
    for name in set(options.cases) - KERNELS.keys():
        parser.error(f"there is no case {name!r}. Choose from {', '.join(KERNELS)}.")
    options.rivals = [options.ours, *(name for name in THEIRS if name not in options.without)]
    options.round_seconds = options.round_seconds or (0.005 if options.device == "cuda" else 0.02)
    return options


# In a case's process

compiled = {}


def arguments(kernel, options):
    torch.manual_seed(0)
    return kernel.arguments(Data(getattr(torch, options.dtype), options.device, options.scale))


def prepare(row, options):
    race.configure()
    settings.tuning_override.set("on" if options.tuned else "off")
    kernel = KERNELS[row["case"]]
    args = arguments(kernel, options)
    for name in options.rivals:
        try:
            start = time.perf_counter()
            run = RIVALS[name](kernel.function)
            run(*args)
            compiled[name], row["compile_seconds"][name] = run, time.perf_counter() - start
        except Exception as error:
            row["failures"][name] = race.described(error)
    del args
    torch.cuda.empty_cache()
    return row


def outcome(kernel, run, args):
    """What a call returns and what it overwrites, as they are compared. `args` stay as they are."""
    args = tree_map_only(torch.Tensor, timing.replica, args)
    results = kernel.compared(tree_leaves(run(*args)), args)
    return [*results, *tree_leaves([args[place] for place in kernel.updates])]


def check(actual, exact, native):
    """Rounding may move an fp8 result to its neighbour, and no further."""

    def settled(x, wanted):
        if x.dtype is not FP8 or wanted.shape != x.shape:
            return x
        x, wanted, limits = x.float(), wanted.float(), torch.finfo(FP8)
        step = limits.eps * torch.maximum(x.abs(), wanted.abs()).clamp(min=limits.smallest_normal)
        return torch.where((x - wanted).abs() <= step, wanted, x)

    results = ([*map(settled, each, exact)] for each in (actual, exact, native))
    if fault := testing.mismatch(*results):
        raise AssertionError(fault)


def waits_for_gpu(run, args):
    """Whether a call synchronises, so that no CUDA graph can hold it."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(*args)
    except RuntimeError:
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def by_the_clock(run, sets):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for args in sets:
        run(*args)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / len(sets)


def measure(row, options):
    kernel, on_gpu = KERNELS[row["case"]], options.device == "cuda"
    args = arguments(kernel, options)
    precise = tree_map_only(
        torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args
    )
    exact, native = (outcome(kernel, kernel.function, given) for given in (precise, args))
    sets, samplers = timing.rotation(args), {}
    for name, run in compiled.items():
        try:
            with recording() as launches, observing() as programs:
                check(outcome(kernel, run, args), exact, native)
            if name in OURS:
                row["kernels"] = len(launches)
                row["library_calls"] = [call for p in programs for call in p.library_calls]
            if on_gpu and waits_for_gpu(run, sets[0]):
                samplers[name] = partial(by_the_clock, run, sets * 4)
                row["uncaptured"].append(name)
            else:
                samplers[name] = timing.Stopwatch(run, sets, options.round_seconds).sample
        except Exception as error:
            row["failures"][name] = race.described(error)
    written = kernel.function(*sets[0]), [args[place] for place in kernel.updates]
    row["bytes"] = kernel.traffic(*args) if kernel.traffic else timing.traffic(args, written)
    limit = timing.limit_stopwatch(row["bytes"], options.device, options.round_seconds)
    samplers[timing.LIMIT] = limit.sample
    timings = timing.interleaved(list(samplers.values()), options.rounds)
    for name, taken in zip(samplers, timings, strict=True):
        row["seconds"][name], row["spread"][name] = taken.seconds, taken.spread
    threads = f"{cpu_target().name}, {torch.get_num_threads()} threads"
    row["machine"] = torch.cuda.get_device_name() if on_gpu else threads
    return row


# In the main process


class Worker:
    """A case's process, and the row of results that it fills."""

    def __init__(self, case, options):
        self.row = {"case": case, "ours": options.ours, "torch": torch.__version__}
        self.row |= {"dtype": options.dtype, "scale": str(options.scale), "uncaptured": []}
        self.row |= {key: {} for key in ("seconds", "spread", "compile_seconds", "failures")}
        self._options = options
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid).result()
        self._do(prepare)

    def finish(self):
        self._do(measure)
        self._pool.shutdown()
        return self.row

    def _do(self, step):
        if "case" in self.row["failures"]:
            return
        try:
            self.row = self._pool.submit(step, self.row, self._options).result(
                self._options.timeout
            )
        except Exception as error:
            self.row["failures"]["case"] = f"{step.__name__}: {race.described(error)}"
            if isinstance(error, TimeoutError):
                os.kill(self._pid, signal.SIGKILL)


HEADING = (
    f"{'microseconds':<20}{'ours':>9}{'eager':>9}{'compile':>9}{'limit':>9}{'speedup':>9}"
    f"{'kernels':>9}  compile s: ours, theirs  left to PyTorch"
)


def speedup(row):
    """The faster of eager and torch.compile, over ours."""
    return race.speedup(row, row["ours"], "best")


def line(row):
    def cell(number, width, digits, scale=1):
        return f"{'-' if number is None else f'{number * scale:.{digits}f}':>{width}}"

    ours, calls = row["ours"], row.get("library_calls", [])
    times = (cell(row["seconds"].get(name), 9, 1, 1e6) for name in (ours, *THEIRS, timing.LIMIT))
    compiles = (cell(row["compile_seconds"].get(x), w, 1) for x, w in ((ours, 17), ("compile", 8)))
    left = (f"{calls.count(call)} {call}" for call in dict.fromkeys(calls))
    notes = [f"{name} FAILED: {why}" for name, why in row["failures"].items()]
    notes += [
        f"{name} waits for the GPU, so it is timed by the clock" for name in row["uncaptured"]
    ]
    cells = [*times, cell(speedup(row), 9, 2), cell(row.get("kernels"), 9, 0), *compiles]
    return "\n    ".join([f"{row['case']:<20}{''.join(cells)}  {', '.join(left)}", *notes])


def summarise(rows):
    print()
    for setup in dict.fromkeys(
        f"{row['machine']}, torch {row['torch']}, {row['dtype']}, scale {row['scale']}"
        for row in rows
        if "machine" in row
    ):
        print(setup)
    for other, label in (("best", "the faster rival"), (timing.LIMIT, "the copy limit")):
        found = {row["case"]: r for row in rows if (r := race.speedup(row, row["ours"], other))}
        if found:
            ratios, worst = list(found.values()), min(found, key=found.get)
            print(
                f"Over {label}, in {len(found)} cases: geometric mean "
                f"{geometric_mean(ratios):.2f}x, median {median(ratios):.2f}x, "
                f"worst {found[worst]:.2f}x ({worst})."
            )
    if failed := sum(bool(row["failures"]) for row in rows):
        print(f"{failed} cases had a failure. The means leave out what failed.")


def main():
    options = parse()
    if options.show:
        rows = race.read(options.show)
        print("\n".join([HEADING, *map(line, rows)]))
        return summarise(rows)
    start, rows = time.time(), []
    with ThreadPoolExecutor(options.jobs) as pool:
        workers = list(pool.map(partial(Worker, options=options), options.cases or KERNELS))
    print(f"compiled in {time.time() - start:.0f} s\n{HEADING}", flush=True)
    for worker in workers:
        rows.append(worker.finish())
        print(line(rows[-1]), flush=True)
        if options.json:
            options.json.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    summarise(rows)
    return int(any(row["failures"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
