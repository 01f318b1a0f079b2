"""A softmax over rows of random lengths: how many kernels it takes, and what sharing them costs.

python benchmarks/rows.py --dtype bfloat16
python benchmarks/rows.py --device cpu --rows 128
"""

import argparse
import random
from statistics import geometric_mean

import torch

from fuser_dsl import FusionDefinition, ops, stats, testing
from fuser_dsl.planning.arguments import problem_for
from fuser_dsl.planning.choice import choose
from fuser_dsl.planning.registry import first_to_accept
from fuser_dsl.runtime import kernels, timing


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--dtype", choices=["float32", "bfloat16"], default="float32")
    add("--rows", type=int, default=4096)
    add("--timed", type=int, default=20, help="how many of the last lengths are raced")
    return parser.parse_args()


def slowdown(fd, x):
    """The time of the kernel that the call gets, over that of one made for its length."""
    problem = problem_for(fd._math(), [x])
    exact = kernels.compiled(choose(problem, first_to_accept(problem)).schedule, problem)
    rivals = {"shared": lambda x: fd.execute([x]), "exact": lambda x: exact([x])}
    taken = timing.race(rivals, [x], traffic=2 * x.nbytes, round_seconds=0.002)
    return taken["shared"].seconds / taken["exact"].seconds


def main():
    options = parse()
    dtype, lengths = getattr(torch, options.dtype), random.Random(0).sample(range(1, 8193), 200)
    with FusionDefinition() as fd:
        fd.add_output(ops.cast(ops.softmax(fd.define_tensor([-1, -1], dtype=dtype), 1), dtype))

    def rows_of(length):
        return torch.randn(options.rows, length, dtype=dtype, device=options.device)

    for x in map(rows_of, lengths):
        torch.testing.assert_close(fd.execute([x])[0], x.softmax(1))
    print(f"{len(lengths)} lengths took {stats().compiles} kernels.")
    ratios = {length: slowdown(fd, rows_of(length)) for length in lengths[-options.timed :]}
    worst = max(ratios, key=ratios.get)
    print(f"They take {geometric_mean(ratios.values()):.3f} times as long as specialised ones,")
    print(f"and at worst {ratios[worst]:.3f}, on rows of {worst}.")


if __name__ == "__main__":
    with testing.isolated_cache():
        main()
