"""Explains why a run failed, and what to do about it."""

from __future__ import annotations

import re
from typing import NamedTuple

from pipeline.core.record.advice import Finding
from pipeline.report.advice.evidence import Evidence
from pipeline.trt.trtexec.observed import LoggedFailure


class _Cause(NamedTuple):
    pattern: str
    meaning: str
    fix: str


_TITLES = {
    "parse": "The model could not be parsed",
    "build": "The build failed",
    "load": "The engine could not be loaded",
    "inference": "The engine was built, but did not run",
    "verify": "Verification failed",
    "gate": "The run is worse than its baseline",
    "interrupted": "The run was interrupted",
}
_THROUGH_PIPELINE = "`python -m pipeline import-trtexec` turns your command into one for this pipeline"
_NO_MEMORY = _Cause(
    r"out of memory|OutOfMemory",
    "The GPU has too little free memory.",
    "Free the GPU's memory, or use smaller max shapes or a lower precision.",
)
_SMALL_WORKSPACE = _Cause(
    r"insufficient workspace",
    "Every kernel for it needs more workspace than was allowed.",
    "Raise the workspace limit (trtexec: --memPoolSize=workspace:N), or leave it unset.",
)
# The first that matches is used.
_CAUSES = (
    _Cause(
        r"(?:NonZero|NMS|NonMaxSuppression)\w* plugin creator",
        "The size of its output depends on the data, which this TensorRT cannot build.",
        "Use classic TensorRT 10, or export the model without this step and do it outside the engine.",
    ),
    _Cause(
        r"Plugin not found|[Pp]lugin .*was not found|No importer registered",
        "TensorRT has no such operator, and no plugin of that name is loaded.",
        "Load the plugin's library (builder.plugins=[...]; trtexec: --staticPlugins=FILE), export the model with "
        "standard operators, or upgrade TensorRT if the operator is one of ONNX's own.",
    ),
    _Cause(
        r"must be an initializer|build-time constant|is_weights\(\)",
        "TensorRT needs a constant here, and the model computes the value.",
        f"Fold the model's constants, or export it with fixed shapes. {_THROUGH_PIPELINE}, which folds them.",
    ),
    _Cause(
        r"Failed to open file|Could not open file|Model file not found|Error opening engine file",
        "A file is missing.",
        "Check the path. A model's external weights must stay beside it, under the names that it records.",
    ),
    _Cause(
        r"Failed to parse ONNX model from file|Failed to parse the ONNX model|Error parsing text-format",
        "The file is not a whole ONNX model.",
        "Copy or export it again. A file of a few hundred bytes is probably a Git LFS pointer: run `git lfs pull`.",
    ),
    _Cause(
        r"Static model does not take explicit shapes",
        "Shapes were given for a model whose shapes are fixed.",
        "Leave out the shape flags, or export the model with dynamic axes.",
    ),
    _Cause(
        r"Cannot find input tensor with name",
        "The shape flags name an input that the model does not have.",
        "Use the model's own names, which `python -m pipeline model.onnx=FILE stages=[parse]` prints.",
    ),
    _Cause(
        r"no optimization profile has been defined|missing dimensions in profile",
        "The model has dynamic shapes, and no range was given for them.",
        "Give min, opt and max for every dynamic input (model.profiles; trtexec: --minShapes, --optShapes, "
        "--maxShapes).",
    ),
    _Cause(
        r"violate shape constraints|not self-consistent|would change volume|changes volume",
        "The graph cannot take one of the shapes asked for, usually since the export fixed a size inside it.",
        "Use the shapes that the model was exported with, or export it again with those axes dynamic.",
    ),
    _Cause(
        r"must be conformable",
        "Its inputs' shapes do not fit together.",
        "Check that onnxruntime runs the model at these shapes; if it does not, export the model again.",
    ),
    _Cause(
        r"must have same input types|requires inputs with type|does not support the given operator with the given",
        "TensorRT does not take this operator in these types.",
        "Export the model with a Cast in front of it, so that its inputs are all float32 or all int32.",
    ),
    _Cause(
        r"SM \d+ is not supported|Unsupported SM|SM version not supported",
        "This TensorRT does not support this GPU.",
        "Use a release that does: the newest for a new GPU, 8.6 for Pascal, 10.4 for Volta, JetPack's on Jetson.",
    ),
    _Cause(
        r"driver version is insufficient|CUDA initialization failure with error:? 35",
        "The NVIDIA driver is missing, or older than this TensorRT's CUDA.",
        "Update the driver, or install a TensorRT built for your CUDA. `python -m pipeline doctor` shows both.",
    ),
    _Cause(
        r"Version tag does not match|plan file is not compatible|generated on an incompatible device",
        "The engine was built with another TensorRT, or for another GPU.",
        "Build it again here, from the ONNX file.",
    ),
    _Cause(
        r"[Mm]agic ?[Tt]ag",
        "The file is not an engine of this TensorRT.",
        "Check that it is a plan with nothing before it (some exporters add a header), or build it again here.",
    ),
    _NO_MEMORY,
    _SMALL_WORKSPACE,
    _Cause(
        r"Could not find any implementation|No supported formats|has no runners",
        "TensorRT has no kernel for this layer in these types and shapes.",
        "Build in fp32 to see whether the precision is the cause, or upgrade TensorRT.",
    ),
)
_UNKNOWN = "Upgrade TensorRT, or run again with --verbose: the lines before the first error show what it was doing."
_MOST_NAMED = 3


def explain(evidence: Evidence) -> Finding | None:
    """Returns the first failure with its likely cause and fix, or None if nothing failed."""
    if not evidence.failures:
        return None
    first, *others = evidence.failures
    cause = _cause(first, evidence)
    sentences = [cause.meaning if cause else "", _quoted(first)]
    if others:
        named = ", ".join(_place(failure) for failure in others[:_MOST_NAMED])
        more = f" and {len(others) - _MOST_NAMED} more" if len(others) > _MOST_NAMED else ""
        sentences.append(f"Also refused: {named}{more}.")
    fixes = (cause.fix if cause else "", first.fix[:1].upper() + first.fix[1:])
    return Finding(
        _TITLES.get(first.step, "The run failed") + (f" at {_place(first)}" if first.node or first.op else ""),
        " ".join(filter(None, sentences)),
        " ".join(filter(None, fixes)) or ("Run it again." if first.from_pipeline else _UNKNOWN),
        level="failed",
        rule="failure",
    )


def _cause(failure: LoggedFailure, evidence: Evidence) -> _Cause | None:
    if "Could not find any implementation" in failure.message:
        # Tactics that want more than a workspace limit are reported as short of memory too.
        if evidence.messages["workspace"] or (evidence.messages["device_memory"] and evidence.workspace_bytes):
            return _SMALL_WORKSPACE
        if evidence.messages["device_memory"]:
            return _NO_MEMORY
    if failure.from_pipeline:  # it has a cause and a fix already
        return None
    return next((cause for cause in _CAUSES if re.search(cause.pattern, failure.message)), None)


def _quoted(failure: LoggedFailure) -> str:
    if failure.from_pipeline:
        return failure.message[:1].upper() + failure.message[1:]
    return (
        f"The log says: {failure.message}" if failure.message else "The log has no error; was stderr saved too (2>&1)?"
    )


def _place(failure: LoggedFailure) -> str:
    if span := re.fullmatch(r"'\{ForeignNode\[(.*?)\.\.\.(.*)\]\}'", failure.node):
        return f"the fused nodes from '{span[1]}' to '{span[2]}'"
    return " ".join(filter(None, (failure.op, "node", failure.node)))
