"""Runs attention's rewritten graphs in PyTorch, in float64, where a wrong identity cannot hide."""

from functools import partial
from math import inf

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from fuser_dsl.pytorch import attention, autograd, nodes, rewrites

LENGTH = 72


def scores(q, k):
    return (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * q.shape[-1] ** -0.5


def causal(s, shift=0):
    rows, keys = (torch.arange(n, device=s.device) for n in s.shape[-2:])
    return s.masked_fill(rows[:, None] + shift < keys, -inf)


def arguments(dtype=torch.double, length=LENGTH, features=16):
    made = [torch.randn(2, 3, length, features, dtype=dtype) for _ in "qkv"]
    made.append(torch.randn(3, 1, 1, dtype=torch.promote_types(dtype, torch.float32)))
    return [x.requires_grad_() for x in made]


def step(function, args):
    """The results, and the gradients of the arguments that have one."""
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    wanted = [x for x in args if x.requires_grad and torch.is_grad_enabled()]
    if not wanted:
        return results
    loss = sum((x.cpu() * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in results)
    return *results, *torch.autograd.grad(loss, wanted, materialize_grads=True)


def check_halves(function, device):
    args = [x.detach().to(device).requires_grad_() for x in arguments(torch.bfloat16, features=64)]
    run = torch.compile(function, backend="fuser_dsl", dynamic=False, fullgraph=True)
    exact = step(function, [x.detach().double().requires_grad_() for x in args])
    for found, expected in zip(step(run, args), exact, strict=True):
        assert (found - expected).abs().max() <= 0.04 * expected.abs().max()


def rewritten(function, dynamic=False):
    """It runs op by op. Its graphs are noted in `graphs`, forward first."""

    def compile_graph(module, inputs):
        rewrites.prepare(module)
        attention.prepare(module)
        module.recompile()
        run.graphs.append(module.graph)
        return make_boxed_func(module)

    options = autograd.options(compile_graph, compile_graph)
    run = partial(
        torch.compile(function, backend=aot_autograd(**options), dynamic=dynamic, fullgraph=True)
    )
    run.graphs = []
    return run


def ops_over_scores(graph, *names):
    found = (x for x in graph.nodes if x.op == "call_function" and nodes.op_name(x) in names)
    return [x for x in found if nodes.value(x.args[0]).shape[-2:] >= (LENGTH, LENGTH)]
