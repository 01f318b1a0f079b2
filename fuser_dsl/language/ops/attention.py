"""Scaled dot-product attention, over tensors of shape (..., positions, features).

The output without dropout is one PyTorch call. All else is spelled out in matrix products and our
own ops, so it stores the whole matrix of scores; it is computed only if an output needs it.
"""

from __future__ import annotations

from fuser_dsl.errors import DefinitionError
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.ir.expr import Expr
from fuser_dsl.language.ops import composites, core, elementwise, factories, random, reductions
from fuser_dsl.language.ops.core import Number, op
from fuser_dsl.language.ops.library import called, matmul, shared_type
from fuser_dsl.language.ops.shapes import transpose, unsqueeze
from fuser_dsl.language.tensor import TensorView

NEVER = -float("inf")


def _result_shape(query: TensorView, key: TensorView, value: TensorView) -> list[Expr]:
    if not shared_type(*map(core.as_tensor, (query, key, value))).is_float:
        raise DefinitionError(f"it takes floats, not {query.dtype().name}.")
    if not query.ndim == key.ndim == value.ndim >= 2:
        raise DefinitionError("query, key and value must have equally many axes, and at least two.")
    q, k, v = query._shape, key._shape, value._shape
    core.same_size(q[-1], k[-1], "the query has {} features, and the key {}.")
    core.same_size(k[-2], v[-2], "there are {} keys, and {} values.")
    return [*core.broadcast_shape([q[:-2], k[:-2], v[:-2]]), q[-2], v[-1]]


def _is_off(setting: Number | None) -> bool:
    return setting is None or core.as_uniform(setting)._constant == 0


def _scale(query: TensorView, scale: Number | None) -> Number:
    return elementwise.rsqrt(query.size(-1)) if scale is None else core.as_uniform(scale)


def _causal(query: TensorView, key: TensorView, is_causal: Number) -> TensorView:
    """Whether each query may see each key."""
    rows = unsqueeze(factories.iota(query.size(-2)), 1)
    earlier = elementwise.le(factories.iota(key.size(-2)), rows)
    return elementwise.logical_or(earlier, elementwise.logical_not(is_causal))


def _scores(query: TensorView, key: TensorView, scale: Number | None) -> TensorView:
    wide = DataType.Float if query.dtype().is_narrow else query.dtype()
    product = matmul(elementwise.cast(query, wide), transpose(elementwise.cast(key, wide)))
    return elementwise.mul(product, _scale(query, scale))


def _weights(scores: TensorView, logsumexp: TensorView) -> TensorView:
    """The softmax of the scores. A query that may see nothing gets zeros."""
    shift = unsqueeze(logsumexp, -1)
    return elementwise.exp(scores - elementwise.where(elementwise.isneginf(shift), 0, shift))  # type: ignore[no-any-return]


def _dropped(x: TensorView, p: Number | None, seed: TensorView, offset: TensorView) -> TensorView:
    if p is None or _is_off(p):
        return x
    return composites.dropout(x, p, rng_seed=seed, rng_offset=offset)


@op
def sdpfa_fwd(
    query: TensorView,
    key: TensorView,
    value: TensorView,
    bias: TensorView | None = None,
    mask: TensorView | None = None,
    dropout_p: Number | None = None,
    is_causal: Number | None = None,
    scale: Number | None = None,
) -> tuple[TensorView, TensorView, TensorView, TensorView]:
    """The output, each query's logsumexp, and the seed and offset that dropout used.

    `bias` is added to the scores, and `mask` is true where a query may see a key.
    """
    shape, dtype = _result_shape(query, key, value), query.dtype()
    # PyTorch takes a causal flag only if it is a constant and the sole mask.
    flagged = not _is_off(is_causal) and bias is None and mask is None
    flagged = flagged and core.as_uniform(is_causal)._constant is not None
    allowed = None if mask is None else elementwise.cast(core.as_tensor(mask), DataType.Bool)
    if is_causal is not None and not _is_off(is_causal):
        causal = _causal(query, key, is_causal)
        allowed = causal if allowed is None else allowed & causal
    if allowed is not None:
        bias = elementwise.where(allowed, 0.0 if bias is None else bias, NEVER)
    scores = _scores(query, key, scale)
    if bias is not None:
        bias = elementwise.cast(core.as_tensor(bias), dtype)
        scores += bias
    logsumexp = composites.logsumexp(scores)
    if not _is_off(dropout_p):
        seed, offset = (core.tabulate("full", (), lambda _, x=x: x) for x in random.next_stream())  # type: ignore[misc]
        weights = _dropped(_weights(scores, logsumexp), dropout_p, seed, offset)
        return matmul(elementwise.cast(weights, dtype), value), logsumexp, seed, offset
    known = None if scale is None else core.as_uniform(scale)._constant
    if scale is not None and known is None:
        query, known = elementwise.cast(elementwise.mul(query, scale), dtype), 1.0
    operands = query, key, value, None if flagged else bias
    output = called("sdpfa_fwd", operands, shape, dtype, is_causal=flagged, scale=known)
    return (
        output,
        logsumexp,
        factories.full([], 0, DataType.Int),
        factories.full([], 0, DataType.Int),
    )


@op
def sdpfa_bwd(
    grad_output: TensorView,
    query: TensorView,
    key: TensorView,
    value: TensorView,
    output: TensorView,
    logsumexp: TensorView,
    dropout_p: Number | None,
    is_causal: Number | None,
    philox_seed: TensorView,
    philox_offset: TensorView,
    scale: Number | None = None,
) -> tuple[TensorView, TensorView, TensorView]:
    """The gradients of query, key and value, given what `sdpfa_fwd` took and gave."""
    _result_shape(query, key, value)
    dtype, scores = shared_type(grad_output, query, output), _scores(query, key, scale)
    if is_causal is not None and not _is_off(is_causal):
        scores = elementwise.where(_causal(query, key, is_causal), scores, NEVER)
    weights = _weights(scores, logsumexp)
    dropout = dropout_p, philox_seed, philox_offset
    grad_weights = _dropped(matmul(grad_output, transpose(value)), *dropout)
    mean_gain = reductions.sum(grad_output * output, -1, keepdim=True)
    grad_scores = elementwise.cast(
        weights * (grad_weights - mean_gain) * _scale(query, scale), dtype
    )
    kept = elementwise.cast(_dropped(weights, *dropout), dtype)
    return (
        matmul(grad_scores, key),
        matmul(transpose(grad_scores), query),
        matmul(transpose(kept), grad_output),
    )
