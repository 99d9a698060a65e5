"""Lists the advice rules and applies them.

A rule takes evidence, and returns a finding or None.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from msgspec.structs import replace

from pipeline.core.record.advice import Finding
from pipeline.report.advice import build_rules, failures, kernel_rules, layer_rules, timing_rules
from pipeline.report.advice.evidence import Evidence

_LEVELS = ("serious", "advice", "harmless")
RULES: tuple[Callable[[Evidence], Finding | None], ...] = (
    timing_rules.gpu_full,
    timing_rules.batching_helps,
    timing_rules.slow_range,
    timing_rules.launch_bound,
    timing_rules.copies,
    timing_rules.far_from_opt,
    timing_rules.throttled,
    timing_rules.noisy,
    timing_rules.wddm,
    kernel_rules.profile_off,
    kernel_rules.fallback_kernels,
    kernel_rules.depthwise,
    kernel_rules.few_blocks,
    layer_rules.no_fast_fp16,
    layer_rules.stayed_fp32,
    layer_rules.fp16_unused,
    layer_rules.upsampling,
    layer_rules.misaligned,
    layer_rules.unfused_outputs,
    layer_rules.reformatting,
    build_rules.skipped_tactics,
    build_rules.no_timing_cache,
    build_rules.slow_fp16_build_on_windows,
    build_rules.library_mismatch,
    build_rules.int64_weights,
)


def advise(evidence: Evidence) -> list[Finding]:
    """Applies every rule. Serious findings come first and harmless ones last, each sorted by the time at stake."""
    if evidence.doubt:  # the rules then see the layers as if none had been timed
        untimed = [dataclasses.replace(layer, ms=0, bound=None) for layer in evidence.layers]
        evidence = dataclasses.replace(evidence, layers=untimed)
    findings = [replace(finding, rule=rule.__name__) for rule in RULES if (finding := rule(evidence))]
    return sorted(findings, key=lambda finding: (_LEVELS.index(finding.level), -(finding.at_stake_ms or 0)))


def explain(evidence: Evidence) -> list[Finding]:
    """Returns the run's failure, if any, followed by the advice that still holds."""
    if not (failure := failures.explain(evidence)):
        return advise(evidence)
    moot = ("skipped_tactics", "no_timing_cache") if evidence.failures[0].step in ("parse", "build", "run") else ()
    return [failure, *(finding for finding in advise(evidence) if finding.rule not in moot)]
