"""The zeroed workspace: the counters by which the blocks of a kernel find out who came last.

Kernels that may run at once must not share counters. Those of a stream take turns, so each stream
has one workspace. A CUDA graph may be replayed on any stream, so each launch in it has counters of
its own. Nothing is freed, since a graph keeps the address and does not say when it is gone.
"""

from __future__ import annotations

import threading
from concurrent.futures import Future

import torch

from fuser_dsl.ir.problem import GPU_CACHE_LINE

_LEAST = 1 << 14  # counters in a stream's workspace
_RESERVE = 1 << 18  # kept ready for graphs, since nothing can be zeroed during a capture
_UNIT = GPU_CACHE_LINE // 4


class _Workspaces:
    """Those of one device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._of_streams: dict[int, torch.Tensor] = {}
        self._blocks: list[torch.Tensor] = []
        self._unused = 0  # counters at the start of the last block

    def of_stream(self, stream: int, count: int) -> torch.Tensor:
        held = self._of_streams.get(stream)
        if held is None or held.numel() < count:
            with self._lock:
                size = _rounded_up(max(_LEAST, 2 * count))
                self._replenish(size)
                held = self._of_streams[stream] = self._take(size)
        elif self._unused < _RESERVE // 2:
            with self._lock:
                self._replenish(0)
        return held

    def of_captured_launch(self, count: int) -> torch.Tensor:
        with self._lock:
            if 0 < count <= self._unused:
                return self._take(count)
        # These belong to the graph, which spends a kernel on zeroing them at each replay.
        return torch.zeros(count, dtype=torch.int32, device=self._device)

    def _take(self, count: int) -> torch.Tensor:
        self._unused -= _rounded_up(count)
        return self._blocks[-1][self._unused : self._unused + count]

    def _replenish(self, count: int) -> None:
        """Makes room for `count` counters beside the reserve."""
        if self._unused < count + _RESERVE // 2:
            self._blocks.append(_lasting_zeros(count + _RESERVE, self._device))
            self._unused = count + _RESERVE


def _lasting_zeros(count: int, device: torch.device) -> torch.Tensor:
    """Made on another thread, since this one may be allocating from the memory pool of a graph."""
    zeros: Future[torch.Tensor] = Future()

    def make() -> None:
        try:
            block = torch.zeros(count, dtype=torch.int32, device=device)
            torch.cuda.current_stream(device).synchronize()  # any stream may use them at once
            zeros.set_result(block)
        except Exception as error:
            zeros.set_exception(error)

    threading.Thread(target=make).start()
    return zeros.result()


_by_device: dict[int, _Workspaces] = {}


def counters(count: int, device: torch.device) -> torch.Tensor:
    """At least `count` int32 zeros, for a kernel on the current stream that leaves them zero."""
    if device.type != "cuda":
        return torch.zeros(count, dtype=torch.int32, device=device)
    number = device.index
    workspaces = _by_device.get(number) or _by_device.setdefault(number, _Workspaces(device))
    stream = torch._C._cuda_getCurrentRawStream(number)
    if stream and torch.cuda.is_current_stream_capturing():  # the default stream never is
        return workspaces.of_captured_launch(count)
    return workspaces.of_stream(stream, count)


def _rounded_up(count: int) -> int:
    return -(-count // _UNIT) * _UNIT
