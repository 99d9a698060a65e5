"""Tries one of ONNX's operator tests. This runs in a child process, since TensorRT crashes on some."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from unittest import mock

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort

import pipeline
from benchmarks.node_tests import NodeTest
from pipeline.core.errors import BuildError
from pipeline.core.overrides import override
from pipeline.core.process import ChildProcess
from pipeline.graph import lowering
from pipeline.graph.files import load
from pipeline.graph.files.normalize import normalize
from pipeline.trt import library, parser


@dataclass(frozen=True)
class Attempt:
    """Records how one way of building a test ended."""

    plan: Path | None  # or the folder of the run that built it, which also has its compiled kernels
    cause: str = ""
    passed_verification: bool = False
    lowered: bool = False


def on_onnxruntime(test: NodeTest) -> Literal["refuses", "differs", "matches"]:
    """Says whether onnxruntime passes the test.

    It is the pipeline's reference, and for a few tests it does not give what ONNX expects.
    """
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    try:
        session = ort.InferenceSession(test.model, options, providers=["CPUExecutionProvider"])
        outputs = dict(zip(test.expected, session.run(list(test.expected), test.feeds), strict=True))
    except Exception:  # onnxruntime's exception types share no base of their own
        return "refuses"
    return "differs" if test.mismatch(outputs) else "matches"


class _KeptChild(ChildProcess):
    """Keeps one TensorRT process for all runs of a trial process, since starting CUDA takes most of a small run."""

    def retire(self) -> None:
        pass


_TENSORRT = _KeptChild("TensorRT")


def through_pipeline(test: NodeTest, folder: Path) -> Attempt:
    """Runs the pipeline as a user would, with the test's inputs as the data to verify on.

    It never sees the expected outputs.
    """
    # Runs take turns on a GPU through a lock in this folder, to protect timings. Nothing is timed here.
    tempfile.tempdir = os.environ["TMPDIR"] = str(folder)
    (folder / "model.onnx").write_bytes(test.model)
    np.savez(folder / "data.npz", allow_pickle=False, **test.feeds)
    paths = {"model.onnx": folder / "model.onnx", "engines_dir": folder.parent / "engines"}
    paths |= {"verify.data": folder / "data.npz"} if test.feeds else {}
    overrides = [override(key, str(path)) for key, path in paths.items()]
    overrides += ["precision=fp32", "stages=[parse,build,verify]", "verify.repair_budget_s=25"]
    with mock.patch("pipeline.runner.ChildProcess", return_value=_TENSORRT):
        run = pipeline.run(*overrides, folder=folder / "run")
    if run.exit_code in (1, 3):
        _TENSORRT.close()  # a CUDA error outlives the call that caused it
    cause = f"exit {run.exit_code}: {run.record['error']['message']}" if run.exit_code else ""
    lowered = any(stage.get("lowered") for stage in run.record["stages"].values())
    return Attempt(run.engine and run.folder, cause, not run.exit_code, lowered)


def plain_build(test: NodeTest, target: library.LibrarySpec, plan: Path) -> Attempt:
    """Builds the file as it is with TensorRT alone, without TF32, and with a profile for any shape tensor."""
    lib = library.load(target)
    lib.messages.clear()
    builder = lib.trt.Builder(lib.logger)
    network = lib.create_network(builder)
    parser = lib.trt.OnnxParser(network, lib.logger)
    if not parser.parse(test.model):
        raise BuildError(f"the parser refuses it: {parser.get_error(0).desc() if parser.num_errors else ''}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    config.clear_flag(lib.trt.BuilderFlag.TF32)
    for tensor in map(network.get_input, range(network.num_inputs)):
        array = test.feeds[tensor.name]
        if tensor.is_shape_tensor:
            profile.set_shape_input(tensor.name, *[array.astype(int).ravel().tolist()] * 3)
        else:
            profile.set_shape(tensor.name, *[array.shape] * 3)
    config.add_optimization_profile(profile)
    if (built := builder.build_serialized_network(network, config)) is None:
        raise BuildError(f"the build fails: {lib.last_errors()}")
    plan.write_bytes(built)
    return Attempt(plan)


def lowered_build(test: NodeTest, target: library.LibrarySpec, plan: Path) -> set[str]:
    """Builds the test after its node has been lowered.

    Returns the kinds of lowering that did it.
    """

    def refusals(model: ir.Model) -> list[str]:
        load.save(model, path := plan.with_suffix(".onnx"))
        return [refusal.node for refusal in parser.check(target, path).refusals]

    model = normalize(ir.from_proto(onnx.ModelProto.FromString(test.model)))
    points = [{name: array.shape for name, array in test.feeds.items()}]
    outcome = lowering.lower(model, points, frozenset(), refusals, named=[str(node.name) for node in model.graph])
    if outcome.remaining:
        raise BuildError(outcome.remaining[0].reason)
    plain_build(dataclasses.replace(test, model=ir.to_proto(outcome.model).SerializeToString()), target, plan)
    return {lowered.kind for lowered in outcome.lowered}


def engine_mismatch(test: NodeTest, plan: Path) -> str | None:
    """Runs an engine on the test's inputs, and describes the first output that is wrong."""
    with pipeline.open_engine(plan, cuda_graphs=False) as engine:
        outputs = engine({name: array for name, array in test.feeds.items() if name in engine.inputs})
        return test.mismatch({name: np.array(array) for name, array in outputs.items()})
