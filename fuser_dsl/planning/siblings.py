"""Which kernels of a plan are worth offering as siblings, to share one launch."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator

from fuser_dsl.analysis.siblings import kind_of
from fuser_dsl.ir.problem import Problem
from fuser_dsl.planning.choice import known_winners
from fuser_dsl.planning.dataflow import Dataflow
from fuser_dsl.planning.groups import Group, Partition


def candidates(
    partition: Partition, flow: Dataflow, problem_of: Callable[[Group], Problem | None]
) -> Iterator[list[Group]]:
    """First those that do the same, and then those that read one tensor. The caller may merge them.

    Kernels with equally long paths before them do not depend on each other. One that was tuned by
    itself stays by itself, and so do those that might overwrite what another has yet to read.
    """
    depths: dict[Group, int] = {}
    for group in partition.in_order(partition.positions):
        depths[group] = max((depths[x] + 1 for x in partition.producers(group)), default=0)
    alike: defaultdict[object, list[Group]] = defaultdict(list)
    reading: defaultdict[object, list[Group]] = defaultdict(list)
    for group, depth in depths.items():
        problem = None if group.sealed else problem_of(group)
        replaced = group.reads.intersection(map(flow.donors.get, group.outputs))
        rivals = (x for ref in replaced for x in partition.readers(ref))
        if problem and not any(x != group and depths[x] >= depth for x in rivals):
            alike[depth, kind_of(problem.math)].append(group)
            for ref in sorted(group.reads, key=lambda ref: -flow.bytes(ref))[:1]:
                reading[depth, ref].append(group)
    for groups in (*alike.values(), *reading.values()):
        if len(left := [group for group in groups if group in partition.positions]) > 1:
            problems = zip(left, map(problem_of, left), strict=True)
            if untuned := [
                x for x, own in problems if own and not known_winners(own.math.digest)[0]
            ]:
                yield untuned
