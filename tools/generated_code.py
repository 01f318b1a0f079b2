"""Print, as JSON, the code that the importable fuser-dsl generates for its workloads.

`tools.compare_code` runs this file against other revisions, so it uses only released names.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from itertools import product


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workloads", nargs="+", default=[], help="by default, all")
    parser.add_argument("--shapes", choices=["all", "one"], default="all")
    parser.add_argument("--assembly", action="store_true", help="adds the CPU's, which is slow")


def listings(names: Sequence[str], shapes: str, assembly: bool) -> Iterator[tuple[str, str]]:
    """Each kernel's texts, under a title whose last word is their language."""
    import torch

    import fuser_dsl
    from tuning.workloads import WORKLOADS

    for name, target in product(names or WORKLOADS, ("cuda", "cpu")):
        workload = WORKLOADS[name]
        fused = fuser_dsl.fuse(workload.function)
        listed = workload.gpu_shapes if target == "cuda" else workload.cpu_shapes
        chosen = listed if shapes == "all" else listed[:1]
        for shape, dtype in product(chosen, ("bfloat16", "float32")):
            inputs = workload.make_inputs(shape, getattr(torch, dtype), "meta")
            for number, kernel in enumerate(fused.explain(*inputs, target=target).kernels):
                title = f"{name} {'x'.join(map(str, shape))} {dtype} on {target}, kernel {number}:"
                yield f"{title} TIR", kernel.tir.script()
                if target == "cuda" or assembly:
                    yield f"{title} {'CUDA' if target == 'cuda' else 'assembly'}", kernel.code


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser)
    options = parser.parse_args()
    json.dump(dict(listings(options.workloads, options.shapes, options.assembly)), sys.stdout)
