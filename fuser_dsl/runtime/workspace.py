"""The zeroed workspace: the counters by which the blocks of a kernel find out who came last."""

from __future__ import annotations

import torch

_LEAST = 1 << 14

# By device and stream, largest last. None is ever freed, since CUDA graphs keep their addresses.
_workspaces: dict[tuple[int, int], list[torch.Tensor]] = {}


def counters(count: int, device: torch.device) -> torch.Tensor:
    """At least `count` int32 zeros, for a kernel on the current stream that leaves them zero."""
    if device.type != "cuda":
        return torch.zeros(count, dtype=torch.int32, device=device)
    key = device.index, torch._C._cuda_getCurrentRawStream(device.index)
    held = _workspaces.get(key)
    if held and (largest := held[-1]).numel() >= count:
        return largest
    if torch.cuda.is_current_stream_capturing():
        # What is allocated now belongs to the graph, and is not zeroed until that is replayed.
        return torch.zeros(count, dtype=torch.int32, device=device)
    grown = torch.zeros(max(_LEAST, 2 * count), dtype=torch.int32, device=device)
    _workspaces.setdefault(key, []).append(grown)
    return grown
