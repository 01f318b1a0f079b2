"""The PTX of mbarriers, bulk copies and matrix instructions, as calls that TIR can hold."""

from __future__ import annotations

from collections.abc import Sequence

from tvm import tirx

from fuser_dsl.codegen.cuda import helpers
from fuser_dsl.codegen.expressions import Tir
from fuser_dsl.ir.dtypes import DataType
from fuser_dsl.lowering.nest import Buffer, Matrix, Mma

_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3}  # in a matrix's descriptor
_TYPES = {DataType.BFloat16: "bf16", DataType.Half: "f16"}


def _shared(pointer: str) -> str:
    return f'"r"((uint)__cvta_generic_to_shared({pointer}))'


def _asm(text: str, *inputs: str, outputs: str = "") -> str:
    return f'asm volatile("{text}" : {outputs} : {", ".join(inputs)} : "memory");'


def _do(name: str, parameters: str, body: str, *args: Tir) -> Tir:
    return tirx.Evaluate(helpers.define(name, "void", "void", parameters, body, *args))


def _on_barrier(name: str, text: str, barrier: Tir, value: Tir) -> Tir:
    return _do(
        name, "void* barrier, int n", _asm(text, _shared("barrier"), '"r"(n)'), barrier, value
    )


def initialise(barrier: Tir, arrivals: Tir) -> Tir:
    return _on_barrier("initialise", "mbarrier.init.shared::cta.b64 [%0], %1;", barrier, arrivals)


def expect(barrier: Tir, size: Tir) -> Tir:
    """The phase does not end until so many more bytes have landed."""
    return _on_barrier(
        "expect", "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;", barrier, size
    )


def await_phase(barrier: Tir, parity: Tir) -> Tir:
    """Waits for the end of the latest phase of that parity. The one before the first is odd."""
    test = "mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
    return _on_barrier("await_phase", f"{{ .reg .pred p; L: {test} @!p bra L; }}", barrier, parity)


def arrive(barrier: Tir) -> Tir:
    body = _asm("mbarrier.arrive.shared::cta.b64 _, [%0];", _shared("barrier"))
    return _do("arrive", "void* barrier", body, barrier)


def arrive_at(barrier: Tir, block: Tir) -> Tir:
    """At the same barrier of a block in the cluster."""
    find, tell = (
        "mapa.shared::cluster.u32 r, %0, %1;",
        "mbarrier.arrive.shared::cluster.b64 _, [r];",
    )
    return _on_barrier("arrive_at", f"{{ .reg .b32 r; {find} {tell} }}", barrier, block)


def in_block(address: Tir, block: int) -> Tir:
    """The same place in the shared memory of a block of the cluster, as a generic address."""
    mapped = 'asm("mapa.u64 %0, %1, %2;" : "=l"(r) : "l"(p), "r"(block));'
    body, number = f"uint64_t r; {mapped} return r;", tirx.const(block, "int32")
    return helpers.define(
        "in_block", "uint64", "uint64_t", "void* p, int block", body, address, number
    )


def meet(blocks: int, threads: int | None = None) -> Tir:
    """For a cluster's threads, a block's, or only the first so many.

    The name of a cluster's barrier tells `nvrtc` to make the kernel one of clusters.
    """
    if blocks > 1:
        return _do(
            f"meet_cluster{blocks}", "", _asm("barrier.cluster.arrive; barrier.cluster.wait;")
        )
    if threads:
        return _do(f"meet{threads}", "", _asm(f"bar.sync 1, {threads};"))
    return tirx.Evaluate(tirx.call_extern("void", "__syncthreads"))


def prefetch(tensor: Tir) -> Tir:
    return _do("prefetch", "uint64_t map", _asm("prefetch.tensormap [%0];", '"l"(map)'), tensor)


def fence() -> Tir:
    """This thread's bulk stores have read their tiles, and the engines will see what it wrote."""
    return _do("fence", "", _asm("cp.async.bulk.wait_group.read 0; fence.proxy.async.shared::cta;"))


def limit_registers(count: int, direction: str) -> Tir:
    return _do(f"registers{count}", "", _asm(f"setmaxnreg.{direction}.sync.aligned.u32 {count};"))


def bulk(tile: Tir, tensor: Tir, corner: Sequence[Tir], barrier: Tir | None, sharers: int) -> Tir:
    """A load that reports to `barrier` in each of the sharers, or else a store."""
    rank = len(corner)
    parameters = ", ".join(["void* tile, uint64_t map", *(f"int c{n}" for n in range(rank))])
    inputs = [_shared("tile"), '"l"(map)', *(f'"r"(c{n})' for n in range(rank))]
    box = f"[%1, {_listed(2, 2 + rank)}]"
    copy = f"cp.async.bulk.tensor.{rank}d"
    if barrier is None:
        text = f"{copy}.global.shared::cta.bulk_group {box}, [%0]; cp.async.bulk.commit_group;"
        return _do(f"bulk_store{rank}", parameters, _asm(text, *inputs), tile, tensor, *corner)
    copy += ".shared::cluster.global.mbarrier::complete_tx::bytes"
    operands, inputs = f"[%0], {box}, [%{2 + rank}]", [*inputs, _shared("barrier")]
    if sharers > 1:
        copy, operands = f"{copy}.multicast::cluster", f"{operands}, %{3 + rank}"
        inputs.append(f'"h"((ushort){2**sharers - 1})')
    body, parameters = _asm(f"{copy} {operands};", *inputs), f"{parameters}, void* barrier"
    return _do(f"bulk_load{rank}_{sharers}", parameters, body, tile, tensor, *corner, barrier)


def begin_batch() -> Tir:
    return _do("begin_batch", "", _asm("wgmma.fence.sync.aligned;"))


def end_batch() -> Tir:
    return _do("end_batch", "", _asm("wgmma.commit_group.sync.aligned;"))


def settle(pending: int) -> Tir:
    return _do(f"settle{pending}", "", _asm(f"wgmma.wait_group.sync.aligned {pending};"))


def pin(start: Tir, buffer: Buffer) -> Tir:
    """Keeps the compiler from moving accesses to these registers across a fence or a wait."""
    count = buffer.size.value * buffer.dtype.itemsize // 4
    kind, constraint = ("uint", "r") if buffer.dtype.is_narrow else ("float", "f")
    each = f'asm volatile("" : "+{constraint}"((({kind}*)p)[n]) :: "memory");'
    body = f"#pragma unroll\n  for (int n = 0; n < {count}; n++) {each}"
    return _do(f"pin_{kind}{count}", "void* p", body, start)


def descriptor(matrix: Matrix, start: Tir) -> Tir:
    """It counts in 16 bytes. In a cluster, the high bits of an address say whose it is."""
    per_unit = 16 // matrix.buffer.dtype.itemsize
    layout = _SWIZZLE_CODES[matrix.buffer.swizzle] << 62 | matrix.group_stride // per_unit << 32
    layout |= (matrix.line_stride // per_unit if matrix.transposed else 1) << 16
    body = f"return {layout:#x}ULL | ((uint)__cvta_generic_to_shared(start) & 0x3ffff) >> 4;"
    return helpers.define(f"describe_{layout:x}", "uint64", "uint64_t", "void* start", body, start)


def multiply(mma: Mma, sums: Tir, rows: Tir, columns: Tir) -> Tir:
    """`rows` is a descriptor, or else the address of a fragment."""
    count, dtype = mma.columns // 2, _TYPES[mma.columns_factor.buffer.dtype]
    flags = [str(int(x.transposed)) for x in mma.factors if isinstance(x, Matrix)]
    if isinstance(mma.rows_factor, Matrix):
        parameter, inputs, first = "uint64_t a", ['"l"(a)'], f"%{count}"
    else:
        parameter, inputs = "void* a", [f'"r"(((uint*)a)[{n}])' for n in range(4)]
        first = _listed(count, count + 4)
    text = (
        f"wgmma.mma_async.sync.aligned.m64n{mma.columns}k16.f32.{dtype}.{dtype} "
        f"{_listed(0, count)}, {first}, %{count + len(inputs)}, 1, 1, 1, {', '.join(flags)};"
    )
    body = _asm(text, *inputs, '"l"(b)', outputs=", ".join(f'"+f"(d[{n}])' for n in range(count)))
    name = f"multiply{mma.columns}_{dtype}_{''.join(flags)}"
    return _do(name, f"float* d, {parameter}, uint64_t b", body, sums, rows, columns)


def _listed(start: int, stop: int) -> str:
    return f"{{{', '.join(f'%{n}' for n in range(start, stop))}}}"
