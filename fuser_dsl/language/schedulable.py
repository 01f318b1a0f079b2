"""The scheduling methods of a tensor. They turn names and handles into a primitive's arguments.

Each example of a scheduling method starts from this fusion:

>>> from fuser_dsl import FusionDefinition, ops
>>> with FusionDefinition() as fd:
...     x = fd.define_tensor([8, 100], name="x")
...     y = (x + 1).named("y")
...     fd.add_output(total := ops.sum(y, [1]).named("total"))
>>> print(fd.loop_nest())
allocate y
for i0 in 8:
  for i1 in 100:
    y = add(x)
for i0 in 8:
  for r1 in 100:
    total += y
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from enum import Enum
from functools import wraps
from typing import Any, Self, TypeVar, cast

from fuser_dsl.analysis.inlining import computed
from fuser_dsl.errors import DefinitionError, ScheduleError
from fuser_dsl.ir.expr import Expr
from fuser_dsl.ir.mesh import Mesh
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.ir.schedule import Loop, MemoryType, ParallelType, Step
from fuser_dsl.language.history import History, naming
from fuser_dsl.primitives.editing import loops_of
from fuser_dsl.primitives.meshes import mesh_of
from fuser_dsl.primitives.positions import DEEPEST, try_compute_at

Choice = TypeVar("Choice", bound=Enum)
Method = TypeVar("Method", bound=Callable[..., object])


@dataclass(frozen=True)
class IterDomain:
    """A handle to one axis of one tensor."""

    tensor: Schedulable
    term: Expr

    @property
    def _loop(self) -> Loop:
        return self.tensor._loops[self.tensor._axis(self)]

    @property
    def name(self) -> str:
        return self._loop.name

    def named(self, name: str) -> Self:
        with naming(f"{self.tensor.name}.axis({self.name!r}).named", name):
            self.tensor._step("name_axis", axis=self.tensor._axis(self), name=name)
        return self

    def parallelize(self, kind: ParallelType | str) -> Self:
        self.tensor.parallelize(self, kind)
        return self

    def get_parallel_type(self) -> ParallelType:
        return self._loop.kind

    def is_reduction(self) -> bool:
        return self.tensor._history.schedule.math.reduces(self.tensor._number, self.term)


Axis = int | str | IterDomain


def _also(**aliases: str) -> Callable[[Method], Method]:
    """Lets a method take nvFuser's names for its arguments too."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def renamed(*args: object, **keywords: object) -> object:
            return method(*args, **{aliases.get(name, name): x for name, x in keywords.items()})

        return cast(Method, renamed)

    return decorate


class Schedulable:
    """The half of `TensorView` that schedules. A refused call changes nothing."""

    _ref: Ref
    _made_by: Step | None  # the step that made the tensor, if one did

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def _history(self) -> History:
        raise NotImplementedError

    def _handle(self, ref: Ref) -> Self:
        """A handle to another tensor of the same fusion."""
        raise NotImplementedError

    def axis(self, axis: Axis) -> IterDomain:
        """One of the current loops, by position or name."""
        with self._call("axis", axis):
            return IterDomain(self, self._loops[self._axis(axis)].axis)

    @property
    def loop_names(self) -> tuple[str, ...]:
        """The names of the current loops, outermost first."""
        return tuple(loop.name for loop in self._loops)

    def split(self, axis: Axis, factor: int, inner_split: bool = True) -> Self:
        """Replaces a loop by two. The inner has extent `factor`, or else the outer does.

        The factor need not divide the extent: the iterations that overhang are masked.

        >>> _ = y.split("i1", 32)
        >>> print(fd.loop_nest())
        allocate y
        for i0 in 8:
          for i1.outer in 4:
            for i1.inner in 32:
              y = add(x)
        for i0 in 8:
          for r1 in 100:
            total += y
        """
        with self._call("split", axis, factor):
            arguments = {"factor": whole(factor), "inner_split": bool(inner_split)}
            return self._step("split", axis=self._axis(axis), **arguments)

    def inner_split(self, axis: Axis, factor: int) -> Self:
        """`split`, with `factor` iterations in the inner loop."""
        return self.split(axis, factor)

    def outer_split(self, axis: Axis, factor: int) -> Self:
        """`split`, with `factor` iterations in the outer loop.

        >>> _ = y.outer_split("i1", 4)
        >>> print(fd.loop_nest())
        allocate y
        for i0 in 8:
          for i1.outer in 4:
            for i1.inner in 25:
              y = add(x)
        for i0 in 8:
          for r1 in 100:
            total += y
        """
        return self.split(axis, factor, inner_split=False)

    @_also(axis_o="outer", axis_i="inner")
    def merge(self, outer: Axis, inner: Axis | None = None) -> Self:
        """Replaces two loops by one, in which `inner` moves fastest. It defaults to the next.

        >>> _ = y.merge("i0", "i1")
        >>> print(fd.loop_nest())
        allocate y
        for i0*i1 in 800:
          y = add(x)
        for i0 in 8:
          for r1 in 100:
            total += y
        """
        with self._call("merge", outer, *([] if inner is None else [inner])):
            first = self._axis(outer)
            return self._step(
                "merge", outer=first, inner=self._axis(first + 1 if inner is None else inner)
            )

    @_also(old2new="order")
    def reorder(self, order: Mapping[Axis, int] | Sequence[Axis]) -> Self:
        """Permutes the loops, given as {old: new position} or as a list in the new order.

        Loops left out of a dict keep their order. Those left out of a list keep their places.

        >>> _ = y.reorder(["i1", "i0"])
        >>> print(fd.loop_nest())
        allocate y
        for i1 in 100:
          for i0 in 8:
            y = add(x)
        for i0 in 8:
          for r1 in 100:
            total += y
        """
        with self._call("reorder", order):
            if isinstance(order, Mapping):
                olds, news = self._axes(list(order)), self._axes(list(order.values()))
            else:
                news = sorted(olds := self._axes(order))
            if len(set(olds)) < len(olds) or len(set(news)) < len(news):
                raise ScheduleError("each loop, and each new position, may be given only once.")
            moved, depths = dict(zip(news, olds, strict=True)), range(len(self._loops))
            rest = (depth for depth in depths if depth not in olds)
            return self._step(
                "reorder", order=[moved[d] if d in moved else next(rest) for d in depths]
            )

    def tile(self, factors: Mapping[Axis, int]) -> Self:
        """Splits each loop by its factor, and moves the inner parts inside all the outer ones.

        >>> _ = y.tile({"i0": 4, "i1": 20})
        >>> print(fd.loop_nest())
        allocate y
        for i0.outer in 2:
          for i1.outer in 5:
            for i0.inner in 4:
              for i1.inner in 20:
                y = add(x)
        for i0 in 8:
          for r1 in 100:
            total += y
        """
        with self._call("tile", factors):
            if not isinstance(factors, Mapping):
                raise ScheduleError('give a factor for each loop, as in {"y": 32, "x": 256}.')
            return self._step("tile", tiles=[[self._axis(a), whole(f)] for a, f in factors.items()])

    def parallelize(self, axis: Axis, kind: ParallelType | str) -> Self:
        """Binds a loop, for every tensor that shares it.

        >>> _ = total.parallelize("i0", "grid_x").parallelize("r1", "block_x")
        >>> print(fd.loop_nest())
        allocate y
        for i0 in 8:
          for i1 in 100:
            y = add(x)
        for i0 in 8:  # grid_x
          for r1 in 100:  # block_x
            total += y
        """
        with self._call("parallelize", axis, kind):
            return self._step(
                "parallelize", axis=self._axis(axis), kind=member(ParallelType, kind).value
            )

    def tensorize(self, axis: Axis) -> Self:
        """Makes the loops from `axis` inward one matrix instruction. The results stay the same.

        The tensor is a sum of products of two half-precision tiles in swizzled shared memory, and
        its loops are laid out as `recipes.fragments` does it. The CPU runs them as they stand.

        >>> _ = y.compute_inline()
        >>> _ = total.split("r1", 16).reorder(["r1.outer", "i0"]).tensorize("i0")
        >>> print(fd.loop_nest())
        for r1.outer in 7:
          for i0 in 8:  # mma
            for r1.inner in 16:  # mma
              total += f(x)
        """
        with self._call("tensorize", axis):
            return self._step("tensorize", axis=self._axis(axis))

    def decompose(self) -> Self:
        """Takes a `matmul` or a `linear` back from the library, and returns the sum inside it.

        That sum has the loops "m", "n" and "k", after those of any batch, and is in float32 for
        half types. This tensor then adds any bias to it, and rounds it. A gather along one axis
        becomes a search through that axis, so that its source need not be stored.

        >>> with FusionDefinition() as layer:
        ...     a = layer.define_tensor([8, 16], name="a")
        ...     w = layer.define_tensor([4, 16], name="w")
        ...     layer.add_output(out := ops.linear(a, w).named("out"))
        >>> _ = out.decompose().compute_at(out, "n")
        >>> print(layer.loop_nest())
        for m in 8:
          for n in 4:
            allocate out.sum
            for k in 16:
              out.sum += a, w
            out = out.sum
        """
        with self._call("decompose"):
            return self._making("decompose")

    def compute_at(self, consumer: Schedulable, position: Axis) -> Self:
        """Computes this tensor, and all between, inside the consumer's first `position` loops.

        A name means inside that loop, and -1 as deep as is legal without repeating a reduction.

        >>> _ = y.compute_at(total, "i0")
        >>> print(fd.loop_nest())
        for i0 in 8:
          allocate y
          for i1 in 100:
            y = add(x)
          for r1 in 100:
            total += y
        """
        with self._call("compute_at", consumer, position):
            (reader,) = self._numbers([consumer])
            try:
                deepest = type(position) is int and position == -1
                depth = DEEPEST if deepest else consumer._position(position)
                return self._step("compute_at", consumer=reader, position=depth)
            except ScheduleError as error:
                raise ScheduleError(f"{error}{self._legal_positions(reader)}") from None

    computeAt = compute_at  # noqa: N815

    def store_at(self, consumer: Schedulable, position: Axis) -> Self:
        """Keeps this tensor inside the consumer's first `position` loops, outside its `compute_at`.

        Where the innermost serial loop between the two moves a window forward, each turn computes
        only what is new, and the storage is folded to the window's width.

        >>> with FusionDefinition() as blur:
        ...     a = ops.exp(blur.define_tensor([100, 8], name="image")).named("a")
        ...     out = ops.compute([98, 8], lambda y, x: a[y, x] + a[y + 1, x] + a[y + 2, x])
        ...     blur.add_output(out.named("out"))
        >>> _ = a.compute_at(out, "y").store_at(out, 0)
        >>> print(blur.loop_nest())
        allocate a  # sliding
        for y in 98:
          for i0 in 3:
            for i1 in 8:
              a = exp(image)
          for x in 8:
            out = compute(a)
        """
        with self._call("store_at", consumer, position):
            (reader,) = self._numbers([consumer])
            return self._step("store_at", consumer=reader, position=consumer._position(position))

    def _legal_positions(self, asked: int) -> str:
        schedule, stage = self._history.schedule, self._number
        if schedule.math.stages[stage].is_input:
            return ""
        math = computed(schedule.placed(stage, inlined=False))
        readers = [asked] if stage in math.upstream([asked] if asked in math.stages else []) else []
        calls = [
            f"\n    {spelled(self.name)}.compute_at({spelled(schedule.name(reader))}, {position})"
            for reader in dict.fromkeys([*readers, *math.consumers[stage]])
            for position in range(len(schedule.placements[reader].loops) + 1)
            if reader != stage and try_compute_at(schedule, stage, reader, position)
        ]
        return f" These would be legal:{''.join(calls)}" if calls else ""

    def compute_root(self) -> Self:
        """Stores the whole tensor before any consumer starts. It keeps its splits and bindings.

        >>> _ = y.compute_at(total, "i0").compute_root()
        >>> print(fd.loop_nest())
        allocate y
        for i0 in 8:
          for i1 in 100:
            y = add(x)
        for i0 in 8:
          for r1 in 100:
            total += y
        """
        with self._call("compute_root"):
            return self._step("compute_root")

    def compute_inline(self) -> Self:
        """Stores nothing: each read computes the element anew.

        >>> _ = y.compute_inline()
        >>> print(fd.loop_nest())
        for i0 in 8:
          for r1 in 100:
            total += f(x)
        """
        with self._call("compute_inline"):
            self._history.apply("compute_inline", stages=[self._number])
            return self

    def compute_with(self, position: Axis) -> Self:
        """Leaves the tensor stored where it is, but computes it in its first consumer's loops.

        >>> _ = y.compute_with("i0")
        >>> print(fd.loop_nest())
        allocate y
        for i0 in 8:
          for i1 in 100:
            y = add(x)
          for r1 in 100:
            total += y
        """
        with self._call("compute_with", position):
            readers = computed(self._history.schedule).consumers.get(self._number)
            first = self._handle(Ref(readers[0])) if readers else self
            deepest = type(position) is int and position == -1
            return self._step(
                "compute_with", position=DEEPEST if deepest else first._position(position)
            )

    def recompute(self, consumers: Schedulable | Sequence[Schedulable]) -> Self:
        """Gives `consumers` their own copy of this tensor and its producers, and returns it.

        >>> with fd:
        ...     fd.add_output(twice := (y * 2).named("twice"))
        >>> _ = y.recompute([twice]).compute_at(twice, -1)
        >>> _ = y.compute_at(total, -1)
        >>> print(fd.loop_nest())
        for i0 in 8:
          for r1 in 100:
            y = add(x)
            total += y
        for i0 in 8:
          for i1 in 100:
            y.copy = add(x)
            twice = mul(y.copy)
        """
        with self._call("recompute", consumers):
            return self._making("recompute", consumers=self._numbers(consumers))

    def rfactor(self, axes: Axis | Sequence[Axis]) -> Self:
        """Returns a new producer that reduces `axes`. This tensor then reduces what remains.

        >>> _ = y.compute_inline()
        >>> partial = total.split("r1", 4).rfactor(["r1.outer"])
        >>> print(fd.loop_nest())
        allocate total.partial
        for i0 in 8:
          for r1.outer in 25:
            for r1.inner in 4:
              total.partial += f(x)
        for i0 in 8:
          for r1.inner in 4:
            total += total.partial
        """
        with self._call("rfactor", axes):
            return self._making("rfactor", loops=self._axes(axes))

    def cache_after(
        self,
        op_type: object = None,
        cache_op: object = None,
        propagate_allocation_domain: bool = True,
        cached_uses: Sequence[Schedulable] = (),
    ) -> Self:
        """Returns a new copy of this tensor, which `cached_uses` read instead: by default, all.

        The first three arguments are nvFuser's hints. Here lowering picks the instruction.

        >>> _ = y.compute_inline()
        >>> _ = x.cache_after().compute_at(total, "i0")
        >>> print(fd.loop_nest())
        for i0 in 8:
          allocate x.cache
          for i1 in 100:
            x.cache = x
          for r1 in 100:
            total += f(x.cache)
        """
        with self._call("cache_after"):
            if isinstance(op_type, Schedulable | list | tuple):
                raise ScheduleError("give the consumers by keyword, as cached_uses=[...].")
            return self._making("cache_after", consumers=self._numbers(cached_uses) or None)

    def cache_before(self, op_type: object = None) -> Self:
        """Returns a new tensor that does this one's work. This one becomes a copy of it.

        >>> _ = y.compute_inline()
        >>> _ = total.cache_before().compute_at(total, "i0")
        >>> print(fd.loop_nest())
        for i0 in 8:
          allocate total.cache
          for r1 in 100:
            total.cache += f(x)
          total = total.cache
        """
        with self._call("cache_before"):
            return self._making("cache_before")

    def cache_fork(self) -> Self:
        """Returns a new copy that becomes the output, so that consumers need not read it back.

        >>> with fd:
        ...     fd.add_output(y)
        >>> _ = y.cache_fork()
        >>> print(fd.loop_nest())
        allocate y
        for i0 in 8:
          for i1 in 100:
            y = add(x)
        for i0 in 8:
          for i1 in 100:
            y.fork = y
        for i0 in 8:
          for r1 in 100:
            total += y
        """
        with self._call("cache_fork"):
            return self._making("cache_fork")

    def set_memory_type(self, memory_type: MemoryType | str) -> Self:
        """Says where the tensor is stored. That is obeyed or refused, and never changed.

        >>> _ = y.compute_at(total, "i0").set_memory_type("shared")
        >>> print(fd.loop_nest())
        for i0 in 8:
          allocate y  # shared
          for i1 in 100:
            y = add(x)
          for r1 in 100:
            total += y
        """
        with self._call("set_memory_type", memory_type):
            return self._step("set_memory_type", memory=member(MemoryType, memory_type).value)

    @_also(new_allocation_domain="axes", new_contiguity="contiguity")
    def set_allocation_domain(
        self, axes: Sequence[Axis], contiguity: bool = True, pad: int = 0, swizzle: int = 0
    ) -> Self:
        """Lays the storage out in the order of `axes`, with `pad` more elements in the last.

        With `swizzle`, it is in shared memory, in rows of so many bytes: 32, 64 or 128. The 16-byte
        pieces of each row change places, so that a column lies in many banks.

        >>> _ = y.set_memory_type("shared").set_allocation_domain(["i1", "i0"], pad=1)
        >>> print(fd.loop_nest())
        allocate y  # shared, padded by 1
        for i0 in 8:
          for i1 in 100:
            y = add(x)
        for i0 in 8:
          for r1 in 100:
            total += y
        """
        with self._call("set_allocation_domain", axes):
            stored = [depth for depth in self._axes(axes) if not self.axis(depth).is_reduction()]
            swizzled = {"swizzle": whole(swizzle)} if swizzle else {}
            return self._step("set_allocation_domain", loops=stored, pad=whole(pad), **swizzled)

    def bypass_cache(self) -> Self:
        """Writes this output straight to memory on the CPU, wherever its vectors are aligned.

        That saves reading its lines first, and pays when it is too large to stay in cache anyway.
        The loops do not change.
        """
        with self._call("bypass_cache"):
            return self._step("bypass_cache")

    def circular_buffer(self, stages: int, prefetch: int | None = None) -> Self:
        """Loads this copy `prefetch` iterations ahead of its use, through `stages` slots.

        It runs ahead in the innermost serial loop that it shares with its consumers. `prefetch`
        defaults to `stages - 1`; a negative one counts back from `stages`. A bulk load runs as
        far ahead as there are free slots, and on across the loops around that one. The source of a
        bulk store may be buffered too, so that one slot is filled while another is stored.

        >>> _ = y.compute_inline()
        >>> _ = x.cache_after().compute_at(total, "r1").circular_buffer(3)
        >>> print(fd.loop_nest())
        for i0 in 8:
          for r1 in 100:
            allocate x.cache  # 3 slots, 2 ahead
            x.cache = x
            total += f(x.cache)
        """
        with self._call("circular_buffer", stages, *([] if prefetch is None else [prefetch])):
            return self._step("circular_buffer", stages=whole(stages), prefetch=whole(prefetch))

    def set_device_mesh(self, mesh: Mesh | Sequence[Any]) -> Self:
        """Says which devices hold the tensor. Binding a loop to `mesh_x` or `mesh_y` shards it.

        >>> _ = y.set_device_mesh([0, 1]).outer_split("i0", 2).parallelize(0, "mesh_x")
        >>> print(fd.loop_nest())
        allocate y
        for i0.outer in 2:  # mesh_x
          for i0.inner in 4:
            for i1 in 100:
              y = add(x)
        for i0 in 8:
          for r1 in 100:
            total += y
        """
        with self._call("set_device_mesh", mesh):
            checked = mesh if isinstance(mesh, Mesh) else mesh_of(mesh)
            return self._step("set_device_mesh", devices=checked.tolist())

    @property
    def _number(self) -> int:
        """The stage, once it is known to be in the current schedule."""
        history, number = self._history, self._ref.stage
        undone = self._made_by and not any(step is self._made_by for step in history.steps)
        if undone or number not in history.schedule.placements:
            cause = "the step that made it was undone" if undone else "online() made it needless"
            raise ScheduleError(f"{self.name} is no longer in the schedule: {cause}.")
        return number

    @property
    def _loops(self) -> tuple[Loop, ...]:
        return loops_of(self._history.schedule, self._number)

    def _call(self, method: str, *arguments: object) -> AbstractContextManager[None]:
        return naming(f"{self.name}.{method}", *arguments)

    def _step(self, primitive: str, **arguments: Any) -> Self:
        self._history.apply(primitive, stage=self._number, **arguments)
        return self

    def _making(self, primitive: str, **arguments: Any) -> Self:
        schedule = self._history.apply(primitive, stage=self._number, **arguments)
        return self._handle(self._ref._replace(stage=min(schedule.placements)))

    def _axis(self, axis: Axis) -> int:
        loops = self._loops
        if isinstance(axis, IterDomain | str):
            wanted = axis if isinstance(axis, str) else axis.term
            found = [d for d, loop in enumerate(loops) if wanted in (loop.name, loop.axis)]
        else:
            axis = whole(axis)
            found = (
                [axis % len(loops)]
                if type(axis) is int and -len(loops) <= axis < len(loops)
                else []
            )
        if found:  # of two with one name, the inner is the tensor's own and the outer is shared
            return found[-1]
        listed = ", ".join(f"{depth} ({loop.name!r})" for depth, loop in enumerate(loops))
        asked = "such loop any more" if isinstance(axis, IterDomain) else f"axis {axis!r}"
        raise ScheduleError(
            f"{self.name} has no {asked}. "
            + (f"Its loops are {listed}." if loops else "It has no loops.")
        )

    def _axes(self, axes: Axis | Iterable[Axis]) -> list[int]:
        if isinstance(axes, str) or not isinstance(axes, Iterable):
            return [self._axis(axes)]
        return [self._axis(axis) for axis in axes]

    def _position(self, position: Axis) -> int:
        """A number of loops. A loop stands for those up to and including it; -1 for all."""
        if isinstance(position, str | IterDomain):
            return self._axis(position) + 1
        count, position = len(self._loops), whole(position)
        if type(position) is not int or not -count - 1 <= position <= count:
            raise ScheduleError(
                f"{self.name} has {count} loops, so a position is from 0 to {count}, "
                f"or the name of a loop."
            )
        return position % (count + 1)

    def _numbers(self, tensors: Schedulable | Iterable[Schedulable]) -> list[int]:
        given = list(tensors) if isinstance(tensors, list | tuple | set) else [tensors]
        numbers = []
        for tensor in given:
            if not isinstance(tensor, Schedulable):
                raise ScheduleError(f"expected a tensor of this fusion, and got {tensor!r}.")
            if tensor._history is not self._history:
                raise ScheduleError(
                    f"{tensor.name} belongs to another fusion, or to a copy of this."
                )
            numbers.append(tensor._number)
        return numbers


def whole(value: Any) -> Any:
    """A NumPy or PyTorch integer as a plain one. The rest is left for a primitive to refuse."""
    if not isinstance(value, bool):
        with suppress(TypeError, DefinitionError):
            return operator.index(value)
    return value


def member(choices: type[Choice], given: Choice | str) -> Choice:
    for choice in choices:
        if given is choice or (isinstance(given, str) and given in (choice.name, choice.value)):
            return choice
    names = ", ".join(choice.name for choice in choices)
    raise ScheduleError(f"{given!r} is not a {choices.__name__}. Choose from {names}.")


def spelled(name: str) -> str:
    """Python that finds the tensor called `name`."""
    return f"fd[{name!r}]"
