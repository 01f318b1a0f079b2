"""A fused function as an op of `torch.library`, with a second op for its gradients."""

from __future__ import annotations

import dis
import inspect
import re
from collections.abc import Sequence
from inspect import Parameter, Signature
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fuser_dsl.errors import DefinitionError, InputError
from fuser_dsl.pytorch import opaque, tracing

if TYPE_CHECKING:
    from fuser_dsl.pytorch.compiled import Compiled
    from fuser_dsl.pytorch.fused import Fused


def define(fused: Fused, name: str) -> Any:
    if not (isinstance(name, str) and re.fullmatch(r"\w+::\w+", name, re.ASCII)):
        raise InputError(f"as_custom_op: expected a name such as 'mine::norm', got {name!r}.")
    return _Op(fused, name).forward


class _Op:
    def __init__(self, fused: Fused, name: str) -> None:
        self._fused, self._name = fused, name
        self._training = fused._variant(saves_inputs=True)
        signature = _typed(fused.function)
        parameters = list(signature.parameters.values())
        self._keywords = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self._positional = len(parameters) - len(self._keywords)
        self._returns = signature.return_annotation
        given = [p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in parameters]
        extra = [("grads_", list[Tensor]), ("needed_", list[bool])]
        first = [Parameter(x, Parameter.POSITIONAL_OR_KEYWORD, annotation=t) for x, t in extra]
        self.forward = self._define(name, given, self._returns, self._run, self._imagine)
        self._backward = self._define(
            f"{name}_backward", first + given, list[Tensor], self._gradients, self._like_needed
        )
        self.forward.register_autograd(self._differentiate, setup_context=self._save)

    def _define(
        self, name: str, parameters: list[Parameter], returns: Any, run: Any, imagine: Any
    ) -> Any:
        def prototype() -> None: ...

        try:
            prototype.__signature__ = Signature(parameters, return_annotation=returns)  # type: ignore[attr-defined]
            schema = torch.library.infer_schema(prototype, mutates_args=())
        except ValueError as error:
            raise InputError(f"as_custom_op: {self._fused!r} has no schema. {error}") from None
        op = torch.library.custom_op(name, lambda *a: run(*a), mutates_args=(), schema=schema)
        op.register_fake(imagine)
        return op

    def _run(self, *args: Any) -> Any:
        with torch.no_grad():
            compiled, tensors = self._trace(self._fused, args)
            return self._owned(compiled(list(tensors)), tensors)

    def _imagine(self, *args: Any) -> Any:
        positional, keywords = self._parted(args)
        return self._owned(self._fused.function(*positional, **keywords), _tensors(args))

    def _save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        leaves, ctx.structure = pytree.tree_flatten(tuple(inputs))
        ctx.others = {n: x for n, x in enumerate(leaves) if not isinstance(x, Tensor)}
        ctx.needed = [x.requires_grad for x in _tensors(leaves)]
        ctx.save_for_backward(*_tensors(leaves))

    def _differentiate(self, ctx: Any, *grads: Any) -> tuple[Any, ...]:
        saved, places = iter(ctx.saved_tensors), range(ctx.structure.num_leaves)
        leaves = [ctx.others[n] if n in ctx.others else next(saved) for n in places]
        args = pytree.tree_unflatten(leaves, ctx.structure)
        found, needed = iter(self._backward(_tensors(grads), ctx.needed, *args)), iter(ctx.needed)
        each = pytree.tree_map(
            lambda x: next(found) if isinstance(x, Tensor) and next(needed) else None, args
        )
        return tuple(g if _tensors(x) else None for g, x in zip(each, args, strict=True))

    def _gradients(self, grads: list[Tensor], needed: list[bool], *args: Any) -> list[Tensor]:
        flags = iter(needed)
        with tracing.aside(), torch.enable_grad():
            args = pytree.tree_map_only(
                Tensor, lambda x: x.detach().requires_grad_(next(flags)), args
            )
            compiled, tensors = self._trace(self._training, args)
            passes = compiled.passes
        if passes.has_aliases:
            self._refuse("returns a view of an argument or of another result")
        found: Sequence[Any] = [None] * len(tensors)
        if passes.backward:
            with torch.no_grad():
                found = passes.gradients(passes.saved([x.detach() for x in tensors]), grads)
        pairs = zip(tensors, found, needed, strict=False)
        made = [_laid_out(gradient, x.detach()) for x, gradient, wanted in pairs if wanted]
        return opaque.owned(made, [*grads, *tensors])

    def _like_needed(self, grads: list[Tensor], needed: list[bool], *args: Any) -> list[Tensor]:
        return [torch.empty_like(x) for x, has in zip(_tensors(args), needed, strict=True) if has]

    def _parted(self, args: tuple[Any, ...]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        keywords = zip(self._keywords, args[self._positional :], strict=False)
        return args[: self._positional], dict(keywords)

    def _trace(self, fused: Fused, args: tuple[Any, ...]) -> tuple[Compiled, list[Tensor]]:
        compiled, tensors = fused._lookup(*self._parted(args))
        if len(tensors) > len(_tensors(args)):
            self._refuse("uses a tensor that is not among its arguments")
        if compiled.obstacle:
            self._refuse(compiled.obstacle)
        return compiled, tensors

    def _owned(self, result: Any, inputs: Sequence[Tensor]) -> Any:
        results = list(result) if isinstance(result, tuple | list) else [result]
        is_one = self._returns is Tensor
        if is_one != isinstance(result, Tensor) or not all(isinstance(y, Tensor) for y in results):
            self._refuse(
                f"returns a {type(result).__name__}, where the op returns {self._returns}. "
                "Annotate it as returning a Tensor, or a tuple or a list of them"
            )
        made = opaque.owned(results, inputs)
        return made[0] if is_one else tuple(made) if isinstance(result, tuple) else made

    def _refuse(self, reason: str) -> None:
        raise DefinitionError(f"{self._fused!r} cannot be the op {self._name}: it {reason}.")


def _tensors(nest: Any) -> list[Tensor]:
    return [x for x in pytree.tree_leaves(nest) if isinstance(x, Tensor)]


def _laid_out(gradient: Tensor | None, x: Tensor) -> Tensor:
    """With the strides that `empty_like(x)` has."""
    if gradient is None:
        return torch.zeros_like(x)
    is_alike = gradient.stride() == torch.empty_like(x, device="meta").stride()
    return gradient if is_alike else torch.empty_like(x).copy_(gradient)


def _typed(function: Any) -> Signature:
    """Without an annotation, a parameter has the type of its default, or else is a tensor."""
    function = getattr(function, "forward", function)
    signature = inspect.signature(function, eval_str=True)

    def typed(p: Parameter) -> Parameter:
        if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD):
            raise InputError(f"as_custom_op: an op's parameters are fixed, so it cannot take {p}.")
        guess = Tensor if p.default is p.empty else type(p.default)
        guess = Tensor | None if p.default is None else guess  # type: ignore[assignment]
        return p.replace(annotation=guess) if p.annotation is p.empty else p

    returns = signature.return_annotation
    return Signature(
        list(map(typed, signature.parameters.values())),
        return_annotation=_returned(function) if returns is signature.empty else returns,
    )


def _returned(function: Any) -> Any:
    """A tensor, unless the function ends in `return a, b`."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    for made, then in pairwise(dis.get_instructions(code) if code else ()):
        if (made.opname, then.opname) == ("BUILD_TUPLE", "RETURN_VALUE"):
            return tuple[(Tensor,) * made.argval]  # type: ignore[misc]
    return Tensor
