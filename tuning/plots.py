"""Pictures of a search."""

from __future__ import annotations

import io
from collections.abc import Sequence
from itertools import accumulate

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter, MaxNLocator

from fuser_dsl.display.markup import GREY
from fuser_dsl.store.records import show_shapes

from .results import KernelResult


class _Shown(Figure):
    """A notebook shows it once, with or without pyplot."""

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def progress(kernels: Sequence[KernelResult]) -> Figure:
    """It is transparent, with grey ink, so that it suits light and dark pages."""
    figure = _Shown(figsize=(7, 3.2 * len(kernels)), layout="constrained", facecolor="none")
    for row, kernel in enumerate(kernels, 1):
        _draw(figure.add_subplot(len(kernels), 1, row, facecolor="none"), kernel)
    return figure


def _draw(axes: Axes, kernel: KernelResult) -> None:
    timed = {n: t.seconds * 1e6 for n, t in enumerate(kernel.trials, 1) if t.seconds}
    failed = [n for n, trial in enumerate(kernel.trials, 1) if trial.failure]
    axes.scatter(list(timed), list(timed.values()), s=14, alpha=0.5, label="trial")
    axes.step(list(timed), list(accumulate(timed.values(), min)), where="post", label="best so far")
    if failed:
        top = axes.get_xaxis_transform()
        axes.scatter(
            failed, [0.97] * len(failed), marker="x", c="C3", transform=top, label="failed"
        )
    axes.axhline(kernel.heuristic_seconds * 1e6, color="C1", linestyle="--", label="heuristic")
    axes.axhline(kernel.limit_seconds * 1e6, color="grey", linestyle=":", label="copy limit")
    axes.set_yscale("log")
    axes.set_xlabel("trial", color=GREY)
    axes.set_ylabel("µs", color=GREY)
    axes.tick_params(which="both", colors=GREY)
    axes.spines[:].set_color(GREY)
    axes.set_title(f"{kernel.scheduler}: {show_shapes(kernel.shapes)}", color=GREY)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(LogFormatter())
    axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, labelcolor=GREY)
