"""Takes repeated calls of a graph past every lookup.

The general way to run a graph finds a plan for each fusion, and has PyTorch make each view. When
inputs recur, one such run is recorded, and spliced into a function for inputs just like those.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.node import map_arg
from torch.utils._pytree import tree_leaves

from fuser_dsl import settings
from fuser_dsl.ir.math import ScalarInput
from fuser_dsl.ir.problem import MAX_ALIGNMENT
from fuser_dsl.planning import arguments
from fuser_dsl.pytorch import nodes
from fuser_dsl.pytorch.fusions import Fusion
from fuser_dsl.runtime.splicing import Geometry, Splicer, Value, View, is_constant

aten = torch.ops.aten

TRACED = "fuser_dsl_traced"  # the key in a host node's `meta` of the node that it stands for

_REPEATS = 2  # of one size of inputs, before a run is recorded
_MOST_SIZES = 256  # that have replays; the oldest goes first
_MOST_LAYOUTS = 4  # of one size
_PRODUCTS = (torch.mm, torch.addmm, torch.bmm)  # their results are always new and contiguous
_SHAPE_QUERIES = (aten.sym_size.int, aten.sym_numel.default)

Run = Callable[[list[Any]], Any]


class _Replay(NamedTuple):
    fits: Callable[[list[Any]], bool]
    run: Run


class Replays:
    """Runs `host`, which takes a list of values for `inputs`, and pops them off it."""

    def __init__(self, host: GraphModule, inputs: Sequence[Node]) -> None:
        self._host = host
        traced = list(enumerate(map(nodes.value, inputs)))
        self._numbers = [place for place, x in traced if isinstance(x, int | torch.SymInt)]
        self._varying = [
            place for place, x in traced if isinstance(x, Tensor) and x._has_symbolic_sizes_strides
        ]
        self._replays: dict[Hashable, list[_Replay]] = {}
        self._misses = Counter[Hashable]()
        tags = {tag for x in host.graph.nodes for tag in getattr(x.target, "tags", ())}
        self._is_replayable = torch.Tag.inplace_view not in tags  # which changes a geometry

    def __call__(self, inputs: list[Any]) -> Any:
        sizes = (*[inputs[n] for n in self._numbers], *[inputs[n].shape for n in self._varying])
        for fits, run in self._replays.get(sizes, ()):
            if fits(inputs):
                return run(inputs)
        if not self._is_due(sizes) or not all(map(_is_plain, _tensors(inputs))):
            return self._host.forward(inputs)
        recorder = _Recorder(self._host, inputs, self._numbers)
        results = recorder.run(inputs, enable_io_processing=False)
        older = self._replays.pop(sizes, [])[: _MOST_LAYOUTS - 1]
        self._replays[sizes] = [recorder.replay, *older]
        for oldest in list(self._replays)[:-_MOST_SIZES]:
            self._replays.pop(oldest, None)
        return results

    def _is_due(self, sizes: Hashable) -> bool:
        """Each recording of one size waits twice as long, lest they be made over and over."""
        if len(self._misses) > 16 * _MOST_SIZES:
            self._misses.clear()
        count = self._misses[sizes] = self._misses[sizes] + 1
        is_time = count >= _REPEATS and count.bit_count() == 1
        return is_time and self._is_replayable and not settings.checks()  # which needs real views


def _tensors(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _is_plain(x: Any) -> bool:
    return (
        type(x) in (Tensor, torch.nn.Parameter)
        and x.layout is torch.strided
        and (x.is_cpu or x.is_cuda)
        and not (x.is_nested or x.is_quantized or x.is_neg() or x.is_conj())
        and torch._C._has_storage(x)
    )


def _is_known(x: Any) -> bool:
    """Whether it is a tensor whose geometry is the same in every replay."""
    return isinstance(x, Value | View) and x.geometry is not None


def _alignments(inputs: list[Any], places: Sequence[int]) -> list[int]:
    """A null address is apart."""
    return [(address := inputs[n].data_ptr()) and address % MAX_ALIGNMENT + 1 for n in places]


def _circumstances() -> tuple[object, ...]:
    return settings.state(), torch.get_num_threads(), torch.get_default_dtype()


class _Recorder(Interpreter):
    """Runs the host graph, and tells a splicer of each step."""

    replay: _Replay

    def __init__(self, host: GraphModule, inputs: list[Any], numbers: Sequence[int]) -> None:
        super().__init__(host)
        self.extra_traceback = False
        self._splicer = splicer = Splicer()
        self._spliced: dict[Node, Any] = {}
        self._places = [place for place, x in enumerate(inputs) if isinstance(x, Tensor)]
        tensors = [inputs[place] for place in self._places]
        sizes: Any = [list(x.shape) for x in tensors]
        strides: Any = [list(x.stride()) for x in tensors]
        self._guards = torch._C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        )
        self._aligned = dict(zip(self._places, _alignments(inputs, self._places), strict=True))
        self._before = _circumstances()
        self._beside_updates: set[int] = set()  # the inputs of fusions that overwrite one
        given = [splicer.argument(Geometry.of(x) if _is_plain(x) else None) for x in inputs]
        self._given = [inputs[n] if n in numbers else x for n, x in enumerate(given)]

    def run_node(self, node: Node) -> Any:
        result = super().run_node(node)
        args, kwargs = map_arg((node.args, node.kwargs), self._spliced.__getitem__)
        if node.op == "output":
            self.replay = _Replay(self._guard(), self._splicer.finish(args[0]))
        elif node.op == "placeholder":
            self._spliced[node] = self._given
        elif node.op == "get_attr":
            constant = self._splicer.call(getitem, ([result], 0), {}, is_pure=True)
            self._spliced[node] = self._expected(constant, result)
        elif node.op == "call_method":  # it pops an input
            self._spliced[node] = self._given.pop()
        else:
            self._spliced[node] = self._step(node, args, kwargs, result)
        return result

    def _step(self, node: Node, args: Any, kwargs: Any, result: Any) -> Any:
        function: Any = node.target
        traced, splicer = node.meta.get(TRACED), self._splicer
        operands = self.fetch_args_kwargs_from_env(node)
        if isinstance(function, Fusion):
            spliced = self._fusion(function, args, operands[0])
            return splicer.call(function, args, {}, is_pure=False) if spliced is None else spliced
        if function is getitem and not isinstance(args[0], Value) and is_constant(args[1]):
            return args[0][args[1]]
        if function in (*_PRODUCTS, *_SHAPE_QUERIES):  # their results go unchecked
            for x in filter(_is_known, args):
                splicer.rely_on(x)
        if traced and nodes.is_size(traced):
            if is_constant(args) or (function in _SHAPE_QUERIES and _is_known(args[0])):
                return result
        elif _is_view(node) and _only_views(args, operands[0][0], result):
            offset = result.storage_offset() - operands[0][0].storage_offset()
            return splicer.view(args[0], Geometry.of(result), offset)
        if function is getitem and isinstance(args[1], int):
            value = splicer.item(args[0], args[1])
        else:
            value = splicer.call(function, args, kwargs, _is_pure(node, operands, result))
        if traced and nodes.depends_on_data(traced):
            return value
        if function in _PRODUCTS and _is_plain(result) and all(map(_is_known, args)):
            splicer.own(value, Geometry.of(result), result.device)
            return value
        return self._expected(value, result)

    def _expected(self, value: Value, result: Any) -> Value:
        """Only a tensor that a copy can stand in for is relied on."""
        if _is_plain(result) and not result.data_ptr() % MAX_ALIGNMENT:
            geometry = Geometry.of(result)
            if geometry.bytes == result.nbytes and 0 not in geometry.strides:
                self._splicer.expect(value, geometry)
        return value

    def _fusion(self, fusion: Fusion, args: Any, operands: Any) -> list[Any] | None:
        """Its results; or None, if its plan may differ from one replay to the next."""
        for declared, x in zip(fusion.math.inputs, args, strict=True):
            is_float = isinstance(declared, ScalarInput) and declared.value.dtype.is_float
            if not (_is_known(x) or is_constant(x) or is_float):
                return None
        if fusion.device.type == "cuda" and self._splicer.gpu not in (None, fusion.device):
            return None
        if fusion.math.updates:
            if arguments.copied(fusion.math, operands, fusion.device):
                return None
            self._beside_updates |= self._splicer.places_of(args)
        _, program, target = fusion.plan(operands)
        return self._splicer.splice(program, target, fusion.device, args)

    def _guard(self) -> Callable[[list[Any]], bool]:
        alike, before, places = self._guards.check, self._before, self._places
        addressed = self._splicer.addressed
        aligned = [self._aligned[place] for place in addressed]
        watched = sorted(self._beside_updates.intersection(places))

        def fits(inputs: list[Any]) -> bool:
            return (
                alike(*(inputs if len(inputs) == len(places) else [inputs[n] for n in places]))
                and _alignments(inputs, addressed) == aligned
                and _circumstances() == before
                and not (watched and arguments.sharing_memory([inputs[n] for n in watched]))
            )

        return fits


def _is_view(node: Node) -> bool:
    if traced := node.meta.get(TRACED):
        return nodes.is_view(traced) and traced.target is not aten.as_strided.default
    return node.target in (getitem, torch.detach)


def _only_views(args: Any, source: Any, result: Any) -> bool:
    """Whether the result starts as far into the memory of `source` in every replay."""
    return (
        _is_known(args[0])
        and is_constant(args[1:])
        and _is_plain(result)
        and result.dtype is source.dtype
        and _shares_memory(result, source)
    )


def _is_pure(node: Node, operands: Any, result: Any) -> bool:
    """Whether nothing is left that shares an operand's memory."""
    traced, given, made = node.meta.get(TRACED), _tensors(operands), _tensors(result)
    return (
        (traced is None or getattr(traced.target, "namespace", None) == "aten")
        and all(map(_is_plain, given + made))
        and not any(_shares_memory(x, y) for x in given for y in made)
    )


def _shares_memory(a: Tensor, b: Tensor) -> bool:
    return bool(torch._C._is_alias_of(a, b))  # type: ignore[attr-defined]
