"""Small models for situations from public bug reports. Each docstring gives the right behaviour."""

import numpy as np
from onnx import TensorProto as T
from onnx import helper, numpy_helper

CASES = []


def case(function):
    CASES.append(function)
    return function


def node(op, inputs, outputs, **attributes):
    """A node whose inputs and outputs are given as words; `-` is an input that is left out."""
    inputs = ["" if name == "-" else name for name in inputs.split()]
    return helper.make_node(op, inputs, outputs.split(), name=f"{op}_{outputs.split()[0]}", **attributes)


def value(name, shape, kind=T.FLOAT):
    return helper.make_tensor_value_info(name, kind, shape)


def weights(*shape, scale=0.2, dtype=np.float32):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * scale).astype(dtype)


def model(nodes, inputs, outputs, constants=None, opset=17, domains=()):
    tensors = [numpy_helper.from_array(np.asarray(v), k) for k, v in (constants or {}).items()]
    graph = helper.make_graph(nodes, "case", inputs, outputs, tensors)
    opsets = [helper.make_opsetid("", opset)] + [helper.make_opsetid(d, 1) for d in domains]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def yolo_head(classes, extra, tail):
    anchors = 256
    nodes = [
        node("Conv", "images w", "c", strides=[8, 8]),
        node("Reshape", "c flat", "f"),
        node("Split", "f parts", "b s e", axis=1),
        node("Sigmoid", "b", "unit"),
        node("Mul", "unit size", "spread"),
        node("Add", "spread grid", "box"),
        node("Sigmoid", "s", "scores"),
        *tail,
        node("Concat", "box scores extra", "output0", axis=1),
    ]
    grid = np.zeros((1, 4, anchors), np.float32) + 8
    grid[0, 0], grid[0, 1] = np.arange(anchors) % 16 * 8, np.arange(anchors) // 16 * 8
    width = 4 + classes + extra
    constants = {
        "w": weights(width, 3, 8, 8),
        "flat": [1, width, anchors],
        "parts": [4, classes, extra],
        "size": np.float32(16),
        "grid": grid,
        "quarter": np.float32(0.25),
        "pi": np.float32(np.pi),
    }
    return model(nodes, [value("images", [1, 3, 128, 128])], [value("output0", [1, width, anchors])], constants)


@case
def attention_valid_lengths():
    """The parser drops nonpad_kv_seqlen, so the engine attends to the padding.

    Right: lower such an Attention on every run, as `lowering.nodes=[Attention_y]` does. Overrides: none.
    """
    half = T.FLOAT16
    nodes = [node("Attention", "q k v - - - lengths", "y")]
    inputs = [value("q", [2, 4, 1, 64], half), value("k", [2, 4, 32, 64], half), value("v", [2, 4, 32, 64], half)]
    return model(nodes, [*inputs, value("lengths", [2], T.INT64)], [value("y", [2, 4, 1, 64], half)], opset=24)


@case
def sklearn_mlp_zipmap():
    """A valid classifier with a ZipMap output is called "not an ONNX model, or is truncated".

    Right: name the output and say to export with zipmap=False, or give the scores as a tensor; `model.outputs=[scores]`
    should build. Overrides: none; also `model.outputs=[scores]`.
    """
    ml = {"domain": "ai.onnx.ml"}
    nodes = [
        node("MatMul", "x w", "h"),
        node("Softmax", "h", "scores"),
        node("ArgMax", "scores", "best", axis=1),
        node("ArrayFeatureExtractor", "classes best", "picked", **ml),
        node("Reshape", "picked flat", "labels"),
        node("Cast", "labels", "output_label", to=T.INT64),
        node("ZipMap", "scores", "output_probability", classlabels_int64s=[3, 5, 7], **ml),
    ]
    maps = helper.make_sequence_type_proto(
        helper.make_map_type_proto(T.INT64, helper.make_tensor_type_proto(T.FLOAT, []))
    )
    outputs = [value("output_label", [None], T.INT64), helper.make_value_info("output_probability", maps)]
    constants = {"w": weights(6, 3), "classes": np.int32([3, 5, 7]), "flat": [-1]}
    return model(nodes, [value("x", [None, 6])], outputs, constants, domains=["ai.onnx.ml"])


@case
def genai_decoder():
    """With accuracy_level=4 the reference rounds activations to int8, and the exact lowering is blamed.

    Right: pass, with the reference at accuracy_level=0.
    Overrides: `'model.profiles=[{dims:{batch:1,tokens:[1,1,8],past:[0,7,24],total:past + tokens}}]'`.
    """
    ms = {"domain": "com.microsoft"}
    rng = np.random.default_rng(0)
    angle = np.arange(64)[:, None] / 100 ** (np.arange(8) / 8)
    nodes = [
        node("Gather", "table input_ids", "x"),
        node("MatMulNBits", "x packed scales", "qkv", K=64, N=128, bits=4, block_size=32, accuracy_level=4, **ms),
        node("ReduceSum", "attention_mask axis1", "total"),
        node("Sub", "total one", "less"),
        node("Cast", "less", "seqlens", to=T.INT32),
        node("Shape", "attention_mask", "ms"),
        node("Gather", "ms one", "t"),
        node("Cast", "t", "t32", to=T.INT32),
        node(
            "GroupQueryAttention",
            "qkv - - past.key past.value seqlens t32 cos sin",
            "a present.key present.value",
            num_heads=4,
            kv_num_heads=2,
            do_rotary=1,
            **ms,
        ),
        node("MatMul", "a head", "logits"),
    ]
    constants = {
        "table": weights(50, 64, scale=1),
        "packed": rng.integers(0, 256, (128, 2, 16), dtype=np.uint8),
        "scales": np.full(256, 0.03, np.float32),
        "axis1": [1],
        "one": 1,
        "cos": np.float32(np.cos(angle)),
        "sin": np.float32(np.sin(angle)),
        "head": weights(64, 50),
    }
    past, present = ["batch", 2, "past", 16], ["batch", 2, "total", 16]
    inputs = [
        value("input_ids", ["batch", "tokens"], T.INT64),
        value("attention_mask", ["batch", "total"], T.INT64),
        value("past.key", past),
        value("past.value", past),
    ]
    return model(
        nodes,
        inputs,
        [value("logits", ["batch", "tokens", 50]), value("present.key", present), value("present.value", present)],
        constants,
        opset=21,
        domains=["com.microsoft"],
    )


@case
def attention_in_branch():
    """The builder fails on the Attention in a branch, and the If is blamed.

    Right: lower the Attention and keep both branches, as `lowering.nodes=[Attention_a]` does. Overrides: none.
    """
    shape, h = [1, 8, 32, 64], T.FLOAT16
    yes = helper.make_graph([node("Attention", "q k v", "a")], "yes", [], [value("a", shape, h)])
    no = helper.make_graph([node("Add", "q v", "b")], "no", [], [value("b", shape, h)])
    return model(
        [node("If", "flag", "y", then_branch=yes, else_branch=no)],
        [value(n, shape, h) for n in "qkv"] + [value("flag", [], T.BOOL)],
        [value("y", shape, h)],
        opset=23,
    )


@case
def obb_head():
    """Suppression drops the angle of rotated boxes and compares them upright, with no warning.

    Right: suppress rotated boxes and give the angle in `extras`; the metadata says task=obb.
    Overrides: `model.postprocess.nms=true model.postprocess.classes=2`.
    """
    made = yolo_head(
        2, 1, [node("Sigmoid", "e", "turn"), node("Sub", "turn quarter", "shifted"), node("Mul", "shifted pi", "extra")]
    )
    helper.set_model_props(made, {"task": "obb", "names": "{0: 'ship', 1: 'plane'}"})
    return made


@case
def pose_head():
    """Suppression drops the keypoints.

    Right: `extras` has the further values of each box that is kept.
    Overrides: `model.postprocess.nms=true model.postprocess.classes=1`.
    """
    made = yolo_head(1, 6, [node("Mul", "e size", "extra")])
    helper.set_model_props(made, {"task": "pose", "names": "{0: 'person'}", "kpt_shape": "[2, 3]"})
    return made


@case
def string_key_passthrough():
    """Right: drop a string input that no kept output needs, and build. Overrides: `model.outputs=[scores]`."""
    nodes = [node("MatMul", "x w", "scores"), node("Identity", "key", "key_out")]
    inputs = [value("x", [1, 8]), value("key", [1], T.STRING)]
    return model(nodes, inputs, [value("scores", [1, 4]), value("key_out", [1], T.STRING)], {"w": weights(8, 4)})


@case
def integer_matmul():
    """Right: lower an int32 MatMul to Mul and ReduceSum. Overrides: none."""
    return model(
        [node("MatMul", "x w", "y")],
        [value("x", [2, 8], T.INT32)],
        [value("y", [2, 4], T.INT32)],
        {"w": weights(8, 4, scale=5, dtype=np.int32)},
        opset=11,
    )
