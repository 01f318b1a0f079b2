"""Random graphs of ops, on random layouts, give what PyTorch gives."""

import random

import pytest
import torch
from language_support import same
from torch.nn import functional as F

from fuser_dsl import FusionDefinition, ops

SIZES = (1, 2, 3, 4, 5, 8, 12, 33)


def laid_out(rng, shape, device):
    """Random values behind permuted, gapped, offset or expanded strides."""
    order, strides, stride = rng.sample(range(len(shape)), len(shape)), [0] * len(shape), 1
    for axis in order if rng.random() < 0.5 else reversed(range(len(shape))):
        if rng.random() < 0.9:
            strides[axis] = stride = stride * rng.choice([1, 1, 1, 2]) + rng.choice([0, 0, 0, 1])
            stride *= shape[axis]
    offset = rng.choice([0, 0, 1, 3])
    memory = torch.randn(offset + stride, dtype=torch.float64).to(device)
    return memory.as_strided(shape, strides, offset)


class Graph:
    """Grows a definition and, beside each of its tensors, the value that PyTorch computes."""

    def __init__(self, seed, device):
        self.rng, self.device, self.fd, self.args = (
            random.Random(seed),
            device,
            FusionDefinition(),
            [],
        )
        self.static = self.rng.random() < 0.3
        self.values = [self.input(self.rng.choices(SIZES, k=self.rng.randint(1, 4)))]

    def input(self, shape, indices=None):
        x = laid_out(self.rng, shape, self.device) if indices is None else indices.to(self.device)
        self.args.append(x)
        return self.fd.from_pytorch(x, static_sizes=self.static), x

    def grow(self):
        handle, x = self.rng.choice(self.values[-3:])
        steps = [self.unary, self.binary, self.binary, self.unsqueeze]
        if x.ndim and x.numel():
            steps += [self.reduce, self.normalize, self.permute, self.reshape, self.slice]
            steps += [self.pad, self.cat, self.gather, self.select]
        handle, x = self.rng.choice(steps)(handle, x, self.rng.randrange(max(x.ndim, 1)))
        if x.numel() < 50_000 and x.ndim < 6:
            self.values.append((handle, x))

    def unary(self, handle, x, dim):
        name = self.rng.choice(["neg", "abs", "tanh", "sigmoid", "relu", "sin"])
        return getattr(ops, name)(handle), getattr(torch, name)(x)

    def binary(self, handle, x, dim):
        shape = [size if self.rng.random() < 0.7 else 1 for size in x.shape]
        alike = (
            [pair for pair in self.values if pair[1].shape == x.shape] if 1 not in x.shape else []
        )
        fresh = not alike or self.rng.random() < 0.5
        other, y = (
            self.input(shape[self.rng.randint(0, dim) :]) if fresh else self.rng.choice(alike)
        )
        name = self.rng.choice(["add", "sub", "mul", "maximum"])
        return getattr(ops, name)(handle, other), getattr(torch, name)(x, y)

    def unsqueeze(self, handle, x, dim):
        shape = [*x.shape[:dim], self.rng.choice([1, 3]), *x.shape[dim:]]
        return ops.expand(ops.unsqueeze(handle, dim), shape), x.unsqueeze(dim).expand(shape)

    def reduce(self, handle, x, dim):
        dims, keepdim = list({dim, self.rng.randrange(x.ndim)}), self.rng.random() < 0.5
        ours, theirs = self.rng.choice([(ops.sum, x.sum), (ops.max, x.amax), (ops.mean, x.mean)])
        return ours(handle, dims, keepdim), theirs(dims, keepdim)

    def normalize(self, handle, x, dim):
        if self.rng.random() < 0.5:
            return ops.softmax(handle, dim), x.softmax(dim)
        variance, mean = ops.var_mean(handle, [dim], 0, True)
        expected = (x - x.mean(dim, True)) * x.var(dim, correction=0, keepdim=True)
        return (handle - mean) * variance, expected

    def permute(self, handle, x, dim):
        order = self.rng.sample(range(x.ndim), x.ndim)
        return ops.permute(handle, order), x.permute(order)

    def reshape(self, handle, x, dim):
        rest = x.shape[dim : dim + 2].numel()
        factor = self.rng.choice([n for n in range(1, rest + 1) if rest % n == 0])
        shape = [*handle.shape()[:dim], factor, -1, *handle.shape()[dim + 2 :]]
        return ops.reshape(handle, shape), x.reshape(
            *x.shape[:dim], factor, -1, *x.shape[dim + 2 :]
        )

    def slice(self, handle, x, dim):
        cut = slice(*map(self.rng.choice, ([None, 1, -3], [None, -1, 7], [1, 1, 2])))
        key = (*[slice(None)] * dim, cut)
        return handle[key], x[key]

    def pad(self, handle, x, dim):
        widths = [0, 0] * (x.ndim - dim - 1) + [self.rng.randint(-1, 3), self.rng.randint(0, 3)]
        return ops.pad(handle, widths, 0.5), F.pad(x, widths, value=0.5)

    def cat(self, handle, x, dim):
        other, y = self.input([*x.shape[:dim], self.rng.choice(SIZES), *x.shape[dim + 1 :]])
        return ops.cat([other, handle, handle], dim), torch.cat([y, x, x], dim)

    def gather(self, handle, x, dim):
        other, i = self.input(None, torch.randint(x.size(dim), [self.rng.choice(SIZES)]))
        return ops.index_select(handle, other, dim), x.index_select(dim, i)

    def select(self, handle, x, dim):
        i = self.rng.randrange(-x.size(dim), x.size(dim))
        return ops.select(handle, i, dim), x.select(dim, i)


@pytest.mark.parametrize(
    "seed", [n if n < 25 else pytest.param(n, marks=pytest.mark.slow) for n in range(400)]
)
def test_a_random_graph_matches_pytorch(seed, device):
    graph = Graph(seed, device)
    for _ in range(graph.rng.randint(3, 10)):
        graph.grow()
    outputs = [graph.values[-1], *graph.rng.sample(graph.values, graph.rng.randint(0, 2))]
    for handle, _ in outputs:
        graph.fd.add_output(handle)
    print(graph.fd.repro_script_for(graph.args))
    same(graph.fd.execute(graph.args), [x for _, x in outputs], rtol=1e-9, atol=1e-9)
