"""Processes that plan and compile, one for each core.

This process has threads and perhaps a GPU, so it cannot safely fork. One plain subprocess imports
what is needed, and forks the builders for each batch. It ends with its parent, or when it is idle.
"""

from __future__ import annotations

import atexit
import gc
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, TypeVar

from fuser_dsl import locks
from fuser_dsl.codegen import compiler
from fuser_dsl.planning import registry

T = TypeVar("T")

_MOST = 32
_IDLE_SECONDS = 120


class _Server(NamedTuple):
    process: subprocess.Popen[bytes]
    channel: Connection


_servers: dict[int, _Server] = {}  # by the process that started each, since forks inherit this
_serving = locks.fork_safe()


def count() -> int:
    return min(_MOST, len(os.sched_getaffinity(0)))


def are_started() -> bool:
    server = _servers.get(os.getpid())
    return server is not None and server.process.poll() is None


def start() -> Connection:
    """It returns at once. They are ready a few seconds later."""
    with _serving:
        if not are_started():
            stop()
            ours, theirs = Pipe()
            kept = {name: x for name, x in os.environ.items() if not name.startswith("FUSER_DSL_")}
            paths = os.pathsep.join(map(os.path.abspath, sys.path))
            command = f"from {__name__} import _serve; _serve({theirs.fileno()})"
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", command],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    env=kept | {"PYTHONPATH": paths, "CUDA_VISIBLE_DEVICES": ""},
                    pass_fds=[theirs.fileno()],
                    process_group=0,
                )
            _servers[os.getpid()] = _Server(process, ours)
        return _servers[os.getpid()].channel


@atexit.register
def stop() -> None:
    if server := _servers.pop(os.getpid(), None):
        if server.process.poll() is None:
            os.killpg(server.process.pid, signal.SIGKILL)
        server.process.wait()
        server.channel.close()


def each(function: Callable[[Any], T], jobs: Sequence[Any]) -> Iterator[tuple[int, T | None]]:
    """The place and the result of each job, as it ends. One that fails has None, or is left out."""
    with _serving:
        channel, left = start(), len(jobs)
        try:
            with suppress(EOFError, OSError, RecursionError):
                channel.send((os.getcwd(), [pickle.dumps((function, job)) for job in jobs]))
                compiler.import_tvm()  # to load the kernels with, while there is time to spare
                while left:
                    outcome = channel.recv()
                    left -= 1
                    yield outcome
        finally:
            if left:
                stop()


def _serve(descriptor: int) -> None:
    channel = Connection(descriptor)
    compiler.prepare_for_forks()
    registry.schedulers()
    gc.freeze()  # or each builder's first collection would copy every page
    while channel.poll(_IDLE_SECONDS):
        directory, jobs = channel.recv()
        os.chdir(directory)
        forks = multiprocessing.get_context("fork")
        with ProcessPoolExecutor(min(count(), len(jobs)), forks) as pool:
            places = {pool.submit(_run, job): place for place, job in enumerate(jobs)}
            for done in as_completed(places):
                channel.send((places[done], None if done.exception() else done.result()))


def _run(job: bytes) -> Any:
    function, argument = pickle.loads(job)
    return function(argument)
