"""The reference for files that onnxruntime alone would refuse or misread."""

import numpy as np
import onnx
import pytest

from pipeline.graph.execution import cpu
from pipeline.graph.execution.piecewise import DEFINITION, EVALUATOR, Substitute
from tests import exported_cases, support


def test_a_model_that_onnxruntime_runs_has_no_substitutes(tmp_path):
    with cpu.open_file(support.conv_file(tmp_path / "conv.onnx")) as run:
        run({"x": np.ones((1, 3, 8, 8))})
        assert not run.substitutes


@pytest.mark.windows
def test_only_the_node_without_a_kernel_goes_to_the_evaluator(tmp_path):
    text = "g (float[n] x) => (float[n] y) { d = Cast<to=11>(x)  t = Acosh(d)  f = Cast<to=1>(t)  y = Add(f, x) }"
    with cpu.open_file(support.save(tmp_path / "double.onnx", text)) as run:
        for x in (np.float32([1, 2, 3]), np.float32([4, 5])):
            np.testing.assert_allclose(run({"x": x})["y"], np.arccosh(x) + x, rtol=1e-6)
        assert run.substitutes == [Substitute("make_t", "Acosh", EVALUATOR)]


def test_a_size_declared_as_0_is_free_and_so_are_the_sizes_derived_from_it(tmp_path):
    text = (
        "g (float[0] past, float[3] x) => (int64[1] n) <float[3] all> { all = Concat<axis=0>(past, x) n = Shape(all) }"
    )
    with cpu.open_file(support.save(tmp_path / "zero.onnx", text)) as run:
        assert [run({"past": np.ones(size), "x": np.ones(3)})["n"].item() for size in (0, 5)] == [3, 8]


def test_efficient_nms_has_a_definition_of_its_own(tmp_path):
    text = """(float[1,4,4] boxes, float[1,4,2] scores) => (int32[1,1] n, float[1,4,4] b, float[1,4] s, int32[1,4] k) {
      n, b, s, k = TRT.EfficientNMS_TRT<iou_threshold=0.5, score_threshold=0.25, max_output_boxes=4>(boxes, scores) }"""
    onnx.save(exported_cases.model(text, 13, "TRT"), path := tmp_path / "nms.onnx")
    boxes = np.float32([[[0, 0, 4, 4], [0, 0, 4, 3], [3, 3, 7, 7], [9, 9, 10, 10]]])
    scores = np.float32([[[0.9, 0], [0.8, 0.5], [0.7, 0], [0.1, 0.2]]])
    with cpu.open_file(path) as run:
        found = run({"boxes": boxes, "scores": scores})
        assert [item.by for item in run.substitutes] == [DEFINITION]
    # The second box loses to the first in class 0, and has no rival in class 1.
    assert (found["n"].tolist(), found["k"].tolist()) == ([[3]], [[0, 0, 1, 0]])
    np.testing.assert_array_equal(found["s"], np.float32([[0.9, 0.7, 0.5, 0]]))
    np.testing.assert_array_equal(found["b"][0], [*boxes[0, [0, 2, 1]], np.zeros(4)])


def test_an_operator_that_nothing_runs_is_named(tmp_path):
    path = support.save(tmp_path / "custom.onnx", "g (float[2] x) => (float[2] y) { r = Relu(x)  y = local.Mine(r) }")
    with pytest.raises(cpu.CannotRunError, match=r"no reference.*Mine 'make_y'"), cpu.open_file(path) as run:
        run({"x": np.ones(2)})


def test_stale_declared_shapes_are_not_trusted(tmp_path):
    with cpu.open_file(exported_cases.write("stale_value_info", tmp_path)) as run:
        assert run({"x": np.ones((4, 3, 8, 8))})["y"].shape == (4, 8)
