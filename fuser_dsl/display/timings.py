"""Times as bars, and what a search learned about each param."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from fuser_dsl.display.markup import BLUE, GREY, bar, table
from fuser_dsl.store.records import Trial


def race(rivals: Mapping[str, tuple[float, str]], limit: float | None) -> str:
    """Each rival's seconds and a remark, and under them the seconds of the copy limit."""
    rows = [(name, *taken, BLUE) for name, taken in rivals.items()]
    if limit:
        rows.append(("copy limit", limit, "a plain copy of as many bytes", GREY))
    longest = max(seconds for _, seconds, _, _ in rows)
    cells = ((name, _time(x), bar(x / longest, colour), remark) for name, x, remark, colour in rows)
    return table(("", "time", "", ""), cells)


def params(trials: Iterable[Trial]) -> str:
    """The best time with each value of each param. Params whose values differ most come first."""
    best: dict[str, dict[str, float]] = {}
    for trial in trials:
        if seconds := trial.seconds:
            for name, value in trial.params.items():
                times = best.setdefault(name, {})
                times[str(value)] = min(seconds, times.get(str(value), seconds))
    ratios = {name: max(x.values()) / min(x.values()) for name, x in best.items() if len(x) > 1}

    def values(name: str) -> str:
        fastest_first = sorted(best[name].items(), key=lambda item: item[1])
        return "; ".join(f"{value}: {_time(seconds)}" for value, seconds in fastest_first)

    order = sorted(ratios, key=ratios.__getitem__, reverse=True)
    rows = [(name, f"{ratios[name]:.2f}x", values(name)) for name in order]
    return table(("param", "slowest / fastest", "best time with each value"), rows) if rows else ""


def _time(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"
