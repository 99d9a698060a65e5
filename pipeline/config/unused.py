"""Finds the settings that were given but have no effect, because another setting leaves them nothing to do."""

from __future__ import annotations

import operator
from collections.abc import Iterator

from pipeline.config import budget, options
from pipeline.config.precision import CALIBRATED, QUANTIZED
from pipeline.config.preprocess import CROPPING_RESIZES
from pipeline.config.settings import Settings

# With engine= nothing is built. The other settings still say what the plan is to be compared with.
_FOR_BUILDING = (
    "workspace",
    "builder.optimization_level",
    "builder.aux_streams",
    "builder.opt_profile",
    "builder.sparsity",
    "builder.hardware_compatibility",
    "builder.version_compatible",
    "builder.compute_capabilities",
    "builder.platform",
    "builder.timeout_s",
    "cache",
    "casting.protect",
    "casting.headroom",
    "casting.keep_nodes",
    "casting.keep_ops",
    "lowering",
    "tuning.rewrites",
    "tuning.forms",
)
_FOR_CALIBRATING = ("calibration.method", "calibration.percentile", "calibration.batches")


def _idle(settings: Settings) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yields each condition that holds, with the settings or groups that have no effect under it."""
    precisions = {settings.precision, *budget.searched_precisions(settings)}
    precisions |= {
        part.overrides.get("precision", settings.precision) for part in (settings.model.parts or {}).values()
    }
    if settings.engine:
        yield "with engine=", _FOR_BUILDING
    if not settings.tune:
        yield "without tune=true", ("tuning.precisions", "tuning.budget_s", "tuning.workers", "tuning.gpu")
    if precisions.isdisjoint(QUANTIZED):
        yield (
            "without precision=int8, fp8 or int4",
            (*_FOR_CALIBRATING, "calibration.search_s", "calibration.search_trials"),
        )
    if precisions.isdisjoint(CALIBRATED) and "int4" in precisions:
        yield "with precision=int4", ("calibration.method", "calibration.percentile", "calibration.ranges")
    if "int4" not in precisions:
        yield "without precision=int4", ("calibration.int8_nodes", "calibration.block_size")
    if settings.calibration.ranges and "int4" not in precisions:
        yield "with calibration.ranges", _FOR_CALIBRATING
    if not settings.calibration.data:
        yield "without calibration.data", ("calibration.batches",)
    if precisions <= {"native", "fp32", "tf32"}:
        yield f"with precision={settings.precision}", ("casting.protect", "casting.headroom")
    if not settings.casting.protect:
        yield "with casting.protect=false", ("casting.headroom",)
    if not settings.lowering.fallback:
        yield "without lowering.fallback=true", ("lowering.headroom",)
    if not settings.baseline:
        yield "without baseline=", ("gate.latency_margin", "gate.error_margin", "gate.size_margin")
    if not settings.export.to:
        yield "without export.to", ("export.format",)
    if settings.model.onnx:
        yield "with model.onnx", ("model.width",)
    if settings.model.part_files:
        yield "with model.parts", ("model.width",)
    if (settings.model.onnx or settings.model.generator) and not settings.generation.max_length:
        yield "for a single graph without generation.max_length", ("generation",)
    if not settings.model.preprocess.frame:
        yield "without model.preprocess.frame", ("model.preprocess.frame_channels",)
    if not (steps := settings.model.preprocess).is_proportional:
        rounding = () if steps.resize in CROPPING_RESIZES else ("model.preprocess.rounding",)
        yield f"with model.preprocess.resize={steps.resize}", ("model.preprocess.side_multiple", *rounding)


def idle_keys(settings: Settings) -> dict[str, str]:
    """Returns every setting whose value does not matter, with the condition that makes it so."""
    conditions: dict[str, str] = {}
    for condition, names in _idle(settings):
        for key, _ in options.walk(Settings):
            if key in names or key.partition(".")[0] in names:
                conditions.setdefault(key, condition)
    return conditions


def notes(settings: Settings) -> list[str]:
    """Returns one sentence for each condition under which settings that were changed have no effect."""
    defaults, changed = dict(options.walk(Settings)), dict[str, list[str]]()
    for key, condition in idle_keys(settings).items():
        if operator.attrgetter(key)(settings) != defaults[key].default:
            changed.setdefault(condition, []).append(key)
    return [
        f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect {condition}."
        for condition, keys in changed.items()
    ]
