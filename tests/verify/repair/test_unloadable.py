"""An engine that builds and then has no kernel for the GPU is treated like a refused node."""

from pathlib import Path

from tests import support

DECODER = """g (float[1,4,6,6] x) => (float[1,4,6,6] y) {
    a = Conv(x, w) n = InstanceNormalization(a, gain, shift) s = Sigmoid(n) m = Mul(n, s)
    b = Conv(m, w) k = InstanceNormalization(b, gain, shift) y = Erf(k) }"""


def decoder():
    path = support.save(Path("m.onnx"), DECODER, w=(4, 4, 1, 1), gain=(4,), shift=(4,))
    return f"model.onnx={path}", "stages=[parse,build,verify]"


def test_a_node_in_the_fusion_that_has_no_kernel_is_lowered(cli, double):
    run = cli(*decoder(), env=double(no_kernel_for=["InstanceNormalization", "Sigmoid"])).ok()
    assert [change["node"] for change in run["parse"]["lowered"]] == ["make_n", "make_k"]
    assert run["verify"]["engine"]["status"] == "passed"
    assert "no kernel on the Test GPU" in run.notes


def test_a_node_with_no_kernel_and_no_lowering_is_named(cli, double):
    cli(*decoder(), env=double(no_kernel_for=["Erf"])).refused("no kernel on the Test GPU for Erf 'make_y'")
