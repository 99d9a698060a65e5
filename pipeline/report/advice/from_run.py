"""Collects evidence from a run folder."""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

import msgspec

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record.benchmark import BenchmarkFacts
from pipeline.core.record.build import BuildFacts
from pipeline.core.record.kernels import KernelProfile
from pipeline.core.record.parse import ParseFacts
from pipeline.core.record.run import RunRecord
from pipeline.core.signature.shapes import corner, is_fixed
from pipeline.report.advice import layers
from pipeline.report.advice.evidence import Evidence
from pipeline.trt.roofline.engine_layers import GraphNode
from pipeline.trt.trtexec import exports
from pipeline.trt.trtexec.observed import LoggedDevice, LoggedFailure, steady_variation

T = TypeVar("T")
_FORMAT = 1


class _Costs(msgspec.Struct):
    nodes: list[GraphNode]


def read(folder: Path, record: RunRecord) -> Evidence:
    """Returns the evidence in a run's record and in the cost, kernel and layer files beside it."""
    host, source = record.environment, record.parse.facts
    evidence = Evidence(label=str(folder), backend=host.backend or "tensorrt", tensorrt=host.tensorrt, os=host.os)
    if host.gpu:
        evidence.gpu = msgspec.convert(host.gpu, LoggedDevice, from_attributes=True)
    if source and record.build.facts:
        _add_build(evidence, source, record.build.facts)
    if source and record.benchmark.facts and not record.benchmark.facts.generation:  # the rules are for one call
        _add_timing(evidence, source, record.benchmark.facts)
    if record.error:
        evidence.count_message(record.error.message)
        evidence.failures = [
            LoggedFailure(_failed_step(record), record.error.message, fix=record.error.fix, from_pipeline=True)
        ]
    if (folder / "costs.json").exists():
        evidence.nodes = _read(folder / "costs.json", _Costs).nodes
    if (folder / "kernels.json").exists() and (trace := _read(folder / "kernels.json", KernelProfile)).kernels:
        evidence.trace = trace
    evidence.tuned = bool(record.tuning and record.tuning.facts and record.tuning.facts.finished)
    for path in filter(Path.exists, (folder / "profile.json", folder / "layers.json")):
        exports.add(files.read_json(path), path, evidence)
    layers.join(evidence)
    return evidence


def _read(path: Path, form: type[T]) -> T:
    data = files.read_json(path)
    files.check_format(data, _FORMAT, path)
    try:
        return msgspec.convert(data, form)
    except msgspec.ValidationError as error:
        raise InputError(
            f"'{path}' is damaged: {error}.", "copy the run's folder again, or delete this file."
        ) from error


def _failed_step(record: RunRecord) -> str:
    steps = ((name, getattr(record, name)) for name in ("parse", "build", "verify", "benchmark", "gate"))
    failed = next((name for name, step in steps if step and step.status == "failed"), "run")
    return "interrupted" if record.status == "interrupted" else failed


def _add_build(evidence: Evidence, source: ParseFacts, build: BuildFacts) -> None:
    evidence.model, evidence.build_s, evidence.rewrites = source.model, build.build_s, build.rewrites or ()
    evidence.native = build.precision == "native"
    evidence.precision = source.precision.replace("fp32", "tf32") if evidence.native else build.precision
    if evidence.precision == "int4":  # that is how weights are stored, and advice is about arithmetic
        evidence.precision = "fp16"
    if build.recipe:
        evidence.workspace_bytes, evidence.optimization_level = build.recipe.workspace, build.recipe.optimization_level
    evidence.timing_cache = build.timing_cache.enabled if build.timing_cache else True
    evidence.inputs, evidence.outputs = build.inputs or source.inputs, build.outputs or source.outputs
    evidence.kept_fp32 = {kept.node: kept.reason for kept in build.kept_fp32 or ()}
    evidence.framed = bool(source.framing)
    for message in build.warnings or ():
        evidence.count_message(message)


def _add_timing(evidence: Evidence, source: ParseFacts, benchmark: BenchmarkFacts) -> None:
    names = ("latency", "compute", "copy_in", "copy_out", "enqueue")
    evidence.times_ms = {name: getattr(benchmark, f"{name}_ms").median for name in names}
    evidence.variation = steady_variation(benchmark.compute_ms.median, benchmark.compute_ms.p90)
    evidence.cuda_graph, evidence.clocks = benchmark.method.cuda_graph, benchmark.clocks
    evidence.batch, evidence.batch_curve, evidence.shapes = benchmark.batch, benchmark.batch_curve, benchmark.shapes
    if benchmark.profile < len(source.profiles):  # later ones are the fixed profiles of builder.opt_profile
        evidence.opt_shapes = corner(source.profiles[benchmark.profile], "opt")
    evidence.ranged_profiles = [index for index, profile in enumerate(source.profiles) if not is_fixed(profile)]
