"""nvFuser's module-level forms of `repr`, `validate` and `PythonProfiler.profile`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from fuser_dsl.errors import DefinitionError, FuserError, InputError
from fuser_dsl.language import repro
from fuser_dsl.language.extras import ValidationError
from fuser_dsl.language.fusion import Fusion, definition_of
from fuser_dsl.language.profiler import FusionProfile, profilers
from fuser_dsl.planning.arguments import Arguments
from fuser_dsl.reference import comparison


def translate_fusion(fusion: Fusion) -> str:
    """The source of a function `nvfuser_fusion(fd)` that declares the same math."""
    definition = definition_of(fusion)
    if not repro.is_printable(definition):
        raise DefinitionError("This math was cut from another fusion. Translate that one.")
    return repro.source(definition)


def get_val_tolerances(fusion: Fusion, args: Arguments) -> list[tuple[float, float]]:
    """For each output, the absolute and the relative error that `validate` allows."""
    pairs = zip(*_references(fusion, args), strict=True)
    return [comparison.allowance(native.dtype, exact, native) for exact, native in pairs]


def validate_with_auto_inferred_outputs(
    fusion: Fusion, fusion_outputs: Sequence[Tensor], args: Arguments
) -> None:
    """Compares what a call on `args` returned with the math run op by op in PyTorch."""
    definition = definition_of(fusion)
    if definition._builder.seeds or definition._math().updates:
        raise InputError(
            "This fusion draws a seed or overwrites an input, so a finished call cannot be "
            "repeated from its arguments. Use fd.validate(args)."
        )
    if fault := comparison.mismatch(fusion_outputs, *_references(fusion, args)):
        raise ValidationError(f"The fusion does not match its reference: {fault}.")


def get_fusion_profile() -> FusionProfile:
    """The last call that the open `PythonProfiler` has seen."""
    if not profilers:
        raise FuserError("No profiler is open. Call this inside `with PythonProfiler():`.")
    return profilers[-1].profile


def reset_profiler() -> None:
    """Has the open `PythonProfiler`, if there is one, forget the calls that it has seen."""
    if profilers:
        profilers[-1]._profiles.clear()


def _references(fusion: Fusion, inputs: Arguments) -> tuple[list[Tensor], list[Tensor]]:
    """The outputs in float64, and in their own types."""
    definition = definition_of(fusion)
    args = definition._arguments(inputs)
    device = definition._checked_device(definition._executor(), args, None)
    return definition._references(replace(definition._math(), updates={}), args, device)
