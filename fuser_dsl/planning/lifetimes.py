"""Which results may take over the memory of a tensor that nothing needs afterwards."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fuser_dsl.ir.math import Math
from fuser_dsl.ir.scalar import Ref
from fuser_dsl.planning.dataflow import Dataflow
from fuser_dsl.planning.groups import Group
from fuser_dsl.planning.segments import wanted


def donations(flow: Dataflow, groups: Sequence[Group]) -> dict[Ref, Ref]:
    """Of `flow.donors`, those that are dead by then if `groups` run in order, and lie alike."""
    stages = flow.math.stages
    if any(call.name.startswith("aten.") for n in flow.calls if (call := stages[n].library)):
        return {}  # it may be a view of its operand
    views = {
        ref: flow.windows[ref.stage].base
        for group in groups
        for ref in group.outputs
        if group.sealed and not stages[ref.stage].library
    }
    last_read = {views.get(ref, ref): n for n, group in enumerate(groups) for ref in group.reads}
    kept = {views.get(ref, ref) for ref in wanted(flow.math)}
    seen = {*flow.math.outputs, *(ref for group in groups for ref in group.reads)}
    destinations = Counter(flow.math.updates.values())
    found: dict[Ref, Ref] = {}
    for position, group in enumerate(groups):
        viewed = {views[ref] for ref in group.reads if ref in views}
        for ref in () if group.sealed else sorted(group.outputs & flow.donors.keys()):
            donor = flow.donors[ref]
            is_stored = stages[donor.stage].is_input or donor in group.reads
            is_dead = last_read.get(donor, -1) <= position and donor not in kept
            is_free = donor not in viewed and donor not in views and donor not in found.values()
            only_goes_there = flow.math.updates.get(donor.stage) == ref and ref not in seen
            fits = flow.layout(donor) == flow.layout(ref) or (
                only_goes_there and destinations[ref] == 1
            )
            if is_stored and is_dead and is_free and fits:
                found[ref] = donor
    return found


def donations_of_one_kernel(math: Math) -> dict[Ref, Ref]:
    """Each overwritten input whose old value is not wanted, under what overwrites it."""
    found = {}
    for number, ref in math.updates.items():
        stage = math.stages[ref.stage]
        has_own_layout = ref in math.outputs and not stage.update
        if not (stage.is_input or has_own_layout or Ref(number) in wanted(math)):
            found[ref] = Ref(number)
    return found
