"""Counts of what this process has compiled and launched."""

from __future__ import annotations

from dataclasses import dataclass, replace


@dataclass(slots=True)
class Stats:
    compiles: int = 0
    disk_hits: int = 0  # kernels loaded from the cache directory instead
    launches: int = 0  # of our kernels; a kernel with several phases counts once
    checked: int = 0  # kernels compared with the reference, under FUSER_DSL_CHECK


counts = Stats()


def stats() -> Stats:
    """A snapshot of the kernels that this process has compiled, loaded, launched and checked."""
    return replace(counts)
