"""Gives the top-level packages `schedules` and `tuning` names that no user's file can shadow.

Their code is loaded once, from the folders beside this package, as `fuser_dsl.schedules` and
`fuser_dsl.tuning`. The short names are aliases of those modules.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType


def load(name: str) -> None:
    """Replaces the module `fuser_dsl.x`, which is being imported, by the package in `x/`."""
    folder = Path(__file__).parents[1] / name.removeprefix("fuser_dsl.")
    spec = spec_from_file_location(name, folder / "__init__.py")
    assert spec is not None and spec.loader is not None
    spec.loader.exec_module(_installed(name, module_from_spec(spec)))


def alias(name: str) -> None:
    """Makes the package `x`, which is being imported, and its modules those of `fuser_dsl.x`."""
    if "." not in name:
        _installed(name, import_module(f"fuser_dsl.{name}"))
        sys.meta_path.insert(0, _Aliases(name))


def _installed(name: str, module: ModuleType) -> ModuleType:
    sys.modules[name] = module
    return module


class _Aliases(MetaPathFinder, Loader):
    def __init__(self, package: str) -> None:
        self._prefix = f"{package}."

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        ours = name.startswith(self._prefix) and not name.endswith(".__main__")
        if not ours or (real := find_spec(f"fuser_dsl.{name}")) is None:
            return None
        return ModuleSpec(name, self, is_package=real.submodule_search_locations is not None)

    def exec_module(self, module: ModuleType) -> None:
        _installed(module.__name__, import_module(f"fuser_dsl.{module.__name__}"))
