"""Reads and writes ONNX files, with errors that name what is wrong with a file."""

from __future__ import annotations

import re
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx_ir.passes.common import InlinePass

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.signature.info import UNNAMED, ModelInfo, TensorInfo
from pipeline.core.units import GIB, MIB
from pipeline.graph.edit import DT, all_nodes, all_values, skeleton
from pipeline.graph.files import large_files, tensors
from pipeline.graph.files.tensors import all_tensors

# Protobuf stops at 2 GiB, so larger weights go in a file beside the graph.
INLINE_LIMIT_BYTES = 3 * GIB // 2
STREAM_FROM_BYTES = 128 * MIB
_PLACEHOLDER = re.compile(r"|[^A-Za-z]*|none|unk|unknown|dynamic|dim", re.IGNORECASE)
_LOOKALIKES: dict[bytes | tuple[bytes, ...], tuple[str, str]] = {
    b"version https://git-lfs": ("a Git LFS pointer, not the model itself", "run `git lfs pull` in its repository."),
    b"PK\x03\x04": ("a zip archive or a PyTorch checkpoint, not ONNX", "unpack it, or export it to ONNX."),
    b"<": ("a web page, not ONNX", "download the raw file instead of the page that shows it."),
    (b"ftrt", b"vtrt"): ("a TensorRT engine, not ONNX", "pass it as engine=, with its source as model.onnx=."),
}


def parse(path: Path) -> ir.Model:
    """Reads the graph alone; weights in other files are not looked for."""
    with path.open("rb") as file:
        head = file.read(64)
    if not head:
        raise InputError(f"'{path}' is empty.", "export or download the model again.")
    for start, (what, fix) in _LOOKALIKES.items():
        if head.lstrip().startswith(start):
            raise InputError(f"'{path}' is {what}.", fix)
    damaged = InputError(
        f"'{path}' is not an ONNX model, or is truncated.",
        "export or download it again. A model over 2 GB must be saved with external data.",
    )
    try:
        if path.stat().st_size > STREAM_FROM_BYTES:
            model = large_files.read(path)
        else:
            model = tensors.deserialize(onnx.load(path, format="protobuf", load_external_data=False), path.parent)
    except (DecodeError, ir.serde.SerdeError, ValueError) as error:
        raise damaged from error
    if not model.graph.outputs or not model.opset_imports:
        raise damaged
    return model


def external_files(model: ir.Model) -> tuple[str, ...]:
    """Returns the names of all the files that hold the model's weights, relative to its own."""
    return tuple(sorted({str(tensor.location) for tensor in tensors.external_tensors(model)}))


def load(path: Path) -> ir.Model:
    """Reads the model as it was saved. Weights in other files are checked now, and read when they are used."""
    model = parse(path)
    for tensor in tensors.external_tensors(model):
        weights = files.beside(path, str(tensor.location))
        if weights.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
            raise InputError(f"the weights file '{weights}' is truncated.", "copy or download it again.")
    try:
        tensors.fill_sparse(model)
    except (IndexError, ValueError) as error:
        raise InputError(f"'{path}' has an invalid sparse tensor: {error}.", "export the model again.") from error
    return model


def save(model: ir.Model, path: Path, inline_limit_bytes: int = INLINE_LIMIT_BYTES) -> None:
    """Writes a normalized model. onnx-ir would leave the external weights of a local function behind."""
    size_bytes = sum(tensor.nbytes for tensor in all_tensors(model))
    if size_bytes > inline_limit_bytes:
        ir.save(model, path, external_data=f"{path.name}.data", size_threshold_bytes=1024)
    elif size_bytes > STREAM_FROM_BYTES:
        large_files.write(model, path)
    else:
        ir.save(ir.external_data.load_to_model(model), path)


def dimensions(value: ir.Value, loose: frozenset[str] = frozenset()) -> tuple[int | str, ...]:
    """Returns a value's declared shape, with a name or UNNAMED for each dynamic size."""

    def one(size: int | ir.SymbolicDim) -> int | str:
        if isinstance(size, int):
            return size if size >= 0 else UNNAMED
        name = size.value or ""
        return UNNAMED if name in loose or _PLACEHOLDER.fullmatch(name) else name

    return tuple(one(size) for size in value.shape or ())


def loose_names(model: ir.Model) -> frozenset[str]:
    """Returns the names that an exporter gave to several axes of one input. TensorRT would force those to be equal."""
    shapes = [dimensions(value) for value in model.graph.inputs]
    return frozenset(size for shape in shapes for size in shape if isinstance(size, str) and shape.count(size) > 1)


def precision_of(model: ir.Model) -> str:
    """Returns the narrowest precision that the graph computes in."""
    types = {value.dtype for value in all_values(model.graph)} | {tensor.dtype for tensor in all_tensors(model)}
    types |= {DT(node.attributes.get_int("to", 0)) for node in all_nodes(model.graph) if node.op_type == "Cast"}
    if any(node.op_type == "DequantizeLinear" for node in all_nodes(model.graph)):
        return "fp8" if DT.FLOAT8E4M3FN in types else "int8"
    return "bf16" if DT.BFLOAT16 in types else "fp16" if DT.FLOAT16 in types else "fp32"


def describe(model: ir.Model) -> ModelInfo:
    """Summarizes the model's interface and size in plain types."""
    loose = loose_names(model)

    def tensor(value: ir.Value) -> TensorInfo:
        return TensorInfo(str(value.name), value.dtype.numpy().name if value.dtype else "?", dimensions(value, loose))

    return ModelInfo(
        inputs=tuple(tensor(value) for value in model.graph.inputs if not value.is_initializer()),
        outputs=tuple(map(tensor, model.graph.outputs)),
        opset=model.opset_imports.get("", 0),
        ir_version=model.ir_version,
        nodes=sum(1 for _ in all_nodes(model.graph)),
        parameters=sum(
            weight.size for weight in all_tensors(model) if weight.dtype.is_floating_point() or weight.size > 64
        ),
        precision=precision_of(model),
        external_files=external_files(model),
    )


def complaint(model: ir.Model) -> str | None:
    """Returns what onnx's checker says. It is stricter than TensorRT and onnxruntime, so this is never fatal."""
    copy = model.clone()
    for value in [value for value in copy.graph.outputs if value.type is None]:
        copy.graph.outputs.remove(value)  # a map, whose type was dropped on reading
    try:
        if copy.functions and external_files(copy):  # the checker would look for their weights in the working folder
            InlinePass()(copy)
        onnx.checker.check_model(skeleton(copy))
    except (onnx.checker.ValidationError, ValueError, RuntimeError) as error:
        reason = str(error).strip().splitlines()[0]
        # onnxruntime's exporters put their own operators in the standard domain. The parser names what it lacks.
        return None if reason.startswith("No Op registered") else reason
    return None
