"""The members that nvFuser's `FusionDefinition` has beyond declaring and executing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import torch

from fuser_dsl import reference
from fuser_dsl.errors import DefinitionError, FuserError, InputError
from fuser_dsl.ir.math import Math
from fuser_dsl.language import complexes, profiler, repro
from fuser_dsl.language.executors import FusionExecutorCache, KernelExecutor
from fuser_dsl.language.fusion import Fusion
from fuser_dsl.language.options import check_options
from fuser_dsl.planning.arguments import Arguments, DeviceLike, check, running_device
from fuser_dsl.reference.comparison import mismatch
from fuser_dsl.runtime.executor import Executor

if TYPE_CHECKING:
    from fuser_dsl.language.definition import FusionDefinition


class ValidationError(FuserError, AssertionError):
    """A fusion's results differ from its reference."""


class DefinitionExtras:
    def __init__(self) -> None:
        self._fusion = Fusion._over(self._self)
        self._repro_inputs: list[str] | None = None

    @property
    def _self(self) -> FusionDefinition:
        return cast("FusionDefinition", self)

    @property
    def fusion(self) -> Fusion:
        """This definition, with the members of nvFuser's `Fusion`."""
        return vars(self).get("_fusion") or Fusion._over(self._self)

    @cached_property
    def fec(self) -> FusionExecutorCache:
        """Scripts test for this attribute to learn whether the fusion has run."""
        if self._self._ready is None:
            raise AttributeError("fec exists once the fusion has run")
        return FusionExecutorCache(self.fusion)

    @cached_property
    def ke(self) -> KernelExecutor:
        """Likewise, after `manual_execute`."""
        definition = self._self
        if not (definition._serial or (definition._ready and definition._ready.steps)):
            raise AttributeError("ke exists once the fusion has run as scheduled by hand")
        executor = KernelExecutor()
        executor.compile(self.fusion)
        return executor

    def __repr__(self) -> str:
        if repro.is_printable(self._self):
            return repro.source(self._self)
        return f"<FusionDefinition of {', '.join(x.name for x in self._self.tensors())}>"

    def repro_script_for(self, inputs: Arguments | None = None) -> str:
        """A script that declares and schedules this fusion, and runs it on inputs like these."""
        return repro.script(self._self, None if inputs is None else repro.described(inputs))

    def last_repro_script(self) -> str:
        if self._repro_inputs is None:
            raise InputError("No inputs were saved. Call execute(inputs, save_repro_inputs=True).")
        return repro.script(self._self, self._repro_inputs)

    def validate_definition(self) -> tuple[bool, str | None]:
        """Whether the fusion is complete, and if not, why."""
        try:
            self._self._math()
        except DefinitionError as error:
            return False, str(error)
        return True, None

    def validate(
        self,
        inputs: Arguments,
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: DeviceLike | None = None,
        **options: Any,
    ) -> list[torch.Tensor]:
        """Executes, and compares with `reference_outputs` or the math run op by op in PyTorch."""
        executor = self._self._executor()
        return self._validated(executor, inputs, reference_outputs, device, options)

    def manual_validate(
        self, inputs: Arguments, reference_outputs: Sequence[torch.Tensor] | None = None
    ) -> list[torch.Tensor]:
        """As `validate`, for `manual_execute`."""
        return self._validated(self._self._manual_executor(), inputs, reference_outputs, None, {})

    def _validated(
        self,
        executor: Executor,
        inputs: Arguments,
        expected: Sequence[torch.Tensor] | None,
        device: DeviceLike | None,
        options: dict[str, Any],
    ) -> list[torch.Tensor]:
        self._note_options(inputs, **options)
        math, args, native = executor.math, self._self._arguments(inputs, device), None
        device = self._checked_device(executor, args, device)
        overwritten = [args[math.inputs.index(number)] for number in math.updates]
        if expected is None:
            shown = replace(math, outputs=(*math.outputs, *math.updates.values()), updates={})
            expected, native = self._references(shown, args, device)
        outputs, expected = executor(args, device), complexes.real_results(expected)
        if fault := mismatch(outputs + (overwritten if native else []), expected, native):
            raise ValidationError(f"The fusion does not match its reference: {fault}.")
        return complexes.complex_results(self._self._builder, outputs)

    @staticmethod
    def _checked_device(
        executor: Executor, args: Arguments, asked: DeviceLike | None
    ) -> torch.device:
        """Where the call would run. Bad arguments are refused before a reference meets them."""
        check(executor.math, args)
        device = running_device(executor.math, args, asked)
        executor.problem(args, device)
        return device

    def _references(
        self, math: Math, args: Arguments, device: torch.device
    ) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """The outputs of `math`, op by op: in float64, and in their own types."""
        self._self._require_whole_inputs()
        return (
            reference.evaluate(math, args, float64=True, device=device),
            reference.evaluate(math, args, float64=False, device=device),
        )

    def _note_options(
        self, inputs: Arguments, save_repro_inputs: bool = False, **options: Sequence[str]
    ) -> None:
        check_options(**options)
        if save_repro_inputs:
            self._repro_inputs = repro.described(inputs)

    def _observed(
        self, executor: Executor, inputs: Arguments, device: DeviceLike | None, **options: Any
    ) -> list[torch.Tensor]:
        """A call that may have nvFuser's options, or a profiler watching."""
        if options:
            self._note_options(inputs, **options)
        args = self._self._arguments(inputs, device)
        if profiler.profilers:
            results = profiler.profilers[-1]._run(executor, args, device)
        else:
            results = executor(args, device)
        return complexes.complex_results(self._self._builder, results)
