"""What a search gives back."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from html import escape
from typing import TYPE_CHECKING

from fuser_dsl import FuserError
from fuser_dsl.display import markup, timings
from fuser_dsl.store.records import MANUAL, Point, Trial, Winner, show_shapes

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SHAPES_SHOWN = 2  # of a kernel's inputs, in a table of many kernels


@dataclass(frozen=True)
class KernelResult:
    """The search for one kernel."""

    _winner: Winner = field(repr=False)
    trials: list[Trial] = field(repr=False)  # oldest first; earlier runs' too, unless forced
    calls: int  # how often one call of the function runs this kernel
    # Why it ended: "cached", "at the limit", "budget spent", "space exhausted" or "interrupted".
    status: str
    measured: int = 0
    illegal: int = 0  # proposals that were refused
    duplicates: int = 0  # proposals that made a kernel seen before

    @property
    def scheduler(self) -> str:
        return self._winner.scheduler

    @property
    def shapes(self) -> tuple[tuple[int, ...], ...]:
        return self._winner.key.shapes

    @property
    def params(self) -> Point:
        return self._winner.params

    @property
    def seconds(self) -> float:
        return self._winner.seconds

    @property
    def heuristic_seconds(self) -> float:
        return self._winner.heuristic_seconds

    @property
    def limit_seconds(self) -> float:
        """The time of a plain copy of as many bytes."""
        return self._winner.limit_seconds

    @property
    def _saved_seconds(self) -> float:
        """In one call of the function."""
        return self.calls * (self.heuristic_seconds - self.seconds)

    @property
    def _ending(self) -> str:
        is_unused = self.scheduler == MANUAL and not self._winner.beat_heuristic
        return self.status + "; unused, as it did not beat the heuristic beyond noise" * is_unused

    @property
    def failures(self) -> dict[str, int]:
        """How many trials failed, by cause."""
        return dict(Counter(t.failure.partition(":")[0] for t in self.trials if t.failure))


@dataclass(frozen=True, repr=False)
class Result:
    """The searches for all the kernels of one call. Its times are their sums."""

    kernels: list[KernelResult]

    @property
    def seconds(self) -> float:
        return sum(kernel.calls * kernel.seconds for kernel in self.kernels)

    @property
    def heuristic_seconds(self) -> float:
        return sum(kernel.calls * kernel.heuristic_seconds for kernel in self.kernels)

    @property
    def speedup(self) -> float:
        """The heuristic's time over the winner's, re-timed side by side."""
        return self.heuristic_seconds / self.seconds

    @property
    def measured(self) -> int:
        """How many candidates this call timed: 0 when the cache had the answer."""
        return sum(kernel.measured for kernel in self.kernels)

    @property
    def trials(self) -> list[Trial]:
        return [trial for kernel in self.kernels for trial in kernel.trials]

    @property
    def interrupted(self) -> bool:
        return any(kernel.status == "interrupted" for kernel in self.kernels)

    def plot(self) -> Figure:
        """Each trial's time and the best so far, beside the heuristic and the copy limit."""
        try:
            from .plots import progress
        except ModuleNotFoundError as error:
            raise FuserError("Plots need Matplotlib: pip install 'fuser-dsl[notebook]'.") from error
        return progress(self.kernels)

    def _repr_html_(self) -> str:
        gains = f"<pre>{escape(repr(self))}</pre>" if len(self.kernels) > 1 else ""
        return gains + "".join(map(_html, self.kernels))

    def __repr__(self) -> str:
        return _gains(self) if len(self.kernels) > 1 else _table(self.kernels)


class Results(list[Result]):
    """One for each case. It prints as a table."""

    def __repr__(self) -> str:
        return _table(kernel for result in self for kernel in result.kernels)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if abs(seconds) < 1e-3 else f"{seconds * 1e3:.2f} ms"


def show_params(params: Point) -> str:
    return " ".join(f"{name}={value}" for name, value in params.items())


def _html(k: KernelResult) -> str:
    counts = [f"{k.measured} measured", *(f"{n} failed ({why})" for why, n in k.failures.items())]
    title = f"{k.scheduler} on {show_shapes(k.shapes)}: {k._ending}, {', '.join(counts)}"
    rivals = {"heuristic": (k.heuristic_seconds, ""), "tuned": (k.seconds, show_params(k.params))}
    race = timings.race(rivals, k.limit_seconds)
    return markup.paragraph(title) + race + timings.params(k.trials)


def _table(kernels: Iterable[KernelResult]) -> str:
    rows: list[Sequence[str]] = [
        "shapes scheduler heuristic tuned limit speedup measured failed status params".split()  # noqa: SIM905
    ]
    for k in kernels:
        times = map(duration, (k.heuristic_seconds, k.seconds, k.limit_seconds))
        failed = ", ".join(f"{count} {cause}" for cause, count in k.failures.items()) or "0"
        outcome = f"{k.heuristic_seconds / k.seconds:.2f}x", str(k.measured), failed, k._ending
        rows.append([show_shapes(k.shapes), k.scheduler, *times, *outcome, show_params(k.params)])
    return _aligned(rows)


def _gains(result: Result) -> str:
    """Where the time of one call goes, and what was won. Each time covers all of a row's calls."""

    def times(heuristic: float, tuned: float) -> list[str]:
        return [*map(duration, (heuristic, tuned, heuristic - tuned)), f"{heuristic / tuned:.2f}x"]

    rows: list[Sequence[str]] = [
        "shapes scheduler calls heuristic tuned saved speedup measured status kernel".split()  # noqa: SIM905
    ]
    for k in sorted(result.kernels, key=lambda k: (-k._saved_seconds, -k.calls * k.seconds)):
        spent = times(k.calls * k.heuristic_seconds, k.calls * k.seconds)
        named = show_shapes(k.shapes[:_SHAPES_SHOWN]) + ", ..." * (len(k.shapes) > _SHAPES_SHOWN)
        ended = str(k.measured), k._ending, k._winner.summary
        rows.append([named, k.scheduler, str(k.calls), *spent, *ended])
    calls, spent = (
        sum(k.calls for k in result.kernels),
        times(result.heuristic_seconds, result.seconds),
    )
    return _aligned([*rows, ["total", "", str(calls), *spent, str(result.measured), "", ""]])


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
