"""Runs random schedules until enough are accepted, and prints a script for each kind of failure.

    python tests/fuzz.py simulator --accepted 5000 --processes 2
    python tests/fuzz.py cpu --mode schedulers --seeds 120:121
    compute-sanitizer --tool racecheck python tests/fuzz.py cuda --accepted 100 --processes 0

The scripts run with PYTHONPATH=tests.
"""

import argparse
import faulthandler
import multiprocessing
import os
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from itertools import islice
from multiprocessing.connection import wait

from support.fuzzing.trials import BACK_ENDS, MODES, Outcome, trial

PATIENCE = 180  # seconds for one seed, shrinking included


def serve(connection, kind):
    faulthandler.enable()
    seen = set()
    with suppress(EOFError, ConnectionError):
        while True:
            seed = connection.recv()
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
            connection.send(shrunk_if_new(seed, kind, seen))
            faulthandler.cancel_dump_traceback_later()


def shrunk_if_new(seed, kind, seen):
    outcome = trial(seed, *kind, shrink=lambda failure: failure not in seen)
    seen.add(outcome.kind)
    return outcome


def in_this_process(seeds, kind):
    seen = set()
    return (shrunk_if_new(seed, kind, seen) for seed in seeds)


def in_workers(seeds, kind, processes):
    """Outcomes as they come. A worker that dies is a failure of its seed, and is replaced."""
    context, running = multiprocessing.get_context("spawn"), {}

    def give(seed, connection=None):
        if connection is None:
            connection, theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, kind), daemon=True).start()
            theirs.close()
        connection.send(seed)
        running[connection] = seed

    for seed in islice(seeds, processes):
        give(seed)
    while running:
        for connection in wait(list(running)):
            seed = running.pop(connection)
            try:
                yield connection.recv()
            except EOFError:
                connection = None
                yield Outcome(seed, kind=f"a crash or a hang at seed {seed}")
            for following in islice(seeds, 1):
                give(following, connection)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("back_end", choices=BACK_ENDS, help="nvrtc only compiles")
    parser.add_argument("--mode", choices=MODES, default="hand", help="who schedules what")
    parser.add_argument("--seeds", default="0:", metavar="START:[STOP]")
    parser.add_argument("--accepted", type=int, default=300, help="stop after this many")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="or after this long")
    parser.add_argument("--processes", type=int, default=1, help="workers; 0 runs in this process")
    options = parser.parse_args()
    start, _, stop = options.seeds.partition(":")
    seeds = iter(range(int(start or 0), int(stop or sys.maxsize)))
    kind = options.back_end, options.mode
    if options.processes:
        outcomes = in_workers(seeds, kind, options.processes)
    else:
        outcomes = in_this_process(seeds, kind)

    counts, failures, drawn, accepted, began = Counter(), {}, 0, 0, time.monotonic()
    for outcome in outcomes:
        drawn, accepted = drawn + 1, accepted + outcome.accepted
        counts += outcome.counts
        if outcome.kind:
            if outcome.kind not in failures:
                print(f"## {outcome.kind}\n{outcome.report}", flush=True)
            failures.setdefault(outcome.kind, []).append(outcome.seed)
        if accepted >= options.accepted or time.monotonic() - began > options.seconds:
            break
    print(", ".join(f"{name} {count}" for name, count in counts.most_common()))
    for failure, failed in failures.items():
        print(f"{len(failed)} x {failure}: seeds {failed[:8]}")
    failed = sum(map(len, failures.values()))
    print(f"{options.back_end}: {drawn} drawn, {accepted} accepted and right, {failed} failed")
    return bool(failures)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ["FUSER_DSL_CACHE"] = cache
        sys.exit(main())
