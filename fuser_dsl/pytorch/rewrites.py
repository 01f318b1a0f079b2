"""Rewrites of a functional ATen graph that make it fuse better. None changes a result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import getitem
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._ops import OpOverload
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq
from torch.fx.node import map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from fuser_dsl.pytorch import nodes, sizes
from fuser_dsl.pytorch.constants import Constants, only_value
from fuser_dsl.pytorch.nodes import operand, value

aten, prims = torch.ops.aten, torch.ops.prims

RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)
CASTS = (aten._to_copy.default, prims.convert_element_type.default)
_COPIES = (aten.clone.default, aten.lift_fresh_copy.default, *CASTS)
_ALIASES = (aten.alias.default, aten.detach.default, aten.expand.default, aten.slice.Tensor)
_LIKE: dict[Any, Any] = {
    aten.empty_like.default: 0,
    aten.zeros_like.default: 0,
    aten.ones_like.default: 1,
    aten.full_like.default: None,
    aten.fill.Scalar: None,
    aten.zero.default: 0,
    aten.new_zeros.default: 0,
    aten.new_ones.default: 1,
    aten.new_full.default: None,
}
_FACTORIES = (aten.full.default, aten.scalar_tensor.default, aten.zeros.default, aten.ones.default)
_FOLDED, _MOST_FOLDED_BYTES = (torch.bool, torch.int32, torch.int64), 2**21
_MAXIMA = (aten.max_pool2d_with_indices.default, aten.max_pool3d_with_indices.default)
_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def simplify(module: GraphModule) -> None:
    """What is worth doing before forward and backward are parted, since it saves less."""
    graph = module.graph
    for rewrite in (
        _cast_number,
        _fill_directly,
        partial(_fill_if_uniform, Constants(_MOST_FOLDED_BYTES)),
        _drop_no_op,
        _cast_after_reshape,
        _gather_first,
        _sum_of_one,
        _sum_of_scattered,
        _pool_first,
    ):
        for node in list(graph.nodes):
            if node.op == "call_function" and not nodes.depends_on_data(node):
                with graph.inserting_before(node):
                    if (better := rewrite(node)) is not None:
                        replace(node, better)
        graph.eliminate_dead_code()


def prepare(module: GraphModule) -> None:
    """Readies a graph to be cut into regions."""
    graph = module.graph
    for node in list(graph.nodes):
        if node.op == "get_attr":
            _inline_constant(module, node)
    simplify(module)
    known = symbols(graph)
    for node in list(graph.nodes):
        if node.target in _QUERIES and operand(node).op != "placeholder":
            _size_from_inputs(node, known)
        elif node.target in _FACTORIES:
            _make_at_each_use(node)
    graph.eliminate_dead_code()


def symbols(graph: Graph) -> dict[sympy.Symbol, Node]:
    """A node for each symbol in the graph's inputs, added where there is none."""
    inputs = nodes.placeholders(graph)
    found = {value(x).node.expr: x for x in inputs if isinstance(value(x), torch.SymInt)}
    for x in inputs:
        for axis, size in enumerate(value(x).shape if nodes.tensors(x) else ()):
            if isinstance(size, torch.SymInt) and size.node.expr not in found:
                with graph.inserting_after(inputs[-1]):
                    node = found[size.node.expr] = graph.call_function(aten.sym_size.int, (x, axis))
                    node.meta["val"] = size
    return {symbol: node for symbol, node in found.items() if symbol.is_Symbol}


def share_sizes(graph: Graph) -> None:
    """Takes each size from where it is first known, so that asking for it keeps no tensor alive."""
    first = dict[sympy.Expr, Node](symbols(graph))
    for node in [x for x in graph.nodes if isinstance(value(x), torch.SymInt)]:
        if first.setdefault(sizes.expression(value(node)), node) < node and node.target in _QUERIES:
            replace(node, first[sizes.expression(value(node))])
    graph.eliminate_dead_code()


def call(graph: Graph, op: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(op, args, kwargs)
    with enable_python_dispatcher():
        node.meta["val"] = op(*map_arg(args, value), **map_arg(kwargs, value))
    return node


def replace(node: Node, better: Node) -> None:
    if names := node.meta.get(nodes.NAMES):
        better.meta[nodes.NAMES] = [*better.meta.get(nodes.NAMES, ()), *names]
    if nodes.STORED in node.meta:
        better.meta[nodes.STORED] = True
    node.replace_all_uses_with(better)
    node.graph.erase_node(node)


def same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and statically_known_true(sym_eq(tuple(a), tuple(b)))


def size_of(x: Node, axis: int) -> Node | int:
    """The size of an axis, as an operand."""
    size, rank = value(x).shape[axis], value(x).ndim
    return size if isinstance(size, int) else call(x.graph, aten.sym_size.int, x, axis % rank)


def shape_of(like: Node) -> list[Node | int]:
    return [size_of(like, axis) for axis in range(value(like).ndim)]


def _cast_number(node: Node) -> Node | None:
    """`vmap` promotes a Python number by casting it, as if it were a tensor."""
    if node.target not in CASTS or isinstance(node.args[0], Node) or not node.users:
        return None
    options = {
        "dtype": value(node).dtype,
        "device": nodes.tensors(next(iter(node.users)))[0].device,
    }
    made = node.graph.call_function(aten.scalar_tensor.default, node.args[:1], options)
    made.meta["val"] = value(node).to(options["device"])
    return made


def _inline_constant(module: GraphModule, node: Node) -> None:
    """`torch.tensor(2.0)` becomes a number in the kernel."""
    constant = getattr(module, str(node.target), None)
    if isinstance(constant, torch.Tensor) and constant.ndim == 0 and nodes.tensors(node):
        with torch.utils._python_dispatch._disable_current_modes():
            number = constant.item()
        options: dict[str, Any] = {"dtype": constant.dtype, "device": constant.device}
        node.op, node.target = "call_function", aten.full.default
        node.args, node.kwargs = ([], number), options


def _fill_directly(node: Node) -> Node | None:
    """full_like(x, c) = full(x.shape, c), which does not keep x alive."""
    if node.target not in _LIKE or not nodes.tensors(node) or not is_row_major(node):
        return None
    fill, is_new = _LIKE[node.target], nodes.op_name(node).startswith("new_")
    shape = node.args[1] if is_new else shape_of(operand(node))
    return _full(node, shape, node.args[1 + is_new] if fill is None else fill)


def _fill_if_uniform(constants: Constants, node: Node) -> Node | None:
    """Integers that come from no input and are all alike, as the numbers of unpacked sequences."""
    is_folded = isinstance(value(node), torch.Tensor) and value(node).dtype in _FOLDED
    if not is_folded or node.target in _FACTORIES or nodes.is_view(node):
        return None
    if (known := constants(node)) is None or not is_row_major(node):
        return None
    return None if (fill := only_value(known)) is None else _full(node, [*known.shape], fill)


def _full(like: Node, shape: Any, fill: Any) -> Node:
    options = {"dtype": value(like).dtype, "device": value(like).device}
    full = like.graph.call_function(aten.full.default, (shape, fill), options)
    full.meta["val"] = value(like)
    return full


def is_row_major(node: Node) -> bool:
    result = value(node)
    return result.layout is torch.strided and nodes.memory_order(result) == [*range(result.ndim)]


def _drop_no_op(node: Node) -> Node | None:
    """A view or a copy that is just like its operand, where nobody can tell them apart."""
    if node.target not in (*_COPIES, *_ALIASES, *RESHAPES):
        return None
    source = operand(node)
    before, after = value(source), value(node)
    if not isinstance(before, torch.Tensor) or before.layout is not torch.strided:
        return None
    alike = (before.dtype, before.device) == (after.dtype, after.device)
    if not (alike and same(before.shape, after.shape)):
        return None
    if nodes.is_view(node):
        return None if _is_detached_twin(node) else source
    if not same(before.stride(), after.stride()) or any(map(_is_written, _aliases(source))):
        return None
    origin = nodes.storage(source)
    visible = origin.op != "call_function" or is_returned(origin)
    return None if visible and is_returned(node) else source


def _is_detached_twin(node: Node) -> bool:
    """Autograd tells a result from its detached twin by which object it is."""
    if node.target not in (aten.detach.default, aten.alias.default) or not is_returned(node):
        return False
    return any(x is not node and user.op == "output" for x in _aliases(node) for user in x.users)


def _aliases(node: Node) -> set[Node]:
    return nodes.views(nodes.storage(node))


def _is_written(node: Node) -> bool:
    return any(nodes.is_mutation(user) and user.args[0] is node for user in node.users)


def is_returned(node: Node) -> bool:
    return any(user.op == "output" for alias in nodes.views(node) for user in alias.users)


def _cast_after_reshape(node: Node) -> Node | None:
    """view(cast(view(x))) = cast(view(x)), whose view often does nothing at all."""
    if node.target not in RESHAPES or (cast := operand(node)).target not in CASTS:
        return None
    inner = operand(cast)
    if inner.target not in RESHAPES or len(cast.users) > 1 or nodes.NAMES in cast.meta:
        return None
    if not same(value(operand(inner)).shape, value(node).shape) or not is_row_major(node):
        return None
    if not is_row_major(operand(inner)):
        return None
    return call(node.graph, cast.target, operand(inner), *cast.args[1:], **cast.kwargs)


def _gather_first(node: Node) -> Node | None:
    """gather(f(x, y)) = f(gather(x), gather(y)) for an elementwise f, which then is never stored.

    This is what lets cross entropy read its one logit straight from the input.
    """
    if node.target is not aten.gather.default or not is_elementwise(operand(node)):
        return None
    graph, whole, positions = node.graph, operand(node), operand(node, 2)
    shape, wanted = list(value(whole).shape), list(value(positions).shape)
    if not shape or len(shape) != len(wanted):
        return None
    dim = int(node.args[1]) % len(shape) - len(shape)  # type: ignore[arg-type]
    wanted[dim] = shape[dim]
    if not same(shape, wanted) or same([shape[dim]], [1]):
        return None
    picked: dict[Node, Node] = {}

    def pick(x: Node) -> Node:
        given = value(x)
        if not nodes.tensors(x) or given.ndim < -dim or same([given.shape[dim]], [1]):
            return x
        if x not in picked:
            if is_elementwise(x) and same(given.shape, shape):
                args, kwargs = map_arg(x.args, pick), map_arg(x.kwargs, pick)
                picked[x] = call(graph, x.target, *args, **kwargs)
            else:
                fits = same(given.shape, shape)
                full = x if fits else call(graph, aten.expand.default, x, shape_of(whole))
                picked[x] = call(graph, aten.gather.default, full, dim, positions)
        return picked[x]

    return pick(whole)


def _sum_of_one(node: Node) -> Node | None:
    """sum(where(arange(n) == label, x, 0), -1) = x, for a label in range and x of one column.

    Without that sum, the gradient of cross entropy is elementwise.
    """
    if node.target is not aten.sum.dim_IntList or node.args[2:] != (True,) or node.kwargs:
        return None
    summed = operand(node)
    chosen = operand(summed) if summed.target in CASTS else summed
    shape, dims = value(summed).shape, node.args[1]
    if chosen.target is not aten.where.self or dims not in ([-1], [len(shape) - 1]):
        return None
    test, x, zero = (operand(chosen, position) for position in range(3))
    if test.target is not aten.eq.Tensor or not nodes.is_scalar_zero(zero):
        return None
    classes, label = operand(test), operand(test, 1)
    if not (
        classes.target is aten.arange.default
        and same(value(classes).shape, shape[-1:])
        and value(classes).dtype is value(label).dtype is torch.int64
        and value(x).dtype is value(chosen).dtype
        and all(same(value(each).shape, value(node).shape) for each in (label, x))
    ):
        return None
    add = partial(call, node.graph)
    bounds = add(aten.ge.Scalar, label, 0), add(aten.lt.Scalar, label, classes.args[0])
    term = add(aten.where.self, add(aten.bitwise_and.Tensor, *bounds), x, zero)
    for dtype in (value(summed).dtype, value(node).dtype):
        term = add(prims.convert_element_type.default, term, dtype)
    return term


def _sum_of_scattered(node: Node) -> Node | None:
    """sum(scatter_add(0, dim, j, x), dim) = sum(x, dim), as after a gather from a log_softmax."""
    if node.target is not aten.sum.dim_IntList or len(node.args) != 3 or node.kwargs:
        return None
    summed = operand(node)
    scattered = operand(summed) if summed.target in CASTS else summed
    if scattered.target is not aten.scatter_add.default or not value(scattered).is_floating_point():
        return None
    args: Any = scattered.args
    (base, dim, positions, x), shape = args, list(value(scattered).shape)
    is_exact = value(summed).dtype in (value(scattered).dtype, torch.float64) or (
        value(summed).dtype is torch.float32 and value(scattered).itemsize < 4
    )
    users = {*scattered.users, *summed.users} - {summed, node}
    stays = not all(map(nodes.is_size, users))  # and so its indices are still checked
    if not (is_exact and stays and _is_zeros(base) and 0 < len(shape) == value(positions).ndim):
        return None
    shape[dim] = value(positions).shape[dim]
    shapes = (list(value(y).shape) for y in (positions, x))
    is_along = node.args[1] in ([dim % len(shape)], [dim % len(shape) - len(shape)])
    if not (is_along and all(guard_or_false(sym_eq(y, shape)) for y in shapes)):
        return None
    terms = call(node.graph, prims.convert_element_type.default, x, value(summed).dtype)
    return call(node.graph, aten.sum.dim_IntList, terms, *node.args[1:])


def _is_zeros(node: Node) -> bool:
    is_filled = node.target is aten.full.default and isinstance(node.args[1], int | float)
    return node.target is aten.zeros.default or (is_filled and not node.args[1])


def _pool_first(node: Node) -> Node | None:
    """max_pool(relu(x)) = relu(max_pool(x)), which rectifies once for each window."""
    if node.target is not getitem or node.args[1] or (pool := operand(node)).target not in _MAXIMA:
        return None
    rectified = operand(pool)
    is_private = len(pool.users) == len(rectified.users) == 1 and nodes.NAMES not in rectified.meta
    if rectified.target is not aten.relu.default or not is_private:
        return None
    if not same(value(operand(rectified)).stride(), value(rectified).stride()):
        return None
    add = partial(call, node.graph)
    pooled = add(pool.target, operand(rectified), *pool.args[1:], **pool.kwargs)
    return add(aten.relu.default, add(getitem, pooled, 0))


def is_elementwise(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or not isinstance(value(node), torch.Tensor):
        return False
    if op in _COPIES:
        return (
            value(node).device == value(operand(node)).device and "memory_format" not in node.kwargs
        )
    return torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags


def _size_from_inputs(node: Node, known: dict[sympy.Symbol, Node]) -> None:
    """Asking a tensor for its size would force it into memory."""
    size, graph = value(node), node.graph
    if (expression := sizes.expression(size)).free_symbols <= known.keys():
        with graph.inserting_before(node):
            made = graph.call_function(int, (computed(graph, expression, known),))
        made.meta["val"] = size
        replace(node, made)


def computed(graph: Graph, size: sympy.Expr, known: dict[sympy.Symbol, Node]) -> Node | int:
    """Adds the arithmetic that gives `size`. The steps on the way are for the host alone."""
    tracer = GraphAppendingTracer(graph)
    given = {symbol: Proxy(known[symbol], tracer) for symbol in size.free_symbols}
    found = sympy_interp(PythonReferenceAnalysis, given, size)
    if not isinstance(found, Proxy):
        return int(found)
    steps = [found.node]
    for step in steps:
        if "val" not in step.meta:
            step.meta["val"] = 0
            steps += step.all_input_nodes
    return found.node


def _make_at_each_use(node: Node) -> None:
    """A filled tensor costs a fusion nothing, so none needs to store one for another."""
    shared = [x for x in node.users if x.op == "output" or (nodes.is_view(x) and is_returned(x))]
    for user in [x for x in node.users if x not in shared][not shared :]:
        with node.graph.inserting_before(user):
            user.replace_input_with(node, node.graph.node_copy(node))
