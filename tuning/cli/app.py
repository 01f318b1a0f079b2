"""The commands and their options. What they do is in the modules beside this one."""

import sys
import warnings
from collections.abc import Callable
from functools import partial, wraps
from inspect import Signature, signature
from math import inf
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from fuser_dsl import DefinitionError, FuserError, InputError
from fuser_dsl.store.records import show_shapes

from ..workloads import WORKLOADS
from . import cache, doctor, exporting, inspecting, measuring
from .cases import Budget, Request, default_shape
from .output import print_json, print_table
from .reading import UsageError

app = typer.Typer(
    help="Tune, inspect, time, precompile and export fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
cache_app = typer.Typer(help="Tuned results and compiled kernels.", no_args_is_help=True)
app.add_typer(cache_app, name="cache")

Words = list[str] | None
Json = Annotated[bool, Option("--json", help="Print only JSON on stdout.")]
Search = partial(Option, rich_help_panel="The search (only tune uses these)")


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < inf:
        raise typer.BadParameter(f"{value:g} is not a positive number.")
    return value


def _request(
    functions: Annotated[list[str], typer.Argument(help="A workload's name, or FILE.py:NAME.")],
    shape: Annotated[Words, Option(metavar="4096x768", help="May be repeated.")] = None,
    dtype: Annotated[Words, Option(metavar="bf16", help="float32 unless given.")] = None,
    inputs: Annotated[Words, Option("--input", metavar="NxH:bf16", help="A tensor.")] = None,
    size: Annotated[Words, Option(metavar="N=512,8192", help="A named size's values.")] = None,
    arg: Annotated[Words, Option(metavar="eps=1e-6", help="A keyword argument.")] = None,
    device: Annotated[str | None, Option(help="cpu or cuda; the GPU if there is one.")] = None,
    backward: Annotated[bool, Option("--backward", help="Add the backward pass.")] = False,
    seconds: Annotated[
        float | None, Search(help="For each shape (30).", callback=_positive)
    ] = None,
    trials: Annotated[int | None, Search(help="Candidates for each kernel.", min=1)] = None,
    seed: Annotated[int, Search(help="For the sampler and the cost model.")] = 0,
    force: Annotated[bool, Search("--force", help="Measure anew.")] = False,
    ray: Annotated[str | None, Search(metavar="ADDRESS", help="A Ray cluster to use.")] = None,
) -> Request:
    budget = Budget(seconds, trials, seed, force, ray)
    return Request(functions, shape, dtype, inputs, size, arg, device, backward, budget)


def _takes_request(command: Callable[..., int]) -> Callable[..., None]:
    """Puts the options of `_request` in place of the first parameter, and exits with the result."""
    shared = signature(_request).parameters
    own = list(signature(command).parameters.values())[1:]
    parameters = [*shared.values(), *(x.replace(kind=x.KEYWORD_ONLY) for x in own)]

    @wraps(command)
    def run(**given: Any) -> None:
        request = _request(**{name: given.pop(name) for name in shared})
        raise typer.Exit(command(request, **given))

    run.__dict__["__signature__"] = Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


@app.command()
@_takes_request
def tune(request: Request, as_json: Json = False) -> int:
    """Search for the fastest kernels, and remember them."""
    return measuring.tune(request, as_json)


@app.command()
@_takes_request
def bench(
    request: Request,
    save: Annotated[Path | None, Option(help="Write the results here.")] = None,
    compare: Annotated[Path | None, Option(help="Fail if slower than those saved.")] = None,
    tolerance: Annotated[float, Option(help="Percent of slowdown.", callback=_positive)] = 10,
    as_json: Json = False,
) -> int:
    """Check results, then time them beside PyTorch eager and the copy limit."""
    return measuring.bench(request, save, compare, tolerance / 100, as_json)


@app.command()
@_takes_request
def explain(
    request: Request,
    code: Annotated[bool, Option("--code", help="Also print CUDA or assembly.")] = False,
    as_json: Json = False,
) -> int:
    """Show the kernels that a call would run, and where their params come from."""
    inspecting.explain(request, code, as_json)
    return 0


@app.command("compile")
@_takes_request
def compile_(request: Request, as_json: Json = False) -> int:
    """Fill the kernel cache ahead of time."""
    inspecting.precompile(request, as_json)
    return 0


@app.command("export")
@_takes_request
def export_(
    request: Request,
    output: Annotated[Path, Option("--output", "-o", help="The shared library to write.")],
    dynamic: Annotated[Words, Option(metavar="N", help="A named size that may vary.")] = None,
    name: Annotated[str | None, Option(help="Of the library's function.")] = None,
    as_json: Json = False,
) -> int:
    """Write the tuned kernels as one shared library, which needs only tvm-ffi."""
    exporting.export(request, output, dynamic or [], name, as_json)
    return 0


@app.command("list")
def list_(as_json: Json = False) -> None:
    """List the built-in workloads."""
    shapes = {name: [default_shape(name, kind) for kind in ("cpu", "cuda")] for name in WORKLOADS}
    if as_json:
        print_json([{"name": n, "cpu_shape": a, "cuda_shape": b} for n, (a, b) in shapes.items()])
    else:
        rows = ([name, *(show_shapes((x,)) for x in both)] for name, both in shapes.items())
        print_table(["workload", "default on the CPU", "default on a GPU"], rows)


@app.command("doctor")
def doctor_(as_json: Json = False) -> None:
    """Check that this machine can compile, run and tune kernels."""
    raise typer.Exit(doctor.examine(as_json))


@cache_app.command()
def show(as_json: Json = False) -> None:
    """List the tuned results, and count the compiled kernels."""
    cache.show(as_json)


@cache_app.command()
def export(file: Path, as_json: Json = False) -> None:
    """Write the tuned results as JSON, to import or to name in FUSER_DSL_TUNED."""
    cache.export(file, as_json)


@cache_app.command("import")
def import_(file: Path, as_json: Json = False) -> None:
    """Add an exported file's results. Where both have one, the faster stays."""
    cache.import_(file, as_json)


@cache_app.command()
def clear(
    kernels: Annotated[bool, Option("--kernels", help="Keep the tuned results.")] = False,
    as_json: Json = False,
) -> None:
    """Delete the tuned results and the compiled kernels."""
    cache.clear(kernels, as_json)


def main(argv: list[str] | None = None) -> None:
    """Exits with 0, 1 for a failure or a slowdown, 2 for bad input, or 130 after Ctrl-C."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        try:
            app(argv, prog_name="fuser-dsl")
        except (FuserError, OSError) as error:
            print(f"error: {error}", file=sys.stderr)
            sys.exit(2 if isinstance(error, UsageError | InputError | DefinitionError) else 1)
