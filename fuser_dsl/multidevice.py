"""One definition on many devices: a process for each, started by `torchrun`."""

from fuser_dsl.compat.multidevice import (
    Communicator,
    CommunicatorBackend,
    MultiDeviceExecutor,
    MultiDeviceExecutorParams,
    execute_with_dtensors,
)
from fuser_dsl.language.meshes import DeviceMesh, shard_tensor

__all__ = [
    "Communicator",
    "CommunicatorBackend",
    "DeviceMesh",
    "MultiDeviceExecutor",
    "MultiDeviceExecutorParams",
    "execute_with_dtensors",
    "shard_tensor",
]
