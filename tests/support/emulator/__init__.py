"""Runs the CUDA that we generate, on the CPU.

The simulator runs a loop nest. This runs the text that NVRTC would get, compiled for the host, and
launches it from the kernel's own host code. Threads are fibers that switch only where they wait.
It reports accesses that are out of range or misaligned, and barriers that threads disagree on. A
race shows as a wrong result, since every other call takes blocks, warps and lanes in reverse.

`cuda.h` holds the stand-ins for CUDA's functions and for PTX instructions. To add one, write it
there: the instruction `cvt.rn.f16.f32` is the function `ptx::cvt_rn_f16_f32`.
"""

from support.emulator.kernels import EmulationError, Kernel, compiled, function_of

__all__ = ["EmulationError", "Kernel", "compiled", "function_of"]
