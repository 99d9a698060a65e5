"""Writes Triton's config.pbtxt for an engine, and refuses engines that its TensorRT back end cannot serve."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.core.errors import InputError
from pipeline.core.record.verify import VerifyFacts
from pipeline.core.signature import shapes
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import Profile
from pipeline.deploy.export_candidate import ExportCandidate

# The types that the back end binds. TensorRT takes and gives float64 as float32.
_TYPES = {"float64": "FP32", "float32": "FP32", "float16": "FP16", "bfloat16": "BF16"} | {
    name: name.upper() for name in ("int8", "uint8", "int32", "int64", "bool")
}
_TENSOR_SCATTER_OPSET = 24


@dataclass(frozen=True)
class Batching:
    """Says how large a batch Triton may form from requests."""

    max_batch_size: int  # 0 makes Triton pass each request to the engine as it is
    why_off: str | None = None  # set where the profiles allow several batch sizes, and Triton must not use them


def check(candidate: ExportCandidate) -> None:
    """Raises an `InputError` for a tensor or a plugin library that Triton cannot handle."""
    for tensor in (*candidate.inputs, *candidate.outputs):
        if not tensor.shape:
            raise InputError(
                f"Triton cannot serve '{tensor.name}', a tensor with no dimensions.",
                "give it the shape [1] in the model, fix an input with model.constants, or leave an output out with "
                "model.outputs.",
            )
        if tensor.dtype not in (*_TYPES, "?"):
            raise InputError(
                f"Triton's TensorRT back end cannot serve '{tensor.name}', whose type is {tensor.dtype}.",
                f"cast it in the model to one of: {', '.join(_TYPES)}.",
            )
    for plugin in candidate.plugins:
        if _needs_tensorrt_to_load_it(plugin):
            raise InputError(
                f"Triton would not find the plugins in '{plugin.name}': the library only exports getCreators, which "
                "Triton never calls.",
                "build the library with REGISTER_TENSORRT_PLUGIN for each creator, or use the plain format.",
            )


def _needs_tensorrt_to_load_it(plugin: Path) -> bool:
    """Tells whether a library offers its creators without registering them itself.

    Triton only opens a library, so the library must call TensorRT's `getPluginRegistry`. Both ELF and PE files hold
    the names of their imports and exports as plain text.
    """
    if not plugin.stat().st_size:
        return False
    with plugin.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        offers_creators = any(content.find(name) >= 0 for name in (b"getCreators\0", b"getPluginCreators\0"))
        return offers_creators and content.find(b"getPluginRegistry\0") < 0


def may_alias(opset: int) -> bool:
    """Tells whether a model of this opset can have a node that `check_aliasing` refuses."""
    return opset >= _TENSOR_SCATTER_OPSET


def check_aliasing(graph: Path) -> None:
    """Raises an `InputError` if the engine of this graph updates an input in place.

    TensorRT requires such an output to have its input's address, and Triton gives every tensor a buffer of its own.
    """
    import onnx

    nodes = onnx.load(graph, "protobuf", load_external_data=False).graph.node
    if updates := [node for node in nodes if node.op_type == "TensorScatter"]:
        names = ",".join(f"'{node.name}'" for node in updates)
        raise InputError(
            f"Triton cannot bind '{updates[0].output[0]}', which the engine writes over its input "
            f"'{updates[0].input[0]}'.",
            f'add "lowering.nodes=[{names}]", so that the engine writes a copy instead.',
        )


def batching(candidate: ExportCandidate, verified: VerifyFacts) -> Batching:
    """Decides whether Triton may join requests into a batch.

    Triton joins inputs along their first axis, and hands each client as many rows of each output as it sent. Shapes
    cannot show that this is right: an output of [batch * 4, 8] is declared as one of [batch, 8] is. So it takes
    verification to have seen it.
    """
    spans = [span for profile in candidate.profiles for span in profile.values()]
    sizes = {size for span in spans for size in (*span.min[:1], *span.max[:1])}
    axes = shapes.batch_axes(candidate.source.inputs)
    if not axes or len(sizes) < 2:
        return Batching(0)
    for tensor in candidate.inputs:
        if tensor.is_shape_tensor or axes.get(tensor.name) != 0:
            return Batching(0, f"the first axis of input '{tensor.name}' is not the batch")
    if verified.batch_first_outputs is None:
        return Batching(0, "verification did not run a batch of different samples")
    if not verified.samples_independent:
        return Batching(0, "the model's outputs do not keep the samples of a batch apart")
    for name in _source_outputs(candidate):
        if name not in verified.batch_first_outputs:
            return Batching(0, f"output '{name}' does not have one row for each sample")
    largest = max(_batch_range(profile)[1] for profile in candidate.profiles)
    if any(_largest_batch_at(profile, candidate.profiles) < largest for profile in candidate.profiles):
        return Batching(0, f"the profiles do not allow every batch size from 1 to {largest} at every shape")
    return Batching(largest)


def _source_outputs(candidate: ExportCandidate) -> list[str]:
    """Names the source model's outputs that the engine's come from. Postprocessing keeps each sample's row."""
    framing = candidate.source.framing
    if framing and (detector := framing.detector):
        return [detector.output, detector.prototypes] if detector.prototypes else [detector.output]
    if framing and framing.ranking:
        return [framing.ranking.output]
    if framing and framing.pooling:
        return [framing.pooling.output]
    return [tensor.name for tensor in candidate.outputs]


def _batch_range(profile: Profile) -> tuple[int, int]:
    return max(span.min[0] for span in profile.values()), min(span.max[0] for span in profile.values())


def _largest_batch_at(profile: Profile, profiles: Sequence[Profile]) -> int:
    """Finds the size up to which every batch can run, whatever its other sizes are within this profile."""

    def covers(other: Profile) -> bool:
        return all(
            other[name].holds((other[name].min[0], *shape[1:]))
            for name, span in profile.items()
            for shape in (span.min, span.max)
        )

    largest = 0
    for low, high in sorted(map(_batch_range, filter(covers, profiles))):
        if low <= largest + 1:
            largest = max(largest, high)
    return largest


def arguments(name: str, plugins: Sequence[str], *, version_compatible: bool) -> tuple[str, ...]:
    """Lists what tritonserver must be started with. A model's own config cannot ask for these."""
    settings = ["version-compatible=true"] if version_compatible else []
    if plugins:
        settings.append("plugins=" + ";".join(f"REPOSITORY/{name}/{plugin}" for plugin in plugins))
    return tuple(f"--backend-config=tensorrt,{setting}" for setting in settings)


def config(name: str, candidate: ExportCandidate, *, max_batch_size: int, instances: int) -> str:
    """Returns the text of config.pbtxt."""
    lines = [f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {max_batch_size}"]
    for side, tensors in (("input", candidate.inputs), ("output", candidate.outputs)):
        lines += [f"{side} {{ {_tensor_fields(tensor, batched=max_batch_size > 0)} }}" for tensor in tensors]
    profiles = ", ".join(f'"{index}"' for index in range(len(candidate.profiles)))
    lines.append(f"instance_group {{ kind: KIND_GPU count: {instances} profile: [{profiles}] }}")
    if max_batch_size > 1:
        lines.append("dynamic_batching { }")
    return "\n".join(lines) + "\n"


def _tensor_fields(tensor: TensorInfo, *, batched: bool) -> str:
    # Triton refuses a size of 0 in a config, and takes -1 for any size.
    sizes = [size if isinstance(size, int) and size > 0 else -1 for size in tensor.shape[1 if batched else 0 :]]
    if tensor.dtype not in _TYPES:
        raise InputError(f"the model declares no type for '{tensor.name}'.", "export the model with typed outputs.")
    fields = [f"name: {_quoted(tensor.name)}", f"data_type: TYPE_{_TYPES[tensor.dtype]}"]
    # `dims` may not be empty, so clients see a tensor of [batch] as [batch, 1].
    fields.append(f"dims: {sizes}" if sizes else "dims: [1] reshape { shape: [] }")
    if tensor.is_shape_tensor:
        fields.append("is_shape_tensor: true")
    return " ".join(fields)


def _quoted(text: str) -> str:
    safe = (chr(byte) if 32 <= byte < 127 and chr(byte) not in '"\\' else f"\\{byte:03o}" for byte in text.encode())
    return f'"{"".join(safe)}"'
