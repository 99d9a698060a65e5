"""What would give a wrong or unusable engine is refused at parse, whichever stages follow."""

from pathlib import Path

import numpy as np
import pytest

from pipeline.sources import branch_shapes
from tests import support

PARSE = "stages=[parse]"
IF = """g (float[n, 4] x) => (float[1, 1] total) {{
    {measure}  c = Greater(measure, limit)
    y = If(c) <then_branch = t () => (float[a, b] u) {{ u = {then} }},
               else_branch = e () => (float[c, d] v) {{ v = Neg(x) }}>
    total = ReduceSum(y) }}"""
BY_DATA = "measure = ReduceMean<keepdims=0>(x)"
BY_SHAPE = "size = Size(x)  measure = Cast<to=1>(size)"
DOUBLED = "Concat<axis=1>(x, x)"
LIMIT = np.float32(100)  # no synthetic sample takes the first branch


def test_shapes_that_computed_data_picks_are_refused(cli):
    model = support.save(Path("m.onnx"), IF.format(measure=BY_DATA, then=DOUBLED), limit=LIMIT)
    cli(f"model.onnx={model}", "batch=2", PARSE).refused("data decides whether 'y'", "is 2x8 or 2x4")


@pytest.mark.parametrize(
    ("measure", "then", "expected"),
    [
        (BY_SHAPE, DOUBLED, None),
        (BY_DATA, "Abs(x)", None),
        (BY_DATA, "ReduceMax<axes=[0]>(x)", ("make_y", "y", (1, 4), (3, 4))),
    ],
    ids=["shapes_decide", "equal_shapes", "unequal_at_max"],
)
def test_only_unequal_shapes_behind_computed_data_count(measure, then, expected):
    model = support.graph(IF.format(measure=measure, then=then), limit=LIMIT)
    assert branch_shapes.first_unequal(model, [{"x": (1, 4)}, {"x": (3, 4)}], frozenset(), ()) == expected


def test_a_misread_head_is_refused_without_verification(cli):
    text = """g (float[1, 3, 16, 16] x) => (float[1, 6, 256] y) { c = Conv(x, w)  y = Reshape(c, flat) }"""
    model = support.save(Path("m.onnx"), text, w=np.full((6, 3, 1, 1), 9, "f4"), flat=np.array([1, 6, 256]))
    cli(f"model.onnx={model}", "model.postprocess.nms=true", PARSE).refused("so it is no score")


# Synthetic values of x index far outside the table.
NEEDS_REAL = """g (float[1, 4] x) => (float[1, 4] y) {{
    scaled = Mul(x, gain)  index = Cast<to=7>(scaled)  picked = Gather(table, index)  {tail} }}"""
MIXING = "mean = ReduceMean<axes=[0]>(picked)  y = Add(picked, mean)"


def freed(tail, rows):
    model = support.save(Path("m.onnx"), NEEDS_REAL.format(tail=tail), gain=np.float32(1024), table=(8,))
    np.save("x.npy", np.float32(rows) / 1024)
    return f"model.onnx={model}", "model.free_batch=true", "batch=[1,2,4]", PARSE


def test_a_freed_batch_that_cannot_be_tested_is_refused(cli):
    arguments = freed("y = Neg(picked)", [[0, 1, 2, 3]] * 3)
    cli(*arguments).refused("model.free_batch cannot be tested", "verify.data=")
    cli(*arguments, "verify.data=x.npy").refused("no two different samples")


def test_real_samples_test_a_freed_batch_where_synthetic_ones_cannot(cli):
    rows = [[0, 1, 2, 3], [4, 5, 6, 7]]
    cli(*freed("y = Neg(picked)", rows), "verify.data=x.npy").ok()
    cli(*freed(MIXING, rows), "verify.data=x.npy").refused("samples mix in output 'y'", code=4)
