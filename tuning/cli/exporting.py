"""`fuser-dsl export`. It plans on meta tensors, so it needs no data or GPU."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import fuser_dsl

from . import reading
from .cases import Request, cases
from .output import print_json, working
from .reading import UsageError


def export(
    request: Request, output: Path, dynamic: Sequence[str], name: str | None, as_json: bool
) -> None:
    if request.backward:
        raise UsageError(
            "--backward: a library holds one pass. From Python, export "
            "fused.definition(*inputs, backward=True)."
        )
    with working():
        case, *others = cases(request)
        if others:
            raise UsageError(
                "A library is made from one function, with one value for each size and one dtype. "
                "To let a size vary, name it with --dynamic."
            )
        axes = _axes(request, [size for text in dynamic for size in text.split(",")])
        with case.blamed():
            inputs = case.make_inputs("meta")
            fuser_dsl.export(
                case.fused,
                inputs,
                output,
                name=name or case.name,
                dynamic=axes,
                target=case.device,
                kwargs=case.keywords,
            )
    library = fuser_dsl.load(output)
    if as_json:
        print_json({"file": str(output)} | library.manifest)
    else:
        print(f"{output}: {library}")


def _axes(request: Request, dynamic: Sequence[str]) -> dict[str | int, list[int]]:
    """For each input, the axes that have one of the named sizes."""
    names = [reading.size(text)[0] for text in request.sizes or ()]
    for unknown in (size for size in dynamic if size not in names):
        raise UsageError(
            f"--dynamic {unknown}: no size has that name. Use it in --input, and give an example "
            f"of it with --size {unknown}=512."
        )
    inputs = (reading.tensor_input(text, names) for text in request.inputs or ())
    return {
        place: [axis for axis, size in enumerate(x.dimensions) if size in dynamic]
        for place, x in enumerate(inputs)
    }
