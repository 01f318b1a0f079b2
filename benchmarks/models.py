"""Races whole models: eager PyTorch, torch.compile's default backend, and ours.

    python benchmarks/models.py                      # a GPU: a bfloat16 training step
    python benchmarks/models.py --device cpu         # the CPU: a float32 forward pass
    python benchmarks/models.py gpt2 --layers 2 --report

Weights are random. Compile times are cold: each compiler gets a new process and empty caches.
Those processes compile side by side, and then take turns to be timed. A speedup is the median of
the ratios within rounds, so that drift cancels, and comes with its 95% confidence interval.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from collections import deque
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import torch
import transformers

from fuser_dsl.pytorch import report
from fuser_dsl.runtime import timing

BACKENDS = {"eager": None, "compile": "inductor", "ours": "fuser_dsl"}


def gpt2(layers):
    """GPT-2's smallest size. Its dropout is off, so that results can be compared."""
    config = transformers.GPT2Config(
        n_layer=layers or 12, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config)


def llama(layers):
    config = transformers.LlamaConfig(
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=layers or 8,
        num_attention_heads=16,
        num_key_value_heads=4,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


MODELS = {"gpt2": gpt2, "llama": llama}


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"all by default: {', '.join(MODELS)}")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "bfloat16"])
    add("--train", action=argparse.BooleanOptionalAction, help="forward, backward and SGD")
    add("--layers", type=int)
    add("--batch", type=int, help="16 on a GPU and 2 on the CPU by default")
    add("--tokens", type=int, help="1024 on a GPU and 256 on the CPU by default")
    add("--rounds", type=int, help="9 on a GPU and 41 on the CPU by default")
    add("--without", nargs="+", default=[], choices=["compile"])
    add("--in-turn", action="store_true", help="compile one at a time, as the CPU always does")
    add("--report", action="store_true", help="also list our kernels")
    add("--json", type=Path, metavar="FILE", help="gets a line for each model")
    options = parser.parse_args()
    for name in set(options.models) - MODELS.keys():
        parser.error(f"there is no model {name!r}. Choose from {', '.join(MODELS)}.")
    on_gpu = options.device == "cuda"
    options.dtype = options.dtype or ("bfloat16" if on_gpu else "float32")
    options.train = on_gpu if options.train is None else options.train
    options.batch = options.batch or (16 if on_gpu else 2)
    options.tokens = options.tokens or (1024 if on_gpu else 256)
    options.rounds = options.rounds or (9 if on_gpu else 41)
    options.in_turn |= not on_gpu
    return options


class Rival:
    """One model under one backend. It lives in a process of its own."""

    def __init__(self, name, backend, options):
        torch.manual_seed(0)
        torch.set_grad_enabled(options.train)
        timing.keep_memory_mapped()
        self.options = options
        with torch.device(options.device):
            self.model = MODELS[name](options.layers).to(getattr(torch, options.dtype))
            self.tokens = torch.randint(
                self.model.config.vocab_size, (options.batch, options.tokens)
            )
        self.model.train(options.train)
        self.run = torch.compile(self.model, backend=backend) if backend else self.model
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)

    def step(self):
        if not self.options.train:
            return self.run(input_ids=self.tokens).logits[:, -1].clone()
        self.optimizer.zero_grad()
        loss = self.run(input_ids=self.tokens, labels=self.tokens).loss
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def first(self):
        """The time of the first step, and what to compare: the loss and gradients, or logits."""
        start = self.now()
        results = [self.step()]
        seconds = self.now() - start
        if self.options.train:
            results += [p.grad.flatten()[:65536] for p in self.model.parameters()]
        return seconds, [x.float().cpu().numpy() for x in results]

    def sample(self):
        steps = 1
        if self.options.device == "cuda":  # it has idled, and its clocks must rise again
            steps = 3
            self.step()
        start = self.now()
        for _ in range(steps):
            self.step()
        return (self.now() - start) / steps

    def peak_bytes(self):
        """The most that tensors hold during a step, weights included."""
        if self.options.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            self.step()
            return torch.cuda.max_memory_allocated()
        with torch.profiler.profile(profile_memory=True) as profile:
            self.step()
        events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
        held = peak = sum(p.nbytes for p in self.model.parameters())
        for event in sorted(events, key=lambda event: event.start_ns()):
            held += event.nbytes()
            peak = max(peak, held)
        return peak

    def report(self):
        return repr(report(self.step))

    def now(self):
        if self.options.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


def serve(pipe, cache, *arguments):
    for variable in ("FUSER_DSL_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
        os.environ[variable] = f"{cache}/{variable.lower()}"
    transformers.logging.set_verbosity_error()
    try:
        rival = Rival(*arguments)
        while True:
            pipe.send(getattr(rival, pipe.recv())())
    except (EOFError, BrokenPipeError):
        return
    except Exception:
        pipe.send(RuntimeError(traceback.format_exc()))


class Worker:
    def __init__(self, stack, *arguments):
        context = multiprocessing.get_context("spawn")
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        self.pipe, theirs = context.Pipe()
        process = context.Process(target=serve, args=(theirs, cache, *arguments))
        process.start()
        theirs.close()
        stack.callback(process.join)
        stack.callback(self.pipe.close)

    def answer(self):
        if isinstance(answer := self.pipe.recv(), Exception):
            raise answer
        return answer

    def ask(self, request):
        self.pipe.send(request)
        return self.answer()


def error(results, expected):
    """The largest difference from eager, relative to the size of each tensor or a typical one."""
    pairs = [map(torch.as_tensor, pair) for pair in zip(results, expected, strict=True)]
    gaps, sizes = zip(*(((a - b).norm(), b.norm()) for a, b in pairs), strict=True)
    sizes = torch.stack(sizes)
    return (torch.stack(gaps) / sizes.clamp(min=sizes.median())).max().item()


def take_turns(workers, rounds):
    """Each rival's seconds in each round, after one to warm up. The order rotates."""
    samples, order = {rival: [] for rival in workers}, deque(workers)
    for _ in range(1 + rounds):
        for rival in order:
            samples[rival].append(workers[rival].ask("sample"))
        order.rotate(-1)
    return {rival: seconds[1:] for rival, seconds in samples.items()}


def speedup(theirs, ours):
    """The interval is the sign test's, which assumes nothing about the noise."""
    ratios = sorted(a / b for a, b in zip(theirs, ours, strict=True))
    outside = max(0, round(len(ratios) / 2 - 0.98 * len(ratios) ** 0.5) - 1)
    return {"speedup": median(ratios), "interval": (ratios[outside], ratios[-1 - outside])}


def race(name, options):
    with ExitStack() as stack:
        workers = {
            rival: Worker(stack, name, backend, options)
            for rival, backend in BACKENDS.items()
            if rival not in options.without
        }
        if options.in_turn:
            firsts = {rival: worker.ask("first") for rival, worker in workers.items()}
        else:
            for worker in workers.values():
                worker.pipe.send("first")
            firsts = {rival: worker.answer() for rival, worker in workers.items()}
        errors = {rival: error(found, firsts["eager"][1]) for rival, (_, found) in firsts.items()}
        if not errors["ours"] < (0.1 if options.dtype == "bfloat16" else 1e-3):
            raise RuntimeError(f"our results differ from eager's by {errors['ours']:.2g}")
        samples = take_turns(workers, options.rounds)
        rows = {
            rival: {
                "seconds": median(samples[rival]),
                **speedup(samples[rival], samples["ours"]),
                "first_seconds": firsts[rival][0],
                "peak_bytes": worker.ask("peak_bytes"),
                "error": errors[rival],
            }
            for rival, worker in workers.items()
        }
        show(name, rows, options)
        if options.report:
            print(workers["ours"].ask("report"), flush=True)
    return rows


def show(name, rows, options):
    work = "training step" if options.train else "forward pass"
    print(f"\n{name}, {options.dtype} {work}, {options.batch} x {options.tokens} tokens")
    print(f"{'':<9}{'ms':>9}{'ours is':>9}{'interval':>13}{'first s':>9}{'peak MB':>9}{'error':>9}")
    for rival, row in rows.items():
        interval = "{:.3f}-{:.3f}".format(*row["interval"])
        print(
            f"{rival:<9}{row['seconds'] * 1e3:>9.2f}{row['speedup']:>8.3f}x{interval:>13}"
            f"{row['first_seconds']:>9.1f}{row['peak_bytes'] / 1e6:>9.0f}{row['error']:>9.1e}",
            flush=True,
        )


def main():
    options, failed = parse(), False
    for name in options.models or MODELS:
        try:
            rows = race(name, options)
        except (RuntimeError, EOFError, BrokenPipeError) as failure:
            print(f"\n{name} FAILED: {str(failure) or 'a process crashed'}", flush=True)
            failed = True
            continue
        if options.json:
            with options.json.open("a") as file:
                print(json.dumps({"model": name, "dtype": options.dtype, **rows}), file=file)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
