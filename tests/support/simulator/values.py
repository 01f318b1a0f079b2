"""Scalar operations on Python numbers, and the junk that spreads through them."""

import ctypes
import math
import operator
import struct
from functools import cache

import torch

from fuser_dsl.ir import scalar
from fuser_dsl.ir.dtypes import DataType


class SimulationError(AssertionError):
    """The program does something that could go wrong on a GPU."""


class Junk:
    """A value that could be anything. Whatever is computed from it is junk too."""

    def __init__(self, origin):
        self.origin = origin

    def _spread(self, *_):
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _spread
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __xor__ = __rxor__ = __invert__ = _spread
    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = _spread

    def __and__(self, other):
        return False if other is False else self

    def __or__(self, other):
        return True if other is True else self

    __rand__, __ror__ = __and__, __or__

    def __bool__(self):
        raise SimulationError(f"junk from {self.origin} decides what is stored or run")


MASKED = Junk("a masked load")
UNWRITTEN = Junk("an unwritten element")
IN_FLIGHT = Junk("a copy in flight")
ABSENT = Junk("a shuffle with a thread that does not exist")
UNSPECIFIED = Junk("a division by zero or a shift out of range")


def _strict(function):
    def checked(*args):
        for arg in args:
            if type(arg) is Junk:
                return arg
        return function(*args)

    return checked


def _by_torch(function):
    return lambda *args: function(*(torch.tensor(x, dtype=torch.float64) for x in args)).item()


def _float_function(name):
    """Python's own where there is one. Where that raises, PyTorch knows the inf or the NaN."""
    slow = _by_torch(getattr(torch, name))
    fast = operator.truediv if name == "div" else getattr(math, name, slow)

    def function(*args):
        try:
            return math.copysign(fast(*args), args[0]) if rounds else fast(*args)
        except (ArithmeticError, ValueError):
            return slow(*args)

    rounds = name in ("floor", "ceil", "trunc")
    return function


def _truncdiv(x, d):
    return UNSPECIFIED if d == 0 else abs(x) // abs(d) * (1 if (x < 0) == (d < 0) else -1)


_FUNCTIONS = {
    "maximum": lambda a, b: a if a != a or a > b else b,
    "minimum": lambda a, b: a if a != a or a < b else b,
    "least": min,
    "greatest": max,
    "quotient": lambda x, d: d and x // d,
    "residue": lambda x, d: d and x % d,
    "clamped": lambda x, extent: max(0, min(x, extent - 1)),
    "truncdiv": _truncdiv,
    "truncmod": lambda x, d: x - _truncdiv(x, d) * d,
    "erfcinv": _by_torch(lambda x: torch.special.ndtri(x / 2) * -(0.5**0.5)),
}


@cache
def function(op, dtype, given):
    """`op` on operands of type `given`. Integer results are left for the caller to wrap."""
    if op == "cast":
        return _strict(_converter(dtype, given))
    if op == "bitcast":
        old, new = given.torch_dtype, dtype.torch_dtype
        return _strict(lambda x: torch.tensor(x, dtype=old).view(new).item())
    if op == "nextafter":
        own = dtype.torch_dtype
        return _strict(_by_torch(lambda x, y: torch.nextafter(x.to(own), y.to(own))))
    if op in ("shl", "shr"):
        shift, bits = operator.lshift if op == "shl" else operator.rshift, 8 * dtype.itemsize
        return _strict(lambda x, n: shift(x, n) if 0 <= n < bits else UNSPECIFIED)
    return _strict(_FUNCTIONS.get(op) or _float_function(op))


def combiner(name, dtype):
    """What an atomic store does with the element that is there. None: it overwrites."""
    if name == "set":
        return None
    if dtype is DataType.Bool:
        return operator.or_ if name in ("sum", "max") else operator.and_
    exact = {"sum": operator.add, "prod": operator.mul}.get(name) or _FUNCTIONS[f"{name}imum"]
    return _strict(lambda a, b: scalar.const(exact(a, b), dtype).value)


def _converter(dtype, given):
    if dtype.is_float:
        return _ROUNDERS[dtype]
    if not given.is_float:
        return int
    own = dtype.torch_dtype
    return lambda x: (
        int(x) if abs(x) < 2**31 else torch.tensor(x, dtype=torch.float64).to(own).item()
    )


def _float32(x):
    return ctypes.c_float(x).value


def _float16(x):
    x = _float32(x)
    return x * math.inf if abs(x) >= 65520 else struct.unpack("e", struct.pack("e", x))[0]


def _bfloat16(x):
    (bits,) = struct.unpack("I", struct.pack("f", _float32(x)))
    nearest_even = (bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000
    return x if x != x else struct.unpack("f", struct.pack("I", nearest_even))[0]


_ROUNDERS = {
    DataType.Double: float,
    DataType.Float: _float32,
    DataType.Half: _float16,
    DataType.BFloat16: _bfloat16,
    DataType.Float8_e5m2: lambda x: scalar.const(x, DataType.Float8_e5m2).value,
    DataType.Float8_e4m3fn: lambda x: (
        scalar.const(max(min(x, 448.0), -448.0), DataType.Float8_e4m3fn).value
    ),
}
