"""Finds input shapes at which a model runs, to offer to a user who gave none.

Weights fix some sizes, and a decoder's mask is as long as its cache and its new tokens together. The other sizes are
guessed, and each guess is run on onnxruntime.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from pipeline.core.signature import shapes
from pipeline.core.signature.info import UNNAMED, TensorInfo
from pipeline.core.signature.shapes import Point
from pipeline.graph.analysis import branch_inputs
from pipeline.graph.edit import attribute, operand, skeleton
from pipeline.graph.execution import cpu, synthetic

_MOST_TRIALS = 100
_MOST_ELEMENTS = 1 << 22  # of one input, so that no trial takes long
_IMAGE_SIDE, _LENGTH, _CACHED = 256, 8, 16
_USUAL_SIZES = (224, 256, 384, 512, 640, 128, 64, 32, 1, 3, 1024, 16000)
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div")


@dataclass(frozen=True)
class ShapeProposal:
    """Holds shapes for every input, and the same as sizes by name."""

    point: Point
    sizes: dict[str, int]  # of the named dimensions
    sums: dict[str, str]  # those of them that are the sum of others


def find(model: ir.Model, inputs: Sequence[TensorInfo], known: Point) -> ShapeProposal | None:
    """Returns shapes that agree with the `known` ones and that onnxruntime runs, on every branch if any do."""
    named = [_with_every_axis_named(tensor) for tensor in inputs]
    settings = branch_inputs.settings(model, [tensor.name for tensor in inputs if tensor.is_shape_tensor]) or [{}]
    on_one_branch = None
    try:
        with cpu.open_model(model) as run:
            for proposal in itertools.islice(_guesses(model, named, known), _MOST_TRIALS):
                feeds = synthetic.feeds(inputs, proposal.point, 0)
                outcomes = [_runs(run, branch_inputs.applied(setting, feeds)) for setting in settings]
                if all(outcomes):
                    return proposal
                on_one_branch = on_one_branch or (proposal if any(outcomes) else None)
    except cpu.CannotRunError:
        return None
    return on_one_branch


def _runs(run: cpu.Run, feeds: synthetic.Arrays) -> bool:
    try:
        run(feeds)
    except cpu.CannotRunError:
        return False
    return True


def _with_every_axis_named(tensor: TensorInfo) -> TensorInfo:
    labels = (f"{UNNAMED}{tensor.name}:{axis}" if size == UNNAMED else size for axis, size in enumerate(tensor.shape))
    return dataclasses.replace(tensor, shape=tuple(labels))


def _guesses(model: ir.Model, inputs: Sequence[TensorInfo], known: Point) -> Iterator[ShapeProposal]:
    """Yields the likeliest sizes first; then other sizes for all the open dimensions, and for each on its own."""
    data = [tensor for tensor in inputs if not tensor.is_shape_tensor]
    fixed = {
        label: size
        for tensor in data
        for label, size in zip(tensor.shape, known.get(tensor.name, ()), strict=False)
        if isinstance(label, str)
    }
    fixed = dict.fromkeys(_batch_labels(data), 1) | _fixed_by_weights(model, data) | fixed
    first, sums = _first_sizes(data, fixed)
    sums = {label: terms for label, terms in sums.items() if label not in fixed}
    free = [label for label in first if label not in fixed and label not in sums]
    others = list(dict.fromkeys(itertools.chain(*itertools.zip_longest(_sizes_in_weights(model), _USUAL_SIZES))))
    for change in _changes(free, [size for size in others if size]):
        for added in [sums, {}] if sums else [{}]:
            sizes = first | change | fixed
            sizes |= {label: sum(int(sizes.get(term, term)) for term in terms) for label, terms in added.items()}
            point = {
                tensor.name: tuple(sizes[n] if isinstance(n, str) else n for n in tensor.shape)
                for tensor in inputs
                if tensor in data
            }
            if all(name in known or math.prod(shape) <= _MOST_ELEMENTS for name, shape in point.items()):
                spelled = {label: " + ".join(terms) for label, terms in added.items()}
                yield from (ShapeProposal(point | values | known, sizes, spelled) for values in _values(inputs, point))


def _changes(labels: Sequence[str], sizes: Sequence[int]) -> Iterator[dict[str, int]]:
    yield {}
    for size in sizes if labels else ():
        yield dict.fromkeys(labels, size)
        for label in labels if len(labels) > 1 else ():
            yield {label: size}
            yield dict.fromkeys(labels, 1) | {label: size}  # the others may be the batch, on an axis with no name


def _batch_labels(inputs: Sequence[TensorInfo]) -> list[str]:
    plain = [
        dataclasses.replace(tensor, shape=tuple(UNNAMED if _is_unnamed(n) else n for n in tensor.shape))
        for tensor in inputs
    ]
    axes = shapes.batch_axes(plain)
    return [str(tensor.shape[axes[tensor.name]]) for tensor in inputs if tensor.name in axes]


def _is_unnamed(label: int | str) -> bool:
    return isinstance(label, str) and label.startswith(UNNAMED)


def _first_sizes(inputs: Sequence[TensorInfo], fixed: dict[str, int]) -> tuple[dict[str, int], dict[str, list[str]]]:
    """Returns a first size for each dimension, and the terms of those that are sums."""

    def open_labels(tensors: Sequence[TensorInfo]) -> list[str]:
        batch = _batch_labels(inputs)
        return list(
            dict.fromkeys(n for tensor in tensors for n in tensor.shape if isinstance(n, str) and n not in batch)
        )

    def is_image(tensor: TensorInfo) -> bool:
        return synthetic.channel_axis([fixed.get(str(size), size) for size in tensor.shape]) is not None

    masks = [tensor for tensor in inputs if "mask" in tensor.name.lower()]
    tokens = open_labels(
        [tensor for tensor in inputs if tensor not in masks and "int" in tensor.dtype and len(tensor.shape) == 2]
    )[:1]
    caches = [
        tensor
        for tensor in inputs
        if tokens and tensor not in masks and "float" in tensor.dtype and len(tensor.shape) > 2
    ]
    caches.sort(key=lambda tensor: not any(word in tensor.name.lower() for word in ("past", "cache")))
    cached = [label for label in open_labels(caches) if label not in (*tokens, *open_labels(masks))][:1]
    sizes = dict.fromkeys(open_labels(inputs), _LENGTH)
    sizes |= dict.fromkeys(
        open_labels([tensor for tensor in inputs if is_image(tensor) and tensor not in caches]), _IMAGE_SIDE
    )
    sizes |= dict.fromkeys(cached, _CACHED)
    others = open_labels([tensor for tensor in inputs if tensor not in masks])
    sums = {label: [*cached, *tokens] for label in open_labels(masks) if cached and label not in others}
    for label in sizes:
        terms = [term.strip() for term in label.split("+")]
        if label not in sums and len(terms) > 1 and all(term in sizes or term.isdecimal() for term in terms):
            sums[label] = terms
    return sizes, sums


def _values(inputs: Sequence[TensorInfo], point: Point) -> Iterator[Point]:
    """Yields values for the shape tensors: the last sizes of each other input, and then ones."""
    counts = {
        tensor.name: tensor.shape[0] if tensor.shape and isinstance(tensor.shape[0], int) else 1
        for tensor in inputs
        if tensor.is_shape_tensor
    }
    for shape in point.values():
        if counts and len(shape) >= max(counts.values()):
            yield {name: shape[len(shape) - count :] for name, count in counts.items()}
    yield {name: (1,) * count for name, count in counts.items()}


def _fixed_by_weights(model: ir.Model, inputs: Sequence[TensorInfo]) -> dict[str, int]:
    """Returns the dimensions that reach a node whose weights fit only one size, such as a Conv's channels."""
    labelled, declared = model.clone(), {tensor.name: tensor.shape for tensor in inputs}
    for value in labelled.graph.inputs:
        value.shape = ir.Shape(declared[value.name]) if value.name in declared else value.shape
    try:
        graph = onnx.shape_inference.infer_shapes(skeleton(labelled)).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        return {}
    labels = {
        typed.name: [n.dim_param for n in typed.type.tensor_type.shape.dim]
        for typed in (*graph.input, *graph.value_info)
    }
    input_labels, sizes = {label for tensor in inputs for label in tensor.shape}, dict[str, int]()
    for node in model.graph:
        for value, axis, size in _required_sizes(node):
            axes = labels.get(str(value.name), [])
            if -len(axes) <= axis < len(axes) and axes[axis] in input_labels:
                sizes.setdefault(axes[axis], size)
    return sizes


def _required_sizes(node: ir.Node) -> list[tuple[ir.Value, int, int]]:
    """Returns each axis of the node's data that its weights decide, with the size."""
    if node.op_type == "GroupQueryAttention":  # a head is as wide in the cache as in the projection that follows
        widths = [size for reader in node.outputs[0].consumers() for _, _, size in _required_sizes(reader)]
        caches = [cache for cache in (operand(node, 3), operand(node, 4)) if cache]
        return [(cache, -1, width // attribute(node, "num_heads")) for cache in caches for width in widths[:1]]
    data, weights = operand(node, 0), operand(node, 1)
    if node.op_type in _ELEMENTWISE and data and data.const_value is not None:
        data, weights = weights, data
    if data is None or weights is None or weights.const_value is None:
        return []
    shape = weights.const_value.shape.numpy()
    if node.op_type in (*_ELEMENTWISE, "LayerNormalization"):
        return [(data, axis - len(shape), size) for axis, size in enumerate(shape) if size > 1]
    if node.op_type == "Conv":
        return [(data, 1, shape[1] * attribute(node, "group", 1))]
    if node.op_type in ("ConvTranspose", "BatchNormalization", "InstanceNormalization"):
        return [(data, 1, shape[0])]
    if node.op_type == "MatMul":
        return [(data, -1, shape[max(0, len(shape) - 2)])]
    if node.op_type == "Gemm":
        return [(data, 1 - attribute(node, "transA", 0), shape[attribute(node, "transB", 0)])]
    if node.op_type in ("LSTM", "GRU", "RNN"):
        return [(data, -1, shape[-1])]
    return [(data, -1, attribute(node, "K"))] if node.op_type == "MatMulNBits" else []


def _sizes_in_weights(model: ir.Model) -> list[int]:
    """Returns the lengths that tables of positions suggest, such as Whisper's 1,500 rows behind a stride of 2."""
    added = (value for node in model.graph if node.op_type in _ELEMENTWISE for value in node.inputs if value)
    tables = [value.const_value.shape.numpy() for value in added if value.const_value is not None]
    rows = [shape[-2] for shape in tables if len(shape) > 1 and shape[-2] > 1]
    strides = (attribute(node, "strides", [1])[0] for node in model.graph if node.op_type == "Conv")
    stride = next((step for step in strides if step > 1), 1)
    sides = [math.isqrt(count) * stride for count in rows]  # of an image of that many patches
    return list(dict.fromkeys([*(count * stride for count in rows), *sides, *rows]))
