"""Races whole models: eager PyTorch, torch.compile's default backend, and ours.

    python benchmarks/models.py                      # a GPU: a bfloat16 training step
    python benchmarks/models.py --device cpu         # the CPU: a float32 forward pass
    python benchmarks/models.py gpt2 --layers 2 --report
    python benchmarks/models.py --common --graphs    # six models that the host holds back

Weights are random, and dropout is off, so that results can be compared. Compile times are cold:
each compiler gets a new process and empty caches. Those processes compile side by side, and then
take turns to be timed. A speedup is the median of the ratios within rounds, so that drift cancels,
and comes with its 95% confidence interval.
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import rivals
import torch
import transformers

from fuser_dsl.pytorch import report
from fuser_dsl.runtime import timing

sys.modules["kernels"] = None  # or transformers would take our kernels.py for a package it knows

CACHE_LENGTH = 512


def gpt2(layers):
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


def resnet50(layers):
    depths = [layers] * 4 if layers else [3, 4, 6, 3]
    config = transformers.ResNetConfig(depths=depths, num_labels=1000)
    model = transformers.ResNetForImageClassification(config)
    for stage in model.resnet.encoder.stages:
        for block in stage.layers:  # with a scale of 1, rounding alone decides the gradients
            torch.nn.init.constant_(block.layer[-1].normalization.weight, 0.02)
    return model


def vit(layers):
    config = transformers.ViTConfig(num_hidden_layers=layers or 12, num_labels=1000)
    return transformers.ViTForImageClassification(config)


def bert(layers):
    config = transformers.BertConfig(
        num_hidden_layers=layers or 12, hidden_dropout_prob=0, attention_probs_dropout_prob=0
    )
    return transformers.BertForMaskedLM(config)


def qwen3(layers):
    """The layers of Qwen3-0.6B, which has 28."""
    config = transformers.Qwen3Config(
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=layers or 8,
        num_attention_heads=16,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.Qwen3ForCausalLM(config)


def gemma2(layers):
    """The layers of Gemma 2 2B, which has 26, with attention written out for its soft cap."""
    config = transformers.Gemma2Config(
        vocab_size=32000,
        num_hidden_layers=layers or 4,
        use_cache=False,
        attn_implementation="eager",
    )
    return transformers.Gemma2ForCausalLM(config)


class Case(NamedTuple):
    make: Callable
    batch: int | None = None  # on a GPU
    tokens: int | None = None
    images: torch.memory_format | None = None
    autocast: bool = False  # whether the weights stay float32
    decodes: bool = False  # a step is one token, with a static cache


COMMON = {
    "resnet50": Case(resnet50, 32, images=torch.contiguous_format, autocast=True),
    "resnet50_nhwc": Case(resnet50, 32, images=torch.channels_last, autocast=True),
    "vit": Case(vit, 32, images=torch.contiguous_format, autocast=True),
    "bert": Case(bert, 16, 128, autocast=True),
    "qwen3": Case(qwen3, 4, 512, autocast=True),
    "llama_decode": Case(llama, 1, 16, decodes=True),
}
LARGE = {"gpt2": Case(gpt2, 16, 1024), "llama": Case(llama, 16, 1024)}
MODELS = LARGE | COMMON | {"gemma2": Case(gemma2, 4, 2048)}


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"{', '.join(MODELS)}; by default the first two")
    add("--common", action="store_true", help=f"{', '.join(COMMON)}")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "bfloat16"])
    add("--train", action=argparse.BooleanOptionalAction, help="forward, backward and SGD")
    add("--layers", type=int)
    add("--batch", type=int, help="2 on the CPU by default")
    add("--tokens", type=int, help="at most 256 on the CPU by default")
    add("--rounds", type=int, help="9 on a GPU and 41 on the CPU by default")
    add("--without", nargs="+", default=[], choices=["compile"])
    add("--graphs", action="store_true", help="also race both in the mode reduce-overhead")
    add("--traced", action="store_true", help="also aot_eager, for what tracing alone takes")
    add("--in-turn", action="store_true", help="compile one at a time, as the CPU always does")
    add("--report", action="store_true", help="also list our kernels")
    add("--json", type=Path, metavar="FILE", help="gets a line for each model")
    options = parser.parse_args(arguments)
    for name in set(options.models) - MODELS.keys():
        parser.error(f"there is no model {name!r}. Choose from {', '.join(MODELS)}.")
    on_gpu = options.device == "cuda"
    options.dtype = options.dtype or ("bfloat16" if on_gpu else "float32")
    options.train = on_gpu if options.train is None else options.train
    options.models = options.models or list(COMMON if options.common else LARGE)
    options.rivals = ["eager", *["traced"] * options.traced, "compile", "ours"]
    options.rivals += ["compile+graphs", "ours+graphs"] * options.graphs
    options.rivals = [x for x in options.rivals if x.partition("+")[0] not in options.without]
    options.rounds = options.rounds or (9 if on_gpu else 41)
    options.in_turn |= not on_gpu
    return options


class Rival:
    """One model under one backend. It lives in a process of its own."""

    def __init__(self, name, rival, options):
        case, on_gpu = MODELS[name], options.device == "cuda"
        self.device, self.trains = options.device, options.train and not case.decodes
        transformers.logging.set_verbosity_error()
        torch.manual_seed(0)
        torch.set_grad_enabled(self.trains)
        timing.keep_memory_mapped()
        dtype = getattr(torch, options.dtype)
        mixes = case.autocast and dtype is not torch.float32
        self.autocast = partial(torch.autocast, self.device, dtype, enabled=mixes)
        batch = options.batch or (case.batch if on_gpu else min(case.batch, 2))
        with torch.device(self.device):
            self.model = case.make(options.layers).to(torch.float32 if mixes else dtype)
            if case.images:
                self.model.to(memory_format=case.images)
                images = torch.randn(batch, 3, 224, 224).contiguous(memory_format=case.images)
                self.inputs, labels = {"pixel_values": images}, torch.randint(1000, (batch,))
            else:
                length = options.tokens or (case.tokens if on_gpu else min(case.tokens, 256))
                labels = torch.randint(self.model.config.vocab_size, (batch, length))
                self.inputs = {"input_ids": labels}
        self.model.train(self.trains)
        self.run = rivals.compiled(self.model, rival)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-4)
        self.inputs |= {"labels": labels} if self.trains else {}
        self.cache = None
        if case.decodes:
            self.cache = transformers.StaticCache(self.model.config, max_cache_len=CACHE_LENGTH)
            self.prompt = labels
            self.inputs = {"input_ids": labels[:, :1].clone(), "past_key_values": self.cache}
            self.inputs |= {"use_cache": True}

    def prefill(self):
        if self.cache is not None:
            self.cache.reset()
            self.model(input_ids=self.prompt, past_key_values=self.cache, use_cache=True)

    def step(self):
        torch.compiler.cudagraph_mark_step_begin()
        self.optimizer.zero_grad()
        with self.autocast():
            output = self.run(**self.inputs)
        if not self.trains:
            return (output.logits[:, -1] if output.logits.ndim > 2 else output.logits).clone()
        loss = output.loss
        del output
        loss.backward()
        self.optimizer.step()
        return loss.detach().clone()

    def first(self):
        """The time of the first step, and what to compare: the loss and gradients, or logits.

        Those are from the fourth step, which runs as all later ones do, on the first's weights.
        """
        self.prefill()
        self.optimizer.param_groups[0]["lr"] = 0.0
        start = rivals.now(self.device)
        self.step()
        seconds = rivals.now(self.device) - start
        results = [self.step() for _ in range(3)][-1:]
        if self.trains:
            results += [p.grad.flatten()[:65536] for p in self.model.parameters()]
        self.optimizer.param_groups[0]["lr"] = 1e-4
        return seconds, [x.float().cpu().numpy() for x in results]

    def sample(self):
        self.prefill()
        steps = 1
        if self.device == "cuda":  # it has idled, and its clocks must rise again
            steps = 3 if self.cache is None else 20
            self.step()
        start = rivals.now(self.device)
        for _ in range(steps):
            self.step()
        return (rivals.now(self.device) - start) / steps

    def peak_bytes(self):
        """The most that tensors hold during a step, weights included."""
        if self.device == "cuda":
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


def race(name, options):
    with ExitStack() as stack:
        workers = {x: rivals.Worker(stack, Rival, name, x, options) for x in options.rivals}
        if options.in_turn:
            firsts = {rival: worker.ask("first") for rival, worker in workers.items()}
        else:
            for worker in workers.values():
                worker.begin("first")
            firsts = {rival: worker.answer() for rival, worker in workers.items()}
        rows = timed(workers, firsts, options)
        show(name, rows, options)
        if options.report:
            print(workers["ours"].ask("report"), flush=True)
    return rows


def timed(workers, firsts, options):
    expected = firsts["eager"][1]
    errors = {rival: rivals.error(found, expected) for rival, (_, found) in firsts.items()}
    rivals.check(errors, 0.1 if options.dtype == "bfloat16" else 1e-3)
    samplers = {rival: partial(worker.ask, "sample") for rival, worker in workers.items()}
    samples = rivals.take_turns(samplers, options.rounds)
    return {
        rival: {
            **rivals.compared(samples, rival),
            "first_seconds": firsts[rival][0],
            "peak_bytes": worker.ask("peak_bytes"),
            "error": errors[rival],
        }
        for rival, worker in workers.items()
    }


def show(name, rows, options):
    work = "training step" if options.train else "forward pass"
    print(f"\n{name}, {options.dtype} {'token' if MODELS[name].decodes else work}")
    print(
        f"{'':<15}{'ms':>9}{'ours is':>9}{'interval':>13}{'first s':>9}{'peak MB':>9}{'error':>9}"
    )
    for rival, row in rows.items():
        interval = "{:.3f}-{:.3f}".format(*row["interval"])
        print(
            f"{rival:<15}{row['seconds'] * 1e3:>9.2f}{row['speedup']:>8.3f}x{interval:>13}"
            f"{row['first_seconds']:>9.1f}{row['peak_bytes'] / 1e6:>9.0f}{row['error']:>9.1e}",
            flush=True,
        )


def main():
    options, cases = parse(), {}
    for name in options.models:
        try:
            rows = cases[name] = race(name, options)
        except (RuntimeError, EOFError, BrokenPipeError) as failure:
            print(f"\n{name} FAILED: {str(failure) or 'a process crashed'}", flush=True)
            continue
        if options.json:
            with options.json.open("a") as file:
                print(json.dumps({"model": name, "dtype": options.dtype, **rows}), file=file)
    rivals.summarise(cases)
    return int(len(cases) < len(options.models))


if __name__ == "__main__":
    sys.exit(main())
