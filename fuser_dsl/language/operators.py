"""Python's operators on tensors and scalars. Each is sugar for one op."""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

Handle = TypeVar("Handle", bound="Operators")


def call_op(name: str, *args: object) -> Any:
    """Ops are written in terms of handles, so handles look them up late."""
    return getattr(import_module("fuser_dsl.language.ops"), name)(*args)


def _unary(name: str) -> Callable[[Handle], Handle]:
    return lambda self: call_op(name, self)


def _binary(name: str) -> Callable[[Any, Any], Any]:
    return lambda self, other: call_op(name, self, other)


def _both(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _binary(name), lambda self, other: call_op(name, other, self)


class Operators:
    __array_ufunc__ = None  # so that a NumPy number on the left defers to the handle

    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("sub")
    __mul__, __rmul__ = _both("mul")
    __truediv__, __rtruediv__ = _both("truediv")
    __floordiv__, __rfloordiv__ = _both("floor_divide")
    __mod__, __rmod__ = _both("remainder")
    __pow__, __rpow__ = _both("pow")
    __and__, __rand__ = _both("bitwise_and")
    __or__, __ror__ = _both("bitwise_or")
    __xor__, __rxor__ = _both("bitwise_xor")
    __lshift__, __rlshift__ = _both("bitwise_left_shift")
    __rshift__, __rrshift__ = _both("bitwise_right_shift")
    __matmul__ = _binary("matmul")
    __lt__, __le__, __gt__, __ge__ = _binary("lt"), _binary("le"), _binary("gt"), _binary("ge")
    __neg__, __abs__, __invert__ = _unary("neg"), _unary("abs"), _unary("bitwise_not")

    def __pos__(self: Handle) -> Handle:
        return self
