"""The statements of a hand-written host program that communicate."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fuser_dsl.distributed import communication
from fuser_dsl.errors import DefinitionError, ScheduleError
from fuser_dsl.host.blocks import Blocks
from fuser_dsl.ir.mesh import Team
from fuser_dsl.planning import host, layouts
from fuser_dsl.primitives.meshes import mesh_of

Ranks = Sequence[int] | None  # None: every process


class Collectives:
    """A collective returns a new tensor, to `wait` for. `root` is a place in the team.

    A tensor with a piece for each member has them along its first axis. All members write the
    same collectives; one that gets nothing from a collective is left with unwritten memory.
    """

    def __init__(self) -> None:
        self._blocks = Blocks()
        self._processes = 1
        self._written: set[host.Tensor] = set()
        self._coalescing: tuple[host.Work, list[host.Message], int] | None = None

    def allgather(self, x: host.Tensor, team: Ranks = None) -> host.Tensor:
        return self._collective("allgather", x, team)

    def allreduce(self, x: host.Tensor, op: str = "sum", team: Ranks = None) -> host.Tensor:
        return self._collective("allreduce", x, team, reducer=op)

    def reduce_scatter(self, x: host.Tensor, op: str = "sum", team: Ranks = None) -> host.Tensor:
        return self._collective("reduce_scatter", x, team, reducer=op)

    def all_to_all(self, x: host.Tensor, team: Ranks = None) -> host.Tensor:
        return self._collective("all_to_all", x, team)

    def broadcast(self, x: host.Tensor, root: host.Number = 0, team: Ranks = None) -> host.Tensor:
        return self._collective("broadcast", x, team, root)

    def gather(self, x: host.Tensor, root: host.Number = 0, team: Ranks = None) -> host.Tensor:
        return self._collective("gather", x, team, root)

    def scatter(self, x: host.Tensor, root: host.Number = 0, team: Ranks = None) -> host.Tensor:
        return self._collective("scatter", x, team, root)

    def reduce(
        self, x: host.Tensor, root: host.Number = 0, op: str = "sum", team: Ranks = None
    ) -> host.Tensor:
        return self._collective("reduce", x, team, root, op)

    def send(self, x: host.Tensor, peer: host.Number) -> host.Work:
        """Begins to send `x` to the process of rank `peer`."""
        return self._message("send", x, peer)

    def receive(self, x: host.Tensor, peer: host.Number) -> host.Work:
        """Begins to fill `x` with what the process of rank `peer` sends."""
        work = self._blocks.awaited[x] = self._message("receive", x, peer)
        self._written.add(self._blocks.root(x))
        return work

    @contextmanager
    def coalesced(self, team: Ranks = None) -> Iterator[host.Work]:
        """Begins the block's sends and receives together, as it ends, so none can block another.

        Each member of the team has such a block.
        """
        if self._coalescing:
            raise DefinitionError("coalesced blocks cannot be nested.")
        members, work, messages = self._team(team), self._work("coalesced"), list[host.Message]()
        self._coalescing = work, messages, self._blocks.depth
        try:
            yield work
        finally:
            self._coalescing = None
        self._blocks.add(host.Exchange(work, tuple(messages), members))

    def wait(self, *pending: host.Tensor | host.Work) -> None:
        """For communication, or for a tensor that it delivers."""
        for x in pending:
            work = self._blocks.awaited.get(x) if isinstance(x, host.Tensor) else x
            if work is None:
                raise DefinitionError(f"wait: no communication is delivering {x}.")
            self._blocks.add(host.Wait(self._blocks.use(work, host.Work)))

    def _collective(
        self,
        kind: str,
        x: host.Tensor,
        ranks: Ranks,
        root: host.Number | None = None,
        reducer: str | None = None,
    ) -> host.Tensor:
        blocks, shape, team = self._blocks, self._blocks.tensor(x).shape, self._team(ranks)
        if self._coalescing:
            raise DefinitionError(f"{kind}: only sends and receives can be coalesced.")
        if kind in communication.REDUCING and reducer not in communication.REDUCERS:
            raise DefinitionError(
                f"{kind}: op is one of {', '.join(communication.REDUCERS)}, not {reducer!r}."
            )
        if (
            root is not None
            and isinstance(blocks.number(root), int)
            and root not in range(len(team))
        ):
            raise DefinitionError(
                f"{kind}: root is a place in the team {list(team)}, and {root} is none."
            )
        if kind in communication.SCATTERING:
            if shape[:1] != (len(team),):
                raise DefinitionError(
                    f"{kind}: the first axis of {x} must have a piece for each of the {len(team)} "
                    f"members, but its shape is {list(shape)}."
                )
            shape = shape[1:]
        if kind in communication.GATHERING:
            shape = (len(team), *shape)
        result, work = host.Tensor(blocks.name(f"{x}.{kind}"), x.dtype, shape), self._work(kind)
        blocks.add(host.Allocate(result, layouts.packed_strides(shape)))
        blocks.add(host.Collective(work, kind, team, result, x, root, reducer))
        blocks.awaited[result] = work
        return result

    def _message(self, kind: str, x: host.Tensor, peer: host.Number) -> host.Work:
        message = host.Message(kind, self._blocks.tensor(x), self._blocks.number(peer))
        self._team([peer] if isinstance(peer, int) else [1])
        if self._coalescing:
            work, messages, depth = self._coalescing
            if depth != self._blocks.depth:
                raise DefinitionError(
                    f"{kind}: coalesced messages cannot be in a `loop` or `when` of their own. "
                    f"Use Python's `for` and `if`, or put the whole group inside."
                )
            messages.append(message)
            return work
        self._blocks.add(host.Exchange(work := self._work(kind), (message,)))
        return work

    def _work(self, kind: str) -> host.Work:
        return host.Work(self._blocks.name(kind))

    def _team(self, ranks: Ranks) -> Team:
        everyone = tuple(range(communication.size()))
        try:
            team = everyone if ranks is None else mesh_of(ranks).devices
        except ScheduleError:
            raise DefinitionError(
                f"expected ranks of processes, each once, and got {ranks!r}."
            ) from None
        self._processes = max(self._processes, 1 + max(team))
        return team
