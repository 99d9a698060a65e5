"""Describes each step of a run in a few lines, for the terminal, the page and the CI files."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from pipeline.cache import plans
from pipeline.core.overrides import Overrides, override
from pipeline.core.record.advice import ProfileOverview
from pipeline.core.record.benchmark import BenchmarkFacts, DistanceFromLimit, GenerationSpeed
from pipeline.core.record.build import BuildFacts, KeptNode
from pipeline.core.record.gate import GateFacts
from pipeline.core.record.parse import CheckpointFacts, LoweredNode, ParseFacts
from pipeline.core.record.run import RunRecord
from pipeline.core.record.step import Step
from pipeline.core.record.tuning import MeasuredCandidate, TuningFacts
from pipeline.core.record.verify import Check, OutputCheck
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.shapes import describe
from pipeline.core.units import format_ms, format_shape, format_size
from pipeline.report import generated_texts, headline, part_rows
from pipeline.report.text import count, short
from pipeline.trt.roofline.engine_layers import EngineLayer

Facts = TypeVar("Facts")
_MOST_LISTED = 4
_MOST_KEPT_LISTED = 2


def profile_line(overview: ProfileOverview) -> str:
    """Says in a sentence or two where the layers' time goes."""
    parts = [f"{share:.0%} bound by {kind}" for kind, share in overview.bound_by.items() if share >= 0.005]
    if overview.tensor_core_share is not None:
        cores = f"{overview.tensor_core_share:.0%} on tensor cores"
        parts.append(f"at least {cores} (inferred from FLOP/s)" if overview.tensor_cores_inferred else cores)
    parts.append(f"{overview.reformat_share:.0%} reformatting")
    parts += [f"{overview.fallback_share:.0%} in kernels for an older GPU"] if overview.fallback_share >= 0.005 else []
    whose = f"the time of {overview.kernels} kernels" if overview.kernels else "the layers' time"
    roof = f" Together they reach {overview.roofline_share:.0%} of the roofline." if overview.roofline_share else ""
    return f"Of {whose}: {', '.join(parts)}.{roof}"


def nodes_of(layer: EngineLayer) -> str:
    """Names the nodes of a layer.

    Exporters name nodes by their path, so all but the first lose theirs.
    """
    names = sorted(layer.nodes, key=lambda name: name != layer.main_node) or [layer.name]
    others = [name.rpartition("/")[2] if name.startswith("/") else name for name in names[1:]]
    return " + ".join([names[0], *(others if len(others) <= 4 else [*others[:3], f"{len(others) - 3} more"])])


def _first_few(lines: list[str], most: int = _MOST_LISTED) -> list[str]:
    more = [f"and {len(lines) - most} more, listed in the report"] if len(lines) > most else []
    return [f"  {line}" for line in (*lines[:most], *more)]


def _lowered(nodes: Sequence[LoweredNode]) -> list[str]:
    kinds: dict[tuple[str, str], list[str]] = defaultdict(list)
    for lowered in nodes:
        kinds[lowered.op, lowered.becomes].append(lowered.node)
    lines = [
        f"{op} '{names[0]}'{f' and {len(names) - 1} more' if names[1:] else ''}: by {becomes}"
        for (op, becomes), names in kinds.items()
    ]
    return [f"{_nodes(len(nodes))} that TensorRT refuses or gets wrong, replaced:", *_first_few(lines)] if nodes else []


def _nodes(number: int) -> str:
    return "1 node" if number == 1 else f"{number} nodes"


def _signature(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]) -> str:
    def listed(tensors: Sequence[TensorInfo]) -> str:
        first = tensors if len(tensors) <= _MOST_LISTED + 1 else tensors[:_MOST_LISTED]
        shown = ", ".join(
            f"{tensor.name} {format_shape(tensor.shape)} {tensor.dtype}".removesuffix(" float32") for tensor in first
        )
        return shown if len(first) == len(tensors) else f"{shown} and {len(tensors) - len(first)} more"

    return f"{listed(inputs)} -> {listed(outputs)}"


def _converted(checkpoint: CheckpointFacts) -> list[str]:
    how = "its ONNX graph was in the store" if checkpoint.reused else "converted to ONNX"
    sizes = dict.fromkeys(format_shape(next(iter(compared.shapes.values()))) for compared in checkpoint.comparisons)
    error = max(comparison.max_error for comparison in checkpoint.comparisons)
    return [
        f"{checkpoint.name}: {how} (torch {checkpoint.versions['torch']})",
        f"the graph matches the checkpoint at {', '.join(sizes)}: error {error:.1e}, limit {checkpoint.limit:g}",
        *([f"from the checkpoint: {_filled_in(checkpoint)}"] if checkpoint.settings else []),
    ]


def _filled_in(checkpoint: CheckpointFacts) -> str:
    return ", ".join(
        key.rpartition(".")[2] + (f" {value}" if isinstance(value, str) else "")
        for key, value in checkpoint.settings.items()
    )


def _parse(source: ParseFacts) -> list[str]:
    return [
        *(_converted(source.checkpoint) if source.checkpoint else []),
        f"opset {source.opset}, {_nodes(source.nodes)}, {count(source.parameters)} parameters",
        _signature(source.inputs, source.outputs),
        *_lowered(source.lowered),
        *([f"the model was cut; the rest is in {source.remainder}"] if source.remainder else []),
    ]


def why_kept(kept: KeptNode, build: BuildFacts) -> str:
    """Returns why a node stays in fp32.

    A repair works through the user's setting, which the record then gives as the reason.
    """
    return "the repair needs it" if any(kept.node in repair.nodes for repair in build.repairs or ()) else kept.reason


def _outline(tensors: Sequence[TensorInfo]) -> list[tuple[str, str]]:
    return [(tensor.name, tensor.dtype) for tensor in tensors]


def _build(build: BuildFacts, source: ParseFacts | None) -> list[str]:
    how = f"built in {build.build_s or 0:.1f} s"
    if build.miss and build.miss != plans.FIRST_BUILD:
        how += f"; it differs from the stored engine: {build.miss}"
    if build.reused and build.built_on:
        how = f"reused (built on {build.built_on.host}, {build.built_on.os})"
    lines = [f"{format_size(build.engine_bytes or 0)}, {how}"]
    if (
        source
        and build.inputs
        and build.outputs
        and _outline(build.inputs + build.outputs) != _outline(source.inputs + source.outputs)
    ):
        lines.append(_signature(build.inputs, build.outputs))
    if shares := build.multiply_adds:
        lines.append("multiply-adds: " + ", ".join(f"{share:.1%} {name}" for name, share in shares.items()))
    if shares := build.weights:
        lines.append("weights: " + ", ".join(f"{share:.1%} {name}" for name, share in shares.items()))
    if kept := build.kept_fp32:
        basis = f" (ranges from {build.ranges_from})" if build.ranges_from else ""
        lines.append(f"{_nodes(len(kept))} kept in fp32{basis}:")
        lines += _first_few([f"{node.node}: {why_kept(node, build)}" for node in kept], _MOST_KEPT_LISTED)
    lines += [f"repaired: {_nodes(len(repair.nodes))} added to {repair.setting}" for repair in build.repairs or ()]
    if build.timing_cache and build.timing_cache.offered is not None:
        lines.append(f"timing cache: {build.timing_cache.summary}")
    return lines


def describe_result(check: Check) -> str | None:
    """Returns a check's result in the terms of the model's task.

    Older records have only the errors.
    """
    if check.summary or check.max_error is None:
        return check.summary
    return f"max error {check.max_error:.2g}, RMS {check.rms_error:.2g}"


def answers_of(output: OutputCheck) -> str:
    """Returns how an output's answers compare. Older records have figures, and no sentence."""
    if output.task:
        return "" if output.task == "tensors" else output.summary or ""
    figures = {
        "same top-1 on {:.1%}": output.top1_agreement,
        "top-5 on {:.1%}": output.top5_agreement,
        "{} objects": output.detections,
        "{:.1%} matched": output.detections_matched,
        "IoU {:.3g}": output.iou,
        "PSNR {:.1f} dB": output.psnr_db,
    }
    return ", ".join(form.format(value) for form, value in figures.items() if value is not None)


def _check(check: Check, inputs: str | None) -> list[str]:
    lines = [f"{result}, on {inputs} inputs"] if (result := describe_result(check)) else []
    lines += generated_texts.lines(check)
    return lines + ([f"runtime cache: {check.runtime_cache.summary}"] if check.runtime_cache else [])


def latency_parts(timed: BenchmarkFacts) -> dict[str, float]:
    """Returns the median times in ms of the copies and the computation, a generation's phases or a chain's parts."""
    if timed.generation:
        first_ms = timed.generation.first_token_ms.median
        return {"first token": first_ms, "later tokens": max(timed.latency_ms.median - first_ms, 0)}
    return timed.parts_ms or {
        "copy in": timed.copy_in_ms.median,
        "compute": timed.compute_ms.median,
        "copy out": timed.copy_out_ms.median,
    }


def generation_lines(timed: BenchmarkFacts, speed: GenerationSpeed) -> list[str]:
    """Describes the speed and the memory of a generation."""
    rate = f", then {speed.tokens_per_s:,.0f} tokens/s" if speed.tokens_per_s else ""
    tokens = f"{speed.new_tokens} {'sampled ' if speed.sampled else ''}{'token' if speed.new_tokens == 1 else 'tokens'}"
    return [
        f"first token in {format_ms(speed.first_token_ms.median)}{rate}",
        f"{tokens} in {format_ms(timed.latency_ms.median)} at {describe(timed.shapes)}",
        f"GPU memory {format_size(speed.memory_bytes)}, of which engines {format_size(speed.engine_bytes)} "
        f"and cache {format_size(speed.cache_bytes)}",
    ]


def _benchmark(timed: BenchmarkFacts) -> list[str]:
    if timed.generation:
        return generation_lines(timed, timed.generation)
    parts = ", ".join(f"{name} {format_ms(ms)}" for name, ms in latency_parts(timed).items())
    return [
        f"latency {format_ms(timed.latency_ms.median)} (p99 {format_ms(timed.latency_ms.p99)}): {parts}",
        f"{timed.samples_per_s:,.0f} samples/s at {describe(timed.shapes)}",
        *([limit_line(timed.limit)] if timed.limit else []),
    ]


def limit_line(distance: DistanceFromLimit) -> str:
    """Says how far the engine is from the GPU's limit, and which layer holds the most of the difference."""
    text = f"compute takes {distance.compute_ms / distance.limit_ms:.1f}x its limit of {format_ms(distance.limit_ms)}"
    for worst in distance.layers[:1]:
        others = f" and {worst.count - 1} like it" if worst.count > 1 else ""
        text += f"; {format_ms(worst.ms - worst.limit_ms)} of the rest is in {worst.name}{others}"
    return text


def overrides(changes: Overrides) -> str:
    """Returns changes as they are typed on the command line."""
    return " ".join(override(key, value) for key, value in changes.items())


def tuning_changes(changes: Overrides) -> str:
    """Returns changes as they are typed, but only counts the forms, of which a model may have hundreds."""
    lists = {key: value for key, value in changes.items() if key.endswith("tuning.forms")}  # a part has its own
    others = overrides({key: value for key, value in changes.items() if key not in lists})
    if not (forms := [form for listed in lists.values() for form in listed]):
        return others
    counted = f"equal forms of {len(forms)} layers" if len(forms) > 1 else "an equal form of 1 layer"
    return f"{others} and {counted}" if others else counted


def _candidate(candidate: MeasuredCandidate, tuning: TuningFacts) -> str:
    figures = [format_ms(candidate.latency_ms), format_size(candidate.memory.total)]
    figures += [] if candidate.error is None else [f"{tuning.error_measure} {candidate.error:.2g}"]
    return f"{tuning_changes(candidate.changes) or 'the plain build'} ({', '.join(figures)})"


def nearest_miss(tuning: TuningFacts) -> str | None:
    """Names the candidate that came nearest to the limits, if tuning found none within them."""
    nearest = next((candidate for candidate in tuning.candidates if candidate.nearest_miss), None)
    return f"no candidate is within the limits; the nearest miss is {_candidate(nearest, tuning)}" if nearest else None


def _tuning(tuning: TuningFacts) -> list[str]:
    forms = sum(len(site.saved_ms) for site in tuning.sites)
    tried = f"{len(tuning.trials)} {'candidate' if len(tuning.trials) == 1 else 'candidates'}"
    tried += f" and {forms} forms of single layers" if forms else ""
    if miss := nearest_miss(tuning):
        return [miss]
    chosen = next((candidate for candidate in tuning.candidates if candidate.built), None)
    if chosen and tuning.objective == "accuracy":
        limited = " within the limits" if tuning.max_latency_ms or tuning.max_memory_bytes else ""
        compared = ", ".join(dict.fromkeys(candidate.precision for candidate in tuning.candidates))
        best = f"of {compared}, the most accurate{limited} is {_candidate(chosen, tuning)}"
        return [best, f"again: {tuning.command}"]
    if not tuning.changes:
        return [f"none of {tried} beats the plain build" if tuning.trials or forms else "the plain build is kept"]
    result = f"{tuning.speedup:.2f}x the plain build, from {tried}" if tuning.speedup else "applied"
    return [f"{result}: {tuning_changes(tuning.changes)}", f"again: {tuning.command}"]


class StepRow(NamedTuple):
    """Holds a step's name, its status and a few lines about it."""

    name: str
    status: str
    lines: list[str]


def _row(name: str, step: Step[Facts] | None, words: Callable[[Facts], list[str]]) -> StepRow | None:
    if step and step.status == "passed" and step.facts:
        return StepRow(name, step.status, words(step.facts))
    return StepRow(name, step.status, [step.reason.partition("\n")[0]]) if step else None


def _tuning_row(step: Step[TuningFacts] | None) -> StepRow | None:
    if step and step.status == "skipped" and step.facts:  # it applied what another host had timed
        return StepRow("tune", step.status, [step.reason, *_tuning(step.facts)])
    return _row("tune", step, _tuning)


def _check_row(name: str, check: Check, inputs: str | None) -> StepRow:
    reason = [check.reason.partition("\n")[0]] if check.reason and check.status != "passed" else []
    return StepRow(name, check.status, reason + _check(check, inputs))


def _gate_row(step: Step[GateFacts] | None) -> StepRow | None:
    if step and step.status == "skipped" and step.facts:  # some limits may have been checked, or checked in part
        return StepRow(
            "gate", step.status, [step.reason, *(check.summary for check in step.facts.checks if check.value)]
        )
    return _row("gate", step, lambda gate: [check.summary for check in gate.checks])


def _export_row(record: RunRecord) -> StepRow | None:
    state, facts = headline.export_state(record), record.export.facts if record.export else None
    if facts and state == "current":
        return StepRow("export", "skipped", [f"{short(facts.folder)} is current, so nothing was built"])
    why = f" ({'; '.join(facts.why)})" if facts and facts.why else ""
    return _row("export", record.export, lambda facts: [f"{short(facts.folder)} was {state}{why}"])


def stage_rows(record: RunRecord) -> list[StepRow]:
    """Returns each step's name, status and a few lines about it."""
    verify = record.verify.facts
    assert verify
    rows = (
        _row("parse", record.parse, _parse),
        _tuning_row(record.tuning),
        _row(
            "build",
            record.build,
            lambda build: part_rows.build_lines(record) if record.layout else _build(build, record.parse.facts),
        ),
        _check_row("verify graph", verify.graph, verify.inputs),
        _check_row("verify engine", verify.engine, verify.inputs),
        _row("benchmark", record.benchmark, _benchmark),
        _gate_row(record.gate),
        _export_row(record),
    )
    if headline.export_state(record) == "current":  # no stage ran, all for this one reason
        return list(filter(None, rows[-2:]))
    return list(filter(None, rows))
