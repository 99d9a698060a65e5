"""export.json describes the engine's inputs and outputs, and not the file's claims about them."""

from pathlib import Path

import numpy as np

from tests import support

# As in a merged decoder: with a cache, the encoder's keys are not computed again, and an empty tensor stands in.
MERGED = """
g (float[n, 4] x, float[n, frames, 4] encoder, bool[1] cached) => (float[n, 4] y, float[n, frames, 4] present) {
    y, present = If(cached) <
        then_branch = a () => (float[n, 4] p, float[n, frames, 4] q) { p = Tanh(x) q = Identity(nothing) },
        else_branch = b () => (float[n, 4] r, float[n, frames, 4] s) { r = Relu(x) s = Relu(encoder) }>
}"""


def described(side):
    return {tensor["name"]: tensor for tensor in support.read_json("out/export.json")[side]}


def test_a_fixed_branch_decides_the_output_shapes_and_which_inputs_are_read(cli):
    model = support.save(Path("merged.onnx"), MERGED, nothing=np.zeros((0, 1, 4), np.float32))
    profile = "model.profiles=[{x:{min:1x4,opt:2x4,max:4x4},encoder:{min:1x9x4,opt:2x9x4,max:4x9x4}}]"
    cli(f"model.onnx={model}", "model.constants={cached:true}", profile, "stages=[build]", "export.to=out").ok()
    assert {name: tensor["shape"] for name, tensor in described("outputs").items()} == {
        "y": ["n", 4],
        "present": [0, 1, 4],
    }
    assert {name: tensor["unread"] for name, tensor in described("inputs").items()} == {"x": False, "encoder": True}


def test_an_axis_is_named_after_an_inputs_only_if_their_sizes_agree(cli):
    text = """g (float[n, 32] x) => (float[n, 8] rows, float[a, b] turned, float[twice, 32] both) {
        s = Constant<value_ints=[-1, 8]>() rows = Reshape(x, s) turned = Transpose(x) both = Concat<axis=0>(x, x) }"""
    cli(f"model.onnx={support.save(Path('net.onnx'), text)}", "batch=[1,2,4]", "stages=[build]", "export.to=out").ok()
    shapes = {name: tensor["shape"] for name, tensor in described("outputs").items()}
    assert shapes == {"rows": ["?", 8], "turned": [32, "b"], "both": ["twice", 32]}
