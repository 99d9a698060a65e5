"""Measures the cost of large models, by weights and by nodes: python -m benchmarks.scale"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from benchmarks import harness
from benchmarks.harness import Row
from pipeline.core import files
from pipeline.core.units import MIB

# Runs the command and saves the CPU seconds of its own process, and onnxruntime's part of them. TensorRT is in a child.
TIMED = """
import json, pathlib, runpy, sys, time
import onnxruntime

onnxruntime_s = []
def timed(method):
    def call(*arguments, **options):
        started = time.process_time()
        try:
            return method(*arguments, **options)
        finally:
            onnxruntime_s.append(time.process_time() - started)
    return call

for name in ("__init__", "run"):
    setattr(onnxruntime.InferenceSession, name, timed(getattr(onnxruntime.InferenceSession, name)))
result = pathlib.Path(sys.argv.pop(1))
try:
    runpy.run_module("pipeline", run_name="__main__")
finally:
    result.write_text(json.dumps({"ours": time.process_time() - sum(onnxruntime_s), "onnxruntime": sum(onnxruntime_s)}))
"""
_BLOCK_NODES = 8


def blocks(path: Path, count: int, width: int) -> Path:
    """Writes a model of `count` blocks.

    Unnamed nodes as exporters write them: weights, shared and inline constants, a computed shape, a residual.
    """
    rng, nodes = np.random.default_rng(0), []
    weights = [onnx.numpy_helper.from_array(np.array(0.5, np.float32), "half")]
    for n in range(count):
        array = rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)
        weights.append(onnx.numpy_helper.from_array(array, f"w{n}"))
        nodes += [
            helper.make_node("MatMul", [f"v{n}", f"w{n}"], [f"product{n}"]),
            helper.make_node("Mul", [f"product{n}", "half"], [f"scaled{n}"]),
            helper.make_node("Constant", [], [f"bias{n}"], value_float=float(rng.uniform(-0.1, 0.1))),
            helper.make_node("Add", [f"scaled{n}", f"bias{n}"], [f"shifted{n}"]),
            helper.make_node("Shape", ["v0"], [f"shape{n}"]),
            helper.make_node("Reshape", [f"shifted{n}", f"shape{n}"], [f"reshaped{n}"]),
            helper.make_node("Add", [f"reshaped{n}", "v0"], [f"sum{n}"]),
            helper.make_node("Tanh", [f"sum{n}"], [f"v{n + 1}"]),
        ]
    ends = [helper.make_tensor_value_info(f"v{n}", onnx.TensorProto.FLOAT, [4, width]) for n in (0, count)]
    graph = helper.make_graph(nodes, "blocks", ends[:1], ends[1:], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def _command(model: Path, precision: str) -> list[str]:
    folder = model.with_suffix("")
    places = {"model.onnx": model, "engines_dir": folder / "store", "hydra.run.dir": folder / "run"}
    return [f"precision={precision}", *(f"{key}={path.as_posix()}" for key, path in places.items())]


def weights(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Measures the peak memory of building a 1.5 GB model."""
    model = blocks(scratch / "heavy.onnx", 90, 2048)
    seconds, peak_mib = harness.footprint("-m", "pipeline", *_command(model, arguments.precision))
    work = f"Peak memory of a 1.5 GB model in {arguments.precision}, from an empty store, with TensorRT's process"
    yield Row(work, "3 times the file", peak_mib, 3 * model.stat().st_size / MIB, "MiB", details={"seconds": seconds})


def nodes(scratch: Path, arguments: argparse.Namespace) -> Iterator[Row]:
    """Measures how the pipeline's CPU time grows with the number of nodes."""
    stages = [] if arguments.build else ["stages=[parse,verify]"]
    costs = {}
    for count in (_BLOCK_NODES, 2_000, 20_000):
        model = blocks(scratch / f"nodes{count}.onnx", count // _BLOCK_NODES, 32)
        harness.python("-c", TIMED, scratch / "seconds.json", *_command(model, arguments.precision), *stages)
        costs[count] = files.read_json(scratch / "seconds.json")
    start, few, many = (cost["ours"] for cost in costs.values())
    work = "Our own CPU time for 20,000 nodes"
    yield Row(work, "10 times that for 2,000", many, 10 * few, "s", details=costs)
    yield Row("The same, less start-up on both sides", "10 times that for 2,000", many - start, 10 * (few - start), "s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--build", action="store_true", help="build the deep graphs too, which takes TensorRT minutes")
    harness.main([weights, nodes], parser, "scale")
