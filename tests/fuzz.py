"""Runs random schedules until enough are accepted, and prints a script for each kind of failure.

    python tests/fuzz.py simulator --accepted 5000 --processes 2
    python tests/fuzz.py cpu --mode schedulers --seeds 120:121
    python tests/fuzz.py cuda --mode large --accepted 2000 --processes 14 --log large.jsonl
    compute-sanitizer --tool racecheck python tests/fuzz.py cuda --accepted 100 --processes 0

The scripts run with PYTHONPATH=tests. A seed draws the same case on every machine.
"""

import argparse
import faulthandler
import json
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from multiprocessing.connection import wait

import torch
from support.fuzzing import large
from support.fuzzing.trials import BACK_ENDS, MODES, Outcome, trial

PATIENCE = 180  # seconds for one seed, shrinking included


def tried(options, seen, seed):
    """Only the first failure of each kind is shrunk."""
    if options.mode == "large":
        return large.trial(seed, options.back_end, options.elements)
    outcome = trial(seed, options.back_end, options.mode, shrink=lambda kind: kind not in seen)
    seen.add(outcome.kind)
    return outcome


def serve(connection, options):
    faulthandler.enable()
    if options.back_end == "cuda":
        torch.set_num_threads(1)
    seen = set()
    with suppress(EOFError, ConnectionError):
        while True:
            seed = connection.recv()
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
            connection.send((tried(options, seen, seed), can_go_on()))
            faulthandler.cancel_dump_traceback_later()


def can_go_on():
    """After a kernel has faulted, every CUDA call of its process fails."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


def in_workers(seeds, options, deadline):
    """Outcomes as they come. A worker that dies is a failure of its seed, and is replaced."""
    context, running = multiprocessing.get_context("spawn"), {}

    def give(seed, connection=None):
        if connection is None:
            connection, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, options), daemon=True).start()
            theirs.close()
        with suppress(ConnectionError):  # its death shows when it is next heard from
            connection.send(seed)
        running[connection] = seed

    for seed in islice(seeds, options.processes):
        give(seed)
    while running and (left := deadline - time.monotonic()) > 0:
        for connection in wait(list(running), min(left, PATIENCE)):
            seed = running.pop(connection)
            try:
                outcome, is_sound = connection.recv()
            except (EOFError, ConnectionError):
                outcome, is_sound = Outcome(seed, kind=f"a crash or a hang at seed {seed}"), False
            if not is_sound:
                connection.close()
            for following in islice(seeds, 1):
                give(following, connection if is_sound else None)
            yield outcome


def parsed():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("back_end", choices=BACK_ENDS, help="nvrtc only compiles")
    add("--mode", choices=[*MODES, "large"], default="hand", help="who schedules what")
    add("--seeds", default="0:", metavar="START:[STOP]")
    add("--accepted", type=int, default=300, help="stop after this many")
    add("--seconds", type=float, default=float("inf"), help="or after this long")
    add("--processes", type=int, default=1, help="workers; 0 runs in this process")
    add("--log", default=os.devnull, help="a file that gets a line of JSON for each seed")
    add(
        "--elements",
        type=lambda text: tuple(map(float, text.split(":"))),
        default=large.ELEMENTS,
        metavar="LEAST:MOST",
        help="in a large fusion's first input; 1e5:1e8 by default",
    )
    options = parser.parse_args()
    if options.mode == "large" and options.back_end == "simulator":
        parser.error("the simulator is too slow for large fusions; try the emulator")
    if options.back_end == "cuda" and not torch.cuda.is_available():
        parser.error("there is no CUDA device here")
    return options


def main(options):
    start, _, stop = options.seeds.partition(":")
    seeds = iter(range(int(start or 0), int(stop or sys.maxsize)))
    began = time.monotonic()
    deadline = began + options.seconds
    if options.processes:
        outcomes = in_workers(seeds, options, deadline)
    else:
        in_time = takewhile(lambda _: time.monotonic() < deadline, seeds)
        outcomes = map(partial(tried, options, set()), in_time)

    counts, failures, drawn, accepted = Counter(), {}, 0, 0
    with open(options.log, "w") as log:
        for outcome in outcomes:
            drawn, accepted = drawn + 1, accepted + outcome.accepted
            counts += outcome.counts
            seconds = round(time.monotonic() - began, 1)
            print(json.dumps(vars(outcome) | {"seconds": seconds}), file=log, flush=True)
            if outcome.kind:
                report = "" if outcome.kind in failures else outcome.report
                print(f"## seed {outcome.seed}: {outcome.kind}\n{report}".strip(), flush=True)
                failures.setdefault(outcome.kind, []).append(outcome.seed)
            if accepted >= options.accepted:
                break
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    for failure, failed in failures.items():
        print(f"{len(failed)} x {failure}: seeds {failed[:8]}")
    failed, seconds = sum(map(len, failures.values())), time.monotonic() - began
    print(
        f"{options.back_end}: {drawn} drawn, {accepted} accepted and right, {failed} failed, "
        f"in {seconds:.0f} s"
    )
    return bool(failures) or not accepted


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["FUSER_DSL_CACHE"] = cache
        sys.exit(main(parsed()))
