"""Random fusions, sharded and streamed at random. Every process draws the same from a seed."""

import random
from contextlib import contextmanager
from functools import partial
from math import prod
from unittest.mock import patch

import torch

from fuser_dsl import DataType, FusionDefinition, ops, reference
from fuser_dsl.distributed import communication
from fuser_dsl.distributed.shardings import Sharding
from fuser_dsl.language import meshes
from fuser_dsl.multidevice import shard_tensor
from fuser_dsl.planning import layouts
from fuser_dsl.runtime import evaluator

SIZES = (4, 8, 8, 16, 12)
MESHES = {
    1: [[0], [[0]]],
    2: [[0, 1], [0, 1], [1, 0], [0], [1], [[0], [1]]],
    4: [
        [0, 1, 2, 3],
        [[0, 1], [2, 3]],
        [[3, 1], [0, 2]],
        [2, 0, 3, 1],
        [0, 1],
        [3, 2],
        [1, 2],
        [2],
    ],
}


class Drawn:
    def __init__(self, seed, world):
        self.random, self.values = random.Random(seed), torch.Generator().manual_seed(seed)
        self.inputs, self.shapes, self.is_static = {}, {}, self.random.random() < 0.5
        with FusionDefinition() as self.fd:
            x = self.input([self.random.choice(SIZES) for _ in range(self.random.randint(2, 3))])
            for _ in range(self.random.randint(1, 4)):
                x = self.step(x)
            self.fd.add_output(x)
            if self.random.random() < 0.3:
                self.fd.add_output(self.random.choice(list(self.shapes)))
        self.expected = reference.evaluate(self.fd._math(), list(self.inputs.values()))
        usual = self.random.choice(MESHES[world])
        for tv in self.shapes:
            if self.random.random() < (0.7 if tv in self.inputs else 0.4):
                is_usual = self.random.random() < 0.8
                self.distribute(tv, usual if is_usual else self.random.choice(MESHES[world]))
            elif self.random.random() < 0.2:
                self.distribute(tv, None)

    def input(self, shape):
        declared = shape if self.is_static else [-1] * len(shape)
        tv = self.fd.define_tensor(declared, dtype=DataType.Double)
        self.inputs[tv] = torch.randn(shape, generator=self.values, dtype=torch.float64)
        self.shapes[tv] = shape
        return tv

    def step(self, x):
        shape, choice = self.shapes[x], self.random.choice
        if not shape:
            return self.made(x + self.input([8, 4]), [8, 4])
        axis, size = self.random.randrange(len(shape)), choice(SIZES)
        order = self.random.sample(range(len(shape)), len(shape))
        dropped, n = shape[:axis] + shape[axis + 1 :], shape[axis]

        def resized(*sizes):
            return [*shape[:axis], *sizes, *shape[axis + 1 :]]

        def along(tv):
            return ops.broadcast(tv, [a != axis for a in range(len(shape))])

        twins = [tv for tv, other in self.shapes.items() if other == shape]
        halves = [*x.shape()[:axis], 2, x.size(axis) // 2, *x.shape()[axis + 1 :]]
        steps = [
            lambda: (ops.set(x), shape),
            lambda: (x * choice(twins) + self.input(shape), shape),
            lambda: (x + along(self.input([n])), shape),
            lambda: (x + along(ops.iota(x.size(axis))), shape),
            lambda: (choice([ops.sum, ops.max, ops.min, ops.mean])(x, [axis]), dropped),
            lambda: (ops.sum(x), []),
            lambda: (ops.cast(ops.argmax(x, axis), DataType.Double), dropped),
            lambda: (ops.add(*ops.var_mean(x, [axis], correction=0)), dropped),
            lambda: (ops.softmax(x, axis), shape),
            lambda: (ops.permute(x, order), [shape[a] for a in order]),
            lambda: (ops.reshape(x, [-1]), [prod(shape)]),
            lambda: (ops.reshape(x, halves), resized(2, n // 2)) if n % 2 == 0 else (-x, shape),
            lambda: (ops.flip(x, axis), shape),
            lambda: (ops.cat([x, choice(twins)], axis), resized(2 * n)),
            lambda: (x[(slice(None),) * axis + (slice(n // 2, None),)], resized(n - n // 2)),
            lambda: (ops.triu(x) if len(shape) > 1 else -x, shape),
            lambda: (ops.cumsum(x, axis), shape),
            lambda: (ops.sort(x, axis)[0], shape),
            lambda: (x + ops.uniform(0, 1, x.shape(), rng_seed=3, rng_offset=0), shape),
            *[lambda: (ops.matmul(x, self.input([shape[-1], size])), [*shape[:-1], size])] * 2,
            lambda: (
                ops.linear(x, self.input([size, shape[-1]]), self.input([size])),
                [*shape[:-1], size],
            ),
        ]
        return self.made(*choice(steps)())

    def made(self, tv, shape):
        self.shapes[tv] = shape
        return tv

    def distribute(self, tv, mesh):
        """Splits the outer part off a free axis for each binding, now and then after a spare."""
        counts = (
            {"stream": self.random.choice([2, 2, 4])}
            if self.random.random() < 0.3 or not mesh
            else {}
        )
        if mesh:
            tv.set_device_mesh(mesh)
            shape = meshes.DeviceMesh(mesh).shape
            counts |= dict(zip(["mesh_x", "mesh_y"], reversed(shape), strict=False))
        loops = set(tv.get_loop_domain())
        sizes = zip(tv._stage.axes, self.shapes[tv], strict=True)
        left = {loop: n for root, n in sizes for loop in loops if loop.term is root}
        for kind in self.random.sample(list(counts), len(counts)):
            spare = 2 if self.random.random() < 0.15 else 1
            fitting = [loop for loop, n in left.items() if n % (spare * counts[kind]) == 0]
            if not fitting or (kind != "stream" and self.random.random() < 0.25):
                continue
            place = tv._axis(loop := self.random.choice(fitting))
            if spare > 1:
                tv.outer_split(place, spare)
                place += 1
            tv.outer_split(place, counts[kind]).parallelize(place, kind)
            left[tv.axis(place + 1)] = left.pop(loop) // (spare * counts[kind])

    def shards(self, device="cpu"):
        return [shard_tensor(x, tv).to(device) for tv, x in self.inputs.items()]

    def check(self, device="cpu"):
        outputs = self.fd.execute(self.shards(device))
        shardings = self.fd.fec.get_output_shardings() or [None] * len(outputs)
        for got, whole, sharding in zip(outputs, self.expected, shardings, strict=True):
            if sharding and sharding.mesh:
                if communication.rank() not in sharding.mesh:
                    assert got.numel() == 0
                    continue
                whole = meshes._shard(
                    whole, Sharding(sharding.mesh, frozenset(sharding._divisions))
                )
            torch.testing.assert_close(got.cpu(), whole, rtol=1e-6, atol=1e-6)


@contextmanager
def kernels_interpreted():
    """Runs each kernel as its math, compiling nothing, once its arguments lie as it was told."""

    def interpret(launch, args, outputs):
        problem = launch.problem
        for declared, x in zip(problem.math.inputs, args, strict=True):
            if isinstance(declared, int) and x.numel():
                found, planned = layouts.layout_of(x), problem.layouts[declared]
                assert found.strides == planned.strides and found.alignment >= planned.alignment
        results = reference.evaluate(problem.math, args, float64=False)
        results = dict(zip(problem.math.outputs, results, strict=True))
        for output, made in zip(launch.variant.program.outputs, outputs, strict=True):
            assert made.is_contiguous() or problem.math.stages[output.tensor.stage].layout
            made.copy_(results[output.tensor])

    def translate(self, launch):
        run = self._constant(partial(interpret, launch))
        return [f"{run}([{self._names(launch.arguments)}], [{self._names(launch.outputs)}])"]

    with patch.object(evaluator.Translator, "_launch", translate):
        yield
