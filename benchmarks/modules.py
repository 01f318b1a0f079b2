"""Races 30 small modules, most a convolution or a product and a few ops, against torch.compile.

    python benchmarks/modules.py                     # float32 forward passes, by the wall clock
    python benchmarks/modules.py --train --autocast
    python benchmarks/modules.py conv_relu_pool --device cpu --shrink 32

Processes compile their shares of the modules side by side. Then one module at a time is timed, its
rivals taking turns in one process. Results, and gradients, are first compared with eager's.
"""

import argparse
import copy
import json
import sys
import traceback
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from types import FunctionType

import rivals
import torch
import torch.nn.functional as F
from torch import nn

ROUND_SECONDS = 0.004

MODULES = {}


def module(name, shape, function, **layers):
    """`function` takes the module and its input. Each of `layers` makes an attribute."""
    MODULES[name] = shape, function, layers


def layer(kind, *arguments, **options):
    return partial(getattr(nn, kind), *arguments, **options)


def parameter(*shape):
    return lambda: nn.Parameter(torch.randn(shape))


def classes(x):
    return torch.arange(len(x), device=x.device) % x.shape[1]


# fmt: off
module("conv_relu_bias", (128, 3, 32, 32), lambda m, x: m.conv(x).relu() + m.bias,
       conv=layer("Conv2d", 3, 16, 3), bias=parameter(16, 1, 1))
module("conv_hardswish", (64, 64, 64, 64), lambda m, x: F.hardswish(m.conv(x) / 2),
       conv=layer("Conv2d", 64, 128, 3))
module("conv_relu_pool", (64, 16, 64, 64), lambda m, x: F.max_pool2d(m.conv(x).relu(), 2),
       conv=layer("Conv2d", 16, 64, 3, padding=1))
module("conv_batch_norm", (64, 64, 56, 56), lambda m, x: m.norm(m.conv(x)).relu(),
       conv=layer("Conv2d", 64, 64, 3, padding=1), norm=layer("BatchNorm2d", 64))
module("conv_group_norm", (32, 32, 64, 64), lambda m, x: F.silu(m.norm(m.conv(x))),
       conv=layer("Conv2d", 32, 64, 3, padding=1), norm=layer("GroupNorm", 8, 64))
module("conv_instance_norm", (32, 8, 128, 128), lambda m, x: m.norm(m.conv(x)) / 2,
       conv=layer("Conv2d", 8, 32, 3), norm=layer("InstanceNorm2d", 32))
module("conv_channel_min", (128, 16, 64, 64), lambda m, x: m.conv(x).amin(1, True).tanh(),
       conv=layer("Conv2d", 16, 64, 3))
module("conv_gelu_mean", (128, 8, 64, 64), lambda m, x: F.gelu(m.conv(x)).mean((2, 3)),
       conv=layer("Conv2d", 8, 64, 3))
module("strided_conv_mish", (32, 3, 224, 224), lambda m, x: F.mish(m.conv(x)),
       conv=layer("Conv2d", 3, 64, 7, 2, 3))
module("dilated_conv", (16, 64, 64, 64), lambda m, x: F.leaky_relu(m.conv(x)) + x,
       conv=layer("Conv2d", 64, 64, 3, padding=2, dilation=2))
module("grouped_conv", (32, 128, 28, 28), lambda m, x: F.relu6(m.conv(x)),
       conv=layer("Conv2d", 128, 128, 3, padding=1, groups=8))
module("separable_conv", (32, 64, 56, 56), lambda m, x: m.mix(F.relu6(m.each(x))),
       each=layer("Conv2d", 64, 64, 3, padding=1, groups=64), mix=layer("Conv2d", 64, 128, 1))
module("pointwise_conv", (32, 256, 28, 28), lambda m, x: x * m.conv(x).sigmoid(),
       conv=layer("Conv2d", 256, 256, 1))
module("residual_block", (32, 128, 28, 28),
       lambda m, x: (x + m.n2(m.c2(m.n1(m.c1(x)).relu()))).relu(),
       c1=layer("Conv2d", 128, 128, 3, padding=1, bias=False), n1=layer("BatchNorm2d", 128),
       c2=layer("Conv2d", 128, 128, 3, padding=1, bias=False), n2=layer("BatchNorm2d", 128))
module("transposed_conv", (32, 64, 32, 32), lambda m, x: (m.conv(x) - m.bias).tanh(),
       conv=layer("ConvTranspose2d", 64, 32, 4, 2, 1), bias=parameter(32, 1, 1))
module("transposed_conv_softmax", (32, 32, 32, 32), lambda m, x: m.conv(x).softmax(1) * 2,
       conv=layer("ConvTranspose2d", 32, 64, 4, 2, 1))
module("conv1d_gelu", (32, 128, 2048), lambda m, x: F.gelu(m.conv(x)),
       conv=layer("Conv1d", 128, 256, 5, padding=2))
module("transposed_conv1d", (16, 64, 4096), lambda m, x: F.leaky_relu(m.conv(x), 0.1),
       conv=layer("ConvTranspose1d", 64, 32, 4, 2, 1))
module("conv3d_pool", (32, 3, 16, 32, 32), lambda m, x: F.avg_pool3d(m.conv(x).relu(), 2),
       conv=layer("Conv3d", 3, 16, 3))
module("conv3d_logsumexp", (8, 32, 16, 32, 32), lambda m, x: m.conv(x).logsumexp(1).relu(),
       conv=layer("Conv3d", 32, 64, 3, padding=1))
module("transposed_conv3d", (8, 32, 16, 16, 16), lambda m, x: m.norm(m.conv(x)).clamp(-1, 1),
       conv=layer("ConvTranspose3d", 32, 32, 3, 2, 1, 1), norm=layer("LayerNorm", 32))
module("linear_swish", (128, 1024), lambda m, x: F.silu(m.linear(x)) * 2,
       linear=layer("Linear", 1024, 512))
module("linear_group_norm", (1024, 1024), lambda m, x: F.hardtanh(m.norm(m.linear(x))),
       linear=layer("Linear", 1024, 2048), norm=layer("GroupNorm", 16, 2048))
module("linear_batch_norm", (256, 512), lambda m, x: m.norm(m.linear(x)).softmax(1),
       linear=layer("Linear", 512, 512), norm=layer("BatchNorm1d", 512))
module("mlp_layer_norm", (32, 128, 256), lambda m, x: m.norm(x + m.down(F.gelu(m.up(x)))),
       up=layer("Linear", 256, 1024), down=layer("Linear", 1024, 256), norm=layer("LayerNorm", 256))
module("pooling_pyramid", (32, 64, 64, 64),
       lambda m, x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 2) * F.adaptive_avg_pool2d(x, 1))
module("upsample_norm", (16, 64, 64, 64),
       lambda m, x: F.normalize(F.interpolate(x, scale_factor=2.0, mode="bilinear"), dim=1))
module("rms_norm", (64, 256, 1024), lambda m, x: m.norm(x), norm=layer("RMSNorm", 1024))
module("cross_entropy", (4096, 256),
       lambda m, x: F.cross_entropy(y := m.linear(x), classes(y), label_smoothing=0.1),
       linear=layer("Linear", 256, 1000))
module("distillation_loss", (2048, 4096),
       lambda m, x: F.kl_div(x.log_softmax(1), x.flip(0).softmax(1), reduction="batchmean")
       + F.smooth_l1_loss(x, x.flip(1)))
# fmt: on


def built(name):
    """Each module has code of its own, so that Dynamo keeps apart what it compiles for each."""
    _, function, layers = MODULES[name]
    code = function.__code__.replace(co_name="forward")
    model = type(name, (nn.Module,), {"forward": FunctionType(code, globals())})()
    for attribute, make in layers.items():
        setattr(model, attribute, make())
    return model


class Share:
    """Some of the modules, each under every rival."""

    def __init__(self, options):
        self.options, self.steps = options, {}
        torch.set_grad_enabled(options.train)

    def prepare(self, names):
        """Each module's errors, or the text of its failure."""
        outcomes = {}
        for name in names:
            try:
                outcomes[name] = self.errors(name)
            except Exception:
                outcomes[name] = traceback.format_exc()
        return outcomes

    def errors(self, name):
        options, (batch, *rest) = self.options, MODULES[name][0]
        torch.manual_seed(0)
        with torch.device(options.device):
            model = built(name)
            x = torch.randn(max(2, batch // options.shrink), *rest, requires_grad=options.train)
        found, self.steps[name] = {}, {}
        for rival in options.rivals:
            own = copy.deepcopy(model)
            step = partial(self.step, rivals.compiled(own, rival), [x, *own.parameters()])
            found[rival] = [[y.float().clone() for y in step()] for _ in range(4)][-1]
            self.steps[name][rival] = step
        errors = {rival: rivals.error(results, found["eager"]) for rival, results in found.items()}
        rivals.check(errors, 0.05 if options.autocast else 0.005)  # convolutions use TF32
        return errors

    def step(self, run, tensors):
        if self.options.autocast:
            with torch.autocast(self.options.device, torch.bfloat16):
                y = run(tensors[0])
        else:
            y = run(tensors[0])
        if not self.options.train:
            return [y]
        return [y.detach(), *torch.autograd.grad(y, tensors, y.detach())]

    def timed(self, name):
        def sample(step, count):
            start = rivals.now(self.options.device)
            for _ in range(count):
                step()
            return (rivals.now(self.options.device) - start) / count

        samplers = {
            rival: partial(sample, step, 1 + int(ROUND_SECONDS / sample(step, 2)))
            for rival, step in self.steps[name].items()
        }
        samples = rivals.take_turns(samplers, self.options.rounds)
        return {rival: rivals.compared(samples, rival) for rival in samples}


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("modules", nargs="*", metavar="MODULE", help=f"all by default: {', '.join(MODULES)}")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--train", action="store_true", help="forward and backward")
    add("--autocast", action="store_true", help="to bfloat16")
    add("--shrink", type=int, default=1, help="divides each batch")
    add("--rounds", type=int, default=11)
    add("--processes", type=int, default=max(1, torch.get_num_threads() // 2))
    add("--without", nargs="+", default=[], choices=["compile"])
    add("--json", type=Path, metavar="FILE", help="gets a line for each module")
    options = parser.parse_args(arguments)
    for name in set(options.modules) - MODULES.keys():
        parser.error(f"there is no module {name!r}. Choose from {', '.join(MODULES)}.")
    options.modules = options.modules or list(MODULES)
    options.rivals = [x for x in ("eager", "compile", "ours") if x not in options.without]
    return options


def show(name, rows):
    others = (f"{row['speedup']:6.2f}x {rival}" for rival, row in rows.items() if rival != "ours")
    print(f"{name:<26}{rows['ours']['seconds'] * 1e6:>9.1f} µs  {'  '.join(others)}", flush=True)


def main():
    options, cases = parse(), {}
    count = min(options.processes, len(options.modules))
    with ExitStack() as stack:
        workers = [rivals.Worker(stack, Share, options) for _ in range(count)]
        for place, worker in enumerate(workers):
            worker.begin("prepare", options.modules[place::count])
        outcomes = {name: x for worker in workers for name, x in worker.answer().items()}
        for place, name in enumerate(options.modules):
            if isinstance(outcomes[name], str):
                print(f"{name} FAILED: {outcomes[name]}", flush=True)
                continue
            rows = cases[name] = workers[place % count].ask("timed", name)
            show(name, rows)
            if options.json:
                with options.json.open("a") as file:
                    print(json.dumps({"module": name, "errors": outcomes[name], **rows}), file=file)
    rivals.summarise(cases)
    return int(len(cases) < len(options.modules))


if __name__ == "__main__":
    sys.exit(main())
