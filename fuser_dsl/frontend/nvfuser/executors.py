"""nvFuser's executors and caches, over the one executor that a definition has."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec

import torch

from fuser_dsl.errors import FuserError, InputError
from fuser_dsl.frontend.explain import Plan, explain
from fuser_dsl.frontend.meshes import OutputSharding, output_shardings
from fuser_dsl.frontend.nvfuser.fusion import Fusion, definition_of
from fuser_dsl.runtime import binaries
from fuser_dsl.runtime.arguments import Arguments, DeviceLike
from fuser_dsl.runtime.executor import Executor

if TYPE_CHECKING:
    from fuser_dsl.frontend.definition import FusionDefinition

Parameters = ParamSpec("Parameters")


class FusionExecutorCache:
    """Runs a fusion on inputs of any shape. Without `auto_schedule`, exactly as it is scheduled."""

    def __init__(self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True) -> None:
        self._definition, self._automatic = definition_of(fusion), auto_schedule

    def fusion(self) -> Fusion:
        return self._definition.fusion

    def _executor(self) -> Executor:
        definition = self._definition
        return definition._executor() if self._automatic else definition._manual_executor()

    def execute(
        self, inputs: Arguments, device: DeviceLike | None = None, **options: Any
    ) -> list[torch.Tensor]:
        return self._definition._observed(self._executor(), inputs, device, **options)

    def _plan(self, inputs: Arguments, target: str | None = None) -> Plan:
        args = self._definition._arguments(inputs, fresh_seed=False)
        return explain(self._executor(), args, target)

    def is_compiled(self, inputs: Arguments, device: int = 0) -> bool:
        """Whether kernels made for just these inputs are in the cache."""
        programs = (kernel._launch.variant.program for kernel in self._plan(inputs).kernels)
        return all(map(binaries.is_cached, programs))

    def get_cuda_kernel(
        self, inputs: Arguments, intrinsic_code: bool = False, device: int = 0
    ) -> str:
        """The CUDA for inputs like these. With no GPU present, it is for an H100."""
        return "\n".join(kernel.code for kernel in self._plan(inputs, "cuda").kernels)

    def get_scheduled_ir(
        self, inputs: Arguments, tensor_transforms: bool = False, device: int = 0
    ) -> str:
        """Each kernel's math, as `print_math` shows it once it is scheduled."""
        return _scheduled_ir(self._plan(inputs), tensor_transforms)

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        """As `get_scheduled_ir`, for the last inputs that needed a new plan."""
        if (program := self._executor().latest) is None:
            raise FuserError("The fusion has not run yet. Use get_scheduled_ir(inputs).")
        return _scheduled_ir(Plan(program), tensor_transforms)

    def get_output_shardings(self) -> list[OutputSharding]:
        """Those of the last call. A fusion with no mesh has none."""
        if (executor := self._executor()).spread is None:
            return []
        if executor.last_spread is None:
            raise FuserError("The fusion has not run yet, and its shardings depend on sizes.")
        return output_shardings(executor, executor.last_spread)


def _scheduled_ir(plan: Plan, with_loops: bool) -> str:
    texts = []
    for kernel in plan.kernels:
        definition = kernel.definition()
        definition._history.adopt(kernel._launch.choice.schedule)
        texts += [definition.fusion.print_math(), *([kernel.loop_nest] if with_loops else [])]
    return "\n".join(texts)


class KernelExecutor:
    """Runs a fusion as one kernel, exactly as it was scheduled when `compile` was called."""

    def __init__(
        self, fusion_id: int = 0, concrete_id: int = 0, runtime_id: int = 0, group_id: int = 0
    ) -> None:
        self._definition: FusionDefinition | None = None

    def compile(
        self,
        fusion: Fusion,
        args: Arguments = (),
        launch_constraints: object = None,
        compile_params: object = None,
        scheduler_type: object = None,
    ) -> None:
        """With no `args`, code is generated at the first `run`, when the sizes are known."""
        definition = definition_of(fusion).copy()
        executor = definition._manual_executor()
        if args:
            executor.precompile(definition._arguments(args, fresh_seed=False))
        self._definition = definition

    def is_compiled(self) -> bool:
        return self._definition is not None

    def run(
        self, args: Arguments, launch_constraints: object = None, compile_params: object = None
    ) -> list[torch.Tensor]:
        if self._definition is None:
            raise FuserError("KernelExecutor.run: there is no kernel yet. Call compile first.")
        return self._definition.manual_execute(args)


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
