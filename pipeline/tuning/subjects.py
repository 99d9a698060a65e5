"""Names what the results of rewrites and of whole searches are stored under, and reads them back."""

from __future__ import annotations

import msgspec
import onnx_ir as ir

from pipeline.cache import keys
from pipeline.cache.winners import Measured, TimedOn, WinnerStore
from pipeline.core import files
from pipeline.core.signature import shapes
from pipeline.graph.rewrites import REWRITES
from pipeline.trt.environment import Host
from pipeline.tuning.tuning_options import SettingChanges, TuningOption
from pipeline.verify.evaluation import Attempt

_SIZES = (ir.AttributeType.INT, ir.AttributeType.INTS)


def timed_on(host: Host) -> TimedOn:
    """Returns the GPU and the TensorRT of a host that has a GPU."""
    assert host.gpu
    return TimedOn(host.gpu.model, host.gpu.compute_capability, host.backend.name, host.backend.version)


def _workload(attempt: Attempt) -> list[object]:
    settings = attempt.settings
    point = attempt.samples.source.point_to_time(settings.benchmark.shapes)
    return [list(point.values()), settings.precision, settings.tuning.objective == "throughput"]


def of_rewrite(attempt: Attempt, option: TuningOption) -> list[object]:
    """Returns the subject of a rewrite: the nodes that it changes, without their names and weights."""
    assert option.match
    return ["rewrite", option.match.pattern, *_workload(attempt)]


def rewrite_name(option: TuningOption) -> str:
    """Returns the name that a rewrite's saving is stored by."""
    return "+".join(option.changes.rewrites)


def of_architecture(attempt: Attempt) -> str:
    """Returns the subject of a whole search: the graph without its weights, and the settings that it started from."""
    source, settings = attempt.samples.source, attempt.settings
    nodes = [
        [
            node.name,
            node.op_type,
            {name: attribute.value for name, attribute in node.attributes.items() if attribute.type in _SIZES},
            [str(value.shape) if value.is_initializer() else value.name for value in node.inputs if value],
        ]
        for node in source.graph().graph
    ]
    builder, benchmark, tuning = settings.builder, settings.benchmark, settings.tuning
    start = [
        [tuning.rewrites, tuning.forms, settings.casting.io, settings.casting.uint8_inputs],
        [builder.opt_profile, builder.aux_streams, builder.optimization_level, builder.sparsity],
        [benchmark.streams, benchmark.cuda_graph, shapes.all_corners(source.profiles)],
    ]
    if settings.gate.max_memory:  # a slower candidate may be the only one that fits
        start.append([settings.gate.max_memory])
    # A later release may have more to try.
    return files.fingerprint(["architecture", keys.REVISION, list(REWRITES), nodes, start, *_workload(attempt)])


def stored_changes(winners: WinnerStore, architecture: str) -> SettingChanges | None:
    """Returns what an earlier search of this architecture ended with, or None if there was none."""
    try:
        return msgspec.convert(winners.read(architecture).changes, SettingChanges | None)
    except msgspec.ValidationError:
        return None


def store_changes(winners: WinnerStore, architecture: str, changes: SettingChanges) -> None:
    """Stores what a search of this architecture ended with."""
    winners.add(architecture, Measured(changes=files.plain(changes)))
