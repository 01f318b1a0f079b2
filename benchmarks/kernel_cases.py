"""Memory-bound kernels that people who train and serve models write by hand, in plain PyTorch.

Each function runs in the precision of its arguments, so on float64 it is its own reference.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fuser_dsl.runtime import timing

FP8 = torch.float8_e4m3fn
FP8_LIMIT = torch.finfo(FP8).max
HEAD, QUERY_HEADS, KEY_HEADS = 128, 32, 8
GROUP = 128  # elements that share a scale
VOCABULARY = 32000


@dataclass(frozen=True)
class Data:
    """Makes random arguments. `scale` multiplies the number of tokens, images or layers."""

    dtype: torch.dtype
    device: str
    scale: float

    def count(self, full):
        return max(1, int(full * self.scale))

    def floats(self, *shape):
        return torch.randn(shape, device=self.device)

    def values(self, *shape):
        return self.floats(*shape).to(self.dtype)

    def integers(self, limit, *shape, dtype=torch.int64):
        return torch.randint(limit, shape, dtype=dtype, device=self.device)

    def images(self, batch, channels, side):
        return self.values(self.count(batch), side, side, channels).movedim(-1, 1)

    def parameters(self):
        """Those of six layers of a transformer of width 768."""
        vectors = [(768,)] * 6 + [(3 * 768,), (4 * 768,)]
        matrices = [(3 * 768, 768), (768, 768), (4 * 768, 768), (768, 4 * 768)]
        return [self.floats(*shape) for shape in (vectors + matrices) * self.count(6)]


@dataclass(frozen=True)
class Kernel:
    function: Callable
    arguments: Callable[[Data], list]
    updates: tuple[int, ...] = ()  # the arguments that it overwrites
    # The fewest bytes that it can move, where that is not all of its arguments and results.
    traffic: Callable[..., int] | None = None
    # Maps (results, arguments) to what is compared, where rounding may rightly change the results.
    compared: Callable = lambda results, _: results


KERNELS: dict[str, Kernel] = {}


def kernel(arguments, **more):
    def register(function):
        KERNELS[function.__name__] = Kernel(function, arguments, **more)
        return function

    return register


def size(*tensors):
    return timing.traffic(tensors, ())


def wide(x):
    return x if x.dtype is torch.float64 else x.float()


def rms_norm(x, weight):
    x = wide(x)
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * wide(weight)


def quantised(x):
    """Each row in fp8, and the scale that restores it."""
    step = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / FP8_LIMIT
    return torch.clamp(x / step, -FP8_LIMIT, FP8_LIMIT).to(FP8), step


@kernel(
    lambda d: [
        d.values(d.count(8192), (QUERY_HEADS + 2 * KEY_HEADS) * HEAD),
        *(d.values(HEAD) for _ in range(2)),
        *(d.values(d.count(8192), 1, HEAD) for _ in range(2)),
    ],
    traffic=lambda qkv, *rest: 2 * size(qkv[:, : (QUERY_HEADS + KEY_HEADS) * HEAD]) + size(*rest),
)
def qk_norm_rope(qkv, query_weight, key_weight, cos, sin):
    heads = qkv.unflatten(-1, (-1, HEAD)).split((QUERY_HEADS, KEY_HEADS, KEY_HEADS), 1)
    results = []
    for part, weight in zip(heads, (query_weight, key_weight), strict=False):
        x = rms_norm(part, weight)
        low, high = x.chunk(2, -1)
        results.append((x * cos + torch.cat([-high, low], -1) * sin).to(qkv.dtype))
    return tuple(results)


@kernel(lambda d: [d.values(d.count(8192), 4096), d.values(4096)])
def rms_norm_fp8(x, weight):
    return quantised(rms_norm(x, weight))


@kernel(lambda d: [d.values(d.count(4096), 2 * 14336)])
def silu_mul_block_fp8(projections):
    gate, up = wide(projections).chunk(2, -1)
    blocks, steps = quantised((F.silu(gate) * up).unflatten(-1, (-1, GROUP)))
    return blocks.flatten(-2), steps.squeeze(-1)


@kernel(
    lambda d: [
        d.values(4096),
        d.integers(256, d.count(14336), 4096 // 2, dtype=torch.uint8),
        d.values(d.count(14336), 4096 // GROUP),
    ]
)
def int4_gemv(x, pairs, steps):
    vector = wide(x)
    levels = torch.stack([pairs & 0xF, pairs >> 4], -1).flatten(-2).to(vector.dtype) - 8
    matrix = (levels.unflatten(-1, (-1, GROUP)) * wide(steps).unsqueeze(-1)).flatten(-2)
    return (matrix * vector).sum(-1).to(x.dtype)


@kernel(
    lambda d: [d.parameters(), d.parameters(), d.parameters(), [*map(abs, d.parameters())]],
    updates=(0, 2, 3),
)
def adamw(weights, gradients, first_moments, second_moments):
    rate, decay, beta1, beta2 = 1e-3, 0.1, 0.9, 0.99
    torch._foreach_mul_(weights, 1 - rate * decay)
    torch._foreach_lerp_(first_moments, gradients, 1 - beta1)
    torch._foreach_mul_(second_moments, beta2)
    torch._foreach_addcmul_(second_moments, gradients, gradients, 1 - beta2)
    spreads = torch._foreach_add(torch._foreach_sqrt(second_moments), 1e-8)
    torch._foreach_addcdiv_(weights, first_moments, spreads, -rate)
    return weights[0]


@kernel(lambda d: [d.parameters()], updates=(0,), traffic=lambda gradients: 3 * size(gradients))
def clip_gradients(gradients):
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    torch._foreach_mul_(gradients, torch.clamp(1.0 / (norm + 1e-6), max=1.0))
    return norm


@kernel(
    lambda d: [
        d.values(d.count(16), KEY_HEADS, 4096, HEAD),
        d.integers(4096, 1),
        d.values(d.count(16), KEY_HEADS, 1, HEAD),
    ],
    updates=(0,),
    traffic=lambda cache, position, keys: 3 * size(keys),
)
def kv_cache_update(cache, position, keys):
    cache.index_copy_(2, position, keys * 0.5)
    return keys + 1


@kernel(lambda d: [d.values(d.count(16384), 1024), d.integers(VOCABULARY, d.count(16384))])
def embedding_backward(gradient, tokens):
    rows = wide(gradient)
    table = torch.zeros(VOCABULARY, rows.size(1), dtype=rows.dtype, device=rows.device)
    return table.index_add_(0, tokens, rows).to(gradient.dtype)


@kernel(
    lambda d: [d.floats(d.count(16384), 128)],
    # Of two experts that tie, either may be chosen.
    compared=lambda results, args: [results[0], args[0].gather(1, results[1])],
)
def moe_route(logits):
    top = torch.topk(F.softmax(logits, -1), 8)
    return top.values / top.values.sum(-1, keepdim=True), top.indices


@kernel(
    lambda d: [
        d.values(d.count(32768), 2048),
        d.integers(d.count(32768), d.count(4096), 8),
        d.floats(d.count(4096), 8),
    ]
)
def moe_combine(answers, rows, shares):
    return (wide(answers[rows]) * shares.unsqueeze(-1)).sum(1).to(answers.dtype)


@kernel(lambda d: [d.values(d.count(8192), 4096)])
def decay_scan(x):
    return torch.exp((-F.softplus(wide(x))).cumsum(-1) * 1e-3).to(x.dtype)


@kernel(
    lambda d: [3 * d.floats(d.count(64), VOCABULARY)],
    # Rounding may move the cut by one token, which rescales all the others a little.
    compared=lambda results, _: [results[0][:, :16].half(), results[0].cumsum(-1).half()],
)
def top_p(logits):
    ranked, _ = F.softmax(logits, -1).sort(-1, descending=True)
    nucleus = ranked * (ranked.cumsum(-1) - ranked < 0.9)
    return nucleus / nucleus.sum(-1, keepdim=True)


@kernel(lambda d: [d.values(d.count(8), 2048, 2048), d.values(2048, 1, 4), d.values(2048)])
def causal_conv_silu(x, weight, bias):
    _, channels, length = x.shape
    return F.silu(F.conv1d(x, weight, bias, padding=3, groups=channels)[:, :, :length])


@kernel(lambda d: [d.images(128, 64, 112)])
def relu_max_pool(x):
    return F.max_pool2d(F.relu(x), kernel_size=3, stride=2, padding=1)


@kernel(lambda d: [d.images(16, 256, 64), d.images(16, 256, 128)])
def upsample_add(coarse, fine):
    return F.interpolate(coarse, scale_factor=2.0, mode="bilinear") + fine


@kernel(lambda d: [d.images(16, 320, 64), d.values(320), d.values(320)])
def group_norm_silu(x, weight, bias):
    return F.silu(F.group_norm(x, 32, weight, bias))
