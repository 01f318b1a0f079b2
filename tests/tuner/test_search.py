"""The search and the cost model, on a made-up space whose times are a formula."""

from dataclasses import replace
from math import log2

import pytest
import torch
from tuner_support import launch_of, plus_one, row_sums

from fuser_dsl import ScheduleError
from fuser_dsl.store.records import Trial
from fuser_dsl.tuning.features import io_bytes, param_features
from fuser_dsl.tuning.inputs import Packed
from fuser_dsl.tuning.model import CostModel
from fuser_dsl.tuning.search import Search
from fuser_dsl.tuning.spaces import Candidate, KnobSpace


class Bowl:
    """Fastest where a * b is 64 and c is "y". Points with a < b are illegal; d changes nothing."""

    name = "bowl"

    def __init__(self, powers=6):
        values = [2**n for n in range(powers)]
        self.knobs = {"a": values, "b": values, "c": ["x", "y", "z"], "d": [False, True]}
        self.first = {"a": 1, "b": 1, "c": "x", "d": False}

    def candidate(self, point):
        a, b, c, _ = point.values()
        if a < b:
            raise ScheduleError("a < b")
        features = {"size": a * b} | param_features(point, self.first)
        return Candidate(point, (), f"{a} {b} {c}", features)


def run(search, count=10**6):
    trials = []
    while len(trials) < count and (candidate := search.ask()):
        a, b, c, _ = candidate.params.values()
        seconds = 1 + abs(log2(a * b / 64)) + (c != "y")
        trials.append(Trial(candidate.params, seconds, None, candidate.features))
        search.tell(candidate, trials[-1])
    return trials


@pytest.mark.parametrize("model", [None, CostModel([], 0)], ids=["Optuna alone", "with a model"])
def test_each_kernel_is_offered_once_and_no_illegal_point_is(model):
    search = Search(Bowl(3), model)
    kernels = [tuple(trial.params.values())[:3] for trial in run(search)]
    assert len(kernels) == len(set(kernels)) == 18
    assert (search.illegal, search.duplicates) == (18, 18)


def test_starts_come_first_and_are_moved_onto_the_grid():
    space = Bowl()
    starts = [space.first, {"a": 1000, "b": 7, "c": "gone", "e": 1}, space.first]
    first, second, third = (trial.params for trial in run(Search(space, None, starts), 3))
    assert (first, second) == (space.first, {"a": 32, "b": 8, "c": "x", "d": False})
    assert third != first


def test_remembered_trials_are_not_offered_again():
    earlier, search = run(Search(Bowl(2), None), 5), Search(Bowl(2), None)
    for trial in earlier:
        search.remember(trial)
    kernels = [tuple(trial.params.values())[:3] for trial in earlier + run(search)]
    assert len(kernels) == len(set(kernels)) == 9


def test_a_seed_fixes_the_search():
    def searched(seed):
        return run(Search(Bowl(), CostModel([], seed), seed=seed), 6)

    assert searched(1) == searched(1) != searched(2)


def test_other_searches_teach_the_model():
    history, space = [run(Search(Bowl(5), None))], Bowl()
    for seed in range(3):
        search = Search(space, CostModel(history, seed), [space.first], seed)
        assert min(trial.seconds for trial in run(search, 6)) == 1


def test_a_history_that_is_all_wrong_is_soon_disbelieved():
    history = [[replace(t, seconds=1 / t.seconds) for t in run(Search(Bowl(5), None))]]
    space = Bowl()
    for seed in range(3):
        search = Search(space, CostModel(history, seed), [space.first], seed)
        assert min(trial.seconds for trial in run(search, 16)) == 1


def test_knobs_are_found_behind_other_knobs_and_name_the_space():
    def space_of(inner):
        def by_hand(fd, knobs):
            if knobs.choice("twice", [False, True]):
                fd["y"].split(0, knobs.choice("tiles", [(8, 2), (inner, 2)])[0])

        problem, _, args = launch_of(plus_one(), [torch.randn(64)])
        return KnobSpace(problem, by_hand, args)

    space = space_of(16)
    assert space.knobs == {"twice": [False, True], "tiles": ["(8, 2)", "(16, 2)"]}
    assert space.candidate(space.first).params == {"twice": False}
    assert space.candidate({"twice": True, "tiles": "(16, 2)"}).steps[0].arguments["factor"] == 16
    assert space.name == space_of(16).name != space_of(32).name


def test_features_count_the_work_of_the_loop_nest():
    def by_hand(fd, knobs):
        fd["y"].split(0, knobs.choice("lanes", [1, 8])).parallelize(1, "vectorize")

    problem, _, args = launch_of(plus_one(), [torch.randn(64)])
    space = KnobSpace(problem, by_hand, args)
    narrow, wide = (space.candidate({"lanes": lanes}).features for lanes in (1, 8))
    assert (narrow["access width"], wide["access width"]) == (4, 32)
    assert narrow["global bytes"] == wide["global bytes"] == 1
    assert io_bytes(launch_of(row_sums(), [torch.randn(3, 5)]).problem) == 4 * (15 + 3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.int64])
def test_inputs_reach_workers_with_their_layout(dtype, device):
    base = (torch.arange(60, device=device) % 7).to(dtype)
    for x in (
        base[1:].unfold(0, 3, 5),
        base.view(6, 10).t(),
        base[3].expand(4, 2),
        base[:0],
        base[5],
    ):
        copy = Packed.of(x).unpacked(x.device)
        assert torch.equal(copy, x)
        assert (copy.stride(), copy.data_ptr() % 16) == (x.stride(), x.data_ptr() % 16)
