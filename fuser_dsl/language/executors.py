"""The executors that `fd.fec` and `fd.ke` give, over the one that a definition has."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from fuser_dsl.errors import FuserError
from fuser_dsl.language.explain import Plan, explain
from fuser_dsl.language.fusion import Fusion, definition_of
from fuser_dsl.language.meshes import OutputSharding, output_shardings
from fuser_dsl.planning.arguments import Arguments, DeviceLike
from fuser_dsl.runtime import binaries
from fuser_dsl.runtime.executor import Executor

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition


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
        if (executor := self._executor()).declarations is None:
            return []
        if executor.last_distributed is None:
            raise FuserError("The fusion has not run yet, and its shardings depend on sizes.")
        return output_shardings(executor, executor.last_distributed)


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
