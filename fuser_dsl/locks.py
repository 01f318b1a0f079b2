"""Locks that a forked process never finds held by a thread that it does not have."""

from __future__ import annotations

import os
import threading


def fork_safe() -> threading.RLock:
    """A lock for a module. A fork waits for it, so the child inherits no half-done work.

    A fork takes the newest first. That is the order in which they nest, as long as a module
    imports those whose locks it takes before it makes its own.
    """
    lock = threading.RLock()
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )
    return lock
