"""Races this checkout's CPU kernels against another version's, over the workloads.

    pip install --no-deps --target /tmp/old git+file://$PWD@COMMIT
    python benchmarks/versions.py /tmp/old
    python benchmarks/versions.py /tmp/old softmax --shape 600x2000 --dtype bfloat16

Each version has a process, and the two take turns on one thread. Times are of that thread, so
other work on the machine counts only where it competes for caches and memory.
ATEN_CPU_CAPABILITY=avx2 compares the kernels for that instruction set.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import geometric_mean, median

ROUND_SECONDS = 0.004
MAPPED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}  # or page faults are timed


def serve():
    """Reads a case, or null for another round of the last one. Answers with a call's seconds."""
    import torch

    import fuser_dsl
    from tuning.workloads import WORKLOADS

    torch.set_num_threads(1)
    for name in ("variants", "generalisation"):  # each shape gets a kernel of its own
        if module := sys.modules.get(f"fuser_dsl.runtime.{name}"):
            module.SPECIALISED = module.SPECIALISED_ROWS = sys.maxsize
    for case in map(json.loads, sys.stdin):
        if case:
            name, shape, dtype = case
            fused = fuser_dsl.fuse(WORKLOADS[name].function)
            args = WORKLOADS[name].make_inputs(shape, getattr(torch, dtype), "cpu")
        for _ in range(6 if case else 1):
            fused(*args)
        started, calls = time.thread_time(), 0
        while (spent := time.thread_time() - started) < ROUND_SECONDS:
            fused(*args)
            calls += 1
        print(spent / calls, flush=True)


class Version:
    def __init__(self, path):
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, "--serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(path), "FUSER_DSL_TUNING": "off"} | MAPPED,
            text=True,
        )

    def seconds(self, case=None):
        print(json.dumps(case), file=self._process.stdin, flush=True)
        return float(self._process.stdout.readline())


def main():
    from fuser_dsl.tuning.cli import reading
    from fuser_dsl.tuning.workloads import WORKLOADS

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("other", type=Path, help="where the other version is installed")
    add("workloads", nargs="*", metavar="WORKLOAD", help="all by default")
    add("--dtype", action="append", choices=["bfloat16", "float16", "float32"])
    add("--shape", action="append", type=reading.shape, help="for the workloads of its rank")
    add("--rounds", type=int, default=7)
    options = parser.parse_args()
    if not (options.other / "fuser_dsl").is_dir():
        parser.error(f"{options.other} holds no fuser-dsl")
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"there is no workload {min(unknown)}")
    theirs, ours = Version(options.other.resolve()), Version(Path(__file__).resolve().parents[1])
    speedups = {dtype: [] for dtype in options.dtype or ["bfloat16", "float32"]}
    for name in options.workloads or WORKLOADS:
        usual = WORKLOADS[name].cpu_shapes
        for shape in (x for x in options.shape or usual if len(x) == len(usual[0])):
            cells = []
            for dtype, found in speedups.items():
                theirs.seconds((name, shape, dtype)), ours.seconds((name, shape, dtype))
                rounds = [(theirs.seconds(), ours.seconds()) for _ in range(options.rounds)]
                found.append(median(old / new for old, new in rounds))
                microseconds = 1e6 * median(new for _, new in rounds)
                cells.append(f"{dtype} {microseconds:8.0f} us {found[-1]:5.2f}x")
            print(f"{name:<22}{'x'.join(map(str, shape)):<16}", *cells, sep="  ", flush=True)
    speedups["all"] = [x for found in speedups.values() for x in found]
    for name, found in speedups.items():
        print(f"{name}: {geometric_mean(found):.3f}x over {len(found)}, worst {min(found):.2f}x")


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
