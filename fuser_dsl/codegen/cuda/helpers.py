"""The few lines of CUDA that TIR has no node for. A kernel's source holds only those it calls."""

from __future__ import annotations

from tvm.backend.cuda.op import cuda_func_call

from fuser_dsl.codegen.expressions import Tir

# What holds an access of so many bytes, in TIR and in CUDA.
WORDS = {
    2: ("uint16", "ushort"),
    4: ("uint32", "uint"),
    8: ("uint32x2", "uint2"),
    16: ("uint32x4", "uint4"),
}


def _asm(result: str, instruction: str, constraint: str, *inputs: str, returned: str = "r") -> str:
    operands = ", ".join(f"%{n}" for n in range(len(inputs) + 1))
    statement = f'asm("{instruction} {operands};" : "={constraint}"(r) : {", ".join(inputs)});'
    return f"{result} r; {statement} return {returned};"


_A, _B, _ZERO = '"f"(a)', '"f"(b)', '"f"(0.0f)'

# It rounds single values too, since `cvt.rn.bf16.f32` runs on the slow unit that `exp` needs.
# Its first operand goes to the high half, and a bfloat16 above 16 zeros is that value as a float.
_PACK_BFLOAT16 = "cvt.rn.bf16x2.f32"

# name: (result in TIR, result in CUDA, parameters, body)
_HELPERS: dict[str, tuple[str, str, str, str]] = {
    "maximum": ("float32", "float", "float a, float b", _asm("float", "max.NaN.f32", "f", _A, _B)),
    "minimum": ("float32", "float", "float a, float b", _asm("float", "min.NaN.f32", "f", _A, _B)),
    "reciprocal": ("float32", "float", "float a", _asm("float", "rcp.approx.ftz.f32", "f", _A)),
    "from_float16": ("float32", "float", "ushort a", _asm("float", "cvt.f32.f16", "f", '"h"(a)')),
    "from_bfloat16": ("float32", "float", "ushort a", "return __uint_as_float((uint)a << 16);"),
    "to_float16": ("uint16", "ushort", "float a", _asm("ushort", "cvt.rn.f16.f32", "h", _A)),
    "to_bfloat16": ("uint16", "ushort", "float a", _asm("uint", _PACK_BFLOAT16, "r", _ZERO, _A)),
    "round_bfloat16": (
        "float32",
        "float",
        "float a",
        _asm("uint", _PACK_BFLOAT16, "r", _A, _ZERO, returned="__uint_as_float(r)"),
    ),
    "pack_float16": (
        "uint32",
        "uint",
        "float a, float b",
        _asm("uint", "cvt.rn.f16x2.f32", "r", _B, _A),
    ),
    "pack_bfloat16": (
        "uint32",
        "uint",
        "float a, float b",
        _asm("uint", _PACK_BFLOAT16, "r", _B, _A),
    ),
    "commit": ("void", "void", "", 'asm volatile("cp.async.commit_group;" ::: "memory");'),
    # The counter wraps to zero at the last arrival, ready for the next launch.
    "is_last_block": (
        "int32",
        "int",
        "int* counter, uint count",
        "__threadfence(); __syncthreads();\n"
        "  bool first = threadIdx.x == 0 && threadIdx.y == 0 && threadIdx.z == 0;\n"
        "  int last = first && atomicInc((uint*)counter, count - 1) == count - 1;\n"
        "  last = __syncthreads_or(last);\n"
        "  if (last) __threadfence();\n"
        "  return last;",
    ),
}
for _size, (_tir, _cuda) in WORDS.items():
    _level = "cg" if _size == 16 else "ca"  # only a full-width copy may bypass the L1 cache
    _HELPERS[f"load{_size}"] = (_tir, _cuda, "const void* p", f"return *(const {_cuda}*)p;")
    _HELPERS[f"store{_size}"] = ("void", "void", f"void* p, {_cuda} v", f"*({_cuda}*)p = v;")
    _HELPERS[f"copy{_size}"] = (
        "void",
        "void",
        "void* to, const void* from",
        f'asm volatile("cp.async.{_level}.shared.global [%0], [%1], {_size};"\n'
        '    :: "r"((uint)__cvta_generic_to_shared(to)), "l"(from) : "memory");',
    )


def call(name: str, *args: Tir) -> Tir:
    return _call(name, *_HELPERS[name], *args)


def wait(pending: int) -> Tir:
    body = f'asm volatile("cp.async.wait_group {pending};" ::: "memory");'
    return _call(f"wait{pending}", "void", "void", "", body)


def _call(name: str, result: str, c_result: str, parameters: str, body: str, *args: Tir) -> Tir:
    source = f"__device__ __forceinline__ {c_result} fd_{name}({parameters}) {{\n  {body}\n}}\n"
    return cuda_func_call(f"fd_{name}", *args, source_code=source, return_type=result)
