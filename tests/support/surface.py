"""The public surface as data: each name, with its parameters if it can be called."""

import enum
import inspect
import re
from dataclasses import fields, is_dataclass
from importlib import import_module
from inspect import Parameter

import typer.main

PACKAGES = ("fuser_dsl", "schedules", "tuning")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe(name, value, is_made_by_users=True):
    """The entries for one name, and for its members if it is a class of ours."""
    if not inspect.isclass(value) or not value.__module__.startswith(PACKAGES):
        return {name: parameters(value)}
    bases = [base for base in value.__mro__ if base.__module__.startswith(PACKAGES)]
    made = is_made_by_users and not issubclass(value, enum.Enum)
    found = {name: parameters(value.__init__) if made else None}
    members = {member for base in bases for member in (*vars(base), *_attributes(base))}
    for member in sorted(members | set(getattr(value, "__members__", ()))):
        if member[0] != "_":
            found[f"{name}.{member}"] = parameters(getattr(value, member, None))
        elif _is_operator(value, member):
            found[f"{name}.{member}"] = None
    return found


def _is_operator(kind, member):
    special = re.fullmatch(r"__(?!init)\w+__", member) and not is_dataclass(kind)
    return special and inspect.isfunction(getattr(kind, member, None))


def _attributes(kind):
    """Those of a class's instances."""
    if is_dataclass(kind):
        return [field.name for field in fields(kind)]
    method = vars(kind).get("__init__")
    source = inspect.getsource(method) if inspect.isfunction(method) else ""
    return [*re.findall(r"self\.(\w+)(?=[:,].*=| =)", source), *inspect.get_annotations(kind)]


def parameters(value):
    """The name, the kind and the default of each."""
    if not inspect.isfunction(inspect.unwrap(value)) and not inspect.ismethod(value):
        return None
    listed = inspect.signature(value).parameters.values()
    return [[x.name, x.kind.name, _default(x.default)] for x in listed if x.name != "self"]


def _default(value):
    return None if value is Parameter.empty else re.sub(r" at 0x\w+", "", repr(value))


def command_line(command=None, path="fuser-dsl"):
    """Each command, and each of its flags."""
    command = command or typer.main.get_command(import_module("tuning.cli.app").app)
    flags = (flag for x in command.params for flag in (*x.opts, *x.secondary_opts))
    yield from (path, *(f"{path} {flag}" for flag in flags if flag.startswith("-")))
    for name, inner in getattr(command, "commands", {}).items():
        yield from command_line(inner, f"{path} {name}")


def broken_calls(old, new):
    """How a call that fitted the parameters `old` may fail, or mean something else, with `new`."""
    positional = [x for x in new if x[1] in POSITIONAL]
    named = {x[0]: x for x in new if x[1] != "POSITIONAL_ONLY"}
    kept = []
    for place, (name, kind, default) in enumerate(old):
        if kind in VARIADIC:
            now = next((x for x in new if x[1] == kind), None)
        elif kind in POSITIONAL:
            now = positional[place] if place < len(positional) else None
            now = now if kind == "POSITIONAL_ONLY" or now is named.get(name) else None
        else:
            now = named.get(name)
        kept.append(now)
        if now is None:
            yield f"{name} is gone, or has moved"
        elif default is not None and now[2] != default:
            yield f"the default of {name} was {default}"
    for x in new:
        if x not in kept and x[1] not in VARIADIC and x[2] is None:
            yield f"{x[0]} is new, and required"
