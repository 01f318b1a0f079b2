"""Spells the complex ops of a graph in real ones, on the two parts of each value.

Where PyTorch or the caller needs a complex tensor, it is a view of a real one whose last axis
holds the parts. Whatever has no spelling here stays complex, and is left to PyTorch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fuser_dsl.language.ops import pairs
from fuser_dsl.language.ops.pairs import Pair
from fuser_dsl.pytorch import nodes, rewrites
from fuser_dsl.pytorch.decompositions import decompositions
from fuser_dsl.pytorch.nodes import operand, value

aten = torch.ops.aten

Parts = tuple[Node, Node]

_TYPES = (torch.complex64, torch.complex128)
_FORMULAS: dict[str, Callable[..., Any]] = {
    **pairs.FORMULAS,
    "_conj": pairs.conjugate,
    "_conj_physical": pairs.conjugate,
    "_neg_view": pairs.neg,
    "angle": pairs.angle,
    "complex": lambda m, real, imag: Pair(real.real, imag.real),
    "polar": lambda m, length, turn: pairs.polar(m, length.real, turn.real),
    "sgn": pairs.sign,
}
_COPIES = ("_to_copy", "clone", "prims.convert_element_type")
_FILLS = ("full", "scalar_tensor", "zeros")
_RESHAPES = ("view", "_unsafe_view", "reshape")
_LINEAR = """
    alias cat constant_pad_nd cumsum detach embedding expand flip gather index index_select mean
    permute repeat roll select select_scatter slice slice_scatter squeeze sum t transpose unsqueeze
""".split()  # noqa: SIM905
_EXPONENTS = (-2, -1, 1, 2, 3)


def take_apart(graph: Graph) -> None:
    involved = [
        node for node in graph.nodes if any(map(_is_complex, (node, *node.all_input_nodes)))
    ]
    rewriter = _Rewriter(graph)
    for node in involved:
        with graph.inserting_before(node):
            if (better := rewriter.rewritten(node)) is not None:
                rewrites.replace(node, better)
    if involved:
        graph.eliminate_dead_code()


def _is_complex(node: Node) -> bool:
    x = value(node)
    return isinstance(x, Tensor) and x.dtype in _TYPES and x.layout is torch.strided


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._parts: dict[Node, Parts] = {}
        self._joined: set[Node] = set()  # the memory of the complex tensors that we made

    def rewritten(self, node: Node) -> Node | None:
        """Views and fills stay for PyTorch, and die if only our spellings read them."""
        if node.target is aten.view_as_real.default:
            source = operand(node)
            if source.target is aten.view_as_complex.default:
                return operand(source)
            root = nodes.storage(source)
            if root not in self._joined or any(map(is_returned, root.users)):
                return None
            return self._inlined(partial(_stacked, value(source)), *self._parts_of(source))[0]
        if nodes.is_view(node) or nodes.op_name(node) in _FILLS or not _has_spelling(node):
            return None
        results = self._spelled(node)
        if not _is_complex(node):
            return results[0]
        (stacked,) = self._inlined(partial(_stacked, value(node)), *results)
        joined = rewrites.call(self._graph, aten.view_as_complex.default, stacked)
        self._parts[joined] = results[0], results[1]
        self._joined.add(nodes.storage(joined))
        return joined

    def _parts_of(self, x: Node) -> Parts:
        add = partial(rewrites.call, self._graph)
        if x not in self._parts:
            if _has_spelling(x):
                real, imag = self._spelled(x)
            else:
                is_real = x.target is aten.view_as_complex.default
                both = operand(x) if is_real else add(aten.view_as_real.default, _resolved(x))
                real, imag = (add(aten.select.int, both, -1, place) for place in (0, 1))
            self._parts[x] = real, imag
        return self._parts[x]

    def _spelled(self, node: Node) -> list[Node]:
        """The parts of the node's result, or the result if it is real."""
        given = {x: self._parts_of(x) if _is_complex(x) else (x,) for x in node.all_input_nodes}

        def function(*flat: Any) -> list[Tensor]:
            rest = iter(flat)
            found = {
                x: Pair(next(rest), next(rest)) if _is_complex(x) else next(rest) for x in given
            }
            args, kwargs = map_arg((node.args, node.kwargs), found.__getitem__)
            return _fitted(_spelling(node, *args, **kwargs), value(node))

        return self._inlined(function, *tree_leaves(list(given.values())), like=value(node))

    def _inlined(self, function: Callable[..., Any], *inputs: Node, like: Any = None) -> list[Node]:
        """Adds the ops that `function` runs."""
        mode = (value(inputs[0]) if like is None else like).fake_mode
        with mode, enable_python_dispatcher():
            traced = make_fx(lambda *x: function(*x), decompositions())(*map(value, inputs)).graph
        given = dict(zip(nodes.placeholders(traced), inputs, strict=True))
        return tree_leaves(self._graph.graph_copy(traced, given))


def _resolved(x: Node) -> Node:
    """An input may be conjugated lazily in one call and not in the next."""
    return rewrites.call(x.graph, aten.resolve_conj.default, x)


def is_returned(view: Node) -> bool:
    """Whether the caller sees this memory as a complex tensor."""
    return view.op == "output" or (
        nodes.is_view(view) and _is_complex(view) and any(map(is_returned, view.users))
    )


def _has_spelling(node: Node) -> bool:
    result, name, args = value(node), nodes.op_name(node), node.args
    if not isinstance(node.target, OpOverload) or not isinstance(result, Tensor):
        return False
    tensors = [x for given in (node, *node.all_input_nodes) for x in nodes.tensors(given)]
    if (
        nodes.is_mutation(node)
        or any(map(nodes.depends_on_data, (node, *node.all_input_nodes)))
        or any(x.layout is not torch.strided or x.dtype is torch.complex32 for x in tensors)
        or any(x.ndim and x.device != result.device for x in tensors)
    ):
        return False
    if name == "pow":
        return node.target is aten.pow.Tensor_Scalar and args[1] in _EXPONENTS
    if name in (*_LINEAR, *_RESHAPES):
        operands = tree_leaves(args[:2] if name.endswith("scatter") else args[0])
        is_plain = node.target is not aten.view.dtype and not node.kwargs.get("dtype")
        pads_zeros = name != "constant_pad_nd" or args[2:] in ((), (0,))
        return is_plain and pads_zeros and all(map(_is_complex, operands))
    if name in _COPIES:
        return result.dtype is not torch.bool and value(args[0]).device == result.device
    return name in (*_FORMULAS, *_FILLS, "where") and not node.kwargs.get("rounding_mode")


def _spelling(node: Node, *args: Any, **kwargs: Any) -> Any:
    name, result = nodes.op_name(node), value(node)
    if name in (*_LINEAR, *_RESHAPES):
        op: Any = torch.reshape if name in _RESHAPES else node.target
        return Pair(*(op(*_picked(args, place), **kwargs) for place in (0, 1)))
    operands = [x for given in node.all_input_nodes for x in nodes.tensors(given)]
    widest = (
        result if result.is_complex() else max(operands, key=lambda x: (x.ndim > 0, x.itemsize))
    )
    pair = partial(_as_pair, torch.promote_types(widest.dtype, torch.complex64).to_real(), result)
    if name in _COPIES:
        return pair(args[0]) if result.is_complex() else args[0].real
    if name in _FILLS:
        shape, fill = {"full": args, "scalar_tensor": ([], *args), "zeros": (*args, 0)}[name]
        return pairs.each(lambda part: part.expand(shape), pair(fill))
    if name == "pow":
        return pairs.power(torch, pair(args[0]), int(args[1].real))
    if name == "where":
        return pairs.where(torch, args[0], pair(args[1]), pair(args[2]))
    given = list(map(pair, args[:2]))
    if (alpha := kwargs.get("alpha", args[2] if len(args) > 2 else 1)) != 1:
        given[1] = pairs.mul(torch, given[1], pair(alpha))
    return _FORMULAS[name](torch, *given)


def _picked(args: Sequence[Any], place: int) -> list[Any]:
    return [
        x[place] if isinstance(x, Pair) else _picked(x, place) if isinstance(x, list) else x
        for x in args
    ]


def _as_pair(dtype: torch.dtype, like: Tensor, x: Any) -> Pair:
    def part(y: Any) -> Tensor:
        if isinstance(y, Tensor):
            return y.to(dtype)
        return torch.full([], y, dtype=dtype, device=like.device)

    z = x if isinstance(x, Pair) else Pair(x.real, x.imag) if isinstance(x, complex) else Pair(x)
    return pairs.each(part, z)


def _fitted(result: Any, like: Tensor) -> list[Tensor]:
    """Two parts of one shape, or a real result of the type and layout that PyTorch gives it."""
    if not isinstance(result, Pair):
        return [_ordered(like, result.to(like.dtype))]
    imag = torch.zeros_like(result.real) if result.imag is None else result.imag
    return list(aten.broadcast_tensors([result.real, imag]))


def _ordered(like: Tensor, x: Tensor) -> Tensor:
    """A copy whose axes lie in memory as those of `like` do."""
    order = nodes.memory_order(like)
    copy = x.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute(sorted(range(x.ndim), key=order.__getitem__))


def _stacked(like: Tensor, real: Tensor, imag: Tensor) -> Tensor:
    """The parts side by side, which is how `like` lies in memory."""
    order = [*nodes.memory_order(like), like.ndim]
    both = torch.cat([part.unsqueeze(-1).permute(order) for part in (real, imag)], -1).contiguous()
    return both if order == sorted(order) else both.permute([*map(order.index, sorted(order))])
