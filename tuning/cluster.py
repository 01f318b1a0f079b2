"""Workers on a Ray cluster. They only build and time: the caller alone writes to the store."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any

from fuser_dsl import FuserError
from fuser_dsl.ir.problem import Target
from fuser_dsl.store.records import hardware

from . import workers
from .processes import START_SECONDS
from .workers import Failure, Gone, Workers

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"

try:
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError as error:
    raise FuserError("Tuning on a cluster needs Ray: pip install 'fuser-dsl[ray]'.") from error

BUILDERS = 4  # on each node; each imports PyTorch and TVM for itself


class _Actor:
    def __init__(self, runner: str) -> None:
        self._runner = resolve_name(runner)()

    def call(self, method: str, arguments: Sequence[Any]) -> Any:
        return workers.answer(self._runner, method, arguments)


class RayWorker:
    """An actor that stays on one node, so that no device ever has two timers."""

    def __init__(self, node: str, target: Target, is_timer: bool) -> None:
        self.holding: object = None
        self._node, self._target, self._is_timer = node, target, is_timer
        self._actor: Any = None
        self.hardware: str | None = None  # a timer's, once it is ready
        self._abandoned = False

    def start(self) -> None:
        if self._abandoned:
            raise FuserError("The search has ended.")
        if self._actor is None:
            self._actor = (
                ray.remote(_Actor)
                .options(
                    num_cpus=0 if self._is_timer else 1,
                    num_gpus=int(self._is_timer and self._target.is_cuda),
                    scheduling_strategy=NodeAffinitySchedulingStrategy(self._node, soft=False),
                )
                .remote(workers.RUNNER)
            )

    def ready(self, attempts: int = 3) -> None:
        if self.hardware is not None:
            return
        if not any(node["Alive"] and node["NodeID"] == self._node for node in ray.nodes()):
            raise Gone
        self.start()
        try:
            asked = self._target if self._is_timer else None
            self.hardware = self.call("hardware", [asked], START_SECONDS)
        except Failure as failure:
            if not failure.blameless or not attempts:
                raise FuserError(f"A Ray worker did not start ({failure}).") from None
            self.ready(attempts - 1)

    def call(self, method: str, arguments: Sequence[Any], timeout: float) -> Any:
        try:
            result = ray.get(self._actor.call.remote(method, arguments), timeout=timeout)
        except ray.exceptions.GetTimeoutError:
            result = Failure("hang", f"no answer in {timeout:.0f} s")
        except ray.exceptions.RayError as error:
            result = Failure("crash", workers.describe(error), blameless=True)
        if isinstance(result, Failure):
            if result.cause in ("crash", "hang"):
                self.stop()
            raise result
        return result

    def abandon(self) -> None:
        self._abandoned = True
        self.stop()

    def stop(self) -> None:
        actor, self._actor, self.hardware, self.holding = self._actor, None, None, None
        if actor is not None:
            ray.kill(actor)


@contextmanager
def ray_workers(address: str, target: Target) -> Iterator[Workers]:
    """A timer for each device like `target`, and a few builders on each node."""
    with ExitStack() as cleanup:
        if not ray.is_initialized():
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except (ConnectionError, ValueError) as error:
                raise FuserError(f"Cannot reach a Ray cluster at {address}: {error}") from error
            cleanup.callback(ray.shutdown)
        builders, timers = [], []
        for node in (node for node in ray.nodes() if node["Alive"]):
            cores, gpus = (int(node["Resources"].get(name, 0)) for name in ("CPU", "GPU"))
            devices = gpus if target.is_cuda else min(cores, 1)
            count = min(cores, max(devices, BUILDERS))
            timers += [RayWorker(node["NodeID"], target, True) for _ in range(devices)]
            builders += [RayWorker(node["NodeID"], target, False) for _ in range(count)]
        for worker in timers + builders:
            worker.start()
            cleanup.callback(worker.abandon)
        faults = []
        for timer in timers:
            try:
                timer.ready()
            except (Gone, FuserError) as error:  # the others can do without it
                faults.append(str(error))
        alike = [timer for timer in timers if timer.hardware == hardware(target)]
        if not alike or not builders:
            found = " and ".join(sorted({t.hardware for t in timers if t.hardware})) or "none"
            raise FuserError(
                f"The Ray cluster at {address} has no node with free cores and this machine's "
                f"hardware, {hardware(target)}. It has {found}. {''.join(faults[:1])}".rstrip()
            )
        for timer in timers:
            if timer not in alike:
                timer.abandon()  # which frees its device
        yield Workers(builders, alike, are_local=False)
