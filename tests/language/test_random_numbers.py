"""Philox, and the ops that draw from it."""

import pytest
import torch
from language_support import declared, same

from fuser_dsl import DataType, InputError, ops
from fuser_dsl.ir.scalar import const
from fuser_dsl.language.ops import core
from fuser_dsl.language.ops.random import philox


@pytest.mark.parametrize(
    ("key", "counter", "stream", "words"),
    [
        (0, 0, 0, "6627e8d5 e169c58d bc57ac4c 9b00dbd8"),
        (-1, -1, -1, "408f276d 41c83b0e a20bc7c6 6d5451fd"),
        (
            0x299F31D0A4093822,
            0x85A308D3243F6A88,
            0x0370734413198A2E,
            "d16cfe09 94fdcceb 5001e420 24126ea1",
        ),
    ],
)
def test_philox_gives_its_published_answers(key, counter, stream, words):
    @core.op
    def function():
        results = philox(*(const(x, DataType.Int) for x in (key, counter, stream)))
        return [core.tabulate("word", [], lambda _, word=word: word) for word in results]

    assert [f"{y.item() % 2**32:08x}" for y in declared(function).execute([])] == words.split()


def test_numbers_follow_manual_seed_and_no_schedule_changes_them(device):
    x = torch.zeros(7, 33, device=device)
    fd = declared(lambda x: [ops.rand_like(x), ops.rand_like(x)], x)
    torch.manual_seed(1)
    first, second = fd.execute([x]), fd.execute([x])
    assert len({tuple(y.flatten().tolist()) for y in first + second}) == 4
    torch.manual_seed(1)
    same(fd.manual_execute([x]), first, rtol=0, atol=0)
    with pytest.raises(InputError, match="Expected 1 argument, but got 2"):
        fd.execute([x, x])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_distributions(dtype, device):
    def function():
        return ops.uniform(2, 6, [50_000], dtype=dtype), ops.normal(1, 3, [50_000], dtype=dtype)

    even, bell = (y.double() for y in declared(function).execute([], device=device))
    assert 2 <= even.min() < 2.05 and 5.95 < even.max() < 6
    same(even.histc(4, 2, 6).cpu() / 50_000, torch.full([4], 0.25).double(), rtol=0, atol=0.015)
    assert abs(bell.mean() - 1) < 0.06 and abs(bell.std() - 3) < 0.06
    assert abs(((bell - 1).abs() < 3).double().mean() - 0.6827) < 0.01
    assert abs(torch.corrcoef(torch.stack([even[1:], even[:-1], bell[1:]])).triu(1)).max() < 0.02


def test_a_given_seed_and_offset_decide_everything():
    fd = declared(lambda s, o: ops.normal(0, 1, [9], rng_seed=s, rng_offset=o), 0, 0)
    draws = [tuple(fd.execute(given)[0].tolist()) for given in ([1, 0], [1, 0], [2, 0], [1, 1])]
    assert draws[0] == draws[1] and len(set(draws)) == 3


def test_dropout_scales_what_its_mask_keeps(device):
    x = torch.rand(200, 100, device=device) + 1
    fd = declared(ops.dropout, x, 0.0)
    fd.add_output(fd["dropout.mask"])
    for p in (0.0, 0.25, 1.0):
        y, mask = fd.execute([x, p])
        same(y, torch.where(mask, x / (1 - p), 0))
        assert abs(mask.double().mean() - (1 - p)) < 0.015
    assert fd.explain([x, 0.25]).library_calls == []


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_anew():
    x = torch.zeros(64, device="cuda")
    fd, graph = declared(ops.rand_like, x), torch.cuda.CUDAGraph()
    fd.execute([x])
    with torch.cuda.graph(graph):
        (y,) = fd.execute([x])
    draws = set()
    for _ in range(3):
        graph.replay()
        draws.add(tuple(y.tolist()))
    assert len(draws) == 3
