"""Races our products and attention against cuBLAS, torch.compile and PyTorch's attention.

    python benchmarks/products.py --random 30 --jobs 14 --json products.jsonl
    python benchmarks/products.py linear attention --without-compile
    python benchmarks/products.py cpu_product cpu_attention

The cases are shared out among processes, which all compile first. Then one at a time measures its
rivals' errors against float64, and times them, interleaved.
"""

import argparse
import json
import multiprocessing
import traceback
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import torch
from product_cases import CASES, CPU_CASES, random_products, under
from torch.utils._pytree import tree_leaves

import fuser_dsl
from fuser_dsl.pytorch.program import observing
from fuser_dsl.runtime import timing
from fuser_dsl.runtime.executor import recording


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    names = [*CASES, *CPU_CASES]
    add("cases", nargs="*", metavar="CASE", help=f"the GPU's by default: {', '.join(names)}")
    add("--random", type=int, default=0, help="how many products of random shapes to add")
    add("--seed", type=int, default=0, help="of those shapes")
    add("--without-compile", action="store_true", help="leave out the rivals that compile")
    add("--jobs", type=int, default=1, help="how many processes compile at once")
    add("--rounds", type=int, default=5)
    add("--json", type=Path, metavar="FILE", help="gets a line for each case, as it ends")
    options = parser.parse_args()
    for name in set(options.cases) - set(names):
        parser.error(f"there is no case {name!r}. Choose from {', '.join(names)}.")
    return options


def cases_of(options):
    named = {name: (CASES | CPU_CASES)[name] for name in options.cases or CASES}
    return named | random_products(options.random, options.seed)


def arguments(case):
    torch.manual_seed(0)
    return case.arguments(lambda *shape: torch.randn(shape, device="cuda", dtype=torch.bfloat16))


def step(function, *args):
    """The result, and the gradients that it sends back to the arguments."""
    leaves = [x.detach().requires_grad_() for x in args]
    result = function(*leaves)
    return result.detach(), *torch.autograd.grad(result, leaves, args[0])


def prepare(case, options):
    rivals = {x: partial(under, x, fuser_dsl.fuse(case.function)) for x in case.settings}
    for name, make in case.rivals.items():
        if not (options.without_compile and "compile" in name):
            rivals[name] = make(case.function)
    rivals = {name: partial(step, run) if case.trains else run for name, run in rivals.items()}
    for run in rivals.values():
        run(*arguments(case))
    torch.cuda.empty_cache()
    return rivals


def measure(case, rivals, options):
    args, row = arguments(case), {"errors": {}}
    precise = partial(step, case.function) if case.trains else case.function
    exact = tree_leaves(precise(*(x.double() if x.is_floating_point() else x for x in args)))
    for name, run in rivals.items():
        with recording() as launches, observing() as programs:
            pairs = zip(tree_leaves(run(*args)), exact, strict=True)
        row["errors"][name] = max(((x - y).norm() / y.norm()).item() for x, y in pairs)
        if name == case.settings[0]:
            row["kernels"] = [launch.scheduler.name for launch in launches]
            row["library_calls"] = [call for program in programs for call in program.library_calls]
    del exact
    timings = timing.race(rivals, args, rounds=options.rounds, round_seconds=0.003)
    torch.cuda.empty_cache()
    row["microseconds"] = {name: round(x.seconds * 1e6, 1) for name, x in timings.items()}
    theirs = [timings[name].seconds for name in case.rivals if name in timings]
    return row | {"speedup": min(theirs) / timings[case.settings[0]].seconds if theirs else None}


def work(names, options, cases, compiled, turn, rows):
    def attempt(name, function, *args):
        try:
            return function(cases(options)[name], *args, options)
        except Exception:
            print(f"{name} FAILED\n{traceback.format_exc(-3)[-1200:]}", flush=True)

    prepared = {name: attempt(name, prepare) for name in names}
    compiled.wait()
    for name, rivals in prepared.items():
        with turn:
            if row := rivals and attempt(name, measure, rivals):
                rows.append(row := {"case": name} | row)
                print(line(row), flush=True)
                if options.json:
                    options.json.write_text("".join(f"{json.dumps(x)}\n" for x in rows[:]))


def line(row):
    times = (f"{x} {us} ({row['errors'][x]:.1e})" for x, us in row["microseconds"].items())
    speedup = f"{row['speedup']:.2f}x" if row["speedup"] else "-"
    left = f", and {len(row['library_calls'])} library calls" * bool(row["library_calls"])
    return f"{row['case']:<24}{speedup:>6}  {', '.join(times)}; {'+'.join(row['kernels'])}{left}"


def main(options, cases=cases_of):
    context, names = multiprocessing.get_context("spawn"), list(cases(options))
    with context.Manager() as manager:
        rows = manager.list()
        shared = context.Barrier(options.jobs), context.Lock(), rows
        parts = (names[job :: options.jobs] for job in range(options.jobs))
        jobs = [context.Process(target=work, args=(x, options, cases, *shared)) for x in parts]
        print("microseconds (relative error against float64)", flush=True)
        for job in jobs:
            job.start()
        for job in jobs:
            job.join()
        if ratios := [row["speedup"] for row in rows[:] if row["case"][0].isdigit()]:
            mean = geometric_mean(ratios)
            print(f"{len(ratios)} random products: {mean:.3f}x, at worst {min(ratios):.2f}x")
        return int(len(rows) < len(names))


if __name__ == "__main__":
    raise SystemExit(main(parse()))
