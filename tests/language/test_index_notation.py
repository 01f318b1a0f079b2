"""`ops.compute`: what it computes, and which reads it refuses."""

import pytest
import torch
from language_support import ar, declared, run, same
from torch.nn import functional as F

from fuser_dsl import DataType, DefinitionError, FusionDefinition, InputError, ops


def blur(image):
    rows, cols = image.shape()
    across = ops.compute(
        (rows, cols - 2),
        lambda y, x: (image[y, x] + image[y, x + 1] + image[y, x + 2]) / 3,
        "blur_x",
    )
    return ops.compute(
        (rows - 2, cols - 2), lambda y, x: sum(across[y + k, x] for k in range(3)) / 3
    )


def test_a_blur_has_loops_named_after_its_indices(device):
    image = torch.rand(9, 21, device=device)
    fd = declared(blur, image)
    assert fd["blur_x"].loop_names == ("y", "x")
    same(fd.execute([image])[0], F.avg_pool2d(image[None], 3, 1)[0])
    with pytest.raises(InputError, match="cannot be negative, and one is -1"):
        fd.execute([image[:, :1]])


def test_a_product_is_one_reduction_whose_inner_sizes_are_checked(device):
    def product(a, b):
        k = ops.reduce_axis(a.size(1), name="k")
        shape = a.size(0), b.size(1)
        return ops.compute(shape, lambda i, j: ops.sum(a[i, k] * b[k, j], k), name="product")

    a, b = ar(3, 5, device=device), ar(5, 4, device=device)
    fd = declared(product, a, b)
    assert fd["product"].loop_names == ("i", "j", "k") and len(fd.tensors()) == 3
    same(fd.execute([a, b])[0], a @ b)
    with pytest.raises(InputError, match=r"index k runs from 0 to 4, but axis 0 of .* has size 4"):
        fd.execute([a, b[:4]])


def test_reductions_over_several_axes_and_inside_expressions(device):
    def function(image, weight, bias):
        rows, cols = image.shape()
        u, v, w = ops.reduce_axis(2), ops.reduce_axis(2), ops.reduce_axis((-1, 2))
        pooled = ops.compute(
            (rows // 2, cols // 2), lambda y, x: ops.max(image[2 * y + u, 2 * x + v], [u, v])
        )
        padded = ops.constant_edge(image)
        filtered = ops.compute(
            (rows, cols), lambda y, x: ops.relu(ops.sum(padded[y, x + w] * weight[w + 1], w) + bias)
        )
        return pooled, ops.softmax(filtered)

    image, weight, bias = (torch.randn(shape, device=device) for shape in [(5, 7), (3,), ()])
    filtered = F.conv1d(image[:, None], weight[None, None], bias[None], padding=1)[:, 0].relu()
    same(run(function, image, weight, bias), [F.max_pool2d(image[None], 2)[0], filtered.softmax(1)])


def test_edges(device):
    def function(image):
        edges = ops.constant_edge(image, 7), ops.repeat_edge(image), ops.mirror_edge(image)
        shape = [size + 4 for size in image.shape()]
        return [ops.compute(shape, lambda y, x, edge=edge: edge[y - 2, x - 2]) for edge in edges]

    image = ar(3, 5, device=device)
    fd = declared(function, image)
    modes = [("constant", 7), ("replicate", None), ("reflect", None)]
    same(fd.execute([image]), [F.pad(image[None], [2] * 4, *mode)[0] for mode in modes])
    with pytest.raises(InputError, match="runs from -2 to 3"):
        fd.execute([image[:2]])


# Each is the element at i, of v with n elements, in our terms and then in Python's.
SAFE = [
    (lambda v, n, i, j: v[n - 1 - i], lambda v, n, i, j: v[n - 1 - i]),
    (lambda v, n, i, j: v[(i + 3) % n] + v[i // 2], lambda v, n, i, j: v[(i + 3) % n] + v[i // 2]),
    (lambda v, n, i, j: v[0] + v[-1] * i, lambda v, n, i, j: v[0] + v[-1] * i),
    (lambda v, n, i, j: v[ops.clamp(i - 2, 0, n - 1)], lambda v, n, i, j: v[max(i - 2, 0)]),
    (lambda v, n, i, j: v[abs(i - 1)], lambda v, n, i, j: v[abs(i - 1)]),
    (lambda v, n, i, j: v[ops.where(i < 1, i, i - 1)], lambda v, n, i, j: v[max(i - 1, 0)]),
    (lambda v, n, i, j: ops.where(i == 0, 9, v[i - 1]), lambda v, n, i, j: v[i - 1] if i else 9),
    (
        lambda v, n, i, j: ops.where((i < 1) | (i >= n - 1), v[i], v[i - 1] * v[i + 1]),
        lambda v, n, i, j: v[i - 1] * v[i + 1] if 0 < i < n - 1 else v[i],
    ),
    (
        lambda v, n, i, j: ops.where((i < n // 2) & ~(i < 1), v[2 * i - 1], 0),
        lambda v, n, i, j: v[2 * i - 1] if 1 <= i < n // 2 else 0,
    ),
    (
        lambda v, n, i, j: v[ops.clamp(j[i], 0, n - 1)] + v[j[i] % n] + v[j[i] & 3],
        lambda v, n, i, j: v[min(max(j[i], 0), n - 1)] + v[j[i] % n] + v[j[i] & 3],
    ),
    (
        lambda v, n, i, j: ops.where((j[i] >= 0) & (j[i] < n), v[j[i]], -1),
        lambda v, n, i, j: v[j[i]] if 0 <= j[i] < n else -1,
    ),
    (lambda v, n, i, j: ops.repeat_edge(v)[j[i]], lambda v, n, i, j: v[min(max(j[i], 0), n - 1)]),
    (
        lambda v, n, i, j: ops.constant_edge(v, 5)[i + j[i]],
        lambda v, n, i, j: v[i + j[i]] if 0 <= i + j[i] < n else 5,
    ),
]


@pytest.mark.parametrize("static", [False, True])
def test_indices_that_stay_in_range(static, device):
    values, indices = [3.0, 1, 4, 1, 5, 9, 2], [6, -1, 2, 700, 0, -3, 7]

    def function(v, j):
        return [ops.compute(v.shape(), lambda i, f=f: f(v, v.size(0), i, j)) for f, _ in SAFE]

    given = torch.tensor(values, device=device), torch.tensor(indices, device=device)
    expected = [[f(values, 7, i, indices) for i in range(7)] for _, f in SAFE]
    assert [y.tolist() for y in run(function, *given, static=static)] == expected


def test_a_shift_given_at_each_call():
    fd = declared(lambda v, shift: ops.compute([3], lambda i: v[i + shift]), ar(5), 0)
    assert fd.execute([ar(5), 2])[0].tolist() == [2, 3, 4]
    for shift in (-1, 3):
        with pytest.raises(InputError, match=f"runs from {shift} to {shift + 2}"):
            fd.execute([ar(5), shift])


def test_a_byte_indexes_a_table_of_256_as_it_is():
    table, image = ar(256), torch.tensor([0, 255, 7], dtype=torch.uint8)
    assert run(lambda t, b: ops.compute(b.shape(), lambda i: t[b[i]]), table, image).tolist() == [
        0,
        255,
        7,
    ]


@pytest.mark.parametrize("size", [-1, 8])
@pytest.mark.parametrize(
    ("element", "message"),
    [
        (lambda v, j, i: v[i + 1], r"index i \+ 1 runs from 1 to (8|v.size\(0\)), but axis 0 of v"),
        (lambda v, j, i: v[i - 1], "index i - 1 runs from -1 to"),
        (lambda v, j, i: v[2 * i], r"index 2 \* i runs from 0 to"),
        (lambda v, j, i: v[j[i]], "runs from -9223372036854775808"),
        (lambda v, j, i: v[ops.maximum(j[i], 0)], "runs from 0 to 9223372036854775807"),
        (lambda v, j, i: ops.where(i > 0, v[i - 2], 0), "runs from -1 to"),
        (lambda v, j, i: ops.where(i > 0, 0, v[i - 1]), "runs from -1 to"),
        (lambda v, j, i: ops.where((i > 0) | (j[i] > 0), v[i - 1], 0), "runs from -1 to"),
        (lambda v, j, i: ops.where(v[i] > 0, v[i + 1], 0), "runs from 1 to"),
        (lambda v, j, i: v[i / 2], "Divide with //"),
        (lambda v, j, i: v[i, i], "takes 1 indices"),
        (lambda v, j, i: v + i, "whole tensor"),
        (lambda v, j, i: v[i] if i > 0 else 0, "ops.where"),
        (lambda v, j, i: v[max(i - 1, 0)], "ops.maximum"),
        (lambda v, j, i: v[ops.reduce_axis(2, "k")], "k has no value here"),
        (lambda v, j, i: ops.sum(v[i], i), "from ops.reduce_axis"),
        (lambda v, j, i: None, "expected a number"),
    ],
)
def test_refusals(element, message, size):
    with FusionDefinition() as fd:
        v = fd.define_tensor([size], name="v")
        j = fd.define_tensor([size], dtype=DataType.Int)
        with pytest.raises(DefinitionError, match=message):
            ops.compute(v.shape(), lambda i: element(v, j, i))
    assert len(fd.tensors()) == 2


def test_the_function_must_fit_the_shape():
    with FusionDefinition(), pytest.raises(DefinitionError, match=r"2 axes, .* takes \(i\)"):
        ops.compute((2, 2), lambda i: i)
