"""One definition on many devices: a process for each, started by `torchrun`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum
from typing import TYPE_CHECKING, Any

import torch

from fuser_dsl.distributed import communication
from fuser_dsl.distributed.planner import STREAMS
from fuser_dsl.errors import InputError
from fuser_dsl.language.definition import FusionDefinition
from fuser_dsl.language.fusion import Fusion, definition_of
from fuser_dsl.runtime.executor import Executor

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


class Communicator:
    """The processes that `torchrun` started."""

    @staticmethod
    def instance(timeout: float = communication.TIMEOUT_SECONDS) -> Communicator:
        """Starts the process group and picks this process's GPU, unless a group is running.

        Communication that takes more than `timeout` seconds then fails.
        """
        communication.start(timeout)
        return _COMMUNICATOR

    def size(self) -> int:
        return communication.size()

    def rank(self) -> int:
        return communication.rank()

    def local_size(self) -> int:
        """How many of the processes are on this machine."""
        return int(os.environ.get("LOCAL_WORLD_SIZE", self.size()))

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK", self.rank()))

    def barrier(self) -> None:
        communication.barrier()


_COMMUNICATOR = Communicator()


def execute_with_dtensors(fd: FusionDefinition, dtensors: Sequence[Any]) -> list[DTensor]:
    """Runs `fd` on the local shards. Inputs with no mesh of their own take the DTensors'."""
    from fuser_dsl.compat.dtensors import execute

    return execute(fd, dtensors)


class CommunicatorBackend(Enum):
    """nvFuser's choices. Here the process group decides."""

    nccl = "nccl"
    ucc = "ucc"
    cuda = "cuda"


@dataclass
class MultiDeviceExecutorParams:
    """Only `number_of_streams` has an effect: the size of the pool that chunks take in turn."""

    backend_type: CommunicatorBackend = CommunicatorBackend.nccl
    number_of_streams: int = STREAMS
    use_allocation_cache: bool = False
    offset_stream_indexing_by_rank: bool = False
    inter_stream_synchronization: bool = False


class MultiDeviceExecutor:
    """Runs a fusion as it is scheduled now, as `execute` would, but with `params`."""

    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        streams = (params or MultiDeviceExecutorParams()).number_of_streams
        if type(streams) is not int or streams < 1:
            raise InputError(f"number_of_streams must be a positive integer, not {streams!r}.")
        self._definition = definition_of(fusion).copy()
        usual = self._definition._executor()
        self._executor = Executor(usual.math, usual.schedule, streams)

    def run(self, args: Sequence[Any]) -> list[torch.Tensor]:
        return self._executor(self._definition._arguments(args))
