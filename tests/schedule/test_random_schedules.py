"""A random schedule is refused or right. `tests/fuzz.py` runs more of them."""

from collections import Counter

import pytest
from support.fuzzing.trials import trial

from fuser_dsl.primitives import PRIMITIVES

CONSTRUCTS = {
    "asynchronous copy",
    "barrier",
    "block reduction",
    "dynamic size",
    "grid reduction",
    "phantom axis",
    "several launches",
    "shared memory",
    "shuffle",
    "vector reduction",
    "wide access",
}


@pytest.mark.parametrize(
    ("back_end", "seeds", "expected"),
    [
        ("simulator", range(400), CONSTRUCTS | set(PRIMITIVES)),
        ("cpu", range(1000, 1080), {"grid reduction", "wide access"}),
        ("nvrtc", range(2000, 2030), {"shared memory", "wide access"}),
        pytest.param("cuda", range(200), CONSTRUCTS, marks=pytest.mark.gpu),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_random_schedules_are_refused_or_right(back_end, seeds, expected, record_property):
    accepted, counts = 0, Counter()
    for seed in seeds:
        outcome = trial(seed, back_end)
        if outcome.kind:
            pytest.fail(outcome.report, pytrace=False)
        accepted += outcome.accepted
        counts += outcome.counts
    print(f"{accepted} of {len(seeds)} accepted: {dict(counts)}")
    record_property("accepted", accepted)
    assert accepted >= 0.8 * len(seeds)
    assert counts["steps taken"] >= 5 * accepted
    assert expected - counts.keys() == set()
