"""Keeps Ctrl-C out of imports. A module that is left half imported stays broken in the process."""

from __future__ import annotations

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from types import FrameType

_RETRY_SECONDS = 0.05


@contextmanager
def after_imports() -> Iterator[None]:
    """Puts off an interrupt until the import that it would break has ended."""
    usual = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(usual):
        yield
        return
    outside = _import_depth(sys._getframe())  # the caller may itself be being imported

    def handle(number: int, frame: FrameType | None) -> None:
        if _import_depth(frame) > outside:
            again = threading.get_ident(), number
            threading.Timer(_RETRY_SECONDS, signal.pthread_kill, again).start()
        else:
            usual(number, frame)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


def _import_depth(frame: FrameType | None) -> int:
    return sum("importlib._bootstrap" in f.f_code.co_filename for f, _ in walk_stack(frame))
