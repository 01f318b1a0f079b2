"""Gives each thread a CUDA context before its first launch.

PyTorch's kernels go through CUDA's runtime, which does that by itself. Ours go through the driver.
"""

from __future__ import annotations

import ctypes
import threading

import torch

from fuser_dsl.errors import FuserError


class _Thread(threading.local):
    has_context = False


thread = _Thread()


def bind(device: torch.device) -> None:
    """Makes the primary context of `device` current, unless the thread has one already."""
    driver, context, handle = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_int()

    def call(name: str, *args: object) -> None:
        if status := getattr(driver, name)(*args):
            raise FuserError(f"This thread cannot use {device}: {name} gave CUDA error {status}.")

    call("cuCtxGetCurrent", ctypes.byref(context))
    if not context:
        call("cuDeviceGet", ctypes.byref(handle), device.index)
        call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
        call("cuCtxSetCurrent", context)
    thread.has_context = True
