"""Two ways to start a worker's process: afresh, or as a fork of one that has done the imports.

Either way it is a plain subprocess, which never imports the user's `__main__`, and which ends
with its parent however that ends.
"""

from __future__ import annotations

import gc
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import IO, Any, NoReturn, Protocol

from fuser_dsl import FuserError

START_SECONDS = 300

Serve = Callable[[Any, Connection], None]  # a worker's life, given its runner and its channel


class Process(Protocol):
    pid: int

    def kill(self) -> None: ...

    def wait(self) -> int: ...


class Starter(Protocol):
    runner: str  # the class whose methods a worker's calls go to, as "module:name"

    def start(self, channel: Connection, output: IO[bytes]) -> Process: ...


class Afresh:
    """It takes seconds, but the process may use a GPU, which a fork may not."""

    def __init__(self, runner: str, serve: Serve) -> None:
        self.runner, self._serve = runner, serve

    def start(self, channel: Connection, output: IO[bytes]) -> Process:
        return _Subprocess(_work, self.runner, self._serve, channel, output, {})


class ForkServer:
    """One process imports PyTorch and TVM for all. A fork of it is ready in milliseconds."""

    def __init__(self, runner: str, serve: Serve) -> None:
        self.runner, self._talking = runner, threading.Lock()
        self._channel, theirs = Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        hidden = {"CUDA_VISIBLE_DEVICES": ""}
        with theirs:
            self._process = _Subprocess(
                _fork_on_demand, runner, serve, theirs, self._output, hidden
            )

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def start(self, channel: Connection, output: IO[bytes]) -> Process:
        try:
            return _Fork(self, self._ask(None, channel.fileno(), output.fileno()))
        except (EOFError, OSError):
            self._process.kill()
            ending = last_words(self._process.wait(), self._output)
            raise FuserError(f"A tuning worker did not start ({ending}).") from None

    def reap(self, pid: int) -> int:
        """A fork's exit code. Until that is asked for, no other process can get its id."""
        with suppress(EOFError, OSError):
            return self._ask(pid)
        return -signal.SIGKILL

    def stop(self) -> None:
        """The forks end too."""
        self._process.kill()
        self._process.wait()

    def _ask(self, pid: int | None, *files: int) -> int:
        with self._talking:
            self._channel.send(pid)
            if files:
                with _socket(self._channel) as line:
                    socket.send_fds(line, [b"."], files)
            if not self._channel.poll(START_SECONDS):
                raise TimeoutError
            return int(self._channel.recv())


def last_words(code: int, output: IO[bytes]) -> str:
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
    output.seek(0)
    lines = output.read().decode(errors="replace").strip().splitlines()
    return ": ".join([f"the worker {how}", *lines[-1:]])


class _Subprocess(subprocess.Popen[bytes]):
    def __init__(
        self,
        main: Callable[[Any, Serve, Connection], None],
        runner: str,
        serve: Serve,
        channel: Connection,
        output: IO[bytes],
        variables: dict[str, str],
    ) -> None:
        names = (f"{function.__module__}:{function.__name__}" for function in (main, serve))
        command = f"from {__name__} import _begin; _begin()"
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        super().__init__(
            [sys.executable, "-P", "-c", command, str(channel.fileno()), *names, runner],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            pass_fds=[channel.fileno()],
            env={**os.environ, "PYTHONPATH": paths, **variables},
            start_new_session=True,  # Ctrl-C is for the parent to handle
        )

    def kill(self) -> None:
        assert self.stdin
        self.stdin.close()
        super().kill()


class _Fork:
    def __init__(self, server: ForkServer, pid: int) -> None:
        self.pid, self._server = pid, server
        self._code: int | None = None

    def kill(self) -> None:
        if self._code is None and self._server.is_running:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> int:
        if self._code is None:
            self._code = self._server.reap(self.pid)
        return self._code


def _socket(channel: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(channel.fileno()))


def _begin() -> None:
    main, serve, runner = map(resolve_name, sys.argv[2:])
    main(runner(), serve, Connection(int(sys.argv[1])))


def _work(runner: Any, serve: Serve, channel: Connection) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    serve(runner, channel)


def _fork_on_demand(runner: Any, serve: Serve, channel: Connection) -> None:
    gc.freeze()  # or each fork's first collection would copy every page
    while True:
        if (pid := channel.recv()) is not None:
            channel.send(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            continue
        with _socket(channel) as line:
            files = socket.recv_fds(line, 1, 2)[1]
        if not (pid := os.fork()):
            channel.close()
            _live_as_fork(runner, serve, *files)
        for file in files:
            os.close(file)
        channel.send(pid)


def _live_as_fork(runner: Any, serve: Serve, channel: int, output: int) -> NoReturn:
    os.dup2(output, 1)
    os.dup2(output, 2)
    try:
        _work(runner, serve, Connection(channel))
    finally:
        os._exit(1)
