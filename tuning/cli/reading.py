"""Shapes, dtypes, sizes and values, as people type them."""

from __future__ import annotations

import ast
import re
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import torch

from fuser_dsl import DataType, FuserError


class UsageError(FuserError):
    """What was typed is at fault."""


_NICKNAMES = {
    torch.float16: "half fp16 f16",
    torch.bfloat16: "bf16 bfp16",
    torch.float32: "float fp32 f32 single",
    torch.float64: "double fp64 f64",
    torch.int64: "long i64",
    torch.int32: "int i32",
    torch.int16: "short i16",
    torch.int8: "i8",
    torch.uint8: "byte u8",
    torch.bool: "boolean",
}
_NUMBER = r"(?:0|[1-9][0-9]*(?:_[0-9]+)*)"  # with no leading zero, so 4,096 is not 4x96


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype(text: str) -> torch.dtype:
    word = re.sub(r"^(torch|datatype)\.|[-_ ]", "", text.strip().lower())
    for known, nicknames in _NICKNAMES.items():
        if word == dtype_name(known) or word in nicknames.split():
            return known
    for other in DataType:
        if word == other.value and other.is_supported and other is not DataType.Index:
            return other.torch_dtype
    names = ", ".join(map(dtype_name, _NICKNAMES))
    raise UsageError(f"{text!r} is not a dtype that fuser-dsl supports. Choose from {names}.")


def dimensions(text: str, names: Collection[str] = ()) -> tuple[int | str, ...]:
    """Numbers and `names` between x's, commas, stars or spaces: 4096x768, (N, 768) or N*H."""
    inside = re.sub(r"^(?:torch\.Size)?[\s(\[]*|[\s,]*[)\]\s]*$", "", text.strip())
    size = "|".join([*map(re.escape, sorted(names, key=len, reverse=True)), _NUMBER])
    if not inside:
        return ()
    for separator in (r"\s*[xX\u00d7*]\s*", r"\s*,\s*", r"\s+"):
        if re.fullmatch(f"(?:{size})(?:{separator}(?:{size}))*", inside):
            found = re.findall(f"(?:^|{separator})({size})(?=$|{separator})", inside)
            return tuple(word if word in names else int(word) for word in found)
    hint = "Write whole sizes between x's, as in 4096x768."
    unknown = [
        w for w in re.split(r"[x\u00d7*,\s]+", inside) if w.isidentifier() and w not in names
    ]
    if unknown:
        hint += f" A name needs --input and a value, as in --size {unknown[0]}=4096."
    raise UsageError(f"{text!r} is not a shape. {hint}")


def shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, dimensions(text)))


class Input(NamedTuple):
    dimensions: tuple[int | str, ...]
    dtype: torch.dtype | None


def tensor_input(text: str, names: Collection[str]) -> Input:
    sizes, colon, kind = text.partition(":")
    return Input(dimensions(sizes, names), dtype(kind) if colon else None)


def size(text: str) -> tuple[str, list[int]]:
    name, values = _assignment("--size", text, "N=512,8192")
    numbers = re.split(r"[,\s]+", values.strip(" ,[]()"))
    if not all(re.fullmatch(_NUMBER, number) for number in numbers):
        raise UsageError(f"--size {text!r}: write whole numbers between commas, as in N=512,8192.")
    return name, list(map(int, numbers))


def argument(text: str) -> tuple[str, object]:
    """A Python literal, a number such as inf, true, false or a dtype; or else text."""
    name, value = _assignment("--arg", text, "eps=1e-6")
    with suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(value)
    with suppress(ValueError):
        return name, float(value)
    if value.startswith("torch."):
        return name, dtype(value)
    return name, {"true": True, "false": False}.get(value.lower(), value)


def _assignment(option: str, text: str, example: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not name.isidentifier() or not value:
        raise UsageError(f"{option} {text!r}: write NAME=VALUE, as in {example}.")
    return name, value
