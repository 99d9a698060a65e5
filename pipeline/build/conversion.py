"""Puts the precision into a graph. Importing this loads onnx and onnxruntime."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir
from msgspec.structs import replace

from pipeline.build import int4_weights, safe_forms
from pipeline.build.graph_spec import GraphSpec
from pipeline.cache import keys
from pipeline.config.precision import CALIBRATED
from pipeline.core.errors import InputError
from pipeline.core.record.build import AlteredConstants, Conversion, KeptNode
from pipeline.data.input_cases import samples_for_ranges
from pipeline.graph.edit import DT, MULTIPLY_ADD_OPS, all_nodes
from pipeline.graph.execution import cpu
from pipeline.graph.files.normalize import at_opset
from pipeline.graph.forms import origins
from pipeline.graph.generation import engine_form
from pipeline.graph.lowering import scan_slices
from pipeline.graph.precision import hazards, mixed, quantize, ranges, simulate, weight_only
from pipeline.graph.precision.calibrate import CalibrationResult
from pipeline.graph.precision.retype import own_type, retype
from pipeline.job_context import JobContext
from pipeline.sources import pixel_inputs
from pipeline.sources.samples import Samples

_TYPES = {"fp16": DT.FLOAT16, "bf16": DT.BFLOAT16, "fp32": DT.FLOAT}
_BF16_OPSET = 22  # the first in which Conv takes bfloat16


def convert(spec: GraphSpec, context: JobContext) -> tuple[ir.Model, Conversion]:
    """Returns the graph in the spec's precision, and what was done to it."""
    model, matched = spec.base.apply()
    if idle := [name for name in spec.base.rewrites if name not in matched]:
        context.note(f"these rewrites match nothing in this model: {', '.join(idle)}.")
    if spec.ranges is not None:
        model = quantize.prepared(model)
    elif spec.precision == "bf16":
        model = at_opset(model, _BF16_OPSET, "precision=bf16")
    elif spec.int4:
        model = prepared_for_int4(model)
    conversion = _set_types(model, spec, context)
    is_rtx = spec.faults is not None and spec.faults.backend == "tensorrt_rtx"
    engine_form.finish(model, spec.source.profiles, sums_in_steps=is_rtx)
    origins.forget(model)
    if spec.int4 or any(map(weight_only.is_block_dequantizer, all_nodes(model.graph))):
        conversion = replace(conversion, weights=weight_only.weight_shares(model))
    model, conversion = safe_forms.apply(model, conversion, spec, context)
    if spec.int4:
        _warn_of_wide_weights(conversion.weights or {}, context)
    model = pixel_inputs.adapt(model, spec.source, spec.casting.io, context, uncrowded=spec.uncrowded)
    scan_slices.add_identity_after_slices(model)
    return model, conversion


def prepared_for_int4(model: ir.Model) -> ir.Model:
    """Returns the model at an opset that has int4, and in fp32 unless someone has converted it to fp16."""
    if not _computes_in(model, DT.FLOAT16):
        retype(model, lambda node: DT.FLOAT)
    return at_opset(model, weight_only.OPSET, "precision=int4")


def _warn_of_wide_weights(shares: dict[str, float], context: JobContext) -> None:
    if not {"int4", "int8"} & set(shares):
        context.warn(
            "precision=int4 quantizes the constant weights of MatMul and Gemm nodes and embedding tables, from 32 "
            "inputs and 8 outputs up. This model has none left to quantize, so it runs in fp16. For convolutions, "
            "use precision=int8."
        )
    elif (share := shares.get("int4", 0.0)) < 0.5:
        most = max(shares, key=shares.__getitem__)
        context.warn(f"only {share:.1%} of the weights are in int4, and {shares[most]:.1%} are in {most}.")


def _set_types(model: ir.Model, spec: GraphSpec, context: JobContext) -> Conversion:
    precision, casting = spec.precision, spec.casting
    pins = hazards.marked(model) | mixed.pinned(model, casting.keep_nodes, casting.keep_ops)
    io = _TYPES[casting.io] if casting.io else None
    low = DT.BFLOAT16 if precision == "bf16" else DT.FLOAT16
    if precision == "fp32":
        retype(model, lambda node: DT.FLOAT, io=io)
        return Conversion()
    if precision == "native" or (spec.ranges is None and _computes_in(model, low)):
        quantized = int4_weights.quantize(model, spec, pins, context) if spec.int4 else None
        if precision not in ("native", "int4"):
            context.note(f"the model is {precision} already, so it is not converted.")
        pins = weight_only.dequantizers_of(pins) | pins
        if pins or io:
            retype(model, lambda node: DT.FLOAT if node in pins else None, io=io)
        kept = tuple(KeptNode(str(node.name), node.op_type, reason) for node, reason in pins.items())
        return Conversion(kept, quantized=quantized)
    reasons, ranges_from = mixed.already_quantized(model), None
    if spec.samples:
        measured, ranges_from = _ranges(model, spec, spec.samples, context)
        reasons |= hazards.find(model, low, measured, casting.headroom)
    else:
        reasons |= hazards.too_large_constants(model, low)
    reasons |= pins
    quantized = None if spec.ranges is None else _quantize(model, spec, reasons, context)
    if spec.int4:
        quantized = int4_weights.quantize(model, spec, pins, context)
    elif quantized is None and precision in CALIBRATED:
        context.note("the model is quantized already, so its own Q/DQ nodes are used and nothing is calibrated.")
    reasons = weight_only.dequantizers_of(reasons) | reasons
    # None becomes infinite, since a node with too large a constant stays in fp32.
    constants = AlteredConstants(became_zero=mixed.vanishing_constants(model, low, reasons), became_infinite=0)
    kept = tuple(KeptNode(node.node, node.op, node.reason) for node in mixed.narrow(model, low, reasons, io))
    simulate.declare_tf32(model)
    return Conversion(kept, ranges_from, constants, quantized)


def _computes_in(model: ir.Model, dtype: ir.DataType) -> bool:
    """Says whether someone has converted the model already; a few fp32 nodes beside that are their choice."""
    types = Counter(
        (own_type(node), node.op_type in MULTIPLY_ADD_OPS) for node in all_nodes(model.graph) if node.op_type != "Cast"
    )
    return bool(types[dtype, True] or types[dtype, False]) and not types[DT.FLOAT, True]


def _ranges(
    model: ir.Model, spec: GraphSpec, samples: Samples, context: JobContext
) -> tuple[dict[str, float] | None, str]:
    """Measures each tensor's range, and says on what. None if onnxruntime cannot run the model."""
    key = keys.key_of((spec.base, spec.precision, samples))  # conversions that differ only in pins share them
    if key not in context.measured_ranges:
        context.progress("measuring activation ranges", 0, None)
        try:
            context.measured_ranges[key] = _measure(model, samples)
        except cpu.CannotRunError as error:
            context.note(
                f"no ranges could be measured, so every square, exponential and sum stays in fp32: {error.message}"
            )
            return None, "constants and kinds of operator"
    return context.measured_ranges[key], "real inputs" if samples.data else "synthetic inputs"


def _measure(model: ir.Model, samples: Samples) -> dict[str, float]:
    try:
        return ranges.measure(model, samples_for_ranges(samples.source.info.inputs, samples.cases))
    except cpu.CannotRunError:  # the graph may take only the batch sizes of its profile
        return ranges.measure(model, (case.feeds for case in samples.cases))


def calibrated(spec: GraphSpec) -> CalibrationResult:
    """Returns the spec's ranges and means in the form that quantization takes."""
    return CalibrationResult(spec.ranges or {}, spec.means)


def _quantize(model: ir.Model, spec: GraphSpec, reasons: hazards.Reasons, context: JobContext) -> tuple[str, ...]:
    calibration = calibrated(spec)
    skipped = mixed.named(model, spec.skip_nodes, "calibration.skip_nodes")
    wide = {*reasons, *skipped, *safe_forms.unquantizable(model, spec)}
    nodes = quantize.quantizable(model, spec.precision, wide)
    if missing := [name for name in quantize.activations(nodes) if name not in calibration.ranges]:
        raise InputError(
            f"the calibration ranges have no entry for '{missing[0]}'; they belong to another model or other rewrites.",
            "calibrate again with calibration.data=.",
        )
    if not nodes:
        context.warn(f"no node of this model can run in {spec.precision}, so it runs in fp16.")
    quantize.quantize(model, nodes, spec.precision, calibration, wide)
    return tuple(str(node.name) for node in nodes)
