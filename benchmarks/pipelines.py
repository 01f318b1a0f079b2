"""Image pipelines in index notation, each with the same function in plain PyTorch."""

import torch.nn.functional as F

from fuser_dsl import FusionDefinition, ops

GAUSSIAN = [0.0044, 0.054, 0.242, 0.3992, 0.242, 0.054, 0.0044]


def pipeline(*ranks):
    """Turns a function of tensors into one that returns a fresh definition."""

    def decorate(function):
        def define():
            with FusionDefinition() as fd:
                inputs = [fd.define_tensor([-1] * rank, contiguity=True) for rank in ranks]
                fd.add_output(function(*inputs).named("out"))
            return fd

        return define

    return decorate


def stage(name, source, shrink, element):
    """A stage that is `shrink` rows and columns smaller than `source`."""
    rows, columns = source.shape()[-2:]
    return ops.compute((rows - shrink[0], columns - shrink[1]), element, name=name)


def shifted(t, y, x, shrink):
    return t[..., y : t.shape[-2] - shrink[0] + y, x : t.shape[-1] - shrink[1] + x]


def total(terms):
    first, *rest = terms
    return sum(rest, first)


@pipeline(2)
def blur(image):
    across = stage(
        "blur_x", image, (0, 2), lambda y, x: total(image[y, x + k] for k in range(3)) / 3
    )
    return stage(
        "blur_y", across, (2, 0), lambda y, x: total(across[y + k, x] for k in range(3)) / 3
    )


def blur_torch(image):
    across = total(shifted(image, 0, k, (0, 2)) for k in range(3)) / 3
    return total(shifted(across, k, 0, (2, 0)) for k in range(3)) / 3


def luminance(red, green, blue):
    return 0.299 * red + 0.587 * green + 0.114 * blue


def gray_of(rgb):
    return stage("gray", rgb, (0, 0), lambda y, x: luminance(*(rgb[c, y, x] for c in range(3))))


@pipeline(3)
def unsharp(rgb):
    gray, taps = gray_of(rgb), list(enumerate(GAUSSIAN))
    down = stage("blur_y", gray, (6, 0), lambda y, x: total(w * gray[y + k, x] for k, w in taps))
    soft = stage("blur_x", down, (0, 6), lambda y, x: total(w * down[y, x + k] for k, w in taps))
    ratio = stage("ratio", soft, (0, 0), lambda y, x: 2 - soft[y, x] / gray[y + 3, x + 3])
    return ops.compute((3, *ratio.shape()), lambda c, y, x: ratio[y, x] * rgb[c, y + 3, x + 3])


def unsharp_torch(rgb):
    gray, taps = luminance(*rgb), list(enumerate(GAUSSIAN))
    down = total(w * shifted(gray, k, 0, (6, 0)) for k, w in taps)
    soft = total(w * shifted(down, 0, k, (0, 6)) for k, w in taps)
    return (2 - soft / shifted(gray, 3, 3, (6, 6))) * shifted(rgb, 3, 3, (6, 6))


def sobel(at):
    """The gradient along the second index of `at`, from a 3 x 3 neighbourhood."""
    return (at(0, 2) - at(0, 0) + 2 * (at(1, 2) - at(1, 0)) + at(2, 2) - at(2, 0)) * (1 / 12)


def box(at):
    return total(at(j, i) for j in range(3) for i in range(3))


def response(xx, yy, xy):
    return xx * yy - xy * xy - 0.04 * (xx + yy) * (xx + yy)


@pipeline(3)
def harris(rgb):
    gray = gray_of(rgb)
    dx = stage("dx", gray, (2, 2), lambda y, x: sobel(lambda j, i: gray[y + j, x + i]))
    dy = stage("dy", gray, (2, 2), lambda y, x: sobel(lambda i, j: gray[y + j, x + i]))
    products = (dx * dx).named("xx"), (dy * dy).named("yy"), (dx * dy).named("xy")

    def corner(y, x):
        return response(*(box(lambda j, i, p=p: p[y + j, x + i]) for p in products))

    return stage("corners", dx, (2, 2), corner)


def harris_torch(rgb):
    gray = luminance(*rgb)
    dx = sobel(lambda j, i: shifted(gray, j, i, (2, 2)))
    dy = sobel(lambda i, j: shifted(gray, j, i, (2, 2)))
    products = dx * dx, dy * dy, dx * dy
    return response(*(box(lambda j, i, p=p: shifted(p, j, i, (2, 2))) for p in products))


def diffused(at):
    return at(1, 1) + 0.1 * (at(0, 1) + at(2, 1) + at(1, 0) + at(1, 2) - 4 * at(1, 1))


@pipeline(2)
def heat(plate):
    """Two steps, with insulated edges."""

    def step(name, before):
        edged = ops.repeat_edge(before)
        return stage(
            name, before, (0, 0), lambda y, x: diffused(lambda j, i: edged[y + j - 1, x + i - 1])
        )

    return step("after", step("halfway", plate))


def heat_torch(plate):
    for _ in range(2):
        edged = F.pad(plate[None], (1, 1, 1, 1), mode="replicate")[0]
        plate = diffused(lambda j, i, edged=edged: shifted(edged, j, i, (2, 2)))
    return plate


@pipeline(2)
def max_pool(image):
    """Of rectified values, over 3 x 3 windows at a stride of 2."""
    rectified, j, i = ops.relu(image).named("rectified"), ops.reduce_axis(3), ops.reduce_axis(3)
    shape = [(size - 1) // 2 for size in image.shape()]
    return ops.compute(shape, lambda y, x: ops.max(rectified[2 * y + j, 2 * x + i], [j, i]))


def max_pool_torch(image):
    return F.max_pool2d(image.relu()[None], 3, 2)[0]


@pipeline(3, 4)
def convolution(image, weights):
    centred = (image - 0.5).named("centred")
    filters, channels, height, width = weights.shape()
    c, j, i = map(ops.reduce_axis, (channels, height, width))
    shape = filters, image.size(1) - height + 1, image.size(2) - width + 1
    return ops.compute(
        shape, lambda f, y, x: ops.sum(centred[c, y + j, x + i] * weights[f, c, j, i], [c, j, i])
    )


def convolution_torch(image, weights):
    return F.conv2d(image[None] - 0.5, weights)[0]


# name: the definition, the same in PyTorch, and the shapes of its inputs for a given image
PIPELINES = {
    "blur": (blur, blur_torch, lambda *image: [image]),
    "unsharp": (unsharp, unsharp_torch, lambda *image: [(3, *image)]),
    "harris": (harris, harris_torch, lambda *image: [(3, *image)]),
    "heat": (heat, heat_torch, lambda *image: [image]),
    "max_pool": (max_pool, max_pool_torch, lambda *image: [image]),
    "convolution": (convolution, convolution_torch, lambda *image: [(2, *image), (4, 2, 3, 3)]),
}
