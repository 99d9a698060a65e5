"""Gives a graph's random nodes fixed noise, so that two runs of it, or of two forms of it, can be compared.

Every random operator is first written as a uniform or a normal draw. Each draw then reads a table of constants, at
places that depend only on the node's name and on the number of elements.
"""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from pipeline.graph.edit import DT, NOISE_NAME, Editor, all_nodes, attribute, is_random, operand, prune, subgraphs
from pipeline.graph.files.normalize import at_opset

# Adds a node from its operator, inputs and attributes, and returns its output. An input may be a numpy array.
Write = Callable[..., ir.Value]
_OPSET = 13
_TABLE_SIZE = 65521  # a prime, so that every stride visits every entry


def draws_noise(model: ir.Model) -> bool:
    """Tells whether any node of the model draws random numbers."""
    return any(map(is_random, all_nodes(model.graph)))


def noise_name(node: ir.Node) -> str:
    """Returns the name that decides a node's fixed noise. A node that replaces another keeps that one's."""
    return node.metadata_props.get(NOISE_NAME) or str(node.name)


def _integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def _bernoulli(node: ir.Node, write: Write) -> list[ir.Value]:
    # ONNX's function body, which onnxruntime runs, compares the other way round and so gives 1 with the chance 1 - p.
    chances = write("Cast", node.inputs[0], to=int(DT.FLOAT))
    drawn = write("Less", write("RandomUniformLike", chances), chances)
    return [write("Cast", drawn, to=int(node.outputs[0].dtype or DT.FLOAT))]


def _multinomial(node: ir.Node, write: Write) -> list[ir.Value]:
    chances = write("Softmax", write("Cast", node.inputs[0], to=int(DT.FLOAT)), axis=1)
    cumulative = write("Unsqueeze", write("CumSum", chances, np.array(1, np.int64)), _integers(1))
    total = write("Slice", cumulative, _integers(-1), _integers(2**31 - 1), _integers(2))
    totals = write("Expand", total, _integers(1, attribute(node, "sample_size", 1), 1))
    passed = write("Less", cumulative, write("Mul", write("RandomUniformLike", totals), totals))
    classes = write("ReduceSum", write("Cast", passed, to=int(DT.INT32)), _integers(2), keepdims=0)
    return [write("Cast", classes, to=int(attribute(node, "dtype", DT.INT32)))]


def _dropout(node: ir.Node, write: Write) -> list[ir.Value]:
    data = write("Cast", node.inputs[0], to=int(DT.FLOAT))
    ratio = write("Cast", operand(node, 1) or np.array(0.5, np.float32), to=int(DT.FLOAT))
    kept = write("GreaterOrEqual", write("RandomUniformLike", data), ratio)
    gains = write("Div", write("Cast", kept, to=int(DT.FLOAT)), write("Sub", np.array(1, np.float32), ratio))
    return [write("Cast", write("Mul", data, gains), to=int(node.outputs[0].dtype or DT.FLOAT)), kept]


# These write an operator as a uniform draw and arithmetic, and return its outputs.
FROM_UNIFORM_DRAW = {"Bernoulli": _bernoulli, "Multinomial": _multinomial, "Dropout": _dropout}


def with_plain_draws(model: ir.Model) -> ir.Model:
    """Returns a copy of a normalized model whose only random nodes are uniform and normal draws."""
    model = at_opset(model.clone(), _OPSET, "a check of a model that draws random numbers")
    editor = Editor(model)
    for node in [node for node in all_nodes(model.graph) if is_random(node) and node.op_type in FROM_UNIFORM_DRAW]:
        _replace(node, FROM_UNIFORM_DRAW[node.op_type](node, _writer(editor, node)), editor)
    prune(model)
    return model


def with_fixed_noise(model: ir.Model) -> ir.Model:
    """Returns a copy of a normalized model that draws the same noise in every run, or the model if it draws none."""
    if not draws_noise(model):
        return model
    model = with_plain_draws(model)
    editor = Editor(model)
    # All turns of a loop draw alike, so that they still do once lowering has written them out.
    loops = {
        inner: node
        for node in all_nodes(model.graph)
        if node.op_type == "Loop"
        for inner in all_nodes(subgraphs(node)[0])
    }
    tables = {is_normal: editor.constant(_table(is_normal), "noise_table") for is_normal in (False, True)}
    for node in list(filter(is_random, all_nodes(model.graph))):
        table, name = tables["Normal" in node.op_type], noise_name(loops.get(node, node))
        _replace(node, [_read_table(node, table, name, _writer(editor, node))], editor)
    prune(model)
    return model


@functools.cache
def _table(is_normal: bool) -> np.ndarray:
    rng = np.random.default_rng(int(is_normal))
    return rng.standard_normal(_TABLE_SIZE, np.float32) if is_normal else rng.random(_TABLE_SIZE, np.float32)


def _read_table(node: ir.Node, table: ir.Value, name: str, write: Write) -> ir.Value:
    """Writes the fixed form of one draw.

    Elements are counted from the end, so the last sample of a batch gets the noise that it would get alone.
    """
    like = operand(node, 0)
    shape = write("Shape", like) if like else write("Identity", _integers(*attribute(node, "shape")))
    count = write("ReduceProd", write("Concat", shape, _integers(1), axis=0), keepdims=0)
    start, stride = divmod(zlib.crc32(name.encode()), _TABLE_SIZE - 1)
    from_end = write("Range", count, np.array(0, np.int64), np.array(-1, np.int64))
    places = write("Add", write("Mul", from_end, _integers(stride + 1)), _integers(start))
    drawn = write("Reshape", write("Gather", table, write("Mod", places, _integers(_TABLE_SIZE))), shape)
    if "Normal" in node.op_type:
        scale, offset = attribute(node, "scale", 1.0), attribute(node, "mean", 0.0)
    else:
        offset = attribute(node, "low", 0.0)
        scale = attribute(node, "high", 1.0) - offset
    scaled = write("Add", write("Mul", drawn, np.array(scale, np.float32)), np.array(offset, np.float32))
    return write("Cast", scaled, to=int(node.outputs[0].dtype or DT.FLOAT))


def _writer(editor: Editor, node: ir.Node) -> Write:
    """Returns a function that adds nodes before this one."""
    result_types = {"Less": DT.BOOL, "GreaterOrEqual": DT.BOOL, "Shape": DT.INT64}

    def write(op: str, *inputs: ir.Value | np.ndarray, **attributes: int) -> ir.Value:
        values = [
            argument if isinstance(argument, ir.Value) else editor.constant(argument, f"{node.name}/constant")
            for argument in inputs
        ]
        dtype = DT(attributes["to"]) if op == "Cast" else result_types.get(op)
        output = editor.add(op, values, node, name=f"{node.name}/{op}", dtype=dtype, **attributes)
        if (added := output.producer()) and is_random(added):
            added.metadata_props[NOISE_NAME] = noise_name(node)
        return output

    return write


def _replace(node: ir.Node, results: list[ir.Value], editor: Editor) -> None:
    for old, new in zip(node.outputs, results, strict=False):
        is_output = old.is_graph_output()
        editor.replace(old, new)
        if old.name and not is_output:  # ranges and probes go by a tensor's name
            old.name, new.name = new.name, old.name
