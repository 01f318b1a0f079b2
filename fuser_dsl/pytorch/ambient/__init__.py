"""What a function reads and writes besides its tensors: globals, closures and objects.

A trace holds the values that it read, so it serves only while they stay the same. `frames` follows
the bytecode that really runs and tells a `record` of each access to one of the `places`, and
`guards` turns that record into one Python function for warm calls.
"""

from fuser_dsl.pytorch.ambient.frames import depends_on, paused, watching
from fuser_dsl.pytorch.ambient.guards import Guard, guard
from fuser_dsl.pytorch.ambient.record import Record, UnwatchableError

__all__ = ["Guard", "Record", "UnwatchableError", "depends_on", "guard", "paused", "watching"]
