"""A line in a notebook that follows a search, and goes when it ends."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from html import escape
from math import inf
from typing import Any, NamedTuple

from fuser_dsl.store.records import Trial

from .results import duration


class Standing(NamedTuple):
    """Of the search for one kernel."""

    title: str
    trials: Sequence[Trial]
    heuristic_seconds: float


@contextmanager
def shown(seconds: float, most_trials: int | None) -> Iterator[Callable[[Standing], None]]:
    """Gives the function to report to, which outside a notebook does nothing."""
    ipython: Any = sys.modules.get("IPython")
    if not hasattr(ipython and ipython.get_ipython(), "kernel"):
        yield lambda _: None
        return
    started = time.monotonic()
    handle = ipython.display.display(
        _line("Tuning: starting the workers"), raw=True, display_id=True
    )

    def report(standing: Standing) -> None:
        count, elapsed = len(standing.trials), time.monotonic() - started
        best = min((trial.seconds for trial in standing.trials if trial.seconds), default=None)
        parts = [
            f"{count} trial{'s' * (count != 1)} in {elapsed:.0f} s",
            *([f"best {duration(best)}"] if best else []),
            f"heuristic {duration(standing.heuristic_seconds)}",
        ]
        share = max(elapsed / seconds, count / (most_trials or inf))
        handle.update(_line(f"Tuning {standing.title}: {', '.join(parts)}", share), raw=True)

    try:
        yield report
    finally:
        handle.update({"text/plain": ""}, raw=True)


def _line(text: str, share: float | None = None) -> dict[str, str]:
    value = "" if share is None else f' value="{min(1, share):.2f}"'
    return {"text/plain": text, "text/html": f"<progress{value}></progress> {escape(text)}"}
