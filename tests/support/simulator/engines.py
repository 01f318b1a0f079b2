"""Rings, bulk copies and matrix instructions, each as late or as early as it may happen."""

from itertools import product
from math import prod

from fuser_dsl.ir.problem import WARP, WARPGROUP
from support.simulator.memory import describe, outside
from support.simulator.values import UNWRITTEN, Junk, SimulationError

_UNDER_WAY = "a matrix instruction that has not been waited for"


class Ring:
    """Counts the turns of the producer, and of each consumer."""

    def __init__(self, slots, threads):
        self.slots, self.filled = slots, 0
        self.used, self.released = [0] * threads, [0] * threads

    def is_free(self):
        return self.filled - min(self.released) < self.slots

    def is_full(self, thread):
        return self.used[thread] < self.filled

    def use(self, thread):
        self.used[thread] += 1
        return (self.used[thread] - 1) % self.slots

    def release(self, thread):
        self.released[thread] += 1
        if self.released[thread] > self.used[thread]:
            raise SimulationError(f"thread {thread} releases a slot that it does not hold")

    def holds(self, thread, slot):
        released = self.released[thread]
        return (slot - released) % self.slots < self.used[thread] - released


class Slots:
    """A ring's tiles. A thread may read a slot for as long as it holds it."""

    def __init__(self, buffer, size, ring, clock):
        self.buffer, self.values, self._ring, self._clock = buffer, [UNWRITTEN] * size, ring, clock
        self._slot_size = size // ring.slots

    def read(self, offset):
        if type(offset) is Junk:
            return offset
        if not 0 <= offset < len(self.values):
            outside(self.buffer, offset, len(self.values))
        if not self._ring.holds(thread := self._clock.thread, offset // self._slot_size):
            raise SimulationError(
                f"thread {thread} reads element {offset} of {describe(self.buffer)}, in a slot "
                f"that it does not hold: a race"
            )
        return self.values[offset]

    peek = read


def _box(shape, strides, box, corner):
    """For each element of the tile, its offset in the tensor, or None if it lies beyond that."""
    axes = [
        [at * stride if 0 <= at < extent else None for at in range(start, start + count)]
        for extent, stride, count, start in zip(shape, strides, box, corner, strict=True)
    ]
    return [None if None in parts else sum(parts) for parts in product(*reversed(axes))]


def bulk_load(tile, offset, source, *box):
    if offset + prod(box[2]) > len(tile.values):
        outside(tile.buffer, offset + prod(box[2]) - 1, len(tile.values))
    read = source.__getitem__ if isinstance(source, list) else source.read
    tile.values[offset : offset + prod(box[2])] = (0 if n is None else read(n) for n in _box(*box))


class Engines:
    """What one thread has started."""

    def __init__(self, thread):
        self._thread, self._stores, self._open, self._batches = thread, [], [], []

    def store(self, tile, offset, target, *box):
        places = [(offset + n, far) for n, far in enumerate(_box(*box)) if far is not None]
        for near, far in places:
            target.write(far, tile.peek(near))
        self._stores.append((tile, range(offset, offset + prod(box[2]))))
        tile.borrowed.update(self._stores[-1][1])

    def fence(self):
        for tile, offsets in self._stores:
            tile.borrowed.difference_update(offsets)
        self._stores.clear()

    def multiply(self, sums, offset, columns, *factors):
        """Each factor is its memory, its offset, and the rest of its `Matrix`."""
        for n in range(offset, offset + columns // 2):
            if not _is_pending(sums[n]):
                sums[n] = _pending(sums[n])
            sums[n].count += 1
        self._open.append((sums, offset, columns, *factors))

    def end_batch(self):
        self._batches.append(self._open)
        self._open = []

    def settle(self, pending):
        while len(self._batches) > pending:
            for instruction in self._batches.pop(0):
                self._finish(*instruction)

    def leave(self):
        if self._stores or self._open or self._batches:
            raise SimulationError(f"thread {self._thread} ends while an engine works for it")

    def _finish(self, sums, offset, columns, rows_factor, columns_factor):
        warp, lane = divmod(self._thread % WARPGROUP, WARP)
        if isinstance(rows_factor, list):  # by how each lane's number differs from this one's
            rows = [
                [
                    rows_factor[k % 8 // 2 ^ lane % 4][k // 8 * 4 + 2 * half + k % 2]
                    for k in range(16)
                ]
                for half in range(2)
            ]
        else:
            rows = [_line(*rows_factor, 16 * warp + 8 * half + lane // 4) for half in range(2)]
        for octet, element in product(range(columns // 8), range(2)):
            column = _line(*columns_factor, 8 * octet + 2 * (lane % 4) + element)
            for half, row in enumerate(rows):
                held = sums[place := offset + 4 * octet + 2 * half + element]
                if not _is_pending(held):
                    raise SimulationError("a sum is written while an instruction adds to it")
                held.value = sum((a * b for a, b in zip(row, column, strict=True)), held.value)
                held.count -= 1
                sums[place] = held if held.count else held.value


def _pending(value):
    """Junk to whoever reads it, until `count` instructions have added to its `value`."""
    made = Junk(_UNDER_WAY)
    made.value, made.count = value, 0
    return made


def _is_pending(x):
    return type(x) is Junk and x.origin is _UNDER_WAY


def _line(memory, offset, matrix, place):
    """The 16 elements of a factor for one row or column."""
    length = matrix.buffer.swizzle // matrix.buffer.dtype.itemsize

    def at(along, line):
        within = along % length + along // length * matrix.line_stride
        return memory.peek(offset + within + line % 8 * length + line // 8 * matrix.group_stride)

    return [at(place, k) if matrix.transposed else at(k, place) for k in range(16)]
