"""Processes that run candidates for us, so that a crash or a hang costs only a restart.

They are plain subprocesses: they never import the user's `__main__`, and they end with their
parent however it ends. Starting one takes seconds, so they stay for a while between searches.
"""

from __future__ import annotations

import importlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, NamedTuple, Protocol

from fuser_dsl import FuserError

RUNNER = "fuser_dsl.tuning.runner:Runner"  # whose methods a worker's calls go to
MOST_WORKERS = 4
START_SECONDS = 300
IDLE_SECONDS = 60


class Failure(Exception):  # noqa: N818
    """Why a candidate has no time. Its text starts with its cause."""

    def __init__(self, cause: str, detail: str, blameless: bool = False) -> None:
        super().__init__(cause, detail, blameless)
        self.cause, self.detail = cause, detail
        self.blameless = blameless  # the worker may have been lost for reasons of its own

    def __str__(self) -> str:
        return f"{self.cause}: {self.detail}"


class Gone(Exception):  # noqa: N818
    """A worker cannot be started again, since its machine has left the cluster."""


class Worker(Protocol):
    holding: object  # the job whose inputs it has loaded

    def ready(self) -> None:
        """Starts it if it is not running, and waits until it can take a call. Raises `Gone`."""

    def call(self, method: str, arguments: Sequence[Any], timeout: float) -> Any:
        """Raises `Failure`. After a crash or a hang it is stopped."""

    def abandon(self) -> None:
        """Ends it for good, from any thread. A call in progress fails."""


class Workers(NamedTuple):
    builders: Sequence[Worker]
    timers: Sequence[Worker]  # one for each device; they may be builders too


def new_runner(name: str) -> Any:
    module, _, attribute = name.partition(":")
    return getattr(importlib.import_module(module), attribute)()


def answer(runner: Any, method: str, arguments: Sequence[Any]) -> Any:
    """The result of a call, or the `Failure` that it ended in."""
    try:
        return getattr(runner, method)(*arguments)
    except Failure as failure:
        return failure
    except Exception as error:  # a CUDA error, say, after which the process is of no more use
        return Failure("crash", describe(error))


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class _Running(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: Connection
    output: IO[bytes]


class LocalWorker:
    def __init__(self, runner: str) -> None:
        self.runner = runner
        self.holding: object = None
        self._running: _Running | None = None
        self._greeted = self.abandoned = False
        # A thread of an interrupted search may still be waiting for an answer.
        self._talking = threading.RLock()

    def start(self) -> None:
        if self.abandoned:
            raise FuserError("The search has ended.")
        if self._running and self._running.process.poll() is None:
            return
        self.stop()
        ours, theirs = Pipe()
        output = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-P", "-c", f"from {__name__} import _serve; _serve()"]
        with theirs:
            process = subprocess.Popen(
                [*command, str(theirs.fileno()), self.runner],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C is for the parent to handle
            )
        self._running = _Running(process, ours, output)

    def ready(self) -> None:
        with self._talking:
            self.start()
            if not self._greeted:
                try:
                    self._exchange(None, START_SECONDS)
                except Failure as failure:
                    raise FuserError(f"A tuning worker did not start ({failure}).") from None
                self._greeted = True

    def call(self, method: str, arguments: Sequence[Any], timeout: float) -> Any:
        with self._talking:
            result = self._exchange(pickle.dumps((method, arguments)), timeout)
        if isinstance(result, Failure):
            if result.cause == "crash":
                self.stop()
            raise result
        return result

    def abandon(self) -> None:
        self.abandoned = True
        if running := self._running:
            running.process.kill()

    def stop(self) -> None:
        running, self._running, self._greeted, self.holding = self._running, None, False, None
        if running:
            running.process.kill()
            running.process.communicate()
            running.output.close()

    def _exchange(self, request: bytes | None, timeout: float) -> Any:
        running = self._running
        assert running is not None
        try:
            if request is not None:
                running.channel.send_bytes(request)
            if running.channel.poll(timeout):
                return pickle.loads(running.channel.recv_bytes())
            failure = Failure("hang", f"no answer in {timeout:.0f} s")
        except (EOFError, OSError):
            failure = _post_mortem(running)
        except KeyboardInterrupt:  # or the next call would get this one's answer
            self.stop()
            raise
        self.stop()
        raise failure


def _post_mortem(running: _Running) -> Failure:
    code = running.process.wait()
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    running.output.seek(0)
    last_words = running.output.read().decode(errors="replace").strip().splitlines()[-1:]
    detail = ": ".join([f"the worker {how}", *last_words])
    return Failure("crash", detail, blameless=code in (-signal.SIGKILL, -signal.SIGTERM))


def _serve() -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    channel = Connection(int(sys.argv[1]))
    runner = new_runner(sys.argv[2])
    result = None
    while True:
        channel.send_bytes(pickle.dumps(result))
        result = answer(runner, *pickle.loads(channel.recv_bytes()))


_kept: list[LocalWorker] = []
_in_use = threading.Lock()  # two searches at once would spoil each other's timings
_retirement: threading.Timer | None = None


@contextmanager
def local_workers() -> Iterator[Workers]:
    """Starts them at once, without waiting for them."""
    global _retirement
    count = min(len(os.sched_getaffinity(0)), MOST_WORKERS)
    with _in_use:
        if _retirement:
            _retirement.cancel()
        _kept[:] = [worker for worker in _kept if not worker.abandoned]
        if _kept and _kept[0].runner != RUNNER:
            _stop_kept()
        _kept.extend(LocalWorker(RUNNER) for _ in range(count - len(_kept)))
        for worker in _kept[:count]:
            worker.start()
        try:
            yield Workers(_kept[:count], _kept[:1])
        finally:
            _retirement = threading.Timer(IDLE_SECONDS, _retire)
            _retirement.daemon = True
            _retirement.start()


def _retire() -> None:
    with _in_use:
        _stop_kept()


def _stop_kept() -> None:
    while _kept:
        _kept.pop().stop()
