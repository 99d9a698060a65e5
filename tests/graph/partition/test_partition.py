"""Nodes are placed in few steps that compute what the model does, with sizes that agree and ties that do not matter."""

import numpy as np
import pytest

from pipeline.graph.partition import decisions, near_ties, placement, sizes
from pipeline.graph.partition.dataflow import Dataflow
from tests import support

X = np.random.default_rng(0).standard_normal((32, 64), np.float32)


def divided(nodes, on_cpu, outputs="float[n, 64] y"):
    """Returns each step as its runtime and its operators, after checking that together they equal the model."""
    model = support.graph(f"g (float[n, 64] x) => ({outputs}) {{ {nodes} }}", w=(64, 64))
    kept = {model.graph.node(f"make_{name}") for name in on_cpu}
    flow = Dataflow(model, kept)
    shapes = sizes.SizeFinder(flow, sizes.observe(model, [{"x": X}])).as_observed(0)
    steps, tensors = [], {"x": X}
    for step in placement.place(flow, kept | decisions.sized_by_values(flow), shapes.tensors):
        piece = flow.piece(step.nodes)
        tensors |= support.evaluate(piece, **tensors)
        steps.append(f"{'engine' if step.is_engine else 'cpu'}: {' '.join(node.op_type for node in piece.graph)}")
    for name, expected in support.evaluate(model, x=X).items():
        np.testing.assert_array_equal(tensors[name], expected)
    return steps


def test_a_path_round_a_refused_node_makes_no_cycle():
    nodes = "a = MatMul(x, w)  b = Sin(a)  c = MatMul(b, w)  y = Add(a, c)"
    assert divided(nodes, "b") == ["engine: MatMul", "cpu: Sin", "engine: MatMul Add"]


def test_light_nodes_between_refused_ones_get_no_engine():
    nodes = "a = MatMul(x, w)  b = Sin(a)  c = Relu(b)  d = Sin(c)  y = Neg(d)"
    assert divided(nodes, "bd") == ["engine: MatMul", "cpu: Sin Relu Sin Neg"]


def test_work_that_needs_no_refused_node_joins_the_one_engine():
    nodes = "a = Abs(x)  b = Sin(a)  side = MatMul(x, w)  c = MatMul(b, w)  y = Add(side, c)"
    assert divided(nodes, "b") == ["cpu: Abs Sin", "engine: MatMul MatMul Add"]


def test_weights_and_shapes_are_worked_out_again_and_not_passed():
    nodes = """s = Shape(x)  t = Transpose(w)  a = MatMul(x, t)  r = Reshape(a, s)  b = Sin(r)
        c = MatMul(b, t)  y = Reshape(c, s)"""
    engine = "engine: Shape Transpose MatMul Reshape"
    assert divided(nodes, "b") == [engine, "cpu: Sin", engine]


def test_no_sequence_enters_or_leaves_an_engine():
    nodes = """a = MatMul(x, w)  pair = SequenceConstruct(a, x)  shorter = SequenceErase(pair)
        b = ConcatFromSequence<axis=0>(shorter)  y = MatMul(b, w)"""
    cpu = "cpu: SequenceConstruct SequenceErase ConcatFromSequence"
    assert divided(nodes, ["shorter"]) == ["engine: MatMul", cpu, "engine: MatMul"]


def test_a_branch_keeps_the_outer_tensors_that_it_reads():
    nodes = """a = MatMul(x, w)  total = ReduceSum<keepdims=0>(x)  c = Cast<to=9>(total)
        b = If(c) <then_branch = t () => (float[n, 64] u) { u = MatMul(a, w) },
                   else_branch = e () => (float[n, 64] v) { v = Neg(x) }>
        y = MatMul(b, w)"""
    assert [step.partition(":")[0] for step in divided(nodes, "b")] == ["engine", "cpu", "engine"]


def test_sizes_that_the_data_decides_get_headroom_and_still_fit_each_other():
    text = """g (float[n] x) => (float[1, 1, m] y) <int64[3] shape = {1, 1, -1}> {
        places = NonZero(x)  row = Cast<to=1>(places)  twice = Concat<axis=1>(row, row)
        signal = Reshape(twice, shape)  y = Conv(signal, w) }"""
    model = support.graph(text, w=(1, 1, 7))
    selecting, *rest = model.graph
    runs = [{"x": np.float32(np.arange(200) < count)} for count in (50, 90)]
    finder = sizes.SizeFinder(Dataflow(model, [selecting]), sizes.observe(model, runs))
    ends = finder.smallest(0, rest), finder.largest(1, rest, headroom=1.5)
    # One element would be too few for the convolution.
    assert [end.tensors[selecting.outputs[0]].shape for end in ends] == [(1, 4), (1, 135)]
    assert [end.tensors[rest[1].outputs[0]].shape for end in ends] == [(1, 8), (1, 270)]


@pytest.mark.parametrize(("error", "frames"), [(0.001, 6), (0.3, 7)], ids=["near_tie", "real_error"])
def test_a_rounding_follows_the_reference_only_in_a_near_tie(error, frames):
    model = support.graph("""g (float[3] x) => (float[n] y) <float zero = {0}, float one = {1}> {
        e = Abs(x)  d = Ceil(e)  total = ReduceSum<keepdims=0>(d)  y = Range(zero, total, one) }""")
    flow = Dataflow(model)
    deciding = [node.name for node in decisions.leading_to(decisions.sized_by_values(flow), flow)[0]]
    assert deciding == ["make_d"]
    exact = np.float32([0.5, 1.9999, 2.5])
    further = near_ties.further_feeds({"e": exact, "d": np.ceil(exact)}, max_error=0.06, rms_error=0.015)
    assert len(support.evaluate(model, x=exact + error)["y"]) == 7
    checked = near_ties.following_reference(model, deciding)
    assert len(support.evaluate(checked, x=exact + error, **further)["y"]) == frames


def test_a_computed_size_gets_a_range_although_every_run_gave_the_same():
    model = support.graph("""g (int64[1] count) => (float[8, k] y) <int64[1] channels = {8}> {
        shape = Concat<axis=0>(channels, count)  y = ConstantOfShape(shape) }""")
    finder = sizes.SizeFinder(Dataflow(model), sizes.observe(model, [{"count": np.array([50])}]))
    ends = finder.smallest(0, []), finder.largest(0, [], headroom=2)
    assert [end.tensors[model.graph.outputs[0]].shape for end in ends] == [(8, 1), (8, 100)]
