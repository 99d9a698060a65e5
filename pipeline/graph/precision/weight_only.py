"""Stores the weights of matrix products and embedding tables in 4 or 8 bits, and leaves the arithmetic in floats.

Each reader gets a DequantizeLinear of its own, which TensorRT fuses into that reader's kernel. Readers of the same
weights, such as an embedding and the output layer that is tied to it, share one stored copy.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import (
    DT,
    Editor,
    all_nodes,
    attribute,
    constant,
    is_float,
    is_op,
    made_by,
    magnitudes,
    prune,
)
from pipeline.graph.precision.block_rounding import RoundedMatrix

OPSET = 21  # the first with int4 and with blocks
KEEP_WEIGHTS = "keep_weights"  # a key of the metadata of a node whose weights must not be rounded
STORED_TYPES = {4: DT.INT4, 8: DT.INT8}
_LEAST_DEPTH, _LEAST_OUTPUTS = 32, 8  # smaller matrices save next to nothing
_LARGEST_WEIGHT = float(np.finfo(np.float16).max)
_TYPE_NAMES = {DT.FLOAT: "fp32", DT.FLOAT16: "fp16", DT.BFLOAT16: "bf16", DT.FLOAT8E4M3FN: "fp8"}


@dataclass(frozen=True)
class WeightMatrix:
    """Describes a constant matrix, and the products and Gathers that read it."""

    stored: ir.Value
    depth_axis: int  # of the stored constant: the axis that products sum over, and that a Gather takes whole
    readers: tuple[ir.Node, ...]

    @property
    def name(self) -> str:
        """Returns the name of the first reader, which stands for the matrix in settings and records."""
        return str(self.readers[0].name)

    @property
    def depth(self) -> int:
        """Returns the length of the axis that is split into blocks."""
        return _shape(self.stored)[self.depth_axis]

    @property
    def size(self) -> int:
        """Returns the number of weights."""
        return math.prod(_shape(self.stored))

    @property
    def products(self) -> list[ir.Node]:
        """Returns the readers that multiply by the matrix."""
        return [node for node in self.readers if node.op_type != "Gather"]

    def array(self) -> np.ndarray:
        """Returns the weights in fp32, with the depth first."""
        array = constant(self.stored)
        assert array is not None
        return np.ascontiguousarray(array.T if self.depth_axis else array, np.float32)


def find(model: ir.Model) -> list[WeightMatrix]:
    """Lists the main graph's matrices that are worth quantizing, in running order."""
    readers: dict[tuple[ir.Value, int], list[ir.Node]] = {}
    for node in model.graph:
        if is_op(node, "MatMul", "Gemm", "Gather") and (source := _float_matrix(node)):
            readers.setdefault(source, []).append(node)
    matrices = [WeightMatrix(stored, axis, tuple(nodes)) for (stored, axis), nodes in readers.items()]
    # An embedding is as wide as some product is deep. A table of rotary angles or of attention biases is not.
    depths = {matrix.depth for matrix in matrices if matrix.products} | _quantized_depths(model)
    return [matrix for matrix in matrices if matrix.depth in depths and _is_worth_rounding(matrix)]


def _shape(stored: ir.Value) -> tuple[int, ...]:
    assert stored.const_value is not None
    return tuple(stored.const_value.shape.numpy())


def _weight_slot(node: ir.Node) -> int:
    return 0 if node.op_type == "Gather" else 1


def _depth_axis(node: ir.Node) -> int:
    """Returns the axis of its weights that a node sums over, or takes whole."""
    return 1 if node.op_type == "Gather" else attribute(node, "transB", 0)


def _origin(node: ir.Node) -> tuple[ir.Value | None, int]:
    """Follows a node's weights back through Transposes and Casts. Returns their origin, and its depth axis."""
    value, axis = node.inputs[_weight_slot(node)], _depth_axis(node)
    while is_float(value) and (step := made_by(value, "Transpose", "Identity", "Cast")):
        if step.op_type == "Transpose" and attribute(step, "perm") != [0, 1]:
            axis = 1 - axis
        value = step.inputs[0]
    return value, axis


def _float_matrix(node: ir.Node) -> tuple[ir.Value, int] | None:
    stored, axis = _origin(node)
    data = node.inputs[1 - _weight_slot(node)]
    if stored is None or stored.const_value is None or not is_float(stored) or len(_shape(stored)) != 2:
        return None
    if data is None or data.const_value is not None or KEEP_WEIGHTS in node.metadata_props:
        return None
    if node.outputs[0].dtype not in (DT.FLOAT, DT.FLOAT16):
        return None
    return None if node.op_type == "Gather" and attribute(node, "axis", 0) % 2 else (stored, axis)


def _quantized_depths(model: ir.Model) -> set[int]:
    """Returns the depths of the products whose weights the model's own file has quantized."""
    depths = set()
    for node in model.graph:
        if is_op(node, "MatMul", "Gemm") and (levels := _levels(node)) is not None and len(_shape(levels)) == 2:
            depths.add(_shape(levels)[_origin(node)[1]])
    return depths


def _levels(node: ir.Node) -> ir.Value | None:
    """Returns the constant that a node's weights are dequantized from."""
    dequantizer = made_by(_origin(node)[0], "DequantizeLinear")
    levels = dequantizer.inputs[0] if dequantizer else None
    return levels if levels is not None and levels.const_value is not None else None


def _is_worth_rounding(matrix: WeightMatrix) -> bool:
    if matrix.depth < _LEAST_DEPTH or matrix.size < _LEAST_OUTPUTS * matrix.depth:
        return False
    assert matrix.stored.const_value is not None
    return all(sizes.max() <= _LARGEST_WEIGHT for sizes in magnitudes(matrix.stored.const_value))


def store(model: ir.Model, rounded: Mapping[WeightMatrix, RoundedMatrix]) -> None:
    """Replaces each matrix by its levels and scales."""
    editor = Editor(model)
    for matrix, rounding in rounded.items():
        _store_matrix(editor, matrix, rounding)
    prune(model)


def _store_matrix(editor: Editor, matrix: WeightMatrix, rounded: RoundedMatrix) -> None:
    axis = max(map(_depth_axis, matrix.readers))  # a Gather needs whole rows, and a product can transpose
    levels, scales = (array.T if axis else array for array in (rounded.levels, rounded.scales))
    stored_type, stem = STORED_TYPES[rounded.bits], matrix.stored.name
    stored = editor.constant(levels.astype(stored_type.numpy()), f"{stem}_int{rounded.bits}")
    layout: dict[str, int] = {"axis": axis, "block_size": rounded.block_size}
    if rounded.bits == 8:
        scales, layout = scales.ravel(), {"axis": 1 - axis}
    scales_by_type: dict[ir.DataType, ir.Value] = {}
    for reader in matrix.readers:
        dtype = reader.outputs[0].dtype
        assert dtype is not None
        if dtype not in scales_by_type:
            scales_by_type[dtype] = editor.constant(scales.astype(dtype.numpy()), f"{stem}_scales")
        operands, name = [stored, scales_by_type[dtype]], f"{reader.name}/DequantizeLinear"
        weights = editor.add("DequantizeLinear", operands, reader, name=name, dtype=dtype, **layout)
        if _depth_axis(reader) != axis:
            weights = editor.add("Transpose", [weights], reader, perm=[1, 0])
        reader.replace_input_with(_weight_slot(reader), weights)
        if len(rounded.levels) > rounded.depth:
            _fit_to_whole_blocks(editor, reader, rounded)


def read_instead(editor: Editor, matrix: WeightMatrix, weights: ir.Value) -> None:
    """Lets the matrix's readers take other weights, which have the depth first."""
    for reader in matrix.readers:
        turned = editor.add("Transpose", [weights], reader, perm=[1, 0]) if _depth_axis(reader) else weights
        reader.replace_input_with(_weight_slot(reader), turned)


def _fit_to_whole_blocks(editor: Editor, reader: ir.Node, rounded: RoundedMatrix) -> None:
    """Pads a product's data to the depth of its filled weights, or cuts the filling off what a Gather took."""
    stem = f"{reader.name}/filling"
    if reader.op_type == "Gather":
        rows = reader.outputs[0]
        bounds = [editor.integers([bound], stem) for bound in (0, rounded.depth, -1)]
        cut = editor.add("Slice", [rows, *bounds], rows)
        if not rows.is_graph_output():  # the search for a fault finds a tensor by its name
            rows.name, cut.name = cut.name, rows.name
        editor.replace(rows, cut, keep=cut.producer())
        cut.shape, rows.shape = rows.shape, None
        return
    pads = editor.integers([0, len(rounded.levels) - rounded.depth], stem)
    axes = editor.integers([0 if attribute(reader, "transA") else -1], stem)
    reader.replace_input_with(0, editor.add("Pad", [reader.inputs[0], pads, None, axes], reader))


def is_block_dequantizer(node: ir.Node) -> bool:
    """Says whether a node dequantizes constant weights that have a scale for each block."""
    levels = node.inputs[0] if is_op(node, "DequantizeLinear") and attribute(node, "block_size") else None
    return levels is not None and levels.const_value is not None


def dequantizers_of(reasons: Mapping[ir.Node, str]) -> dict[ir.Node, str]:
    """Finds the nodes that dequantize weights for these fp32 nodes. A Cast between them would keep them from fusing."""
    kept = {}
    for node in reasons:
        if is_op(node, "MatMul", "Gemm", "Gather") and _levels(node) is not None:
            value = node.inputs[_weight_slot(node)]
            while value is not None and (step := value.producer()):
                kept[step], value = f"it gives '{node.name}' its weights", step.inputs[0]
    return kept


def unpack(model: ir.Model) -> None:
    """Puts floats in place of the main graph's weights that are quantized in whole blocks with no zero point."""
    editor = Editor(model)
    for node in filter(is_block_dequantizer, list(model.graph)):
        levels, scales, *zero_points = (constant(value) for value in node.inputs)
        axis, size = attribute(node, "axis", 1), attribute(node, "block_size")
        if levels is None or scales is None or zero_points or levels.shape[axis] % size:
            continue
        weights = levels.astype(np.float32) * np.repeat(scales.astype(np.float32), size, axis)
        editor.replace(node.outputs[0], editor.constant(weights.astype(scales.dtype), f"{node.name}_weights"))
    prune(model)


def weight_shares(model: ir.Model) -> dict[str, float]:
    """Returns the share of the weights that is stored in each type, the largest first. Scales are not counted."""
    counts: Counter[str] = Counter()
    weights = {
        value.const_value
        for node in all_nodes(model.graph)
        for value in node.inputs[: 1 if node.op_type == "DequantizeLinear" else None]
        if value is not None and value.const_value is not None
        if is_float(value) or node.op_type == "DequantizeLinear"
    }
    for tensor in weights:
        counts[_TYPE_NAMES.get(tensor.dtype, tensor.dtype.name.lower())] += tensor.size
    return {name: round(count / counts.total(), 4) for name, count in counts.most_common() if count}
