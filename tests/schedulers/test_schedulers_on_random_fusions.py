"""A scheduler that accepts a fusion gets it right, with any params of its space."""

import pytest
from support.fuzzing import large
from support.fuzzing.trials import survey

from fuser_dsl.planning import registry


@pytest.mark.parametrize(
    ("back_end", "seeds"),
    [
        ("simulator", range(100)),
        ("cpu", range(1000, 1040)),
        pytest.param("cuda", range(200), marks=pytest.mark.gpu),
    ],
    ids=["simulator", "cpu", "cuda"],
)
def test_schedulers_are_right(back_end, seeds):
    counts = survey(seeds, back_end, "schedulers")
    assert counts["accepted"] >= 0.65 * len(seeds)
    assert len(counts.keys() & registry.schedulers().keys()) >= 4


@pytest.mark.parametrize(
    ("back_end", "elements", "seeds"),
    [
        ("cpu", (1e3, 1e5), range(5)),
        ("emulator", (1e4, 1e5), range(10, 16)),
        pytest.param("cuda", (1e5, 1e7), range(10), marks=pytest.mark.gpu),
        # An update with a layout, and a general kernel of another kind than the example's.
        ("nvrtc", large.ELEMENTS, [365, 376, 405, 535]),
    ],
    ids=["cpu", "emulator", "cuda", "planned"],
)
def test_whole_plans_are_right_at_larger_sizes(back_end, elements, seeds):
    for seed in seeds:
        outcome = large.trial(seed, back_end, elements)
        assert outcome.accepted, outcome.report
