"""A single number after a 1-D convolution of dynamic length builds, in each form that exporters write."""

from pathlib import Path

from tests import support

MODEL = """g (float[1, 8, t] x) => (float[1, 1, t] y) <float k = {2}> {
    c1 = Conv(x, w)   shape = Shape(c1)   zeros = ConstantOfShape(shape)   a = Add(c1, zeros)
    c2 = Conv(a, w)   twos = Expand(k, shape)   b = Add(twos, c2)
    c3 = Conv(b, w)   d = Sub(c3, k)
    c4 = Conv(d, single)   y = Add(c4, k)
}"""


def test_every_form_is_lowered_at_once_and_builds(cli):
    model = support.save(Path("m.onnx"), MODEL, w=(8, 8, 1), single=(1, 8, 1))
    run = cli(f"model.onnx={model}", "shapes={x:{min:1x8x1,opt:1x8x9,max:1x8x20}}", "verify.repair_trials=0").ok()
    assert [node["node"] for node in run["parse"]["lowered"]] == ["make_a", "make_b", "make_d", "make_y"]
    assert run["build"]["engine"] and run["verify"]["graph"]["status"] == "passed"
