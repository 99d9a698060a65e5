"""Tiny ONNX models that reproduce problems people report when moving ONNX to TensorRT.

Each function returns one model, or the raw bytes of a file that is not a model.
Nothing is random. test_cases.py holds the right behaviour for each.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

F32 = TensorProto.FLOAT
I8, I64 = TensorProto.INT8, TensorProto.INT64
U8, BOOL = TensorProto.UINT8, TensorProto.BOOL
SIDECAR = "external_data.weights"

node = helper.make_node
Case = Callable[[], "ModelProto | bytes"]
CASES: list[Case] = []


def case(function: Case) -> Case:
    """Register a generator; its name becomes the file name."""
    CASES.append(function)
    return function


def _io(name: str, shape: Sequence[int | str], dtype: int = F32) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)


def _scalar(name: str, value: float, dtype: int = F32) -> TensorProto:
    return helper.make_tensor(name, dtype, [], [value])


def _vector(name: str, values: Sequence[float], dtype: int = I64) -> TensorProto:
    return helper.make_tensor(name, dtype, [len(values)], values)


def _ramp(count: int) -> list[float]:
    return [(index * 7 % 17 - 8) / 16 for index in range(count)]


def _weights(name: str, shape: Sequence[int]) -> TensorProto:
    return helper.make_tensor(name, F32, shape, _ramp(math.prod(shape)))


def _model(
    nodes: Sequence[NodeProto],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    constants: Sequence[TensorProto] = (),
    *,
    opset: int = 17,
    ir_version: int = 8,
    named: bool = True,
) -> ModelProto:
    if named:
        for index, item in enumerate(nodes):
            item.name = f"{item.op_type}_{index}"
    graph = helper.make_graph(nodes, "case", inputs, outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=ir_version)


@case
def layernorm_overflow() -> ModelProto:
    """Hand-written LayerNorm; unit inputs are scaled so that their squares exceed 65504."""
    nodes = [
        node("Mul", ["x", "gain"], ["big"]),
        node("ReduceMean", ["big"], ["mean"], axes=[-1]),
        node("Sub", ["big", "mean"], ["centred"]),
        node("Pow", ["centred", "two"], ["squared"]),
        node("ReduceMean", ["squared"], ["variance"], axes=[-1]),
        node("Add", ["variance", "eps"], ["padded"]),
        node("Sqrt", ["padded"], ["deviation"]),
        node("Div", ["centred", "deviation"], ["y"]),
    ]
    constants = [_scalar("gain", 2000.0), _scalar("two", 2.0), _scalar("eps", 1e-5)]
    return _model(nodes, [_io("x", [2, 32])], [_io("y", [2, 32])], constants, opset=13)


@case
def large_mask_constant() -> ModelProto:
    """Additive attention mask whose fill value is not representable in fp16."""
    nodes = [
        node("Cast", ["mask"], ["keep"], to=F32),
        node("Sub", ["one", "keep"], ["drop"]),
        node("Mul", ["drop", "fill"], ["bias"]),
        node("Add", ["scores", "bias"], ["masked"]),
        node("Softmax", ["masked"], ["y"], axis=-1),
    ]
    inputs = [_io("scores", [2, 8]), _io("mask", [2, 8], I64)]
    return _model(nodes, inputs, [_io("y", [2, 8])], [_scalar("one", 1.0), _scalar("fill", -1e12)])


@case
def dynamic_without_profile() -> ModelProto:
    """Symbolic batch, height and width."""
    nodes = [node("Conv", ["x", "w"], ["y"], pads=[1, 1, 1, 1])]
    inputs, outputs = [_io("x", ["n", 3, "h", "w"])], [_io("y", ["n", 4, "h", "w"])]
    return _model(nodes, inputs, outputs, [_weights("w", [4, 3, 3, 3])])


@case
def batch_fixed_in_reshape() -> ModelProto:
    """The input claims a dynamic batch but a Reshape only fits batch 1."""
    nodes = [node("Relu", ["x"], ["r"]), node("Reshape", ["r", "target"], ["y"])]
    return _model(nodes, [_io("x", ["n", 4, 4])], [_io("y", [1, 16])], [_vector("target", [1, 16])])


@case
def shape_tensor_input() -> ModelProto:
    """The values of a statically shaped input decide the output's shape."""
    nodes = [node("Resize", ["x", "", "", "size"], ["y"], mode="nearest")]
    return _model(nodes, [_io("x", [1, 1, 4, 4]), _io("size", [4], I64)], [_io("y", ["n", "c", "h", "w"])])


@case
def uint8_input() -> ModelProto:
    """Uint8 image cast to float straight away."""
    nodes = [node("Cast", ["x"], ["f"], to=F32), node("Div", ["f", "top"], ["y"])]
    return _model(nodes, [_io("x", [1, 4, 4, 3], U8)], [_io("y", [1, 4, 4, 3])], [_scalar("top", 255.0)])


@case
def int64_input() -> ModelProto:
    """Token ids; only 0..9 are valid, so arbitrary integers are not a usable test input."""
    nodes = [node("Gather", ["table", "ids"], ["y"])]
    return _model(nodes, [_io("ids", [1, 6], I64)], [_io("y", [1, 6, 4])], [_weights("table", [10, 4])])


@case
def bool_input() -> ModelProto:
    """Boolean mask that is broadcast and then selects values."""
    nodes = [node("Expand", ["mask", "shape"], ["wide"]), node("Where", ["wide", "x", "zero"], ["y"])]
    inputs = [_io("x", [2, 8]), _io("mask", [1, 8], BOOL)]
    return _model(nodes, inputs, [_io("y", [2, 8])], [_vector("shape", [2, 8]), _scalar("zero", 0.0)])


@case
def initializers_as_inputs() -> ModelProto:
    """IR 3 layout, with a weight listed in graph.input ahead of the real input."""
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    inputs = [_io("w", [8, 4]), _io("x", [1, 8])]
    return _model(nodes, inputs, [_io("y", [1, 4])], [_weights("w", [8, 4])], opset=9, ir_version=3)


@case
def awkward_names() -> ModelProto:
    """Tensor names with colons, slashes and dots."""
    nodes = [node("Add", ["input:0", "onnx::Add_1"], ["s"]), node("Mul", ["s", "input.1"], ["head/out:0"])]
    inputs = [_io(name, ["n", 4]) for name in ("input:0", "onnx::Add_1", "input.1")]
    return _model(nodes, inputs, [_io("head/out:0", ["n", 4])])


def _with_sidecar(location: str) -> ModelProto:
    weights = TensorProto(name="w", data_type=F32, dims=[8, 4], data_location=TensorProto.EXTERNAL)
    weights.external_data.add(key="location", value=location)
    return _model([node("MatMul", ["x", "w"], ["y"])], [_io("x", [1, 8])], [_io("y", [1, 4])], [weights])


@case
def external_data() -> ModelProto:
    """Weights live in a file next to the model."""
    return _with_sidecar(SIDECAR)


@case
def external_data_missing() -> ModelProto:
    """The weights file was not copied along with the model."""
    return _with_sidecar("not_copied.weights")


@case
def git_lfs_pointer() -> bytes:
    """What a clone without Git LFS leaves in place of the model."""
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234567\n".encode()


@case
def unsupported_op() -> ModelProto:
    """A standard operator that onnxruntime runs and TensorRT has no layer for."""
    return _model([node("Det", ["x"], ["y"])], [_io("x", [2, 3, 3])], [_io("y", [2])])


@case
def nonzero_output() -> ModelProto:
    """Static input, output length decided by the data."""
    nodes = [node("Relu", ["x"], ["r"]), node("NonZero", ["r"], ["y"])]
    return _model(nodes, [_io("x", [4, 4])], [_io("y", [2, "count"], I64)])


@case
def nms_output() -> ModelProto:
    """Non-maximum suppression."""
    nodes = [node("NonMaxSuppression", ["boxes", "scores", "limit", "iou", "floor"], ["y"])]
    inputs = [_io("boxes", [1, 16, 4]), _io("scores", [1, 1, 16])]
    constants = [_vector("limit", [8]), _vector("iou", [0.5], F32), _vector("floor", [0.1], F32)]
    return _model(nodes, inputs, [_io("y", ["count", 3], I64)], constants)


@case
def ir_version_too_new() -> ModelProto:
    """An ordinary graph stamped with an IR version that no runtime knows."""
    return _model([node("Relu", ["x"], ["y"])], [_io("x", [1, 8])], [_io("y", [1, 8])], ir_version=99)


def _upsample(*, named: bool) -> ModelProto:
    nodes = [
        node("Relu", ["x"], ["r"]),
        node("Resize", ["r", "", "scales"], ["up"], mode="nearest"),
        node("Sigmoid", ["up"], ["y"]),
    ]
    scales = _vector("scales", [1.0, 1.0, 2.0, 2.0], F32)
    return _model(nodes, [_io("x", [1, 2, 4, 4])], [_io("y", [1, 2, 8, 8])], [scales], named=named)


@case
def resize_scales() -> ModelProto:
    """Resize, whose scales must stay float32 in an fp16 graph."""
    return _upsample(named=True)


@case
def cast_to_float() -> ModelProto:
    """An explicit Cast to float32 in the middle of the graph."""
    nodes = [node("Relu", ["x"], ["r"]), node("Cast", ["r"], ["f"], to=F32), node("Add", ["f", "b"], ["y"])]
    return _model(nodes, [_io("x", [1, 8])], [_io("y", [1, 8])], [_weights("b", [8])])


def _qdq(zero_point: int) -> ModelProto:
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["q"]),
        node("DequantizeLinear", ["q", "scale", "zero"], ["d"]),
        node("MatMul", ["d", "w"], ["y"]),
    ]
    constants = [_scalar("scale", 0.05), _scalar("zero", zero_point, I8), _weights("w", [8, 4])]
    return _model(nodes, [_io("x", [1, 8])], [_io("y", [1, 4])], constants)


@case
def qdq_asymmetric() -> ModelProto:
    """Int8 Q/DQ pair with a non-zero zero point."""
    return _qdq(5)


@case
def qdq_symmetric() -> ModelProto:
    """The same pair with a zero point of 0."""
    return _qdq(0)


@case
def repeated_dim_name() -> ModelProto:
    """Paddle-style input: batch stored as -1, and height and width both named "?"."""
    return _model([node("Relu", ["x"], ["y"])], [_io("x", [-1, 3, "?", "?"])], [_io("y", [-1, 3, "?", "?"])])


def write_all(directory: Path) -> None:
    """Write every case, and the one weights file, into ``directory``."""
    directory.mkdir(parents=True, exist_ok=True)
    for function in CASES:
        made = function()
        data = made if isinstance(made, bytes) else made.SerializeToString(deterministic=True)
        (directory / f"{function.__name__}.onnx").write_bytes(data)
    (directory / SIDECAR).write_bytes(struct.pack("<32f", *_ramp(32)))
