"""A norm's backward pass on few rows, whose blocks each sum a strip of whole columns."""

from dataclasses import replace

import pytest
import torch
from support import engines

from fuser_dsl import fuse, lowering
from fuser_dsl.ir.problem import H100
from fuser_dsl.planning.registry import first_to_accept
from fuser_dsl.tuning.workloads import WORKLOADS


def planned(name, shape, **params):
    args = WORKLOADS[name].make_inputs(shape, torch.float32, "cpu")
    problem = fuse(WORKLOADS[name].function).definition(*args)._problem(args, H100)
    chosen = first_to_accept(problem)
    return chosen.apply(problem, replace(chosen.suggest(problem), **params)), problem, args


@pytest.mark.parametrize(
    "machine", ["simulator", "emulator", pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("name", "shape", "params"),
    [
        ("layer_norm_backward", (3, 1064), {}),
        ("rms_norm_backward", (70, 36), {"threads": 32}),
        ("layer_norm_backward", (9, 101), {"strip": 64, "threads": 96}),
    ],
    ids=["more strips than rows", "more rows than strips", "odd"],
)
def test_it_is_one_launch_with_no_partial_sums(machine, name, shape, params):
    made, problem, args = planned(name, shape, **params)
    program = lowering.lower(made, problem)
    assert len(program.launches) == 1 and not program.scratch
    expected = list(WORKLOADS[name].function(*args))
    torch.testing.assert_close(
        engines.run(made, problem, args, machine), expected, rtol=1e-4, atol=1e-4
    )


def test_many_rows_are_read_once():
    made, problem, _ = planned("layer_norm_backward", (4096, 64))
    assert lowering.lower(made, problem).scratch
