"""The comparison of generated code overlooks names, and nothing else."""

import pytest
import torch

from fuser_dsl import FusionDefinition, ops
from tools.compare_code import differences


def listings(names="xy", function=ops.exp, columns=256, swapped=False):
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1, -1], name=name) for name in names)
        fd.add_output(ops.sum(function(b - a if swapped else a - b), [1]).named("a_total"))
    inputs = [torch.empty(8, columns, device="meta")] * 2
    (cpu,), (cuda,) = (fd.explain(inputs, target=target).kernels for target in ("cpu", "cuda"))
    return {"cpu TIR": cpu.tir.script(), "cuda TIR": cuda.tir.script(), "cuda CUDA": cuda.code}


def test_other_names_are_no_difference():
    old, new = listings(), listings(names=["left", "right"])
    assert all(old[title] != new[title] for title in old)
    assert list(differences(old, new)) == []


@pytest.mark.parametrize("change", [{"function": ops.log}, {"columns": 128}, {"swapped": True}])
def test_other_code_is_a_difference_in_every_language(change):
    old = listings()
    assert [x.splitlines()[0] for x in differences(old, listings(**change))] == list(old)


def test_a_kernel_that_only_one_side_has_is_a_difference():
    assert len(list(differences({}, listings()))) == len(list(differences(listings(), {}))) == 3


def test_another_name_for_the_kernel_is_no_difference():
    old = listings()
    new = {title: text.replace("fuser_dsl_", "fuser_dsl_other_") for title, text in old.items()}
    assert all(old[title] != new[title] for title in old)
    assert list(differences(old, new)) == []
