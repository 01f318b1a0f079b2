"""Races image pipelines: against Halide on the CPU, and against torch.compile on a GPU.

    python benchmarks/stencils.py [--device cpu] [--tune SECONDS] [NAME ...]

Halide (`pip install halide`) runs twice: under its Adams2019 autoscheduler, and with every stage
inlined into a vectorized, parallel output. The faster of the two is the rival.
"""

import argparse
import warnings
from pathlib import Path
from statistics import geometric_mean

import torch
from pipelines import GAUSSIAN, PIPELINES, box, luminance, response, sobel, total

from fuser_dsl import settings, tuning
from fuser_dsl.runtime import timing

IMAGE = 1536, 2560
MARGIN = 64


def in_halide(name, image):
    """The same pipeline. Halide's indices run from the innermost axis outward."""
    import halide as hl

    x, y, c, f32 = hl.Var("x"), hl.Var("y"), hl.Var("c"), hl.f32

    def func(value, *indices):
        stage = hl.Func()
        stage[indices or (x, y)] = value
        return stage

    if name == "blur":
        across = func(total(image[x + k, y] for k in range(3)) / 3)
        return func(total(across[x, y + k] for k in range(3)) / 3)
    gray = func(luminance(*(image[x, y, channel] for channel in range(3))))
    if name == "unsharp":
        down = func(total(f32(w) * gray[x, y + k] for k, w in enumerate(GAUSSIAN)))
        soft = func(total(f32(w) * down[x + k, y] for k, w in enumerate(GAUSSIAN)))
        ratio = func(2 - soft[x, y] / gray[x + 3, y + 3])
        return func(ratio[x, y] * image[x + 3, y + 3, c], x, y, c)
    dx = func(sobel(lambda j, i: gray[x + i, y + j]))
    dy = func(sobel(lambda i, j: gray[x + i, y + j]))
    products = [func(a[x, y] * b[x, y]) for a, b in ((dx, dx), (dy, dy), (dx, dy))]
    return func(response(*(box(lambda j, i, p=p: p[x + i, y + j]) for p in products)))


def halide_rivals(name, source, shape):
    import halide as hl

    hl.load_plugin(str(next(Path(hl.__file__).parent.rglob("libautoschedule_adams2019.so"))))
    warnings.filterwarnings("ignore", "The floating-point value")  # it is rounded to float32
    target, threads = hl.get_host_target(), str(torch.get_num_threads())

    # The autoscheduler's tiles may read past the image, so it gets a margin, outside the timing.
    memory = torch.nn.functional.pad(source, [MARGIN] * 4, value=1).numpy()
    padded = hl.Buffer(memory)
    padded.set_min([-MARGIN, -MARGIN, 0][: source.ndim])

    def rival(automatic):
        image = hl.ImageParam(hl.Float(32), source.ndim)
        out = in_halide(name, image)
        if automatic:
            image.set_estimates([(0, n) for n in reversed(source.shape)])
            out.set_estimates([(0, n) for n in reversed(shape)])
            chosen = hl.AutoschedulerParams("Adams2019", {"parallelism": threads})
            hl.Pipeline(out).apply_autoscheduler(target, chosen)
        else:
            x, y = out.args()[:2]
            out.vectorize(x, 16).parallel(y, 16)
        compiled = out.compile_to_callable([image], target)

        def run(_):
            result = torch.empty(shape)
            compiled(padded, hl.Buffer(result.numpy()))
            return result

        return run

    return {"Halide, Adams2019": rival(True), "Halide, inlined": rival(False)}


def ours(fd, mode):
    def run(*args):
        settings.tuning_override.set(mode)
        return fd.execute(args)[0]

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["blur", "unsharp", "harris"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tune", type=float, default=20, metavar="SECONDS")
    options = parser.parse_args()
    speedups = {"heuristic": [], "tuned": []}
    for name in options.names:
        define, function, shapes = PIPELINES[name]
        args = [torch.rand(shape, device=options.device) + 0.5 for shape in shapes(*IMAGE)]
        exact = function(*(x.double() for x in args))
        settings.tuning_override.set(None)
        if options.tune:
            tuning.tune(define(), args, seconds=options.tune)
        if options.device == "cpu":
            theirs = halide_rivals(name, args[0], exact.shape)
        else:
            theirs = {"torch.compile": torch.compile(function, dynamic=False)}
        rivals = {"heuristic": ours(define(), "off"), "tuned": ours(define(), "on"), **theirs}
        for rival in rivals.values():
            assert (rival(*args) - exact).norm() < 1e-5 * exact.norm()
        timings = timing.race(rivals, args, traffic=timing.traffic(args, exact.float()), rounds=15)
        print(name, *(f"\n  {rival:<20}{taken}" for rival, taken in timings.items()), flush=True)
        for mode, found in speedups.items():
            found.append(min(timings[rival].seconds for rival in theirs) / timings[mode].seconds)
    for mode, found in speedups.items():
        print(f"{mode}: {geometric_mean(found):.2f}x the faster rival (geometric mean)")


if __name__ == "__main__":
    main()
