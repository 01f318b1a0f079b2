"""nvFuser's caches of executors."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec

from fuser_dsl.errors import InputError
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.executors import FusionExecutorCache
from fuser_dsl.language.fusion import Fusion, definition_of

Parameters = ParamSpec("Parameters")


class LRUCache:
    """Executors for the `max_fusions` fusions used last. Equal fusions share one."""

    def __init__(self, max_fusions: int) -> None:
        if not isinstance(max_fusions, int) or max_fusions < 1:
            raise InputError(f"max_fusions must be a positive integer, not {max_fusions!r}.")
        self._capacity, self._lookups, self._hits = max_fusions, 0, 0
        self._executors: OrderedDict[object, FusionExecutorCache] = OrderedDict()
        self._lock = threading.Lock()

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        definition = definition_of(fusion)
        key = definition.fusion._key
        with self._lock:
            self._lookups += 1
            self._hits += key in self._executors
            if key not in self._executors:
                self._executors[key] = FusionExecutorCache(definition.copy().fusion)
            self._executors.move_to_end(key)
            if len(self._executors) > self._capacity:
                self._executors.popitem(last=False)
            return self._executors[key]

    def num_fusions(self) -> int:
        return len(self._executors)

    def stats(self) -> str:
        return (
            f"Max Fusions Allowed: {self._capacity}\n"
            f"Total Fusions in Cache: {self.num_fusions()}\n"
            f"Cache Lookups: {self._lookups}\n"
            f"Cache Hits: {self._hits}\n"
            f"Hit Rate: {self._hits / max(1, self._lookups):.0%}\n"
        )


class LruFusionCache(LRUCache):
    """A decorator for functions that return a definition. Equal ones then share their plans."""

    def __init__(self, max_fusions: int = 16384) -> None:
        super().__init__(max_fusions)

    def __call__(
        self, function: Callable[Parameters, FusionDefinition]
    ) -> Callable[Parameters, FusionDefinition]:
        @wraps(function)
        def cached(*args: Parameters.args, **kwargs: Parameters.kwargs) -> FusionDefinition:
            definition = function(*args, **kwargs)
            definition.fec = self.cache_compile(definition.fusion)
            shared = definition.fec._definition._prepared()
            own = definition._prepared()
            definition._ready = own._replace(executor=shared.executor)
            return definition

        vars(cached).update(stats=self.stats, num_fusions=self.num_fusions)
        return cached
