"""The arguments of one call of a fused function, sorted into tensors and all the rest."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Sequence
from copy import copy
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fuser_dsl.errors import InputError

REAL = (Tensor, torch.nn.Parameter)
_TENSOR = object()  # holds a tensor's place


def is_real(x: object) -> bool:
    return type(x) in REAL


class Call:
    def __init__(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        self._function = function
        self.name: str = getattr(function, "__name__", type(function).__name__)
        found, self._structure = pytree.tree_flatten_with_path((tuple(args), kwargs))
        self._leaves = [_TENSOR if isinstance(x, Tensor) else x for _, x in found]
        self.tensors: list[Tensor] = [x for _, x in found if isinstance(x, Tensor)]
        positional = self._parameter_names(args, kwargs)
        self.names = [_name(path, positional) for path, x in found if isinstance(x, Tensor)]
        for name, x in zip(self.names, self.tensors, strict=True):
            if not is_real(x) or x.layout is not torch.strided or x.is_nested:
                kind = x.layout if is_real(x) else type(x).__name__
                raise InputError(f"{self.name}: {name} must be a plain, dense tensor, got {kind}.")

    @property
    def objects(self) -> list[object]:
        """The function, and the arguments that are not tensors."""
        return [self._function, *self._leaves]

    def without_tensors(self) -> Call:
        """A copy that keeps no tensor alive."""
        other = copy(self)
        other.tensors = []
        return other

    def run(self, tensors: Sequence[Tensor]) -> Any:
        """Calls the function with other tensors in the same places."""
        given = iter(tensors)
        leaves = [next(given) if leaf is _TENSOR else leaf for leaf in self._leaves]
        args, kwargs = pytree.tree_unflatten(leaves, self._structure)
        return self._function(*args, **kwargs)

    def _parameter_names(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[str]:
        function = self._function
        try:
            signature = inspect.signature(getattr(function, "forward", function))
        except ValueError:  # a built-in that does not say
            return [f"input{position}" for position in range(len(args))]
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ArgumentCountError(
                f"{self.name}{signature}: {error}; got {len(args) + len(kwargs)} arguments."
            ) from None
        names = chain.from_iterable(
            map(f"{p.name}{{}}".format, count()) if p.kind is p.VAR_POSITIONAL else [p.name]
            for p in signature.parameters.values()
        )
        return [name for name, _ in zip(names, args, strict=False)]


class ArgumentCountError(InputError, TypeError):
    """Also what the plain function would have raised."""


def _name(path: Any, positional: Sequence[str]) -> str:
    _, argument, *inside = path
    name = argument.key if hasattr(argument, "key") else positional[argument.idx]
    return f"{name}{pytree.keystr(tuple(inside))}"


def describe(args: Sequence[Any], tensors: list[Tensor], key: list[Any], sizes: list[Any]) -> None:
    """Collects the tensors of a call, what a trace depends on, and the sizes that it may vary."""
    for x in args:
        kind = type(x)
        if kind in REAL:
            tensors.append(x)
            key += x.dtype, x.device, x.requires_grad, x.ndim
            sizes += x.shape, x.stride()
        elif kind is float or kind is complex:
            key.append((kind, repr(x)))  # 0.0 is not -0.0, and NaN is itself
        elif kind in (int, bool, str) or x is None:
            key.append((kind, x))
        elif kind is tuple or kind is list:
            key.append((kind, len(x)))
            describe(x, tensors, key, sizes)
        elif kind is dict:
            key.append((kind, *x))
            describe(list(x.values()), tensors, key, sizes)
        else:
            leaves, structure = pytree.tree_flatten(x)
            if structure.is_leaf():
                key.append((kind, x if isinstance(x, Hashable) else id(x)))
            else:
                key.append((kind, repr(structure)))
                describe(leaves, tensors, key, sizes)
