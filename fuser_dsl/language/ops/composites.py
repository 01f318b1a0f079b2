"""Ops made of other ops. Their parts have names, such as "softmax.max", to schedule them by.

Like all arithmetic, they give Float for half types.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.language.ops import core, elementwise, random, reductions
from fuser_dsl.language.ops.core import Dims, Number, Size, op
from fuser_dsl.language.ops.promotion import floating
from fuser_dsl.language.tensor import TensorView


class _Parts:
    """Names the tensors of one composite."""

    def __init__(self, name: str) -> None:
        self._name = core.draft().fresh_name(name)

    def __call__(self, name: str, tensor: TensorView) -> TensorView:
        return core.part(tensor, f"{self._name}.{name}")

    def widened(self, arg: TensorView) -> TensorView:
        wide = elementwise.cast(core.as_tensor(arg), floating(arg.dtype()))
        return arg if wide is arg else self("input", wide)

    def mean(self, name: str, x: TensorView, dims: list[int]) -> TensorView:
        total = self(f"{name}.sum", reductions.sum(x, dims, keepdim=True))
        return self(name, total / reductions.count(x, dims))

    def result(self, tensor: TensorView) -> TensorView:
        return core.part(tensor, self._name)


def _exponentials(
    part: _Parts, arg: TensorView, dim: Dims
) -> tuple[TensorView, TensorView, TensorView]:
    x = part.widened(arg)
    shifted = part("shifted", x - part("max", reductions.max(x, dim, keepdim=True)))
    powers = part("exp", elementwise.exp(shifted))
    return shifted, powers, part("sum", reductions.sum(powers, dim, keepdim=True))


@op
def softmax(arg: TensorView, dim: Dims = -1) -> TensorView:
    """`exp(x - max) / sum`. Its parts are max, shifted, exp, sum and scale."""
    part = _Parts("softmax")
    _, powers, total = _exponentials(part, arg, dim)
    return part.result(powers * part("scale", elementwise.reciprocal(total)))


@op
def log_softmax(arg: TensorView, dim: Dims = -1) -> TensorView:
    """`x - max - log(sum)`. Its parts are max, shifted, exp, sum and log."""
    part = _Parts("log_softmax")
    shifted, _, total = _exponentials(part, arg, dim)
    return part.result(shifted - part("log", elementwise.log(total)))


@op
def logsumexp(arg: TensorView, dim: Dims = -1, keepdim: bool = False) -> TensorView:
    """`log(sum(exp(x)))`, without overflow. Its parts are max, shift, exp and sum."""
    part = _Parts("logsumexp")
    x = part.widened(arg)
    top = part("max", reductions.max(x, dim, keepdim=True))
    shift = part("shift", elementwise.where(elementwise.isinf(top), 0, top))
    total = part("sum", reductions.sum(part("exp", elementwise.exp(x - shift)), dim, keepdim=True))
    result = elementwise.log(total) + shift
    return part.result(result if keepdim else reductions.sum(result, dim))


Normalized = Sequence[Size] | Size | TensorView | None


def _norm_arguments(
    arg: TensorView, shape: Normalized, rest: Sequence[TensorView | None]
) -> tuple[list[int], list[TensorView | None]]:
    """The axes to normalise, and the weight and bias, which may stand in the shape's place."""
    rank, given = core.as_tensor(arg).ndim, [x if x is None else core.as_tensor(x) for x in rest]
    if isinstance(shape, TensorView):
        if given[-1] is not None:
            raise DefinitionError("normalized_shape must be a list of sizes, not a tensor.")
        shape, given = None, [shape, *given[:-1]]
    if shape is None:
        sizes = list(arg._shape[-max([1, *(x.ndim for x in given if x is not None)]) :])
    else:
        sizes = core.as_shape(shape if isinstance(shape, list | tuple) else [shape])
    if not 0 < len(sizes) <= rank:
        raise DefinitionError(f"cannot normalise the last {len(sizes)} of {rank} axes.")
    for own, wanted in zip(arg._shape[-len(sizes) :], sizes, strict=True):
        core.same_size(own, wanted, "an axis has size {}, and normalized_shape says {}.")
    return list(range(rank - len(sizes), rank)), given


@op
def layer_norm(
    arg: TensorView,
    normalized_shape: Normalized = None,
    weight: TensorView | None = None,
    bias: TensorView | None = None,
    eps: Number = 1e-5,
) -> TensorView:
    """As in PyTorch, or as `layer_norm(x, weight, bias)`. By default it is over the last axis.

    Its parts are mean, centered, squares, var, rstd, normalized and scaled.
    """
    dims, (weight, bias) = _norm_arguments(arg, normalized_shape, (weight, bias))
    part = _Parts("layer_norm")
    x = part.widened(arg)
    centered = part("centered", x - part.mean("mean", x, dims))
    variance = part.mean("var", part("squares", centered * centered), dims)
    result = part("normalized", centered * part("rstd", elementwise.rsqrt(variance + eps)))
    if weight is not None:
        result = part("scaled", result * weight)
    return part.result(result if bias is None else result + bias)


@op
def rms_norm(
    arg: TensorView,
    normalized_shape: Normalized = None,
    weight: TensorView | None = None,
    eps: Number | None = None,
) -> TensorView:
    """As in PyTorch, or as `rms_norm(x, weight)`. By default it is over the last axis.

    Its parts are squares, mean, rstd and normalized.
    """
    dims, (weight,) = _norm_arguments(arg, normalized_shape, (weight,))
    part = _Parts("rms_norm")
    x = part.widened(arg)
    if eps is None:
        eps = 2.0**-52 if x.dtype() is DataType.Double else 2.0**-23
    power = part.mean("mean", part("squares", x * x), dims)
    result = part("normalized", x * part("rstd", elementwise.rsqrt(power + eps)))
    return part.result(result if weight is None else result * weight)


@op
def gelu(arg: TensorView, approximate: str = "none") -> TensorView:
    """`x * gate`, where the gate is the normal distribution's, or its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise DefinitionError(f'approximate is "none" or "tanh", not {approximate!r}.')
    part = _Parts("gelu")
    x = part.widened(arg)
    if approximate == "tanh":  # (1 + tanh(u)) / 2 = sigmoid(2 * u)
        slope = 2 * math.sqrt(2 / math.pi)
        gate = elementwise.sigmoid(x * (x * x * (slope * 0.044715) + slope))
    else:
        gate = elementwise.erf(x * math.sqrt(0.5)) * 0.5 + 0.5
    return part.result(x * part("gate", gate))


@op
def dropout(
    arg: TensorView,
    p: Number = 0.5,
    training: bool = True,
    *,
    rng_seed: random.Seed = None,
    rng_offset: random.Seed = None,
) -> TensorView:
    """Zeroes each element with probability `p` and scales the rest. The part "mask" is Bool."""
    chance = core.as_uniform(p)
    if chance._constant is not None and not 0 <= chance._constant <= 1:
        raise DefinitionError(f"p must be between 0 and 1, not {chance._constant}.")
    part = _Parts("dropout")
    x = part.widened(arg)
    if not training or chance._constant == 0:
        return x
    noise = random.uniform(0, 1, x.shape(), rng_seed=rng_seed, rng_offset=rng_offset)
    mask = part("mask", part("noise", noise) >= chance)
    return part.result(x * elementwise.cast(mask, x.dtype()) * _survivors_scale(chance))


def _survivors_scale(p: Number) -> Number:
    chance = core.as_uniform(p)
    if (known := chance._constant) is not None:
        return 1 / (1 - known) if known < 1 else 0.0
    return elementwise.where(chance < 1, 1 / (1 - chance), 0.0)  # type: ignore[no-any-return]
