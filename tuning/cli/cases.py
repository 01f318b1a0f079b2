"""Turns the words of a command into calls: a function and its inputs, for each shape and dtype."""

from __future__ import annotations

import difflib
import importlib.util
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fuser_dsl import FuserError, FusionDefinition
from fuser_dsl.pytorch.fused import Fused
from fuser_dsl.store.records import show_shapes

from ..workloads import WORKLOADS
from . import reading
from .reading import UsageError

Shape = tuple[int, ...]


class Budget(NamedTuple):
    seconds: float | None
    trials: int | None
    seed: int
    force: bool
    ray: str | None


@dataclass(frozen=True)
class Request:
    """The words that the commands share, as typed."""

    functions: Sequence[str]
    shapes: Sequence[str] | None
    dtypes: Sequence[str] | None
    inputs: Sequence[str] | None
    sizes: Sequence[str] | None
    arguments: Sequence[str] | None
    device: str | None
    backward: bool
    budget: Budget


@dataclass(frozen=True)
class Case:
    name: str
    fused: Fused
    make_inputs: Callable[[Any], list[Tensor]]  # on a device
    keywords: Mapping[str, Any]
    device: torch.device
    backward: bool

    @cached_property
    def unscheduled(self) -> Fused:
        return Fused(self.fused.function) if self.fused._options.is_by_hand else self.fused

    def describe(self) -> dict[str, Any]:
        inputs = self.make_inputs("meta")
        return {
            "name": self.name,
            "shapes": [list(x.shape) for x in inputs],
            "dtypes": [reading.dtype_name(x.dtype) for x in inputs],
            "arguments": {name: repr(value) for name, value in self.keywords.items()},
            "device": self.device.type,
            "backward": self.backward,
        }

    def __str__(self) -> str:
        first = self.make_inputs("meta")[0]
        shape, dtype = show_shapes((tuple(first.shape),)), reading.dtype_name(first.dtype)
        return f"{self.name} {shape} {dtype}" + " with backward" * self.backward

    def arguments(self) -> list[Tensor]:
        """Seeded inputs that the function is known to accept."""
        if not is_present(self.device):
            raise UsageError(f"--device {self.device}: PyTorch finds no such GPU on this machine.")
        torch.manual_seed(0)
        with self.blamed():
            inputs = self.make_inputs(self.device)
            self.step(self.fused.function)(*(x.clone() for x in inputs))
        return inputs

    def step(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What is tuned and timed: `function`, and with `backward` its gradients too."""
        forward = partial(function, **self.keywords) if self.keywords else function
        return partial(_gradients, forward) if self.backward else forward

    @contextmanager
    def blamed(self) -> Iterator[None]:
        try:
            yield
        except FuserError:
            raise
        except Exception as error:
            shapes = show_shapes(tuple(tuple(x.shape) for x in self.make_inputs("meta")))
            raise UsageError(f"{self.name} fails on inputs {shapes}: {_told(error)}") from error


def cases(request: Request) -> list[Case]:
    device = _device(request.device)
    dtypes = [reading.dtype(word) for text in request.dtypes or () for word in text.split(",")]
    keywords = dict(map(reading.argument, request.arguments or ()))
    found = []
    for name in request.functions:
        if name.lower().replace("-", "_") in WORKLOADS:
            name = name.lower().replace("-", "_")
            function, makers = WORKLOADS[name].function, _built_in
        else:
            function, makers = _load(name), _declared
            name = name.rpartition(":")[2]
        fused = function if isinstance(function, Fused) else Fused(function)
        for dtype in dtypes or [torch.float32]:
            for make in makers(name, fused, request, dtype, device):
                try:
                    make("meta")
                except (RuntimeError, TypeError) as error:
                    raise UsageError(f"The sizes given for {name} are too large.") from error
                found.append(Case(name, fused, make, keywords, device, request.backward))
    return found


def is_present(device: torch.device) -> bool:
    return device.type == "cpu" or (device.index or 0) < torch.cuda.device_count()


def _device(text: str | None) -> torch.device:
    if text is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    word = text.strip().lower().replace("gpu", "cuda")
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", word):
        raise UsageError(f"--device {text!r}: choose cpu, cuda or cuda:N.")
    return torch.device(word)


def _built_in(
    name: str, fused: Fused, request: Request, dtype: torch.dtype, device: torch.device
) -> list[Callable[[Any], list[Tensor]]]:
    if request.inputs or request.sizes:
        raise UsageError(f"{name} makes its own inputs: give it --shape, not --input or --size.")
    if not dtype.is_floating_point:
        raise UsageError(f"{name} takes a floating-point dtype, not {reading.dtype_name(dtype)}.")
    workload = WORKLOADS[name]
    usual = default_shape(name, device.type)
    shapes = [reading.shape(text) for text in request.shapes or ()] or [usual]
    for text, shape in zip(request.shapes or (), shapes, strict=False):
        if len(shape) != len(usual) or 0 in shape:
            raise UsageError(
                f"--shape {text}: {name} takes {len(usual)} positive sizes, as in "
                f"{show_shapes((usual,))}."
            )
    return [partial(workload.make_inputs, shape, dtype) for shape in shapes]


def default_shape(name: str, device: str) -> Shape:
    workload = WORKLOADS[name]
    return tuple((workload.gpu_shapes if device == "cuda" else workload.cpu_shapes)[1])


def _declared(
    name: str, fused: Fused, request: Request, dtype: torch.dtype, device: torch.device
) -> list[Callable[[Any], list[Tensor]]]:
    if bool(request.inputs) == bool(request.shapes):
        raise UsageError(
            f"Describe each tensor that {name} takes with --input, as in --input 512x768:bf16; "
            "or, if they all have one shape, give only --shape."
        )
    if request.shapes:
        given = {reading.argument(text)[0] for text in request.arguments or ()}
        parameters = inspect.signature(fused.function).parameters.values()
        count = max(1, sum(p.default is p.empty and p.name not in given for p in parameters))
        return [partial(_random, [(reading.shape(text), dtype)] * count) for text in request.shapes]
    sizes: dict[str, list[int]] = {}
    for size, values in map(reading.size, request.sizes or ()):
        sizes.setdefault(size, []).extend(values)
    inputs = [reading.tensor_input(text, sizes) for text in request.inputs or ()]
    if unused := sizes.keys() - {size for x in inputs for size in x.dimensions}:
        raise UsageError(f"--size {min(unused)}: no --input has a size of that name.")
    makers: list[Callable[[Any], list[Tensor]]] = []
    for combination in itertools.product(*sizes.values()):
        bound: dict[int | str, int] = dict(zip(sizes, combination, strict=True))
        shapes = [tuple(int(bound.get(size, size)) for size in x.dimensions) for x in inputs]
        dtypes = [x.dtype or dtype for x in inputs]
        makers.append(partial(_random, list(zip(shapes, dtypes, strict=True))))
    return makers


def _random(inputs: Sequence[tuple[Shape, torch.dtype]], device: Any) -> list[Tensor]:
    """Integers stay below every size but 1, so that they can serve as indices."""
    bound = min((size for shape, _ in inputs for size in shape if size > 1), default=1)

    def one(shape: Shape, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            return torch.randn(shape, dtype=dtype, device=device)
        high = 2 if dtype is torch.bool else min(bound, torch.iinfo(dtype).max)
        return torch.randint(high, shape, device=device).to(dtype)

    return list(itertools.starmap(one, inputs))


def _load(text: str) -> Callable[..., Any]:
    file, colon, name = text.rpartition(":")
    if not colon:
        close = difflib.get_close_matches(text.lower(), WORKLOADS, n=1)
        hint = f"Did you mean {close[0]}?" if close else "`fuser-dsl list` shows the workloads."
        raise UsageError(f"{text!r} is neither a built-in workload nor FILE.py:NAME. {hint}")
    path = Path(file).expanduser().absolute()
    spec = importlib.util.spec_from_file_location(f"_user_{path.stem}", path)
    if not path.is_file() or spec is None or spec.loader is None:
        raise UsageError(f"There is no Python file {file}.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the modules beside it
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UsageError(f"Cannot import {file}: {_told(error)}") from error
    function: Callable[..., Any] | None = getattr(module, name, None)
    if isinstance(function, FusionDefinition):
        raise UsageError(
            f"{name} is a FusionDefinition, and the command takes a PyTorch function. "
            f"From Python, use tuning.tune({name}, inputs) or {name}.explain(inputs)."
        )
    if not callable(function):
        own = [n for n, x in vars(module).items() if getattr(x, "__module__", "") == spec.name]
        raise UsageError(f"{file} has no function {name!r}. It has: {', '.join(own) or 'none'}.")
    return function


def _gradients(forward: Callable[..., Any], *inputs: Tensor) -> tuple[Tensor, ...]:
    """The results, then the gradients. Each result stands in for its own, being of its shape."""
    leaves = [x.detach().requires_grad_(x.is_floating_point()) for x in inputs]
    with torch.enable_grad():
        results = forward(*leaves)
    tensors = [y for y in tree_leaves(results) if isinstance(y, Tensor)]
    outputs = [y for y in tensors if y.requires_grad]
    if not outputs:
        raise UsageError("--backward: no result depends on a floating-point input.")
    wanted, seeds = [x for x in leaves if x.requires_grad], [y.detach() for y in outputs]
    gradients = torch.autograd.grad(outputs, wanted, seeds, allow_unused=True)
    values = [y.detach() for y in tensors]
    return *values, *(gradient for gradient in gradients if gradient is not None)


def _told(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
