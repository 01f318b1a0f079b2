"""Steps that a fusion may repeat any number of times, to see how planning grows with its length.

Each takes a tensor and the number of the step. Those in `DEFINED` are of ops, and those in `TRACED`
are plain PyTorch.
"""

import torch
import torch.nn.functional as F

from fuser_dsl import FusionDefinition, fuse, ops

VECTOR, MATRIX = (6144,), (64, 96)


def pointwise(x, _):
    return ops.tanh(x + 1)


def diamond(x, _):
    return ops.sin(x) * ops.cos(x)


def stencil(x, _):
    e = ops.repeat_edge(x)
    return ops.compute(
        x.shape(), lambda i, j: (e[i - 1, j] + e[i + 1, j] + e[i, j - 1] + e[i, j + 1]) / 4
    )


def stencil_1d(x, _):
    e = ops.mirror_edge(x)
    return ops.compute(x.shape(), lambda i: (e[i - 1] + e[i] + e[i + 1]) / 3)


def smooth(x, _):
    p = ops.pad(x, [1, 1, 1, 1])
    return (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]) / 4


def smooth_1d(x, _):
    p = ops.pad(x, [1, 1])
    return (p[:-2] + p[2:]) / 2


def shrink_1d(x, _):
    return (x[1:] + x[:-1]) / 2


def roll(x, _):
    return ops.cat([x[:, 1:], x[:, :1]], 1) + 1


def bare_roll(x, _):
    return ops.cat([x[1:], x[:1]], 0)


def shift(x, _):
    return ops.pad(x, [1, 0])[:, :-1] + 1


def mirror(x, step):
    return x + ops.flip(x, [step % 2]) / 2


def transpose(x, _):
    return ops.permute(x, [1, 0]) + 1


def shuffle(x, _):
    return ops.reshape(ops.permute(x, [1, 0]), x.shape()) + 1


def regroup(x, step):
    return ops.reshape(x, [(96, 64), (48, 128), (64, 96)][step % 3]) + 1


def norm(x, _):
    return ops.tanh(x * ops.rsqrt(ops.mean(x * x, [1], keepdim=True) + 1))


def crosswise_sums(x, step):
    return ops.tanh(x - ops.mean(x, [step % 2], keepdim=True))


def sparse_sums(x, step):
    """A reduction every 50 ops."""
    for _ in range(24):
        x = pointwise(x, step)
    return x - ops.sum(x, [1], keepdim=True)


def sparse_crosswise_sums(x, step):
    for _ in range(24):
        x = pointwise(x, step)
    return x - ops.sum(x, [step % 2], keepdim=True)


def shuffled_norm(x, step):
    return norm(shuffle(x, step), step)


def smoothed_norm(x, step):
    return norm(smooth(x, step), step)


def residual_norm(x, step):
    return x + norm(x, step)


def traced_smooth(x, _):
    p = F.pad(x, (1, 1, 1, 1))
    return (p[:-2, 1:-1] + p[2:, 1:-1] + p[1:-1, :-2] + p[1:-1, 2:]) / 4


def traced_smooth_1d(x, _):
    return torch.cat([x[:1], (x[:-2] + x[2:]) / 2, x[-1:]])


def traced_roll(x, step):
    return (x + x.roll(1, step % 2)) / 2


def traced_shuffle(x, _):
    return x.t().reshape(x.shape) + 1


def traced_norm(x, _):
    return x + F.layer_norm(x, x.shape[-1:]).tanh()


def traced_layer(x, _):
    return (x @ x.t()).softmax(-1) @ x


DEFINED = [
    *(pointwise, diamond, stencil, stencil_1d, smooth, smooth_1d, shrink_1d, roll, bare_roll),
    *(shift, mirror, transpose, shuffle, regroup, norm, crosswise_sums, sparse_sums),
    *(sparse_crosswise_sums, shuffled_norm, smoothed_norm, residual_norm),
]
TRACED = [traced_smooth, traced_smooth_1d, traced_roll, traced_shuffle, traced_norm, traced_layer]


def shape_for(step):
    return VECTOR if step.__name__.endswith("1d") else MATRIX


def chained(step, length):
    """`length` steps in a row, as a definition or a fused function."""

    def chain(x):
        for number in range(length):
            x = step(x, number)
        return x

    if step in TRACED:
        return fuse(chain)
    with FusionDefinition() as fd:
        fd.add_output(chain(fd.define_tensor([-1] * len(shape_for(step)))))
    return fd


def plan(step, chain, target, shape=None):
    x = torch.empty(shape or shape_for(step), device="meta")
    return chain.explain(x if step in TRACED else [x], target=target)
