"""Races our kernels against eager PyTorch, torch.compile and the copy limit, over the workloads.

    python benchmarks/race.py --device cuda --dtype bfloat16 --jobs 14 --json bf16.jsonl
    python benchmarks/race.py softmax layer_norm --shapes rows --without eager
    python benchmarks/race.py --device cuda --worst 30 bf16.jsonl --tune 10
    python benchmarks/race.py --show bf16.jsonl

Every rival is checked against float64 before it is timed. Every compiler sees constant shapes.
"""

import argparse
import json
import math
import multiprocessing
import random
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch._inductor import config as inductor
from torch._inductor.runtime.cache_dir_utils import cache_dir

import fuser_dsl
from fuser_dsl import settings, testing
from fuser_dsl.codegen.targets import cpu_target
from fuser_dsl.planning.choice import choose
from fuser_dsl.pytorch.program import observing
from fuser_dsl.runtime import generalisation, timing
from fuser_dsl.runtime.executor import recording
from fuser_dsl.tuning import workloads
from fuser_dsl.tuning.workloads import WORKLOADS

OURS = ("heuristic", "tuned")
THEIRS = ("eager", "compile", "max-autotune")
MODES = {"compile": None, "max-autotune": "max-autotune-no-cudagraphs"}
DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}


class Case(NamedTuple):
    workload: str
    shape: tuple[int, ...]
    dtype: str
    device: str

    def inputs(self):
        torch.manual_seed(0)
        dtype = getattr(torch, self.dtype)
        return WORKLOADS[self.workload].make_inputs(self.shape, dtype, self.device)

    def __str__(self):
        return f"{self.workload:<21}{'x'.join(map(str, self.shape)):<16}{DTYPES[self.dtype]}"


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"all by default: {', '.join(WORKLOADS)}")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", nargs="+", type=dtype_name, choices=DTYPES, default=["float32", "bfloat16"])
    add(
        "--shapes",
        nargs="+",
        default=["own"],
        help="own: each workload's; one: the middle one of those; rows: the common matrices; "
        "like:SEED: random ones that are like its own; or sizes such as 512x4096",
    )
    add(
        "--worst",
        nargs=2,
        metavar=("N", "FILE"),
        help="the N cases of FILE farthest from the limit",
    )
    add("--without", nargs="+", default=[], choices=THEIRS[:2], help="rivals to leave out")
    add("--max-autotune", action="store_true", help="also race that mode of torch.compile")
    add("--tuned", action="store_true", help="also race with the tuned results that are stored")
    add("--tune", type=float, metavar="SECONDS", help="tune each case first, and race that too")
    add("--jobs", type=int, default=0, help="compile beforehand in this many processes")
    add("--rounds", type=int, default=7)
    add("--round-seconds", type=float, help="5 ms on a GPU and 20 ms on the CPU by default")
    add("--json", type=Path, metavar="FILE", help="gets a line for each case, as it ends")
    add("--resume", action="store_true", help="keep the cases that the --json file has")
    add("--show", type=Path, nargs="+", metavar="FILE", help="only print earlier results")
    options = parser.parse_args()
    for name in set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {name!r}. Choose from {', '.join(WORKLOADS)}.")
    wanted = {
        "heuristic": True,
        "tuned": options.tuned or options.tune,
        "eager": "eager" not in options.without,
        "compile": "compile" not in options.without,
        "max-autotune": options.max_autotune,
    }
    options.rivals = [name for name, is_wanted in wanted.items() if is_wanted]
    options.round_seconds = options.round_seconds or (0.005 if options.device == "cuda" else 0.02)
    return options


def dtype_name(text):
    return {short: name for name, short in DTYPES.items()}.get(text, text)


def cases_of(options):
    names = options.workloads or list(WORKLOADS)
    if options.worst:
        count, path = options.worst
        rows = [row for row in read(Path(path)) if "heuristic" in row["seconds"]]
        rows = [row for row in rows if row["workload"] in names and row["dtype"] in options.dtype]
        rows.sort(key=lambda row: row["seconds"]["limit"] / row["seconds"]["heuristic"])
        return [case_of(row) for row in rows[: int(count)]]
    return [
        Case(name, shape, dtype, options.device)
        for dtype in options.dtype
        for name in names
        for choice in options.shapes
        for shape in shapes_of(WORKLOADS[name], choice, options.device == "cuda")
    ]


def shapes_of(workload, choice, on_gpu):
    own = workload.gpu_shapes if on_gpu else workload.cpu_shapes
    named = {
        "own": own,
        "one": [own[(len(own) - 1) // 2]],
        "rows": workloads.GPU_ROWS if on_gpu else workloads.CPU_ROWS,
    }
    if choice.startswith("like:"):
        return [shape_like(shape, choice) for shape in own]
    shapes = named.get(choice) or [tuple(map(int, choice.split("x")))]
    return [shape for shape in shapes if len(shape) == len(own[0])]


def shape_like(shape, seed):
    """Its sizes change by up to a half. Equal ones stay equal, and each is as aligned as it was."""
    draw, sizes = random.Random(f"{seed} {shape}"), {}
    for size in dict.fromkeys(shape):
        unit = math.gcd(size, 32)
        count = max(1, round(size / unit * 1.5 ** draw.uniform(-1, 1)))
        sizes[size] = unit * (count | (unit < 32))
    found = tuple(map(sizes.get, shape))
    return shape_like(shape, f"{seed}+") if found == shape else found


def case_of(row):
    return Case(row["workload"], tuple(row["shape"]), row["dtype"], row["device"])


def read(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def configure():
    """The same in every process, or what one compiles is of no use to another."""
    inductor.compile_threads = 1
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
    generalisation.SPECIALISED = generalisation.SPECIALISED_ROWS = sys.maxsize
    torch.set_grad_enabled(False)


@cache
def fused(workload):
    """One trace serves all shapes."""
    return fuser_dsl.fuse(WORKLOADS[workload].function)


def rival(name, case):
    function = WORKLOADS[case.workload].function
    if name == "eager":
        return function
    if name in MODES:
        return torch.compile(function, mode=MODES[name], dynamic=False, fullgraph=True)
    ours = fused(case.workload)
    tuning = "on" if name == "tuned" else "off"

    def run(*args):
        settings.tuning_override.set(tuning)
        return ours(*args)

    return run


def compile_case(case, name):
    """Fills the caches on disk. What fails here fails again later, and is reported then."""
    try:
        rival(name, case)(*case.inputs())
    except Exception:
        return
    finally:
        if case.device == "cuda":
            torch.cuda.empty_cache()


def compile_all(cases, options):
    start = time.time()
    names = [name for name in reversed(options.rivals) if name != "eager"]
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.jobs, context, initializer=configure) as pool:
        tasks = [pool.submit(compile_case, case, name) for name in names for case in cases]
        lost = sum(task.exception() is not None for task in tasks)
    # Inductor chose among its kernels on a GPU that others were using. Let it choose again.
    for choice in Path(cache_dir()).rglob("*.best_config"):
        if choice.stat().st_mtime >= start:
            choice.unlink()
    note = f"; a worker crashed, which left {lost} undone" if lost else ""
    print(f"compiled in {time.time() - start:.0f} s{note}", flush=True)


def as_list(outputs):
    return [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)


def measure(case, options, row):
    args, function = case.inputs(), WORKLOADS[case.workload].function
    exact = as_list(function(*(x.double() if x.is_floating_point() else x for x in args)))
    native = as_list(function(*args))
    rivals = {}
    for name in options.rivals:
        try:
            run = rival(name, case)
            if name == "tuned" and options.tune:
                from fuser_dsl import tuning

                settings.tuning_override.set(None)
                tuning.tune(fused(case.workload), args, seconds=options.tune)
            if fault := testing.mismatch(as_list(run(*args)), exact, native):
                raise AssertionError(fault)
            rivals[name] = run
            if name in OURS:
                row["kernels"][name] = kernels_of(run, args)
        except Exception as error:
            row["failures"][name] = described(error)
    traffic = workloads.io_bytes(args, tuple(native))
    del exact, native
    timings = timing.race(
        rivals, args, traffic=traffic, rounds=options.rounds, round_seconds=options.round_seconds
    )
    row["bytes"] = traffic
    row["seconds"] = {name: taken.seconds for name, taken in timings.items()}
    row["spread"] = {name: taken.spread for name, taken in timings.items()}


def kernels_of(run, args):
    with recording() as launches, observing() as programs:
        run(*args)
    if calls := [call for program in programs for call in program.library_calls]:
        raise AssertionError(f"left to PyTorch: {', '.join(calls)}")
    choices = [choose(launch.problem, launch.scheduler) for launch in launches]
    return [
        {"scheduler": c.scheduler, "origin": c.origin, "params": repr(c.params)} for c in choices
    ]


def described(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())[:300]
    return f"{type(error).__name__}: {message} ({Path(place.filename).name}:{place.lineno})"


def heading(names):
    ours = [name for name in names if name in OURS][-1]
    times = "".join(f"{name[:9]:>10}" for name in (*names, "limit"))
    return f"{'microseconds':<41}{times}  {ours} over: compile, best, limit"


def line(row, names):
    seconds = row["seconds"]
    times = "".join(
        f"{seconds[name] * 1e6:>10.1f}" if name in seconds else f"{'-':>10}"
        for name in (*names, "limit")
    )
    ours = [name for name in names if name in OURS][-1]
    ratios = (speedup(row, ours, other) for other in ("compile", "best", "limit"))
    shown = "".join(f"{ratio:>6.2f}" if ratio else f"{'-':>6}" for ratio in ratios)
    kernels = "+".join(kernel["scheduler"] for kernel in row["kernels"].get(ours, []))
    failures = "".join(f"\n    {name} FAILED: {why}" for name, why in row["failures"].items())
    return f"{case_of(row)}{times}{shown}  {kernels}{failures}"


def speedup(row, name, other):
    """`other`'s time over `name`'s. The best is the faster of eager and torch.compile."""
    seconds = row["seconds"]
    others = [seconds[x] for x in (THEIRS[:2] if other == "best" else [other]) if x in seconds]
    return min(others) / seconds[name] if others and name in seconds else None


def summarise(rows, names):
    for dtype in dict.fromkeys(row["dtype"] for row in rows):
        chosen = [row for row in rows if row["dtype"] == dtype]
        print(f"\n{dtype}, geometric means (and the worst case) of {len(chosen)} cases")
        for name in names:
            others = [*THEIRS, "best", "limit"] if name in OURS else ["limit"]
            found = {x: [r for row in chosen if (r := speedup(row, name, x))] for x in others}
            means = (
                f"{geometric_mean(ratios):.3f}x {other} ({min(ratios):.2f})"
                for other, ratios in found.items()
                if ratios
            )
            print(f"  {name:<13}{', '.join(means)}")
    if failed := sum(bool(row["failures"]) for row in rows):
        print(f"\n{failed} cases had a failure. The means leave out what failed.")


def show(rows):
    names = [name for name in OURS + THEIRS if any(name in row["seconds"] for row in rows)]
    print("\n".join([heading(names), *(line(row, names) for row in rows)]))
    summarise(rows, names)


def main():
    options = parse()
    if options.show:
        return show([row for path in options.show for row in read(path)])
    configure()
    cases = cases_of(options)
    rows = read(options.json) if options.resume and options.json and options.json.exists() else []
    cases = [case for case in cases if case not in map(case_of, rows)]
    if options.json and not rows:
        options.json.write_text("")
    if options.jobs:
        compile_all(cases, options)
    on_gpu = options.device == "cuda"
    machine = torch.cuda.get_device_name() if on_gpu else cpu_target().name
    threads = "" if on_gpu else f", {torch.get_num_threads()} threads"
    print(f"{machine}{threads}, torch {torch.__version__}\n{heading(options.rivals)}")
    for case in cases:
        row = case._asdict() | {"machine": machine, "seconds": {}, "kernels": {}, "failures": {}}
        try:
            measure(case, options, row)
        except Exception as error:
            row["failures"]["timing"] = described(error)
        rows.append(row)
        print(line(row, options.rivals), flush=True)
        if options.json:
            with options.json.open("a") as file:
                print(json.dumps(row), file=file)
    summarise(rows, options.rivals)
    return int(any(row["failures"] for row in rows))


if __name__ == "__main__":
    sys.exit(main())
