"""Random products with random epilogues, layouts and params, for any machine that runs kernels."""

import random
from dataclasses import dataclass, replace

import torch
from torch.nn import functional

from fuser_dsl import FusionDefinition, ScheduleError, lowering, ops
from fuser_dsl.planning import registry

# Each takes the library of ops, the product, a second one, a bias, and a tensor like the product.
EPILOGUES = {
    "none": lambda o, y, z, bias, like: [y],
    "bias": lambda o, y, z, bias, like: [o.silu(y + bias)],
    "residual": lambda o, y, z, bias, like: [y * 0.5 + like],
    "both": lambda o, y, z, bias, like: [y, o.tanh(y - bias)],
    "gated": lambda o, y, z, bias, like: [o.silu(y) * z],
    "row sums": lambda o, y, z, bias, like: [o.sum(y * like, [-1]) / 16],
    "row peaks": lambda o, y, z, bias, like: [y + bias, o.peak(y)],
}


class _Ours:
    silu, tanh, sum = staticmethod(ops.silu), staticmethod(ops.tanh), staticmethod(ops.sum)
    peak = staticmethod(lambda y: ops.max(y, [-1]))


class _Theirs:
    silu, tanh, sum = staticmethod(functional.silu), torch.tanh, torch.sum
    peak = staticmethod(lambda y: y.amax(-1))


@dataclass(frozen=True)
class Case:
    m: int
    n: int
    k: int
    batch: tuple = ()
    shared_weights: bool = False
    transposed: tuple = (False, False)
    epilogue: str = "none"
    dtype: torch.dtype = torch.bfloat16
    output: torch.dtype = torch.bfloat16

    @staticmethod
    def drawn(seed, most, dtypes=(torch.bfloat16, torch.float16)):
        draw = random.Random(seed)
        m, n, k = (8 * draw.randint(1, most // 8) for _ in range(3))
        transposed, dtype = (draw.random() < 0.5, draw.random() < 0.5), draw.choice(dtypes)
        m = m if transposed[0] else draw.choice([m, m - draw.randrange(8), draw.randint(1, 4)])
        batch, output = (
            draw.choice([(), (), (2,), (3,)]),
            draw.choice([dtype, dtype, torch.float32]),
        )
        epilogue = draw.choice(list(EPILOGUES))
        return Case(m, n, k, batch, draw.random() < 0.5, transposed, epilogue, dtype, output)

    def arguments(self, device="cpu"):
        def matrix(batch, rows, columns, transposed, scale=1.0):
            shape = (*batch, columns, rows) if transposed else (*batch, rows, columns)
            made = (torch.randn(shape, device=device) * scale).to(self.dtype)
            return made.mT if transposed else made

        weights = () if self.shared_weights else self.batch, self.k, self.n, self.transposed[1]
        return [
            matrix(self.batch, self.m, self.k, self.transposed[0]),
            *(matrix(*weights, self.k**-0.5) for _ in range(2)),
            matrix((), 1, self.n, False)[0],
            matrix(self.batch, self.m, self.n, False),
        ]

    def definition(self, args):
        with FusionDefinition() as fd:
            x, v, w, *rest = (fd.define_tensor([-1] * a.ndim, dtype=a.dtype) for a in args)
            for y in EPILOGUES[self.epilogue](_Ours, ops.matmul(x, v), ops.matmul(x, w), *rest):
                fd.add_output(ops.cast(y, self.output))
        return fd

    def check(self, args, results):
        x, v, w, *rest = (a.double() for a in args)
        expected = EPILOGUES[self.epilogue](_Theirs, x @ v, x @ w, *rest)
        error = 4 * torch.finfo(self.dtype).eps + 1e-5
        error *= max(1, self.n**0.5 / 16) if self.epilogue == "row sums" else 1
        for ours, theirs in zip(results, expected, strict=True):
            torch.testing.assert_close(ours.double(), theirs, rtol=error, atol=2 * error)


def scheduled(fd, args, target, seed=None, name="matmul"):
    """A schedule and its problem: the heuristic's, or else with params drawn from the space."""
    scheduler = registry.schedulers()[name]
    problem = replace(fd._problem(args, target), math=fd._needed())
    if reason := registry.refusal(scheduler, problem):
        raise ScheduleError(reason)
    draw, suggested = random.Random(seed), scheduler.suggest(problem)
    for _ in range(20 * (seed is not None)):
        point = {name: draw.choice(x[:7]) for name, x in scheduler.space(problem).items()}
        schedule = scheduler.apply(problem, replace(suggested, **point))
        try:
            lowering.lower(schedule, problem)
        except ScheduleError as error:
            assert "bytes of shared memory" in str(error) or "the limit is" in str(error), error
        else:
            return schedule, problem
    return scheduler.apply(problem, suggested), problem
