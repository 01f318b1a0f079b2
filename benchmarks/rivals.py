"""What the benchmarks of models and of modules share: rivals, their processes, and statistics."""

import multiprocessing
import os
import tempfile
import time
import traceback
from collections import deque
from statistics import geometric_mean, median

import torch

RIVALS = {
    "eager": None,
    "traced": {"backend": "aot_eager"},  # what any backend costs to compile
    "compile": {},
    "ours": {"backend": "fuser_dsl"},
    "compile+graphs": {"mode": "reduce-overhead"},
    "ours+graphs": {"backend": "fuser_dsl", "mode": "reduce-overhead"},
}


def compiled(model, rival):
    return model if RIVALS[rival] is None else torch.compile(model, **RIVALS[rival])


def now(device):
    if device == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def serve(pipe, cache, make, *arguments):
    for variable in ("FUSER_DSL_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = f"{cache}/{variable.lower()}"
    try:
        served = make(*arguments)
        while True:
            method, *given = pipe.recv()
            pipe.send(getattr(served, method)(*given))
    except (EOFError, BrokenPipeError):
        return
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Worker:
    """An object in a new process with empty caches."""

    def __init__(self, stack, make, *arguments):
        context = multiprocessing.get_context("spawn")
        cache = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, cache, make, *arguments))
        self.process.start()
        theirs.close()
        stack.callback(self.process.join)
        stack.callback(self.pipe.close)

    def begin(self, *request):
        self.pipe.send(request)

    def answer(self):
        if isinstance(answer := self.pipe.recv(), Exception):
            raise answer
        return answer

    def ask(self, *request):
        self.begin(*request)
        return self.answer()


def error(results, expected):
    """The largest difference from eager, relative to the size of each tensor or a typical one."""
    pairs = [map(torch.as_tensor, pair) for pair in zip(results, expected, strict=True)]
    gaps, sizes = zip(*(((a - b).norm(), b.norm()) for a, b in pairs), strict=True)
    sizes = torch.stack(sizes)
    return (torch.stack(gaps) / sizes.clamp(min=max(sizes.median(), 1e-30))).max().item()


def check(errors, tolerance):
    """Where rounding grows through a deep model, torch.compile shows how much to expect."""
    allowed = max(tolerance, 2 * errors.get("compile", 0))
    for rival, found in errors.items():
        if rival.startswith("ours") and not found < allowed:
            raise RuntimeError(f"{rival} differs from eager by {found:.2g}")


def take_turns(samplers, rounds):
    """Each rival's seconds in each round, after one to warm up. The order rotates."""
    samples, order = {rival: [] for rival in samplers}, deque(samplers)
    for _ in range(1 + rounds):
        for rival in order:
            samples[rival].append(samplers[rival]())
        order.rotate(-1)
    return {rival: seconds[1:] for rival, seconds in samples.items()}


def compared(samples, rival):
    """Its time, and that over ours in the same mode. The interval is the sign test's."""
    ours = samples.get("ours+graphs") if rival.endswith("+graphs") else samples.get("ours")
    ratios = sorted(a / b for a, b in zip(samples[rival], ours or samples[rival], strict=True))
    outside = max(0, round(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5) - 1)
    interval = ratios[outside], ratios[-1 - outside]
    return {"seconds": median(samples[rival]), "speedup": median(ratios), "interval": interval}


def summarise(cases):
    """`cases` has the rows of each case by its name, and those by their rivals."""
    for rival in ("compile", "compile+graphs"):
        found = {name: rows[rival]["speedup"] for name, rows in cases.items() if rival in rows}
        if found:
            mean, worst = geometric_mean(found.values()), min(found, key=found.get)
            print(f"Over {rival}: {mean:.3f}x in {len(found)} cases; {worst} {found[worst]:.3f}x")
