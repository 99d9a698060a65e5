"""Describes the parts that onnxruntime runs as they are, which have no job of their own."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import keys
from pipeline.core import files
from pipeline.core.record.build import BuildFacts
from pipeline.core.record.parse import ParseFacts
from pipeline.core.record.parts import ON_CPU
from pipeline.core.record.run import RunRecord
from pipeline.core.record.step import Skip, Step
from pipeline.core.record.verify import Check, VerifyFacts
from pipeline.core.signature.info import ModelInfo
from pipeline.job_context import JobContext
from pipeline.parts.multipart_model import Part
from pipeline.sources.source_model import OnnxFile


@dataclass(frozen=True)
class SavedGraph:
    """Holds what is in an ONNX file. Unlike an engine's graph, it may take and give values that are no tensors."""

    file: OnnxFile
    info: ModelInfo
    sha256: str
    weights_sha256: dict[str, str]


@dataclass(frozen=True)
class _DescriptionSpec:
    described_file: str  # its sha256


def read(path: Path, context: JobContext) -> SavedGraph:
    """Describes the file at a path. The store remembers what is in it."""

    def make(folder: Path) -> ModelInfo:
        from pipeline.graph.files import load

        return load.describe(load.load(path))

    sha256 = context.store.checked.get(path) or files.sha256_of(path)
    info = keys.get_or_create(context.store, "models", _DescriptionSpec(sha256), ModelInfo, make).value
    weights = {name: files.sha256_of(files.beside(path, name)) for name in info.external_files}
    return SavedGraph(OnnxFile.at(path, sha256, weights), info, sha256, weights)


def record_of(part: Part, whole: RunRecord, context: JobContext) -> RunRecord:
    """Returns the record of a part on onnxruntime, in the form that the other parts have."""
    graph, skip = read(part.onnx, context), Skip(ON_CPU)
    info, flops = graph.info, None if part.multiply_adds is None else 2 * part.multiply_adds
    parsed = ParseFacts(
        model=part.name,
        untrained=False,
        source=str(part.onnx),
        sha256=graph.sha256,
        inputs=info.inputs,
        outputs=info.outputs,
        opset=info.opset,
        ir_version=info.ir_version,
        nodes=info.nodes,
        parameters=info.parameters,
        precision=info.precision,
        profiles=(),
        weights_sha256=graph.weights_sha256 or None,
    )
    return RunRecord(
        pipeline=whole.pipeline,
        started=files.now(),
        status="passed",
        exit_code=0,
        seconds=0,
        environment=whole.environment,
        config={},
        notes=(),
        parse=Step("passed", parsed),
        build=skip.step(BuildFacts("native", onnx=str(part.onnx), engine=None, reused=False, flops=flops)),
        verify=skip.step(VerifyFacts(Check("skipped", ON_CPU), Check("skipped", ON_CPU))),
        benchmark=skip.step(),
    )
