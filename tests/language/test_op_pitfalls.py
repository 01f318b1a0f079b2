"""Inputs on which fusion compilers are known to go wrong."""

from math import inf, nan, pi

import pytest
import torch
from language_support import ar, declared, run, same
from torch.nn import functional as F

from fuser_dsl import DataType, ops


@pytest.fixture(params=[1, 1367], ids=["small", "wide"])
def tiled(request, device):
    """Makes a tensor, and can repeat its last axis until kernels use vectors and many blocks."""

    def make(values, dtype=torch.float32):
        x = torch.tensor(values, dtype=dtype, device=device)
        return x.repeat(*[1] * (x.ndim - 1), request.param)

    return make


def test_max_and_min_keep_nan_and_start_from_infinity(tiled):
    x = tiled([[nan, 1, 2], [1, nan, 2], [1, 2, nan], [1, 2, 3], [-inf] * 3, [inf] * 3])
    top, bottom = run(lambda x: [ops.max(x, 1), ops.min(x, 1)], x)
    same(top.cpu(), torch.tensor([nan, nan, nan, 3, -inf, inf]))
    same(bottom.cpu(), torch.tensor([nan, nan, nan, 1, -inf, inf]))


def test_special_values_survive_elementwise_ops(tiled):
    def function(a, b, half, c, wide):
        there_and_back = ops.cast(ops.cast(c, DataType.Half), DataType.Float)
        clamped = ops.clamp(a, 2, None) * 0.5
        return clamped, ops.tanh(b), ops.eq(half, -inf), there_and_back, ops.sin(wide * pi)

    given = [[inf, 0, 3], [nan, -100, 100], [-inf, 1, 0], [1.0001, 2049, 70000], [1, 1, 1]]
    dtypes = [torch.float32, torch.float32, torch.half, torch.float32, torch.double]
    *outputs, sine = run(function, *map(tiled, given, dtypes))
    expected = tiled([inf, 1, 1.5]), tiled([nan, -1, 1]), tiled([1, 0, 0], torch.bool)
    same(outputs, [*expected, tiled([1, 2048, inf])])
    same(sine, tiled([1.2246467991473532e-16] * 3, torch.double), rtol=1e-6, atol=0)


def test_softmax_of_masked_rows(tiled):
    x = tiled([[-inf, -inf, 0, 0], [-inf] * 4])
    same(run(lambda x: [ops.softmax(x, 1), ops.logsumexp(x, 1)], x), [x.softmax(1), x.logsumexp(1)])


def test_variance_about_a_large_mean(device):
    x = 1e5 + torch.tensor([-1.0, 0, 1], device=device).repeat(1024)
    for variance in run(lambda x: [ops.var(x, [0], 0), ops.var_mean(x, [0], 0)[0]], x):
        assert variance.item() == pytest.approx(2 / 3, rel=2e-3)


@pytest.mark.parametrize(
    ("dtype", "count"), [(torch.half, 4096), (torch.bfloat16, 1024), (torch.float32, 2**25)]
)
def test_long_sums_lose_nothing(dtype, count, device):
    assert run(ops.sum, torch.ones(1, dtype=dtype, device=device).expand(count)).item() == count


@pytest.mark.parametrize("static", [False, True])
def test_empty_tensors(static, device):
    def function(a, b, c, d):
        folds = ops.sum(b, 1), ops.mean(b, 1), ops.max(b, 1), *ops.var_mean(b, 1)
        return ops.sum(a, 1), *folds, ops.softmax(c), d + 1

    given = [torch.empty(shape, device=device) for shape in [(2, 3, 0), (2, 0), (0,), (1, 0, 3)]]
    folds = [torch.full([2], x, device=device) for x in (0.0, nan, -inf, nan, nan)]
    same(run(function, *given, static=static), [given[1], *folds, *given[2:]])


def test_reductions_of_no_axes_and_of_expanded_ones(device):
    three, twos = torch.tensor(3.0, device=device), torch.tensor(2.0, device=device).expand(4, 3)

    def function(three, twos):
        repeated = ops.expand(three, [4, 3])
        return ops.sum(three, 0, True), ops.sum(twos, 0), ops.prod(repeated, 0), ops.argmax(three)

    assert [y.tolist() for y in run(function, three, twos)] == [3, [8] * 3, [81] * 3, 0]


def test_one_fusion_on_awkward_layouts(device):
    fd = declared(lambda x: x * 2 + 1, ar(2, 2))
    views = [
        ar(8, 8, device=device),
        ar(8, 8, device=device).T,
        ar(65, device=device)[1:].view(8, 8),
        ar(2, 9, device=device)[:, :8],
        ar(300, 1025, device=device)[:, :1024],
        ar(3, 4, device=device)[:, :2].T,
        *(ar(5, device=device).as_strided((1, 5), (stride, 1)) for stride in (5, 1, 99)),
    ]
    for x in views:
        same(fd.execute([x])[0], x * 2 + 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.half])
def test_slices_of_odd_rows_and_channels(dtype, device):
    rows = ar(2, 9, device=device).to(dtype)
    image = ar(2, 5, 2, 2, device=device).to(dtype, memory_format=torch.channels_last)[:, :4]
    doubled, shifted = run(lambda x, y: [x[:, :8] * 2, y + 1], rows, image)
    assert doubled[1].tolist() == list(range(18, 33, 2))
    assert shifted[0, :, 0, 1].tolist() == [2, 6, 10, 14]


def test_integer_division_rounds_as_named_and_never_traps(tiled):
    a, b = (
        tiled([7, -7, 7, -7, -(2**31), 1], torch.int32),
        tiled([2, 2, -2, -2, -1, 0], torch.int32),
    )
    outputs = run(lambda a, b: [a // b, a % b, ops.fmod(a, b), ops.div(a, b)], a, b)
    assert [y[-6:-1].tolist() for y in outputs] == [
        [3, -4, -4, 3, -(2**31)],
        [1, 1, -1, -1, 0],
        [1, -1, 1, -1, 0],
        [3, -3, -3, 3, -(2**31)],
    ]


def test_the_index_width_follows_the_output():
    def width(n):
        args = [torch.empty(s, dtype=torch.uint8, device="meta") for s in ((n, 1), (1, n))]
        return fd.explain(args, "cpu").kernels[0]._launch.variant.program.index_dtype

    fd = declared(ops.add, *(torch.ones(s, dtype=torch.uint8) for s in ((8, 1), (1, 8))))
    assert (width(8), width(46341)) == (DataType.Int32, DataType.Int)


@pytest.mark.parametrize("static", [False, True])
def test_slices_are_clipped_and_pieces_may_be_empty(static, device):
    def function(v, x):
        rotated = ops.cat([-x[:, 2:], x[:, :2], x[:, :0]], 1)
        return ops.slice(v, [2], [9]), ops.slice(v, [7], [9]), v[-9:2], rotated

    outputs = run(function, ar(5, device=device), ar(2, 4, device=device), static=static)
    assert [y.tolist() for y in outputs] == [
        [2, 3, 4],
        [],
        [0, 1],
        [[-2, -3, 0, 1], [-6, -7, 4, 5]],
    ]


def test_padding_inside_a_split_reduction(device):
    x = torch.ones(4099, device=device)
    fd = declared(lambda x: ops.sum(ops.pad(x, [1, 2], 5).named("padded")).named("total"), x)
    assert fd.execute([x])[0].item() == 4114
    fd["total"].split(0, 64).rfactor([0])
    fd["padded"].compute_inline()
    assert fd.execute([x])[0].item() == 4114


def test_slice_bounds_and_pad_widths_given_at_each_call(device):
    x = ar(7, device=device)
    fd = declared(lambda x, a, b: [ops.slice(x, [a], [b]) + 1, ops.pad(x, [a, b])], x, 1, 1)
    for a, b in [(1, 4), (-3, 99), (2, -1)]:
        same(fd.execute([x, a, b]), [x[a:b] + 1, F.pad(x, [a, b])])


def test_a_slice_of_one_element_broadcasts(device):
    x = ar(3, 4, device=device)
    same(run(lambda x: x - x[:, :1] * x[-1:], x), x - x[:, :1] * x[-1:])


def test_indices_out_of_range_stay_inside_the_tensor(device):
    memory = torch.full([12], nan, device=device)
    x = memory[4:8].copy_(ar(4))
    i = torch.tensor([0, -1, -4, -5, 4, 2**62, -(2**63)], device=device)

    def function(x, i):
        return ops.gather(x, i, 0), ops.index_select(x, i, 0), ops.scatter(x, i[3:5], 9, 0)

    assert [y.tolist() for y in run(function, x, i)] == [*[[0, 3, 0, 0, 3, 3, 0]] * 2, [9, 1, 2, 9]]
