"""Whether our CPU kernels share PyTorch's threads well: a softmax in turn with a matrix product."""

import torch

from fuser_dsl import fuse
from fuser_dsl.runtime import timing

softmax = fuse(lambda x: x.softmax(-1))
rivals = {
    "kernel": lambda x, _: softmax(x),
    "matmul": lambda _, w: w @ w,
    "in turn": lambda x, w: (softmax(x), w @ w),
}
timings = timing.race(rivals, [torch.randn(256, 768), torch.randn(256, 256)], rounds=25)
for name, taken in timings.items():
    print(f"{name:<10}{taken}")
apart = timings["kernel"].seconds + timings["matmul"].seconds
print(f"in turn, they take {timings['in turn'].seconds / apart:.2f}x as long as apart")
