"""Declares a fusion from a function of handles."""

import torch

from fuser_dsl import FusionDefinition


def declared(function, *args, static=False):
    """One input for each of `args`, and an output for each result of `function`."""
    with FusionDefinition() as fd:
        results = function(*(_input(fd, x, static) for x in args))
        for result in results if isinstance(results, list | tuple) else [results]:
            fd.add_output(result)
    return fd


def _input(fd, x, static):
    if isinstance(x, torch.Tensor):
        return fd.from_pytorch(x, static_sizes=static)
    return fd.define_scalar({bool: torch.bool, int: torch.int64, float: torch.float64}[type(x)])


def run(function, *args, static=False):
    """The outputs; or the output, if there is just one."""
    outputs = declared(function, *args, static=static).execute(args)
    return outputs[0] if len(outputs) == 1 else outputs


def same(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def ar(*shape, device="cpu"):
    count = torch.Size(shape).numel()
    return torch.arange(count, dtype=torch.float32, device=device).reshape(shape)
