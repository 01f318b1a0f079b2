"""Write docs/api.md from the signatures and docstrings of the public names."""

from __future__ import annotations

import enum
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

PAGE = Path(__file__).parents[1] / "docs/api.md"
MODULES = (
    "fuser_dsl",
    "fuser_dsl.ops",
    "fuser_dsl.schedule",
    "fuser_dsl.scheduling",
    "fuser_dsl.scheduling.recipes",
    "fuser_dsl.scheduling.sizing",
    "fuser_dsl.tuning",
    "fuser_dsl.testing",
    "fuser_dsl.pytorch",
    "fuser_dsl.multidevice",
    "fuser_dsl.host",
)
# Classes that users are handed, and never import.
RETURNED = (
    "fuser_dsl.pytorch.fused.Fused",
    "fuser_dsl.language.explain.Plan",
    "fuser_dsl.language.explain.Kernel",
    "fuser_dsl.language.knobs.Knobs",
)
_FIRST = ("fuse", "FusionDefinition", "TensorView")  # the rest are in alphabetical order
_HANDLES = ("TensorView", "Scalar")  # only a definition makes them
_EXAMPLES = {"TensorView": "fuser_dsl.language.schedulable"}  # it says what their doctests assume
_HEADER = """\
# API reference

`make docs` generates this page from the docstrings, so change those and not the page. Annotations
are left out here. The package is typed, so your editor and `help` show them.
"""
_PROPERTIES = (property, cached_property)


def reference() -> str:
    contents = ", ".join(f"[`{name}`](#{name.replace('.', '')})" for name in MODULES)
    parts = [_HEADER, f"It covers {contents}, and [returned objects](#returned-objects)."]
    for name in MODULES:
        module = import_module(name)
        names = sorted(public_names(module), key=lambda x: (x not in _FIRST, x.lower()))
        values = {name: getattr(module, name) for name in names}
        classes = {name: x for name, x in values.items() if inspect.isclass(x) and _is_ours(x)}
        rest = {n: x for n, x in values.items() if n not in classes and not inspect.ismodule(x)}
        parts += [f"## {name}", _doc(module), *_items("", rest)]
        for title, kind in classes.items():
            parts += _class(title, kind, is_made_by_users=title not in _HANDLES)
    parts.append("## Returned objects")
    for module_name, _, name in (path.rpartition(".") for path in RETURNED):
        parts += _class(name, getattr(import_module(module_name), name), is_made_by_users=False)
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


def public_names(module: ModuleType) -> list[str]:
    """Its `__all__`, or else the functions and classes that it defines."""
    defined = (n for n, x in vars(module).items() if getattr(x, "__module__", 0) == module.__name__)
    return list(getattr(module, "__all__", None) or (n for n in defined if n[0] != "_"))


def _class(name: str, kind: type, is_made_by_users: bool) -> Iterator[str]:
    yield from (f"### {name}", _doc(kind))
    if name in _EXAMPLES:
        yield _doc(import_module(_EXAMPLES[name])).partition("\n\n")[2]
    if issubclass(kind, enum.Enum):
        yield f"Its values are {_listed(kind.__members__)}."
    elif is_dataclass(kind):
        if names := [field.name for field in fields(kind) if field.name[0] != "_"]:
            yield f"Its fields are {_listed(names)}."
    elif is_made_by_users and inspect.isfunction(kind.__init__) and _is_ours(kind.__init__):
        yield f"`{name}{_signature(kind.__init__)}` makes one."
    bases = filter(_is_ours, reversed(kind.__mro__))
    found = {n: getattr(x, "__func__", x) for base in bases for n, x in vars(base).items()}
    members = {n: x for n, x in found.items() if isinstance(x, (FunctionType, *_PROPERTIES))}
    yield from _items(f"{name}.", {n: members[n] for n in sorted(members) if n[0] != "_"})


def _items(owner: str, values: Mapping[str, Any]) -> Iterator[str]:
    """An item for each function or property that has a docstring, and one line for the rest."""
    bare = []
    for name, value in values.items():
        function = inspect.unwrap(value)  # it may be behind a cache
        call = name + (_signature(function) if inspect.isfunction(function) else "")
        original = getattr(value, "__name__", name)
        if not isinstance(function, (FunctionType, *_PROPERTIES)) or not value.__doc__:
            bare.append(call)
        elif original != name and values.get(original) is value:
            yield f"- **`{owner}{name}`** is another name for `{original}`."
        else:
            yield f"- **`{owner}{call}`** " + re.sub(r"\n(?=.)", "\n  ", _doc(value))
    if bare:
        yield f"It {'also ' * (len(bare) < len(values))}has {_listed(bare)}."


def _signature(function: Any) -> str:
    """Without annotations, and with each default as a user would write it."""
    parameters = [
        x.replace(annotation=x.empty, default=_default(x.default))
        for x in inspect.signature(function).parameters.values()
        if x.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


class _Source(str):
    __repr__ = str.__str__


def _default(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return _Source(f"{type(value).__name__}.{value.name}")
    return _Source("...") if " at 0x" in repr(value) else value


def _doc(value: Any) -> str:
    """The docstring, with its doctests fenced. A dataclass's automatic one says nothing."""
    text = inspect.cleandoc(value.__doc__ or "")
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):
        return ""
    return re.sub(r"^>>> .*(?:\n.+)*", r"```pycon\n\g<0>\n```", text, flags=re.MULTILINE)


def _is_ours(value: Any) -> bool:
    return value.__module__.startswith("fuser_dsl")


def _listed(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


if __name__ == "__main__":
    PAGE.write_text(reference())
