"""A float32 matrix product written as broadcast, multiply and sum, and tiled by hand.

    python benchmarks/matmul.py [SIZE]

It races torch.matmul, with TF32 off, with and without circular buffering.
"""

import sys

import torch

from fuser_dsl import FusionDefinition, ops, schedule
from fuser_dsl.runtime import timing


def matmul(stages=1, tile=128, depth=16):
    """Each block makes a `tile` x `tile` square, and each of its 16 x 16 threads a 256th of it."""
    with FusionDefinition() as fd:
        a = fd.define_tensor([-1, -1], contiguity=True).named("a")
        b = fd.define_tensor([-1, -1], contiguity=True).named("b")
        left, right = ops.broadcast(a, [False, False, True]), ops.broadcast(b, [True, False, False])
        products = left * right
        c = ops.sum(products, [1]).named("c")
        fd.add_output(c)

    a_shared, b_shared = a.cache_after(), b.cache_after()
    a_local, b_local = a_shared.cache_after(), b_shared.cache_after()
    schedule.compute_inline([left, right, products])

    for axis, name in enumerate("mkn"):
        c.axis(axis).named(name)
    c.tile({"m": tile, "n": tile, "k": depth})
    c.split("m.inner", 16).split("n.inner", 4).split("n.inner.outer", 16).split("k.inner", 4)
    loops = {
        "m.outer": "grid_y",
        "n.outer": "grid_x",
        "k.outer": "serial",
        "m.inner.inner": "block_y",
        "n.inner.outer.inner": "block_x",
        "k.inner.outer": "unroll",
        "k.inner.inner": "unroll",
        "m.inner.outer": "unroll",
        "n.inner.outer.outer": "unroll",
        "n.inner.inner": "vectorize",
    }
    c.reorder(list(loops))
    for loop, kind in loops.items():
        c.parallelize(loop, kind)

    # A thread takes four steps along k of each of its rows, then one step of each of its columns.
    for local, loop in ((a_local, "k.inner.outer"), (b_local, "k.inner.inner")):
        local.compute_at(c, loop).parallelize(-2, "unroll").parallelize(-1, "vectorize")
    # All the threads of a block load each tile together, 16 bytes at a time.
    for shared in (a_shared, b_shared):
        shared.compute_at(c, "k.outer").set_memory_type("shared")
        shared.merge(3).split(3, 4).split(3, 16).split(3, 16)
        for axis, kind in enumerate(["unroll", "block_y", "block_x", "vectorize"], start=3):
            shared.parallelize(axis, kind)
        if stages > 1:
            shared.circular_buffer(stages)
    return fd


def main(size):
    torch.backends.cuda.matmul.allow_tf32 = False
    device = "cuda" if torch.cuda.is_available() else "cpu"
    a, b = (torch.randn(size, size, device=device) for _ in range(2))
    exact = a.double() @ b.double()
    rivals = {"torch.matmul": torch.matmul}
    for stages in (1, 2, 3):
        fd = matmul(stages)
        name = f"{stages}-stage circular buffers" if stages > 1 else "no circular buffer"
        rivals[name] = lambda *args, fd=fd: fd.execute(args)[0]
    for rival in rivals.values():
        assert (rival(a, b) - exact).norm() < 1e-5 * exact.norm()
    timings = timing.race(rivals, [a, b], rounds=5)
    for name, taken in timings.items():
        rate, share = 2 * size**3 / taken.seconds, timings["torch.matmul"].seconds / taken.seconds
        print(f"{name:<26}{taken.seconds * 1e3:8.2f} ms{rate / 1e12:8.2f} TFLOP/s{share:6.2f}x")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 4096)
