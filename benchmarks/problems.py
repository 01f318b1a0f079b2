"""Problems for the tuner, named as in softmax:4096x768:bf16. They reach every scheduler."""

import os
from unittest import mock

import torch
import torch.nn.functional as F

from fuser_dsl import fuse
from fuser_dsl.tuning.cli import reading
from fuser_dsl.tuning.tasks import tasks_of
from fuser_dsl.tuning.workloads import WORKLOADS, up


def running_sum(x):
    return up(x).cumsum(-1).to(x.dtype)


def running_sum_down(x):
    return up(x).cumsum(0).to(x.dtype)


def blur(x):
    rows = (up(x[:, :-2]) + up(x[:, 1:-1]) + up(x[:, 2:])) / 3
    return ((rows[:-2] + rows[1:-1] + rows[2:]) / 3).to(x.dtype)


def column_softmax(x):
    return up(x).softmax(0).to(x.dtype)


def add_rows(table, places, rows):
    return table.index_add_(0, places, rows * 0.5)


def scale_all(*tensors):
    return [x * 0.5 + 1 for x in tensors]


def linear_gelu(x, weight, bias):
    return F.gelu(F.linear(x, weight, bias))


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def one(normal, *shape):
    return [normal(*shape)]


def rows_and_places(normal, rows, width):
    table = normal(rows, width)
    return [table, torch.randint(rows, [rows], device=table.device), normal(rows, width)]


# Beside the workloads: each function, and what makes its arguments from a shape.
OTHERS = {
    running_sum: one,
    running_sum_down: one,
    blur: one,
    column_softmax: one,
    add_rows: rows_and_places,
    scale_all: lambda normal, count, size: [normal(size + 64 * n) for n in range(count)],
    linear_gelu: lambda normal, m, n, k: [normal(m, k), normal(n, k) / k**0.5, normal(n)],
    attention: lambda normal, *shape: [normal(*shape) for _ in "qkv"],
}


def tasks(label, device):
    """One for each of its kernels."""
    name, shape, dtype = label.split(":")
    shape, dtype = reading.shape(shape), reading.dtype(dtype)
    torch.manual_seed(0)
    if name in WORKLOADS:
        function, args = WORKLOADS[name].function, WORKLOADS[name].make_inputs(shape, dtype, device)
    else:
        function = {other.__name__: other for other in OTHERS}[name]
        args = OTHERS[function](lambda *x: torch.randn(x, dtype=dtype, device=device), *shape)
    with mock.patch.dict(os.environ, FUSER_DSL_MATMUL="ours"):
        return tasks_of(fuse(function), args, None)
