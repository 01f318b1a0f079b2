"""What a kernel is called in a profile."""

from __future__ import annotations

import re

from fuser_dsl.ir.math import Math

_MOST_OPS = 4
_MOVES = {"input", "cast", "set", "broadcast", "squeeze", "expand", "reshape", "permute", "full"}
_ARITHMETIC = {"add", "sub", "mul", "div", "neg", "pow", "where"}


def telling_ops(math: Math) -> tuple[str, ...]:
    """Each op that does more than move elements, once."""
    return tuple(dict.fromkeys(s.op for s in math.stages.values() if s.op not in _MOVES)) or (
        "copy",
    )


def kernel_name(math: Math) -> str:
    """The function's name, then a few of its ops: reductions above all, and arithmetic least."""
    ops, reductions = telling_ops(math), {s.op for s in math.stages.values() if s.reduction}
    shown = sorted(ops, key=lambda op: (op not in reductions, op in _ARITHMETIC))[:_MOST_OPS]
    words = " ".join([math.name[:48], *(op for op in ops if op in shown)])
    return "_".join(["fuser_dsl", *re.findall("[A-Za-z0-9]+", words)])
