"""Random attention, written as plain PyTorch, with random masks and changes to the scores."""

import random
from dataclasses import dataclass
from math import inf

import torch

# Each takes the scores, the positions of the rows and of the keys, and a tensor like the scores.
CHANGES = {
    "none": lambda s, i, j, extra: s,
    "soft cap": lambda s, i, j, extra: torch.tanh(s / 3) * 3,
    "distance": lambda s, i, j, extra: s - 0.05 * (i - j).abs(),
    "bias": lambda s, i, j, extra: s + extra,
}
# Each also takes a length for each sequence. No row is wholly masked.
MASKS = {
    "none": lambda s, i, j, extra, lengths: s,
    "causal": lambda s, i, j, extra, lengths: s.masked_fill(i < j, -inf),
    "tril": lambda s, i, j, extra, lengths: s.masked_fill(_ones(s).tril() == 0, -inf),
    "tril of truths": lambda s, i, j, extra, lengths: s.where(_ones(s).bool().tril(), -inf),
    "window": lambda s, i, j, extra, lengths: torch.where((j <= i) & (i - j < 50), s, -inf),
    "band": lambda s, i, j, extra, lengths: s + torch.where((i - j).abs() <= 40, 0.0, -inf),
    "finite": lambda s, i, j, extra, lengths: s.masked_fill(j > i + 3, -1e9),
    "lengths": lambda s, i, j, extra, lengths: s.masked_fill(j >= lengths, -inf),
    "tensor": lambda s, i, j, extra, lengths: s.masked_fill((extra > 0) & (j > 0), -inf),
}


def _ones(scores):
    return torch.ones(scores.shape[-2:], device=scores.device)


@dataclass(frozen=True)
class Case:
    rows: int
    keys: int
    features: int = 64
    heads: int = 2
    sharing: int = 1  # heads that have one head of keys
    change: str = "none"
    mask: str = "none"
    heads_inside: bool = False  # the operands lie as [batch, length, head, feature]
    dtype: torch.dtype = torch.bfloat16

    @staticmethod
    def drawn(seed, most, dtypes=(torch.bfloat16, torch.float16)):
        draw = random.Random(seed)
        rows = draw.choice([draw.randint(2, most), draw.randint(2, most), draw.randint(1, 4)])
        keys, sharing = draw.choice([rows, draw.randint(rows, most)]), draw.choice([1, 1, 2])
        shape = rows, max(2, keys), draw.choice([64, 128, 64, 128, 32, 96]), 2, sharing
        kind = draw.choice(list(CHANGES)), draw.choice(list(MASKS)), draw.random() < 0.5
        return Case(*shape, *kind, draw.choice(dtypes))

    def arguments(self, device="cpu", batch=2):
        def heads(count, length):
            shape = (length, count) if self.heads_inside else (count, length)
            made = torch.randn(batch, *shape, self.features, device=device).to(self.dtype)
            return made.transpose(1, 2) if self.heads_inside else made

        return [
            heads(self.heads, self.rows),
            *(heads(self.heads // self.sharing, self.keys) for _ in range(2)),
            torch.randn(self.heads, self.rows, self.keys, device=device),
            torch.randint(1, self.keys + 1, (batch, 1, 1, 1), device=device),
        ]

    def function(self, q, k, v, extra, lengths):
        k, v = (x.repeat_interleave(self.sharing, 1) if self.sharing > 1 else x for x in (k, v))
        wide = torch.promote_types(q.dtype, torch.float32)
        scores = (q @ k.mT).to(wide) * q.shape[-1] ** -0.5
        i, j = (torch.arange(x.shape[-2], device=q.device) for x in (q, k))
        scores = CHANGES[self.change](scores, i[:, None], j, extra)
        scores = MASKS[self.mask](scores, i[:, None], j, extra, lengths)
        return scores.softmax(-1).to(v.dtype) @ v

    def check(self, args, result):
        expected = self.function(*(x.double() if x.is_floating_point() else x for x in args))
        error = 2 * torch.finfo(self.dtype).eps + 1e-5
        torch.testing.assert_close(result.double(), expected, rtol=error, atol=error)

    def check_gradients(self, args, function):
        def step(run, q, k, v, *rest):
            leaves = [x.detach().requires_grad_() for x in (q, k, v)]
            result = run(*leaves, *rest)
            return result, *torch.autograd.grad(result, leaves, q)

        precise = (x.double() if x.is_floating_point() else x for x in args)
        error = 4 * torch.finfo(self.dtype).eps + 1e-5
        for ours, exact in zip(step(function, *args), step(self.function, *precise), strict=True):
            assert (ours - exact).abs().max() <= error * max(1, exact.abs().max())
