"""What a function of `functools.lru_cache` holds, which it shows only to the collector."""

from __future__ import annotations

import gc
from collections.abc import Callable
from functools import cache, partial
from operator import le
from typing import Any

from fuser_dsl.pytorch.ambient.places import is_native

Memoised: Any = type(cache(len))


def held(function: Any) -> list[Any]:
    """Its results, and perhaps their keys."""
    links, table = _parts(function)
    return [x for x in (*links, *table.values()) if not callable(x) or not is_native(type(x))]


def witness(function: Any) -> Callable[[], bool] | None:
    """Tells whether all that it holds now is still there. None, if it holds nothing."""
    _, table = _parts(function)
    return partial(le, dict(table).items(), table.items()) if table else None


def _parts(function: Any) -> tuple[list[Any], dict[Any, Any]]:
    """The collector is shown the links of a bounded cache, its table, and then the function."""
    shown = gc.get_referents(function)
    end = next((n for n, x in enumerate(shown) if x is function.__wrapped__), None)
    return ([], {}) if end is None else (shown[: end - 1], shown[end - 1])
