"""Random products and attention on a GPU, each against float64.

    python tests/fuzz_products.py products --seeds 0:500 --processes 14
    python tests/fuzz_products.py attention --seeds 0:200 --processes 14
    compute-sanitizer python tests/fuzz_products.py products --seeds 0:8 --processes 0

Products get random params. Attention gets those in its forward pass, or else the heuristic's in a
training step.
"""

import argparse
import multiprocessing
import os
import time
from collections import Counter
from functools import partial

from support import attention, products

import fuser_dsl
from fuser_dsl.codegen.targets import cuda_target
from fuser_dsl.runtime import kernels


def product(seed):
    case = products.Case.drawn(seed, 1600)
    args = case.arguments("cuda")
    kernel = kernels.compiled(
        *products.scheduled(case.definition(args), args, cuda_target(0), seed)
    )
    case.check(args, kernel(args))


def attend(seed):
    case = attention.Case.drawn(seed, 700)
    args, fused = case.arguments("cuda"), fuser_dsl.fuse(case.function)
    if seed % 4 == 0:
        return case.check_gradients(args, fused)
    found = products.scheduled(fused.definition(*args), args, cuda_target(0), seed, "attention")
    return case.check(args, *kernels.compiled(*found)(args))


def trial(kind, seed):
    os.environ["FUSER_DSL_MATMUL"] = "ours"
    try:
        {"products": product, "attention": attend}[kind](seed)
    except fuser_dsl.ScheduleError as error:
        print(f"seed {seed} is refused: {error}", flush=True)
        return "refused"
    except Exception as error:
        print(f"seed {seed} FAILED: {type(error).__name__}: {str(error)[:400]}", flush=True)
        return "failed"
    return "right"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("kind", choices=["products", "attention"])
    parser.add_argument("--seeds", default="0:100", metavar="FIRST:END")
    parser.add_argument("--processes", type=int, default=1, help="0 runs them in this one")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="to stop after")
    options = parser.parse_args()
    seeds, run = range(*map(int, options.seeds.split(":"))), partial(trial, options.kind)
    outcomes, end = Counter(), time.time() + options.seconds
    pool = options.processes and multiprocessing.get_context("spawn").Pool(options.processes)
    for outcome in pool.imap_unordered(run, seeds) if pool else map(run, seeds):
        outcomes[outcome] += 1
        if time.time() > end:
            break
    if pool:
        pool.terminate()
        pool.join()
    print(f"{options.kind}: {dict(outcomes)}")
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    raise SystemExit(main())
