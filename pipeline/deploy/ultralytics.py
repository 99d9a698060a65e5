"""Writes the header of Ultralytics' .engine files, and refuses engines that `YOLO()` would misread.

Such a file is the length of a JSON header in four bytes, that header, and then a plain plan. The checks follow the
TensorRT back end and the predictors of Ultralytics 8.4.
"""

from __future__ import annotations

import ast
import json
import math
from collections.abc import Mapping
from pathlib import Path

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.signature.shapes import ShapeRange
from pipeline.core.units import format_shape
from pipeline.deploy.export_candidate import ExportCandidate

_INPUT = "images"
_DEFAULT_STRIDE = 32
_DEFAULT_SIDE = 640  # what YOLO() resizes to for a dynamic engine, whatever the header says
_TEXTS = ("description", "author", "date", "version", "license", "docs", "task", "head")
# Their ONNX files hold these as Python's repr(), and their engines as JSON.
_LITERALS = ("stride", "batch", "channels", "imgsz", "names", "kpt_shape", "kpt_names", "args", "end2end")
_OR_PLAIN = "or use the plain format."


def source_metadata(model: Path) -> Values:
    """Reads what Ultralytics' exporter wrote into the ONNX file: the task, the stride, the class names and so on."""
    import onnx

    properties = onnx.load(model, "protobuf", load_external_data=False).metadata_props
    metadata: Values = {entry.key: entry.value for entry in properties if entry.key in (*_LITERALS, *_TEXTS)}
    for key in metadata.keys() & _LITERALS:
        try:
            metadata[key] = files.plain(ast.literal_eval(metadata[key]))
        except (ValueError, SyntaxError, TypeError, AttributeError, RecursionError):
            del metadata[key]  # their loader would fail on it too
    return metadata


def header(candidate: ExportCandidate, metadata: Values) -> bytes:
    """Returns the bytes that go before the plan. The sizes are the engine's, which may differ from the ONNX file's."""
    span = candidate.profiles[0][_INPUT]
    is_dynamic, batch = span.min != span.max, span.max[0]
    fields = metadata | {
        "task": _task(candidate, metadata),
        # Ultralytics rounds the image size up to a multiple of the stride, which a fixed engine would then refuse.
        "stride": _stride(metadata) if is_dynamic else math.gcd(_stride(metadata), *span.opt[2:]),
        "batch": batch,
        "channels": span.opt[1],
        "imgsz": span.opt[2:],
        "args": _export_arguments(metadata) | {"batch": batch, "dynamic": is_dynamic},
    }
    text = json.dumps(fields).encode()
    return len(text).to_bytes(4, "little") + text


def check(candidate: ExportCandidate, metadata: Values) -> None:
    """Raises an `InputError` unless `YOLO(file)(image)` would run this engine and read its outputs rightly."""
    _check_loading(candidate)
    _check_input(candidate)
    _check_outputs(candidate, metadata)
    if len(candidate.profiles) > 1:
        raise InputError(
            f"Ultralytics uses only an engine's first profile, and this engine has {len(candidate.profiles)}.",
            f"give one profile and leave builder.opt_profile out, {_OR_PLAIN}",
        )
    _check_shapes(candidate.profiles[0][_INPUT], _stride(metadata))


def _check_loading(candidate: ExportCandidate) -> None:
    if candidate.plugins:
        raise InputError(
            f"Ultralytics loads no plugin library, and this engine is built with '{candidate.plugins[0].name}'.",
            f"leave builder.plugins out, {_OR_PLAIN}",
        )
    if candidate.version_compatible:
        raise InputError(
            "Ultralytics cannot load a version-compatible engine, since it allows no host code in a plan.",
            f"leave builder.version_compatible out, {_OR_PLAIN}",
        )


def _check_input(candidate: ExportCandidate) -> None:
    image, framing, steps = candidate.inputs[0], candidate.source.framing, candidate.preprocess
    if (framing and framing.frames) or image.dtype == "uint8":
        raise InputError(
            "Ultralytics resizes and scales images itself, and this engine takes uint8 pixels.",
            f"leave out model.preprocess.frame and casting.uint8_inputs, {_OR_PLAIN}",
        )
    shape = candidate.profiles[0][image.name].opt
    is_nchw = len(shape) == 4 and steps.layout != "nhwc" and not shape[3] <= 4 < shape[1]
    if len(candidate.inputs) > 1 or not is_nchw or image.dtype not in ("float32", "float16"):
        raise InputError(
            "Ultralytics runs only engines with one input, a batch of NCHW images in float32 or float16.",
            f"fix any other input with model.constants, {_OR_PLAIN}",
        )
    if image.name != _INPUT:
        raise InputError(
            f"Ultralytics feeds an input named '{_INPUT}', and this model's is '{image.name}'.",
            f"export the model with that name, {_OR_PLAIN}",
        )
    differences = {
        "channels": steps.channels != "rgb",
        "scale": not math.isclose(steps.scale or 1 / 255, 1 / 255, rel_tol=0.005),
        "mean": any(steps.mean),
        "std": set(steps.std) != {1},
    }
    if key := next((key for key, differs in differences.items() if differs), None):
        raise InputError(
            f"Ultralytics feeds RGB pixels from 0 to 1, and model.preprocess.{key} says that this model takes others.",
            f"put that step into the model, {_OR_PLAIN}",
        )


def _check_outputs(candidate: ExportCandidate, metadata: Values) -> None:
    if candidate.source.framing and candidate.source.framing.outputs:
        raise InputError(
            "Ultralytics decodes a model's outputs itself, and would take those of model.postprocess for raw ones.",
            f"leave model.postprocess out, {_OR_PLAIN}",
        )
    if candidate.source.remainder:
        raise InputError(
            "Ultralytics needs the whole model, and model.outputs cuts it.", f"leave model.outputs out, {_OR_PLAIN}"
        )
    if narrow := next((tensor for tensor in candidate.outputs if tensor.dtype == "bfloat16"), None):
        raise InputError(
            f"Ultralytics cannot read output '{narrow.name}', whose type is bfloat16.", "set casting.io=fp32."
        )
    # Their TensorRT back end hands the outputs on in the order of their names.
    task, outputs = _task(candidate, metadata), sorted(candidate.outputs, key=lambda tensor: tensor.name)
    ranks = {"detect": [3], "pose": [3], "obb": [3], "segment": [3, 4], "classify": [2]}.get(task, [])
    if [len(tensor.shape) for tensor in outputs[: len(ranks)]] != ranks:
        listed = ", ".join(f"'{tensor.name}' {format_shape(tensor.shape)}" for tensor in outputs[:4])
        raise InputError(
            f"for task={task} Ultralytics reads the first {len(ranks)} of the outputs in the order of their names, "
            f"with {' and '.join(map(str, ranks))} dimensions. This engine has {listed}.",
            f"choose the outputs with model.outputs, {_OR_PLAIN}",
        )
    if task == "detect" and "task" not in metadata and not _is_anchor_columns_or_list(outputs[0].shape):
        raise InputError(
            f"Ultralytics reads a detector's output as [batch, 4 + classes, anchors] or [batch, objects, 6], and "
            f"'{outputs[0].name}' is {format_shape(outputs[0].shape)}.",
            "use the plain format, with model.postprocess.nms=true for finished boxes.",
        )


def _is_anchor_columns_or_list(shape: tuple[int | str, ...]) -> bool:
    _, rows, columns = shape
    return columns == 6 or (isinstance(rows, int) and rows > 4 and (isinstance(columns, str) or columns > rows))


def _check_shapes(span: ShapeRange, stride: int) -> None:
    """Refuses a dynamic profile that lacks some of the shapes that Ultralytics makes.

    If any size is dynamic, even the batch alone, it scales an image's long side to 640 and pads the short side only to
    a multiple of the stride.
    """
    if span.min == span.max:
        return
    channels, side = span.opt[1], math.ceil(_DEFAULT_SIDE / stride) * stride
    if not (span.holds((1, channels, stride, stride)) and span.holds((1, channels, side, side))):
        raise InputError(
            f"for a dynamic engine Ultralytics makes images of any size from {stride}x{stride} to {side}x{side}, and "
            f"this profile takes {_sizes(span.min)} to {_sizes(span.max)}.",
            f"build for one shape, with shapes={_INPUT}:{_sizes(span.max)}; Ultralytics fills up a smaller batch. Or, "
            f"if the model's height and width are dynamic, let the profile range from 1x{channels}x{stride}x{stride} "
            f"to {span.max[0]}x{channels}x{side}x{side}.",
        )


def _sizes(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape))


def _task(candidate: ExportCandidate, metadata: Values) -> str:
    """Returns Ultralytics' name for the task. It is never guessed, since a pose head looks like a detector's."""
    declared = candidate.declared_task
    if "task" in metadata:
        return str(metadata["task"])
    if "detections" in (declared.values() if isinstance(declared, Mapping) else [declared]):
        return "detect"
    raise InputError(
        "Ultralytics needs to know the model's task, and the ONNX file's metadata names none.",
        f"export the ONNX file with Ultralytics, or set verify.task=detections for a plain detector, {_OR_PLAIN}",
    )


def _stride(metadata: Values) -> int:
    stride = metadata.get("stride")
    return stride if isinstance(stride, int) and stride > 0 else _DEFAULT_STRIDE


def _export_arguments(metadata: Values) -> Values:
    return metadata["args"] if isinstance(metadata.get("args"), dict) else {}
