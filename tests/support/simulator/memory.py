"""Memory that several threads can see, and the clock that says which accesses are ordered."""

from support.simulator.values import IN_FLIGHT, UNWRITTEN, Junk, SimulationError

MAX_THREADS = 1024
NEVER = -1


class Clock:
    """Stamps each access with `interval * MAX_THREADS + thread`. A barrier ends an interval."""

    def __init__(self):
        self.now = 0  # the stamp of the running thread
        self.interval_start = self.launch_start = 0
        self.fence = 0  # the engines see what was written before this stamp
        self.block = None
        self.seen = {}  # other blocks -> the stamp before which this block sees what they did
        self._blocks = [None]  # by interval

    def barrier(self, fenced=True):
        self.interval_start = len(self._blocks) * MAX_THREADS
        self.fence = self.interval_start if fenced else self.fence
        self._blocks.append(self.block)

    @property
    def thread(self):
        return self.now % MAX_THREADS

    def start_launch(self):
        self.barrier()
        self.launch_start = self.interval_start

    def resume(self, block, seen):
        """Blocks take turns only at the barriers of their cluster."""
        self.block, self.seen = block, seen
        self.barrier()

    def races(self, stamp):
        """Whether nothing orders the access at `stamp` before one by the running thread."""
        if stamp >= self.interval_start:
            return stamp != self.now
        if stamp < self.launch_start or (other := self._blocks[stamp // MAX_THREADS]) == self.block:
            return False
        return stamp >= self.seen.get(other, NEVER)

    def who(self, stamp):
        interval, thread = divmod(stamp, MAX_THREADS)
        return f"thread {thread} of block {self._blocks[interval]}"


def describe(buffer):
    return f"{buffer.memory.value} buffer {buffer.name or buffer.number}"


def outside(buffer, offset, size):
    raise SimulationError(f"element {offset} is out of range in {describe(buffer)}, of {size}")


class Memory:
    """A global buffer, or a shared one in one block."""

    def __init__(self, buffer, values, clock):
        self.buffer, self.values, self._clock = buffer, values, clock
        self._size = size = len(values)
        self._writer, self._updater = [NEVER] * size, {}
        self.borrowed = set()  # the elements that a bulk store may still be reading
        # If any read races with a write then one of these does: the first in this launch, the
        # last, and the last by another thread than that.
        self._first_reader, self._reader, self._other_reader = ([NEVER] * size for _ in range(3))

    def read(self, offset):
        if type(offset) is Junk:  # junk is clamped before it becomes an index
            return offset
        if not 0 <= offset < self._size:
            outside(self.buffer, offset, self._size)
        clock, value = self._clock, self.values[offset]
        if clock.races(writer := self._writer[offset]):
            self._race(offset, "reads", writer, "wrote")
        if value is IN_FLIGHT:
            self._fail(offset, "reads", "whose copy has not been waited for")
        if value is UNWRITTEN and writer == NEVER:
            self._fail(offset, "reads", "which is unwritten")
        if (reader := self._reader[offset]) != clock.now:
            self._reader[offset], self._other_reader[offset] = clock.now, reader
            if reader < clock.launch_start:
                self._first_reader[offset] = clock.now
        return value

    def peek(self, offset):
        """A read by an engine, which may well take in elements that do not count."""
        if 0 <= offset < self._size and self._writer[offset] == NEVER:
            return UNWRITTEN
        value = self.read(offset)
        if self._writer[offset] >= self._clock.fence:
            self._fail(offset, "has an engine read", "with no fence since it was written")
        return value

    def write(self, offset, value):
        if not 0 <= offset < self._size:
            outside(self.buffer, offset, self._size)
        if offset in self.borrowed:
            self._fail(offset, "writes", "which a bulk store is still reading: a race")
        clock = self._clock
        if clock.races(writer := self._writer[offset]):
            self._race(offset, "writes", writer, "wrote")
        if self.values[offset] is IN_FLIGHT:
            self._fail(offset, "writes", "whose copy has not been waited for")
        if self._reader[offset] != NEVER:
            for readers in (self._reader, self._other_reader, self._first_reader):
                if clock.races(readers[offset]):
                    self._race(offset, "writes", readers[offset], "read")
        self.values[offset], self._writer[offset] = value, clock.now

    def update(self, offset, value, combine):
        """An atomic access, which races only with those that are not."""
        if type(offset) is Junk:
            raise SimulationError(
                f"junk from {offset.origin} says where {describe(self.buffer)} is written"
            )
        if 0 <= offset < self._size and self._updater.get(offset) == self._writer[offset]:
            self._writer[offset] = NEVER
        if combine:
            if not 0 <= offset < self._size:
                outside(self.buffer, offset, self._size)
            value = combine(self.values[offset], value)
        self.write(offset, value)
        self._updater[offset] = self._clock.now

    def land(self, offset, value):
        """Completes a copy. Other threads may read it only after the next barrier."""
        self.values[offset], self._writer[offset] = value, self._clock.now

    def _race(self, offset, does, stamp, did):
        self._fail(offset, does, f"which {self._clock.who(stamp)} {did}: a race")

    def _fail(self, offset, does, problem):
        who = self._clock.who(self._clock.now)
        raise SimulationError(
            f"{who} {does} element {offset} of {describe(self.buffer)}, {problem}"
        )


class Cluster:
    """The shared memories of blocks that run together."""

    def __init__(self, clock):
        self._clock, self.members = clock, {}

    def memory(self, rank, buffer):
        block = (rank, *self._clock.block[1:])
        if block not in self._clock.seen:
            raise SimulationError(f"block {block} is written to, and may not have started")
        return self.members[block][buffer]


class Copies:
    """One thread's asynchronous copies."""

    def __init__(self):
        self._open, self._groups = [], []

    def start(self, memory, offset, value):
        memory.write(offset, IN_FLIGHT)
        self._open.append((memory, offset, value))

    def commit(self):
        self._groups.append(self._open)
        self._open = []

    def wait(self, pending):
        while len(self._groups) > pending:
            for memory, offset, value in self._groups.pop(0):
                memory.land(offset, value)


def check_wide(buffer, width, offsets):
    """`offsets` holds one for each lane, or None where the lane is masked."""
    size, where = width * buffer.dtype.itemsize, f"a {width}-wide access to {describe(buffer)}"
    if len(offsets) % width or size not in (2, 4, 8, 16):
        raise SimulationError(f"{where} is no instruction, for {len(offsets)} lanes")
    for start in range(0, len(offsets), width):
        group = offsets[start : start + width]
        masked = sum(offset is None for offset in group)
        if masked == width or any(type(offset) is Junk for offset in group):
            continue
        if masked:
            raise SimulationError(f"{where} has a condition that differs between lanes: {group}")
        if group != list(range(group[0], group[0] + width)):
            raise SimulationError(f"{where} is not contiguous: {group}")
        if group[0] % width or buffer.alignment < size:
            raise SimulationError(
                f"{where} is not aligned: element {group[0]}, from a multiple of "
                f"{buffer.alignment} bytes"
            )
