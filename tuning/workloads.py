"""The yardstick: memory-bound fusions from real models, as plain PyTorch.

Each workload is a function, a maker of random inputs and the shapes to run. The function is
both the reference (call it on float64 inputs) and what the rivals run (eager, torch.compile).
Half-precision inputs are computed in float32 and rounded once, on the way out.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Shape = tuple[int, ...]
EPS = 1e-5

# Tokens x hidden size: a small batch, GPT-2, GPT-2 XL, LLaMA 7B and 13B, PaLM, and an odd width.
GPU_ROWS = [
    (512, 4096),
    (16384, 768),
    (16384, 1600),
    (16384, 4096),
    (8192, 5120),
    (4096, 18432),
    (8192, 3001),
]
CPU_ROWS = [(256, 768), (4096, 1600), (4096, 4096), (1024, 3001)]
# The same, plus few long rows and many short ones.
GPU_SKEWED = [*GPU_ROWS[2:5], (16, 4194304), (1048576, 48), (8192, 3001)]
CPU_SKEWED = [*CPU_ROWS, (2, 4194304), (262144, 48)]
GPU_VOCABULARY = [(4096, 32000), (4096, 50257), (1024, 128256)]
CPU_VOCABULARY = [(512, 32000), (256, 50257)]
GPU_IMAGES = [(128, 64, 112, 112), (256, 256, 14, 14), (256, 2048, 7, 7)]
CPU_IMAGES = [(16, 64, 112, 112), (32, 256, 14, 14)]
GPU_HEADS = [(8, 32, 2048, 128), (16, 12, 1024, 64)]
CPU_HEADS = [(1, 32, 1024, 128), (4, 12, 512, 64)]


def up(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def bias_gelu(x: Tensor, b: Tensor) -> Tensor:
    return F.gelu(up(x) + up(b), approximate="tanh").to(x.dtype)


def silu_mul(x: Tensor, y: Tensor) -> Tensor:
    return (F.silu(up(x)) * up(y)).to(x.dtype)


def bias_gelu_backward(g: Tensor, x: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    dx = torch.ops.aten.gelu_backward(up(g), up(x) + up(b), approximate="tanh")
    return dx.to(x.dtype), dx.sum(0).to(x.dtype)


def row_sum(x: Tensor) -> Tensor:
    return up(x).sum(1).to(x.dtype)


def column_sum(x: Tensor) -> Tensor:
    return up(x).sum(0).to(x.dtype)


def softmax(x: Tensor) -> Tensor:
    return torch.softmax(up(x), -1).to(x.dtype)


def softmax_backward(g: Tensor, y: Tensor) -> Tensor:
    gy = up(g) * up(y)
    return (gy - up(y) * gy.sum(-1, keepdim=True)).to(y.dtype)


def layer_norm(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    return F.layer_norm(up(x), x.shape[-1:], up(w), up(b), EPS).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    h = up(x) + up(residual)
    y = h * torch.rsqrt((h * h).mean(-1, keepdim=True) + EPS) * up(w)
    return y.to(x.dtype), h.to(x.dtype)


def layer_norm_backward(
    g: Tensor, x: Tensor, w: Tensor, mean: Tensor, rstd: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    xhat, gw = (up(x) - mean) * rstd, up(g) * up(w)
    dx = (gw - gw.mean(-1, keepdim=True) - xhat * (gw * xhat).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype), (up(g) * xhat).sum(0).to(x.dtype), up(g).sum(0).to(x.dtype)


def rms_norm_backward(g: Tensor, x: Tensor, w: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    xhat, gw = up(x) * rstd, up(g) * up(w)
    dx = (gw - xhat * (gw * xhat).mean(-1, keepdim=True)) * rstd
    return dx.to(x.dtype), (up(g) * xhat).sum(0).to(x.dtype)


def batch_norm_relu(x: Tensor, w: Tensor, b: Tensor) -> Tensor:
    var, mean = torch.var_mean(up(x), (0, 2, 3), correction=0, keepdim=True)
    y = (up(x) - mean) * torch.rsqrt(var + EPS) * up(w)[:, None, None] + up(b)[:, None, None]
    return y.relu().to(x.dtype)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(up(logits), target, reduction="none")


def transpose_add(x: Tensor, y: Tensor) -> Tensor:
    return (up(x).t() + up(y)).contiguous().to(x.dtype)


def rope(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = up(q).chunk(2, -1)
    return (up(q) * up(cos) + torch.cat((-second, first), -1) * up(sin)).to(q.dtype)


@dataclass(frozen=True)
class Workload:
    function: Callable[..., Tensor | tuple[Tensor, ...]]
    arguments: str  # one word per input: see make_inputs
    gpu_shapes: Sequence[Shape]
    cpu_shapes: Sequence[Shape]

    def make_inputs(self, shape: Shape, dtype: torch.dtype, device: str) -> list[Tensor]:
        def normal(*size: int) -> Tensor:
            return torch.randn(size, dtype=dtype, device=device)

        makers: dict[str, Callable[[], Tensor]] = {
            "full": lambda: normal(*shape),
            "channels_last": lambda: normal(*shape).contiguous(memory_format=torch.channels_last),
            "transposed": lambda: normal(*shape[::-1]),
            "axis1": lambda: normal(shape[1]),
            "last_two": lambda: normal(*shape[-2:]),
            "row_statistic": lambda: torch.rand(shape[0], 1, device=device) + 0.5,
            "labels": lambda: torch.randint(shape[1], shape[:1], device=device),
        }
        return [makers[word]() for word in self.arguments.split()]


WORKLOADS = {
    "bias_gelu": Workload(bias_gelu, "full axis1", GPU_ROWS, CPU_ROWS),
    "silu_mul": Workload(silu_mul, "full full", GPU_ROWS, CPU_ROWS),
    "bias_gelu_backward": Workload(bias_gelu_backward, "full full axis1", GPU_ROWS, CPU_ROWS),
    "row_sum": Workload(row_sum, "full", GPU_SKEWED, CPU_SKEWED),
    "column_sum": Workload(column_sum, "full", GPU_SKEWED, CPU_SKEWED),
    "softmax": Workload(softmax, "full", GPU_ROWS + GPU_VOCABULARY, CPU_ROWS + CPU_VOCABULARY),
    "softmax_backward": Workload(softmax_backward, "full full", GPU_ROWS, CPU_ROWS),
    "layer_norm": Workload(layer_norm, "full axis1 axis1", GPU_ROWS, CPU_ROWS),
    "add_rms_norm": Workload(add_rms_norm, "full full axis1", GPU_ROWS, CPU_ROWS),
    "layer_norm_backward": Workload(
        layer_norm_backward, "full full axis1 row_statistic row_statistic", GPU_ROWS, CPU_ROWS
    ),
    "rms_norm_backward": Workload(
        rms_norm_backward, "full full axis1 row_statistic", GPU_ROWS, CPU_ROWS
    ),
    "batch_norm_relu": Workload(batch_norm_relu, "full axis1 axis1", GPU_IMAGES, CPU_IMAGES),
    "batch_norm_relu_nhwc": Workload(
        batch_norm_relu, "channels_last axis1 axis1", GPU_IMAGES, CPU_IMAGES
    ),
    "cross_entropy": Workload(cross_entropy, "full labels", GPU_VOCABULARY, CPU_VOCABULARY),
    "transpose_add": Workload(transpose_add, "full transposed", GPU_ROWS, CPU_ROWS),
    "rope": Workload(rope, "full last_two last_two", GPU_HEADS, CPU_HEADS),
}


def io_bytes(inputs: list[Tensor], outputs: Tensor | tuple[Tensor, ...]) -> int:
    """The least traffic possible: every input read once, every output written once."""
    outputs = (outputs,) if isinstance(outputs, Tensor) else outputs
    return sum(t.numel() * t.element_size() for t in (*inputs, *outputs))
