"""The commands and their options. What they do is in the modules beside this one."""

import sys
import warnings
from math import inf
from pathlib import Path
from typing import Annotated

import typer

from fuser_dsl import DefinitionError, FuserError, InputError
from fuser_dsl.runtime.store_records import show_shapes
from tuning.cli import cache, doctor, inspecting, measuring
from tuning.cli.cases import Request, default_shape
from tuning.cli.output import print_json, print_table
from tuning.cli.reading import UsageError
from tuning.workloads import WORKLOADS

app = typer.Typer(
    help="Tune, inspect, time and precompile fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
cache_app = typer.Typer(help="Tuned results and compiled kernels.", no_args_is_help=True)
app.add_typer(cache_app, name="cache")

Words = list[str] | None
Functions = Annotated[
    list[str], typer.Argument(metavar="FUNCTION...", help="A workload's name, or FILE.py:NAME.")
]
Shapes = Annotated[Words, typer.Option("--shape", help="As in 4096x768. May be repeated.")]
Dtypes = Annotated[Words, typer.Option("--dtype", help="float32 unless given. May be repeated.")]
Inputs = Annotated[
    Words, typer.Option("--input", help="The next tensor argument, as in NxH:bf16 or 257x1001.")
]
Sizes = Annotated[Words, typer.Option("--size", help="Values of a named size, as in N=512,8192.")]
Arguments = Annotated[Words, typer.Option("--arg", help="A keyword argument, as in eps=1e-6.")]
Device = Annotated[str | None, typer.Option(help="cpu or cuda; the GPU if there is one.")]
Backward = Annotated[bool, typer.Option("--backward", help="Include the backward pass.")]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < inf:
        raise typer.BadParameter(f"{value:g} is not a positive number.")
    return value


@app.command()
def tune(
    functions: Functions,
    shape: Shapes = None,
    dtype: Dtypes = None,
    inputs: Inputs = None,
    size: Sizes = None,
    arg: Arguments = None,
    device: Device = None,
    backward: Backward = False,
    seconds: Annotated[
        float | None, typer.Option(help="For each shape; 30 unless given.", callback=_positive)
    ] = None,
    trials: Annotated[int | None, typer.Option(help="Candidates for each kernel.", min=1)] = None,
    seed: Annotated[int, typer.Option(help="Of the search.", min=0, max=2**31 - 1)] = 0,
    force: Annotated[bool, typer.Option("--force", help="Measure anew.")] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Ray cluster.")] = None,
    as_json: Json = False,
) -> None:
    """Search for the fastest kernels, and remember them."""
    request = Request(functions, shape, dtype, inputs, size, arg, device, backward)
    budget = measuring.Budget(seconds, trials, seed, force, ray)
    raise typer.Exit(measuring.tune(request, budget, as_json))


@app.command()
def bench(
    functions: Functions,
    shape: Shapes = None,
    dtype: Dtypes = None,
    inputs: Inputs = None,
    size: Sizes = None,
    arg: Arguments = None,
    device: Device = None,
    backward: Backward = False,
    save: Annotated[Path | None, typer.Option(help="Write the results here.")] = None,
    compare: Annotated[Path | None, typer.Option(help="Fail if slower than those saved.")] = None,
    tolerance: Annotated[
        float, typer.Option(help="The slowdown allowed, in percent.", callback=_positive)
    ] = 10,
    as_json: Json = False,
) -> None:
    """Check results, then time them beside PyTorch eager and the copy limit."""
    request = Request(functions, shape, dtype, inputs, size, arg, device, backward)
    raise typer.Exit(measuring.bench(request, save, compare, tolerance / 100, as_json))


@app.command()
def explain(
    functions: Functions,
    shape: Shapes = None,
    dtype: Dtypes = None,
    inputs: Inputs = None,
    size: Sizes = None,
    arg: Arguments = None,
    device: Device = None,
    backward: Annotated[bool, typer.Option("--backward", help="The backward pass.")] = False,
    code: Annotated[bool, typer.Option("--code", help="Also print CUDA or assembly.")] = False,
    as_json: Json = False,
) -> None:
    """Show the kernels that a call would run, and where their params come from."""
    request = Request(functions, shape, dtype, inputs, size, arg, device, backward)
    inspecting.explain(request, code, as_json)


@app.command("compile")
def compile_(
    functions: Functions,
    shape: Shapes = None,
    dtype: Dtypes = None,
    inputs: Inputs = None,
    size: Sizes = None,
    arg: Arguments = None,
    device: Device = None,
    backward: Backward = False,
    as_json: Json = False,
) -> None:
    """Fill the kernel cache ahead of time."""
    request = Request(functions, shape, dtype, inputs, size, arg, device, backward)
    inspecting.precompile(request, as_json)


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
    kernels: Annotated[bool, typer.Option("--kernels", help="Keep the tuned results.")] = False,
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
