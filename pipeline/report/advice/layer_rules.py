"""These advice rules are about the engine's layers and the ONNX graph."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable

from pipeline.core.record.advice import Finding
from pipeline.core.units import format_ms
from pipeline.report.advice.evidence import Evidence
from pipeline.trt.roofline.engine_layers import EngineLayer, GraphNode, slowest_first, total_ms
from pipeline.trt.roofline.peaks import has_fast_fp16, has_tensor_cores, per_clock

LOW_PRECISIONS = ("fp16", "bf16", "int8", "fp8")
_UPSAMPLING = re.compile(r"DepthToSpace|depth_to_space|pixel_?shuffle|Resize|Upsample", re.IGNORECASE)
_ALIGNMENT = {"fp16": 8, "bf16": 8, "int8": 16, "fp8": 16}
_PADS = {"Conv": "pad_channels", "MatMul": "pad_products", "Gemm": "pad_products"}


def _named(names: Iterable[str]) -> str:
    shortened = [name if len(name) <= 60 else f"{name[:57]}..." for name in names]
    return ", ".join(shortened[:3]) + (f" and {len(shortened) - 3} more" if len(shortened) > 3 else "")


def slowest(layers: list[EngineLayer]) -> str:
    """Names the three slowest of these layers, and counts the others."""
    return _named(layer.main_node for layer in slowest_first(layers))


def _flop_share(evidence: Evidence, nodes: list[GraphNode]) -> float:
    return sum(node.flops for node in nodes) / (sum(node.flops for node in evidence.nodes) or 1)


def no_fast_fp16(evidence: Evidence) -> Finding | None:
    """Reports fp16 on a GPU where it is no faster than fp32."""
    if not evidence.messages["slow_fp16"] and not (
        evidence.precision == "fp16" and has_fast_fp16(evidence.gpu) is False
    ):
        return None
    numbers = "TensorRT says that this GPU has no native fp16."
    if has_fast_fp16(evidence.gpu) is False:
        name = evidence.gpu.name or "GPU"
        numbers = f"On the {name} (compute capability {evidence.gpu.compute_capability}), fp16 is no faster."
    return Finding(
        "This GPU gains nothing from fp16",
        f"{numbers} TensorRT keeps the layers in fp32, so neither time nor engine size changes.",
        "Use precision=fp32 here, or int8 from compute capability 6.1. Fast fp16 needs Volta, Turing or later.",
        level="serious",
    )


def stayed_fp32(evidence: Evidence) -> Finding | None:
    """Reports costly layers that run in fp32 in an engine of lower precision."""
    if evidence.precision not in LOW_PRECISIONS or no_fast_fp16(evidence):
        return None
    title = f"Layers stayed in fp32, though {evidence.precision} was asked for"
    if evidence.native:
        title = f"Layers run in fp32, though the model was saved in {evidence.precision}"
    fp32_layers = [
        layer
        for layer in evidence.layers
        if layer.precision == "fp32"
        and not layer.reformat
        and (layer.flops or not evidence.nodes)
        and evidence.is_from_model(layer.nodes)
    ]
    if (share := evidence.share(fp32_layers)) >= 0.2:
        action = _why_fp32(evidence, (name for layer in slowest_first(fp32_layers) for name in layer.nodes))
        return Finding(
            title, f"They take {share:.0%} of the time: {slowest(fp32_layers)}.", action, total_ms(fp32_layers) / 2
        )
    nodes = [
        node
        for node in evidence.nodes
        if node.precision == "fp32" and node.flops and evidence.is_from_model([node.name])
    ]
    if (share := _flop_share(evidence, nodes)) >= 0.2 and not total_ms(evidence.layers):
        names = [node.name for node in sorted(nodes, key=lambda node: -node.flops)]
        return Finding(title, f"They do {share:.0%} of the multiply-adds: {_named(names)}.", _why_fp32(evidence, names))
    return None


def _why_fp32(evidence: Evidence, costliest_first: Iterable[str]) -> str:
    if not evidence.nodes:
        return "Build with this pipeline, which keeps in fp32 only what needs it and says why."
    if evidence.native:
        return f"precision=native converts nothing. Build the float model with precision={evidence.precision}."
    if name := next((name for name in costliest_first if name in evidence.kept_fp32), None):
        return f"The report gives each node's reason. For {_named([name])}: {evidence.kept_fp32[name]}."
    return "The pipeline kept none of them in fp32, so the model's own types or TensorRT's choice did."


def fp16_unused(evidence: Evidence) -> Finding | None:
    """Suggests fp16 for an fp32 engine on a GPU that has fp16 tensor cores."""
    rates, compute = per_clock(evidence.gpu), evidence.compute_ms
    if evidence.precision not in ("fp32", "tf32") or not has_tensor_cores(evidence.gpu) or compute <= 0.2:
        return None
    factor = rates["fp16"] / rates[evidence.precision]
    return Finding(
        "The engine runs in fp32 on a GPU with fp16 tensor cores",
        f"Compute takes {format_ms(compute)}; fp16 has {factor:g} times the peak rate, and moves half the bytes.",
        "Try precision=fp16.",
        compute / 2,
    )


def upsampling(evidence: Evidence) -> Finding | None:
    """Reports memory-bound upsampling layers that take much of the time."""
    layers = [
        layer
        for layer in evidence.layers
        if _UPSAMPLING.search(" ".join(layer.ops) or layer.name)
        and not layer.flops
        and layer.bound in ("memory", None)
        and evidence.is_from_model(layer.nodes)
    ]
    if (share := evidence.share(layers)) < 0.1:
        return None
    action = "Do less at the high resolution: upsample later, or with fewer channels."
    if any(re.search("depth|shuffle", " ".join(layer.ops) or layer.name, re.IGNORECASE) for layer in layers):
        moved = any(name.startswith("conv_before_shuffle") for name in evidence.rewrites)
        action = (
            action
            if moved or evidence.tuned
            else "tune=true tries moving the last convolution in front of the shuffle, which is exact."
        )
    return Finding(
        "Upsampling is bound by memory, and leaves the tensor cores idle",
        f"{slowest(layers)}: {format_ms(total_ms(layers))}, {share:.0%} of the time, with no arithmetic.",
        action,
        total_ms(layers),
    )


def is_misaligned(channels: Iterable[int] | None, precision: str | None) -> bool:
    """Tells whether a layer's input or output channels are not the multiple that tensor cores need."""
    inputs, outputs = channels or (0, 0)
    step = _ALIGNMENT.get(precision or "", 1)
    return bool(outputs % step or (inputs > 4 and inputs % step))  # an image's few channels are another matter


def misaligned(evidence: Evidence) -> Finding | None:
    """Reports costly layers whose channel counts do not fit the tensor cores."""
    title = "Some channel counts do not fit the tensor cores"
    slow = [layer for layer in evidence.layers if is_misaligned(layer.channels, layer.precision)]
    if (share := evidence.share(slow)) >= 0.1 and evidence.share(layer for layer in slow if layer.fallback) < 0.1:
        worst = max(slow, key=lambda layer: layer.ms)
        assert worst.channels
        numbers = f"{slowest(slow)}: {share:.0%} of the time. The slowest has channels {worst.channels}, in and out."
        names = {name for layer in slow for name in layer.nodes}
        action = _how_to_align(evidence, [node for node in evidence.nodes if node.name in names and node.channels])
        return Finding(title, numbers, action, total_ms(slow) - sum(min(layer.roof_ms, layer.ms) for layer in slow))
    nodes = [node for node in evidence.nodes if is_misaligned(node.channels, node.precision)]
    if (share := _flop_share(evidence, nodes)) >= 0.2 and not total_ms(evidence.layers):
        numbers = f"{_named(node.name for node in nodes)}: {share:.0%} of the multiply-adds."
        return Finding(title, numbers, _how_to_align(evidence, nodes))
    return None


def _how_to_align(evidence: Evidence, nodes: list[GraphNode]) -> str:
    """Says how to align the channels of these nodes.

    Weights can be padded. A product of two activations takes its sizes from the input. A log names no nodes.
    """
    action = "Use multiples of 8 (16 for int8 and fp8)."
    fixed: set[str] = set()  # computed from weights alone
    for node in evidence.nodes:
        fixed.update(node.writes if fixed >= set(node.reads) else ())
    weighted = [node.op for node in nodes if len(set(node.reads) - fixed) < 2]
    if evidence.tuned:
        action += " Tuning has tried what padding can do."
    elif names := sorted({_PADS[op] for op in weighted if op in _PADS}):
        action += f" tune=true tries padding the weights, as tuning.rewrites=[{','.join(names)}]."
    elif weighted or not nodes:
        action += " tune=true tries padding the weights."
    if len(weighted) < len(nodes):
        action += " Where two activations are multiplied, as in attention, the sequence length or head size decides."
    return action


def unfused_outputs(evidence: Evidence) -> Finding | None:
    """Reports convolutions that TensorRT cannot fuse because they are network outputs.

    Detection heads read different tensors, and are no such case.
    """
    producers = {name: node for node in evidence.nodes for name in node.writes}

    def source(name: str) -> str:
        return source(next(iter(producers[name].reads))) if name in producers and producers[name].op == "Cast" else name

    groups: dict[str, list[str]] = defaultdict(list)
    for node in evidence.nodes:
        if node.op == "Conv" and node.feeds_output and node.reads:
            groups[source(next(iter(node.reads)))].append(node.name)
    siblings = max(groups.values(), key=len, default=[])
    separate = [names[0] for tensor, names in groups.items() if tensor not in producers]
    names = siblings if len(siblings) > 1 else separate
    if len(names) < 2 or any(len(set(names) & set(layer.nodes)) > 1 for layer in evidence.layers):
        return None
    layers = [layer for layer in evidence.layers if set(names) & set(layer.nodes) and layer.flops]
    times = f" of {' and '.join(format_ms(layer.ms) for layer in layers[:3])}" if total_ms(layers) else ""
    timed = f" They run as separate layers{times}." if layers else ""
    if names is siblings:
        return Finding(
            "Sibling convolutions are not fused, because they are network outputs",
            f"{_named(names)} read one tensor. Splitting a fused result into outputs costs more than fusing "
            f"saves.{timed}",
            "If you can use them as one tensor, concatenate them in the model.",
        )
    return Finding(
        "Convolutions are not fused, because they read different inputs and are network outputs",
        f"{_named(names)} share no data, so their times add up.{timed}",
        "If they have the same weights, stack the inputs into one batch.",
    )


def reformatting(evidence: Evidence) -> Finding | None:
    """Reports reformat layers that take much of the time."""
    reformats = [layer for layer in evidence.layers if layer.reformat and evidence.is_from_model(layer.nodes)]
    if (share := evidence.share(reformats)) < 0.15 or total_ms(reformats) < 0.02:
        return None
    return Finding(
        "Much of the time goes into changing types and layouts",
        f"{len(reformats)} layers take {share:.0%} of it: {slowest(reformats)}.",
        "casting.io=fp16 spares the casts at the edges"
        + ("." if evidence.tuned else ", and tune=true tries cancelling transposes."),
        total_ms(reformats) / 2,
    )
