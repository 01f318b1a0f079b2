"""What each view says, as text and in a notebook."""

import pickle
import random
import subprocess
import sys
from itertools import combinations, pairwise, product
from xml.etree import ElementTree

import pytest
import torch
from IPython.core.formatters import DisplayFormatter

import fuser_dsl
from fuser_dsl import FusionDefinition, InputError, ScheduleError, ops
from fuser_dsl.display import drawing, graph, layout, timings
from fuser_dsl.store.records import Trial

HOSTILE = "<b>&\"'</pre>"
SVG = "{http://www.w3.org/2000/svg}"


def shown(value):
    return DisplayFormatter().format(value)[0]


def text_of(markup):
    return "".join(ElementTree.fromstring(f"<div>{markup}</div>").itertext())


def exponential(*shape):
    with FusionDefinition() as fd:
        y = ops.exp(fd.define_tensor(shape, name="x")).named("y")
        fd.add_output(y)
    return fd, y


def cells(view):
    return [list(map(int, row.split())) for row in view.splitlines()[1:]]


def test_an_axis_tree_follows_merges_and_splits():
    _, y = exponential(2, 8)
    y.merge(0).split(0, 5).parallelize(1, "block_x")
    assert y.axis_tree().splitlines() == [
        "y: float32[2, 8]",
        "├─ i0 [2]  merged into i0*i1",
        "└─ i1 [8]  merged with i0",
        "   └─ i0*i1 [16]  split",
        "      ├─ i0*i1.outer [4]  loop 0",
        "      └─ i0*i1.inner [5]  loop 1, block_x",
    ]
    assert text_of(shown(y)["text/html"]) == y.axis_tree()


def test_an_axis_tree_shows_a_stencils_window():
    with FusionDefinition() as fd:
        near = ops.exp(fd.define_tensor([66])).named("near")
        fd.add_output(out := ops.compute((64,), lambda i: near[i] + near[i + 2]))
    near.compute_at(out.split(0, 8), 1)
    assert "for i0 in 10:" in fd.loop_nest()
    assert near.axis_tree().splitlines()[:2] == ["near: float32[66]", "├─ i0 [10]  loop 1"]


def test_a_functions_graph_joins_its_kernels_through_its_library_calls():
    fused = fuser_dsl.fuse(lambda x, w: torch.linalg.inv(x.exp()).t().tanh() + w)
    drawn = fused.explain(torch.ones(4, 4), torch.ones(4))._graph()
    (node,) = (node for node in drawn.nodes if node.is_output)
    path = [node.detail.split()[0]]
    while node.operands:
        path.append((node := node.operands[0]).detail.split()[0])
    assert [op for op in path if op != "permute"] == [
        "add",
        "tanh",
        "linalg_inv_ex",
        "exp",
        "input",
    ]
    assert drawn.legend[-1][1] == "left to PyTorch"


def test_every_tensor_of_a_heuristic_schedule_has_a_tree():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(ops.softmax(x + fd.define_tensor([-1]), 1))
    fd.auto_schedule([torch.empty(64, 1000), torch.empty(1000)], target="cuda")
    for tensor in fd.tensors():
        tree = tensor.axis_tree()
        assert "is inlined" in tree or tree.count("  loop ") == len(tensor.loop_names)


def test_a_tensor_whose_step_was_undone_shows_as_text():
    fd, y = exponential(4)
    cache = y.cache_before()
    fd.undo()
    assert shown(cache) == {"text/plain": repr(cache)}


def test_a_map_numbers_elements_in_the_order_of_the_loops():
    _, y = exponential(-1, -1)
    y.tile({0: 2, 1: 3})
    expected = [[None] * 7 for _ in range(3)]
    for step, (a, b, c, d) in enumerate(product(range(2), range(3), range(2), range(3))):
        if 2 * a + c < 3 and 3 * b + d < 7:
            expected[2 * a + c][3 * b + d] = step
    assert cells(y.element_map([torch.empty(3, 7, device="meta")])) == expected


def test_a_map_shows_threads_unless_told_which_loops():
    _, y = exponential(2, 4)
    y.merge(0).split(0, 3).parallelize(1, "block_x")
    inputs = [torch.empty(2, 4)]
    assert cells(y.element_map(inputs)) == [[0, 1, 2, 0], [1, 2, 0, 1]]
    assert cells(y.element_map(inputs, "i0*i1.outer")) == [[0, 0, 0, 1], [1, 1, 2, 2]]


@pytest.mark.parametrize("size", [0, 5000])
def test_a_map_refuses_what_it_cannot_draw(size):
    with pytest.raises(InputError, match=f"y has {size:,} elements"):
        exponential(-1)[1].element_map([torch.empty(size)])


def test_a_map_refuses_loops_that_overlap():
    with FusionDefinition() as fd:
        near = ops.exp(fd.define_tensor([10]))
        out = ops.compute((8,), lambda i: near[i] + near[i + 2])
        fd.add_output(out)
    near.compute_at(out.split(0, 4), 1)
    with pytest.raises(ScheduleError, match="belongs to a consumer"):
        near.element_map([torch.empty(10)])


def test_a_difference_ignores_indentation():
    fd, y = exponential(8)
    before = fd.loop_nest()
    y.split(0, 4)
    assert before.diff(fd.loop_nest()).splitlines() == [
        "- for i0 in 8:",
        "+ for i0.outer in 2:",
        "+   for i0.inner in 4:",
        "      y = exp(x)",
    ]
    with pytest.raises(TypeError, match=r"such as fd.loop_nest\(\)"):
        before.diff(fd)


def test_names_stay_text_in_every_view():
    with FusionDefinition() as fd:
        inner = ops.exp(fd.define_tensor([2, 4])).named(HOSTILE)
        fd.add_output(-inner)
    before, inputs = fd.loop_nest(), [torch.ones(2, 4)]
    inner.axis(0).named(HOSTILE)
    plan = fd.explain(inputs)
    (kernel,) = plan.kernels
    listings = fd.loop_nest(), before.diff(fd.loop_nest()), kernel.schedule_source, kernel.code
    for listing in listings:
        assert text_of(shown(listing)["text/html"]).strip() == listing.strip()
        assert repr(listing) == listing == pickle.loads(pickle.dumps(listing))
    race = fuser_dsl.bench({HOSTILE: fd}, inputs)
    for view in (inner, inner.element_map(inputs), kernel, race):
        assert HOSTILE in text_of(shown(view)["text/html"])
    for view in (fd, plan):
        assert HOSTILE in text_of(shown(view)["image/svg+xml"])


def test_a_plan_is_coloured_by_kernel_and_its_boxes_lie_apart():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], name="x")
        product = ops.matmul(ops.exp(x).named("before"), x).named("product")
        fd.add_output((product + x).named("after"))
        fd.add_output(ops.sum(fd.define_tensor([-1], name="apart"), [0]).named("total"))
    plan = fd.explain([torch.empty(8, 8), torch.empty(5)])
    drawn = graph.of_program(plan.host_program)
    nodes = {node.name: node for node in drawn.nodes}
    assert [x.name for x in nodes["product"].operands] == ["before", "x"]
    assert [x.name for x in nodes["after"].operands] == ["product", "x"]
    assert {name for name, node in nodes.items() if node.is_output} == {"after", "total"}
    assert len({nodes[name].fill for name in ("x", "before", "product", "after")}) == 4
    assert dict(drawn.legend)[nodes["product"].fill] == "left to PyTorch"

    boxes = []
    for group in ElementTree.fromstring(shown(plan)["image/svg+xml"]).iter(f"{SVG}g"):
        x, y = map(int, group.get("transform").removeprefix("translate(")[:-1].split())
        boxes.append((x, y, int(group.find(f"{SVG}rect").get("width"))))
    assert len(boxes) == len(nodes)
    for (x, y, width), (u, v, other) in combinations(boxes, 2):
        assert y != v or abs(x - u) > (width + other) / 2


@pytest.mark.parametrize("seed", range(20))
def test_any_graph_is_laid_out_with_every_arrow_and_nothing_on_a_box(seed):
    draw, drawn = random.Random(seed), graph.Graph()
    for _ in range(draw.randint(1, 40)):
        drawn.add("", "", "", draw.sample(drawn.nodes, min(len(drawn.nodes), draw.randint(0, 3))))
    widths = {node: draw.uniform(30, 150) for node in drawn.nodes}
    laid = layout.layered(widths)
    ends = [(laid.centres[x], laid.centres[node]) for node in widths for x in node.operands]
    assert sorted((route[0], route[-1]) for route in laid.routes) == sorted(ends)
    assert all(a.layer + 1 == b.layer for route in laid.routes for a, b in pairwise(route))
    boxes = [(place, widths[node] / 2) for node, place in laid.centres.items()]
    bends = [(place, 0) for route in laid.routes for place in route[1:-1]]
    for (a, half), (b, other) in [*combinations(boxes, 2), *product(boxes, bends)]:
        assert a.layer != b.layer or abs(a.x - b.x) > half + other


def test_graphs_that_are_empty_or_too_large_show_as_text():
    assert list(shown(FusionDefinition())) == ["text/plain"]
    with FusionDefinition() as fd:
        x = fd.define_tensor([4])
        for _ in range(drawing.MOST_NODES - 1):
            x = -x
        assert "image/svg+xml" in shown(fd)
        fd.add_output(-x)
    assert list(shown(fd)) == ["text/plain"]


def test_params_are_ranked_by_their_effect():
    times = {(1, "a"): 4e-6, (2, "a"): 3e-6, (1, "b"): 1e-6, (2, "b"): None}
    trials = [
        Trial(
            params={"unroll": unroll, "order": order, "fixed": 0},
            seconds=x,
            failure=None,
            features={},
        )
        for (unroll, order), x in times.items()
    ]
    trials.append(
        Trial(params={"unroll": 2, "order": "b"}, seconds=2e-6, failure=None, features={})
    )
    rows = ElementTree.fromstring(timings.params(trials)).find("tbody")
    assert [[cell.text for cell in row] for row in rows] == [
        ["order", "3.00x", "b: 1.0 µs; a: 3.0 µs"],
        ["unroll", "2.00x", "1: 1.0 µs; 2: 2.0 µs"],
    ]


def test_the_package_needs_nothing_of_the_notebook_extra():
    script = """
import sys
absent = ["fast_sugiyama", "IPython", "ipywidgets", "matplotlib", "pygments"]
sys.modules.update(dict.fromkeys(absent))
from fuser_dsl import FusionDefinition
with FusionDefinition() as fd:
    fd.add_output(-fd.define_tensor([4]))
assert fd._repr_mimebundle_() == {}
assert "<pre" in fd.loop_nest()._repr_html_()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
