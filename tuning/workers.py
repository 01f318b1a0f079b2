"""Processes that run candidates for us, so that a crash or a hang costs only a restart.

Their imports take seconds, so those begin as early as they can, and serve later searches too.
"""

from __future__ import annotations

import os
import pickle
import signal
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, NamedTuple, Protocol

import torch

from fuser_dsl import FuserError

from .processes import START_SECONDS, Afresh, ForkServer, Process, Starter, last_words

RUNNER = "fuser_dsl.tuning.runner:Runner"  # whose methods a worker's calls go to
MOST_BUILDERS = 32  # on one machine
IDLE_SECONDS = 60
DOUBT = "doubt"  # the cause of a failure that only asks for the reference to be evaluated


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
    timers: Sequence[Worker]  # one for each device
    are_local: bool = True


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


def serve(runner: Any, channel: Connection) -> None:
    result = None  # the greeting
    while True:
        channel.send_bytes(pickle.dumps(result))
        result = answer(runner, *pickle.loads(channel.recv_bytes()))


class _Running(NamedTuple):
    process: Process
    channel: Connection
    output: IO[bytes]


class LocalWorker:
    def __init__(self, starter: Starter) -> None:
        self.holding: object = None
        self._starter = starter
        self._running: _Running | None = None
        self._greeted = self.abandoned = False
        # A thread of an interrupted search may still be waiting for an answer.
        self._talking = threading.RLock()

    def start(self) -> None:
        if self.abandoned:
            raise FuserError("The search has ended.")
        if self._running and not (self._greeted and self._running.channel.poll()):
            return  # an idle worker's channel has nothing to read, unless it has closed
        self.stop()
        ours, theirs = Pipe()
        output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._running = _Running(self._starter.start(theirs, output), ours, output)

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
            running.process.wait()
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
            code = running.process.wait()
            blameless = code in (-signal.SIGKILL, -signal.SIGTERM)
            failure = Failure("crash", last_words(code, running.output), blameless)
        except KeyboardInterrupt:  # or the next call would get this one's answer
            self.stop()
            raise
        self.stop()
        raise failure


class Processes:
    """This machine's workers. Making it starts their imports, and does not wait for them."""

    def __init__(self, runner: str, builders: int | None = None) -> None:
        self.runner, self._server = runner, ForkServer(runner, serve)
        count = builders or min(len(os.sched_getaffinity(0)), MOST_BUILDERS)
        self.builders = [LocalWorker(self._server) for _ in range(count)]
        if torch.cuda.is_available():
            self.timer = LocalWorker(Afresh(runner, serve))
            self.timer.start()
        else:
            self.timer = LocalWorker(self._server)

    @property
    def is_fit(self) -> bool:
        return self._server.is_running and not self.timer.abandoned

    def stop(self) -> None:
        self._server.stop()
        for worker in (self.timer, *self.builders):
            worker.stop()


_kept: Processes | None = None
_in_use = threading.RLock()  # two searches at once would spoil each other's timings
_retirement: threading.Timer | None = None


@contextmanager
def head_start() -> Iterator[None]:
    """Lets the workers import while the caller finds out whether it needs them."""
    with _in_use:
        processes = _processes()
    try:
        yield
    finally:
        with _in_use:
            if processes is _kept and _retirement is None:  # no search has used them
                _retire()


@contextmanager
def local_workers() -> Iterator[Workers]:
    """Starts them at once, without waiting for them. They stay for a while afterwards."""
    global _retirement
    with _in_use:
        if _retirement:
            _retirement.cancel()
        processes = _processes()
        try:
            yield Workers(processes.builders, [processes.timer])
        finally:
            _retirement = threading.Timer(IDLE_SECONDS, _retire)
            _retirement.daemon = True
            _retirement.start()
            if not processes.is_fit:
                _retire()


def _processes() -> Processes:
    global _kept
    if _kept and not (_kept.is_fit and _kept.runner == RUNNER):
        _retire()
    _kept = _kept or Processes(RUNNER)
    return _kept


def _retire() -> None:
    global _kept, _retirement
    with _in_use:
        if _retirement:
            _retirement.cancel()
        processes, _kept, _retirement = _kept, None, None
        if processes:
            processes.stop()
