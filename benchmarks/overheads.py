"""What fuser-dsl costs apart from its kernels: host time, cold time, kernel counts and planning.

python benchmarks/overheads.py [--device cuda] [--only host cold kernels planning]
"""

from __future__ import annotations

import argparse
import gc
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import chains
import torch
from torch import Tensor
from torch.nn import functional

from fuser_dsl import FusionDefinition, fuse, ops, stats, testing
from fuser_dsl.planning.arguments import resolve_target
from fuser_dsl.runtime import timing

WIDTH = 768
STEPS = 5  # of the shorter chain


def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], w, b)


def definition() -> FusionDefinition:
    with FusionDefinition() as fd:
        x, w, b = (fd.define_tensor([-1] * rank) for rank in (2, 1, 1))
        fd.add_output(ops.layer_norm(x, [WIDTH], w, b))
    return fd


def executed(fd: FusionDefinition) -> Callable[..., Tensor]:
    return lambda *args: fd.execute(args)[0]


RIVALS: dict[str, Callable[[], Callable[..., Tensor]]] = {
    "execute": lambda: executed(definition()),
    "fuse": lambda: fuse(layer_norm),
    "torch.compile": lambda: torch.compile(layer_norm),
}


def inputs(rows: int, device: str) -> list[Tensor]:
    return [torch.randn(shape, device=device) for shape in ((rows, WIDTH), (WIDTH,), (WIDTH,))]


def compared(seconds: dict[str, float], scale: float, unit: str) -> Iterator[str]:
    for name, taken in seconds.items():
        share = taken / seconds["torch.compile"]
        yield f"{name:<14}{taken * scale:8.2f} {unit}  {share:5.2f} of torch.compile"


def host(device: str) -> Iterator[str]:
    """A warm call of a layer norm on two rows"""
    timings = timing.host_seconds(
        {name: make() for name, make in RIVALS.items()}, inputs(2, device)
    )
    return compared({name: taken.seconds for name, taken in timings.items()}, 1e6, "µs")


def cold(device: str) -> Iterator[str]:
    """The first call in a new process with empty caches, lazy imports included"""

    def once(name: str) -> float:
        with tempfile.TemporaryDirectory() as folder:
            caches = ("FUSER_DSL_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TMPDIR")
            command = [sys.executable, __file__, "--device", device, "--first-call", name]
            env = os.environ | dict.fromkeys(caches, folder)
            return float(subprocess.check_output(command, env=env, text=True).split()[-1])

    for _ in range(3):
        yield from compared({name: once(name) for name in RIVALS}, 1, "s")


def first_call(name: str, device: str) -> float:
    args = inputs(512, device)
    expected = layer_norm(*args).cpu()
    start = time.perf_counter()
    result = RIVALS[name]()(*args).cpu()
    taken = time.perf_counter() - start
    torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-4)
    return taken


def kernels(device: str) -> Iterator[str]:
    """Kernels compiled for 200 row counts through one layer norm"""
    series = {
        "1 to 200": range(1, 201),
        "up to 16384": random.Random(0).sample(range(1, 16385), 200),
    }
    for name in ("execute", "fuse"):
        for label, counts in series.items():
            with testing.isolated_cache():
                function, before, start = RIVALS[name](), stats(), time.perf_counter()
                for rows in counts:
                    args = inputs(rows, device)
                    torch.testing.assert_close(
                        function(*args), layer_norm(*args), rtol=1e-4, atol=1e-4
                    )
                compiles, taken = stats().compiles - before.compiles, time.perf_counter() - start
            yield f"{name:<14}{label:<14}{compiles:3} kernels, {taken:.1f} s with the checks"


def planning(device: str) -> Iterator[str]:
    """Processor time to segment, schedule and lower each of `chains`, and one ten times as long"""

    def once(step: Callable[..., object], length: int) -> tuple[float, int]:
        chain = chains.chained(step, length)
        gc.collect()
        start = time.process_time()
        plan = chains.plan(step, chain, device)
        return time.process_time() - start, len(plan.kernels)

    once(chains.TRACED[0], 1)
    gc.freeze()  # or each full collection walks all that PyTorch has imported
    for step in (*chains.DEFINED, *chains.TRACED):
        (short, _), (long, count) = once(step, STEPS), once(step, 10 * STEPS)
        yield (
            f"{step.__name__:<22}{short:6.2f} s for {STEPS} steps and {long:6.2f} s for "
            f"{10 * STEPS}: {long / short:4.1f} times, in {count} kernels"
        )


def main() -> None:
    measures = {measure.__name__: measure for measure in (host, cold, kernels, planning)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", choices=["cpu", "cuda"], default=usual)
    parser.add_argument("--only", nargs="+", choices=measures, default=measures)
    parser.add_argument("--first-call", choices=RIVALS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.first_call:
        print(first_call(options.first_call, options.device))
        return
    print(f"{resolve_target(options.device).name}, PyTorch {torch.__version__}")
    for name in options.only:
        print(f"\n{measures[name].__doc__}")
        for line in measures[name](options.device):
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
