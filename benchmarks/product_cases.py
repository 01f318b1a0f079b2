"""Matrix products and attention, at the sizes of today's language models."""

import os
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from math import inf

import torch
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import fuser_dsl

LENGTH, WINDOW, CAP = 2048, 512, 30.0
compiled = partial(torch.compile, dynamic=False, fullgraph=True)


@dataclass(frozen=True)
class Case:
    function: Callable
    arguments: Callable  # given a maker of random tensors
    # Each makes a rival from the function. Those that compile have that word in their names.
    rivals: Mapping[str, Callable] = field(
        default_factory=lambda: {"eager": lambda f: f, "compile": compiled}
    )
    settings: tuple[str, ...] = ("auto",)  # of FUSER_DSL_MATMUL
    trains: bool = False


def linear_gelu(x, w, b):
    return functional.gelu(functional.linear(x, w, b), approximate="tanh")


def gated_mlp(x, gate, up):
    return functional.silu(x @ gate.T) * (x @ up.T)


def norm_linear(x, gain, w):
    return functional.linear(functional.rms_norm(x, gain.shape, gain, 1e-6), w)


def log_probs(x, w, wanted):
    return functional.cross_entropy((x @ w.T).float(), wanted, reduction="none")


def feed_forward(x, w, b, v):
    return x + functional.linear(functional.gelu(functional.linear(x, w, b)), v)


def gated_feed_forward(x, gate, up, down):
    return x + gated_mlp(x, gate, up) @ down.T


def under(setting, function, *args):
    os.environ["FUSER_DSL_MATMUL"] = setting
    return function(*args)


def attend(q, k, v, change=None, keeps=None):
    scores = (q @ k.mT).to(torch.promote_types(q.dtype, torch.float32)) * q.shape[-1] ** -0.5
    heads, i, j = (torch.arange(n, device=q.device) for n in scores.shape[1:])
    at = None, heads[:, None, None], i[:, None], j
    scores = change(scores, *at) if change else scores
    return (scores.where(keeps(*at), -inf) if keeps else scores).softmax(-1).to(v.dtype) @ v


def causal(b, h, i, j):
    return j <= i


def window(b, h, i, j):
    return (j <= i) & (i - j < WINDOW)


def soft_cap(score, b, h, i, j):
    return torch.tanh(score / CAP) * CAP


def distance(score, b, h, i, j):
    return score + torch.exp2(-(h + 1) / 2) * (j - i)


def _heads(r):
    return [r(4, 16, LENGTH, 128) for _ in range(3)]


def _against_flex(change, keeps, trains=False):
    def flex(_):
        mask = create_block_mask(keeps, None, None, LENGTH, LENGTH, device="cuda")
        return partial(compiled(flex_attention), score_mod=change, block_mask=mask)

    def attention(q, k, v):
        return attend(q, k, v, change, keeps)

    return Case(attention, _heads, {"compiled flex": flex}, trains=trains)


def _against_library(keeps, arguments):
    def attention(q, k, v):
        return attend(q, k, v, keeps=keeps)

    rival = partial(functional.scaled_dot_product_attention, is_causal=keeps is causal)
    return Case(attention, arguments, {"sdpa": lambda _: rival}, ("ours",))


def _layer(function, arguments):
    """A training step, against our own kernels around the library's products."""
    rivals = {"library": lambda f: partial(under, "library", fuser_dsl.fuse(f))}
    return Case(function, arguments, rivals, trains=True)


def _weights(r, rows, columns):
    return r(rows, columns) * columns**-0.5


def _product(m, n, k, left_transposed=False, right_transposed=True):
    def arguments(r):
        return r(k, m).T if left_transposed else r(m, k), r(n, k).T if right_transposed else r(k, n)

    return Case(lambda a, b: a @ b, arguments, {"eager": lambda f: f}, ("ours",))


def random_products(count, seed):
    """Multiples of 8 from 512 to 16,384, even on a logarithmic scale, in each layout by turns."""
    draw, cases = random.Random(seed), {}
    for number in range(count):
        m, n, k = (8 * round(64 * 32 ** draw.random()) for _ in range(3))
        layout = number % 4 > 1, number % 2 > 0
        cases[f"{m}x{n}x{k} {''.join('NT'[x] for x in layout)}"] = _product(m, n, k, *layout)
    return cases


CASES = {
    "linear": _product(4096, 4096, 4096),
    "linear_gelu": Case(linear_gelu, lambda r: [r(16384, 1024), _weights(r, 4096, 1024), r(4096)]),
    "gated_mlp": Case(
        gated_mlp, lambda r: [r(8192, 2048), *(_weights(r, 5632, 2048) for _ in "gu")]
    ),
    "linear_log_probs": Case(
        log_probs,
        lambda r: [
            x := r(8192, 1024),
            _weights(r, 50304, 1024),
            torch.randint(50304, [8192]).to(x.device),
        ],
    ),
    "decode_norm_linear": Case(
        norm_linear, lambda r: [r(1, 4096), r(4096), _weights(r, 6144, 4096)]
    ),
    "feed_forward_training": _layer(
        feed_forward,
        lambda r: [r(6304, 768), _weights(r, 3072, 768), r(3072), _weights(r, 768, 3072)],
    ),
    "gated_training": _layer(
        gated_feed_forward,
        lambda r: [
            r(8192, 1024),
            *(_weights(r, 2816, 1024) for _ in "gu"),
            _weights(r, 1024, 2816),
        ],
    ),
    "attention": _against_library(causal, _heads),
    "softcap_attention": _against_flex(soft_cap, causal),
    "softcap_training": _against_flex(soft_cap, causal, trains=True),
    "sliding_window": _against_flex(None, window),
    "distance_bias": _against_flex(distance, causal),
    "decode_attention": _against_library(
        None, lambda r: [r(8, 8, n, 128) for n in (4, 8192, 8192)]
    ),
    "decode_one_query": _against_library(
        None, lambda r: [r(8, 8, n, 128) for n in (1, 8192, 8192)]
    ),
}


def _on_the_cpu(function, shapes, setting, trains=False):
    def arguments(_):
        return [torch.randn(shape) for shape in shapes]

    return Case(function, arguments, {"eager": lambda f: f}, (setting,), trains)


def causal_attention(q, k, v):
    return attend(q, k, v, keeps=causal)


CPU_CASES = {
    "cpu_product": _on_the_cpu(lambda a, b: a @ b, [(1024, 1024)] * 2, "ours"),
    "cpu_attention": _on_the_cpu(causal_attention, [(1, 8, 2048, 64)] * 3, "auto"),
    "cpu_attention_training": _on_the_cpu(causal_attention, [(1, 8, 2048, 64)] * 3, "ours", True),
    "cpu_ragged_attention": _on_the_cpu(attend, [(2, 12, 197, 64)] * 3, "ours"),
    "cpu_ragged_training": _on_the_cpu(attend, [(2, 12, 197, 64)] * 3, "ours", True),
}
