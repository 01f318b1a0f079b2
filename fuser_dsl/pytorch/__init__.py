"""PyTorch functions and models as our kernels: `fuse`, and the `torch.compile` backend.

Both reach a graph of ATen ops (`tracing`, `backend`), with composite ops spelled out
(`decompositions`) and tidied (`rewrites`). The graph is cut into regions of ops that the `table`
knows (`partition`), each region becomes a fusion (`translate`), and a `program` runs those in turn
with the ops that are left to PyTorch.

Nothing that `import fuser_dsl` reaches here imports PyTorch's compiler.
"""

from fuser_dsl.pytorch.reports import Report, report

__all__ = ["Report", "report"]
