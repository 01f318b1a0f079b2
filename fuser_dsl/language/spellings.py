"""The arguments of ops, as nvFuser's older bindings spelled them."""

from __future__ import annotations

from typing import Any

_RENAMED = {
    **{name: {"axes": "dims"} for name in ("max", "mean", "min", "prod", "sum", "var", "var_mean")},
    "broadcast_in_dim": {"output_shape": "shape"},
    "squeeze": {"dim": "dims"},
}


def respelled(
    op: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if op in ("reshape", "squeeze"):  # each took the operand's own shape first
        kwargs = {name: x for name, x in kwargs.items() if name != "original_shape"}
        is_given_again = kwargs.keys() & {"new_shape", "dims", "dim"} and len(args) == 2
        if is_given_again or (len(args) == 3 and not isinstance(args[2], bool)):
            args = args[0], *args[2:]
    names = {old: new for old, new in _RENAMED.get(op, {}).items() if new not in kwargs}
    return args, {names.get(name, name): x for name, x in kwargs.items()}
