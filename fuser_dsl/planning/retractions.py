"""What schedulers accepted, and then failed to schedule or to lower."""

from __future__ import annotations

from collections import defaultdict

from fuser_dsl.ir.math import Math
from fuser_dsl.planning.groups import Group
from fuser_dsl.planning.segments import between


class Retractions:
    """Each failure costs a new segmentation, which tends to offer all but a stage or two again.

    So once a scheduler has failed twice in one way, it gets no group with over half of either.
    """

    def __init__(self, math: Math) -> None:
        self._math = math
        self._reasons: dict[tuple[Group, str], str] = {}
        self._failed: defaultdict[tuple[str, str], list[set[int]]] = defaultdict(list)

    def add(self, group: Group, scheduler: str, reason: str) -> None:
        self._reasons[group, scheduler] = reason
        self._failed[scheduler, reason].append(self._stages(group))

    def reason(self, group: Group, scheduler: str) -> str | None:
        """Why the scheduler is not to be asked about the group."""
        if (group, scheduler) in self._reasons:
            return self._reasons[group, scheduler]
        for (name, reason), failed in self._failed.items():
            if name == scheduler and len(failed) > 1:
                stages = self._stages(group)
                if any(2 * len(stages & other) > max(len(other), 2) for other in failed):
                    return f"with most of these stages, {reason}"
        return None

    def _stages(self, group: Group) -> set[int]:
        """An update and its base count as one, since they cannot be parted."""
        return set(between(self._math, group.outputs, group.reads)[0]) - self._math.bases.keys()
