"""Tensors on their way to a worker, where they must lie as they did: strides and alignment."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from fuser_dsl.ir.problem import MAX_ALIGNMENT
from fuser_dsl.planning.layouts import span


@dataclass(frozen=True)
class Packed:
    data: NDArray[np.uint8]  # from the first element to the last, gaps included
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # in elements, from an aligned address

    @staticmethod
    def of(x: torch.Tensor) -> Packed:
        memory = x.detach().as_strided((span(x.shape, x.stride()),), (1,)).cpu()
        offset = x.data_ptr() % MAX_ALIGNMENT // x.itemsize
        return Packed(memory.view(torch.uint8).numpy(), x.dtype, tuple(x.shape), x.stride(), offset)

    def unpacked(self, device: torch.device) -> torch.Tensor:
        size = self.offset + len(self.data) // self.dtype.itemsize
        memory = torch.empty(size, dtype=self.dtype, device=device)
        memory[self.offset :].view(torch.uint8).copy_(torch.tensor(self.data))
        return memory.as_strided(self.shape, self.strides, self.offset)
