"""Lowers small models, and holds the result against the original on the CPU and against the real TensorRT."""

import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx.reference import ReferenceEvaluator

from pipeline.graph import faults, lowering
from pipeline.graph.edit import all_nodes
from pipeline.graph.execution import cpu
from pipeline.graph.files import load
from pipeline.graph.files.normalize import normalize
from pipeline.trt import capabilities, library, parser


def one_node(op, inputs, opset=21, outputs=1, constants=(), **attributes):
    """A model and its feeds. `inputs` are arrays or None, and those at the positions in `constants` are weights."""
    domain, _, op = op.rpartition(".")
    arrays = {f"in{index}": np.asarray(array) for index, array in enumerate(inputs) if array is not None}
    while inputs[-1] is None:
        inputs = inputs[:-1]
    names = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]
    results = [f"out{index}" for index in range(outputs)] if isinstance(outputs, int) else outputs
    node = onnx.helper.make_node(op, names, results, "node", domain=domain, **attributes)
    fixed = {names[index] for index in constants if index < len(names)}
    feeds = {name: array for name, array in arrays.items() if name not in fixed}
    graph = onnx.helper.make_graph(
        [node],
        "g",
        [
            onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name in fixed],
    )
    imports = [onnx.helper.make_opsetid(name, version) for name, version in {domain: 1, "": opset}.items()]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def integers(low, high, shape, dtype=np.int64, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape, dtype, endpoint=True)


def prepared(proto):
    return normalize(ir.from_proto(onnx.ModelProto.FromString(proto.SerializeToString())))


def refusing(*ops):
    return lambda model: [node.name for node in all_nodes(model.graph) if node.op_type in ops]


def operators(model):
    return [node.op_type for node in all_nodes(model.graph)]


def lowered(proto, points=(), refusals=lambda model: (), named=("node",)):
    outcome = lowering.lower(
        prepared(proto), points, frozenset(), refusals, named=named, faults=faults.before_conversion()
    )
    assert not outcome.remaining
    return outcome.model


def reason(proto, points=(), named=("node",)):
    (left,) = lowering.lower(prepared(proto), points, frozenset(), lambda model: (), named=named).remaining
    return left.reason


def by_onnx(proto, feeds):
    return ReferenceEvaluator(proto).run(None, feeds)


def by_onnxruntime(proto, feeds):
    return run(ir.from_proto(proto), feeds)


def run(model, feeds):
    with cpu.open_model(model) as call:
        return list(call(feeds).values())


def assert_same(actual, expected, atol=2e-5):
    for one, other in zip(actual, map(np.asarray, expected), strict=True):
        assert (one.dtype, one.shape) == (other.dtype, other.shape)
        if one.dtype.kind == "f":
            np.testing.assert_allclose(one, other, rtol=1e-4, atol=atol)
        elif atol >= 1:
            assert np.abs(one.astype(int) - other).max() <= atol
        else:
            np.testing.assert_array_equal(one, other)


def check(case, oracle=by_onnxruntime, atol=2e-5):
    proto, feeds = case
    assert_same(run(lowered(proto), feeds), oracle(proto, feeds), atol)


def parsed_network(model):
    lib = library.load(library.LibrarySpec(capabilities.RTX))
    lib.messages.clear()
    with tempfile.TemporaryDirectory() as folder:
        load.save(model, path := Path(folder) / "model.onnx")
        return lib, parser.open_network(lib, path)


def parser_refusals(model):
    return [item.node for item in parsed_network(model)[1].refusals]


def assert_builds(model):
    lib, network = parsed_network(model)
    assert not network.refusals
    config = network.builder.create_builder_config()
    assert network.builder.build_serialized_network(network.definition, config), lib.last_errors()
