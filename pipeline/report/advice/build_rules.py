"""These advice rules are about the build. They sort TensorRT's warnings into harmless and serious."""

from __future__ import annotations

import re

from pipeline.core.record.advice import Finding
from pipeline.core.units import GIB, format_size
from pipeline.report.advice.evidence import Evidence
from pipeline.trt import capabilities

_SLOW_BUILD_S = 60


def skipped_tactics(evidence: Evidence) -> Finding | None:
    """Says whether the tactics that TensorRT skipped for lack of workspace or GPU memory matter."""
    for_workspace, for_memory = evidence.messages["workspace"], evidence.messages["device_memory"]
    if not for_workspace and not for_memory:
        return None
    limit = evidence.workspace_bytes
    numbers = f"Messages in the log: {for_workspace + for_memory}" + (
        f", with a workspace of {format_size(limit)}." if limit else "."
    )
    if evidence.messages["no_implementation"]:
        action = (
            "Free the GPU's memory, or use smaller max shapes."
            if for_memory
            else "Raise workspace=, or leave it unset."
        )
        return Finding(
            "A layer had no tactic left that fits in memory, so the build failed", numbers, action, level="serious"
        )
    if for_workspace and limit is not None and limit < GIB:
        return Finding(
            "The workspace is small enough to rule out fast tactics", numbers, "Try workspace=4GiB, and compare."
        )
    why = (
        "They wanted more than the GPU has, so a larger workspace would not help."
        if for_memory
        else "Such tactics seldom win."
    )
    return Finding(
        "Skipped tactics are not errors: TensorRT timed the others",
        f"{numbers} {why}",
        "Nothing to do." if for_memory else "Nothing to do; -m workspace=3GiB,8GiB would measure it.",
        level="harmless",
    )


def _times_kernels(evidence: Evidence) -> bool:
    """Tells whether this build timed its tactics.

    At optimization level 0 the builder takes the first tactic that works, and times none.
    """
    return capabilities.of(evidence.backend).uses_timing_cache and evidence.optimization_level != 0


def no_timing_cache(evidence: Evidence) -> Finding | None:
    """Reports a build whose tactic timings were not saved to a timing cache."""
    absent = evidence.timing_cache is False or (evidence.timing_cache is None and evidence.messages["local_cache"])
    if not _times_kernels(evidence) or not absent or (evidence.build_s is not None and evidence.build_s < 5):
        return None
    took = f"The build took {evidence.build_s:.0f} s, and its" if evidence.build_s else "The build's"
    return Finding(
        "No timing cache was kept, so the next build starts from nothing",
        f"{took} kernel timings were thrown away.",
        "Set timing_cache= to a folder that your hosts share (trtexec: --timingCacheFile=FILE).",
        level="serious" if (evidence.build_s or 0) > _SLOW_BUILD_S else "advice",
    )


def slow_fp16_build_on_windows(evidence: Evidence) -> Finding | None:
    """Reports a slow fp16 build on Windows with TensorRT before 8.4."""
    version = tuple(map(int, re.findall(r"\d+", evidence.tensorrt or "")[:2]))
    is_old_release = bool(version) and version < (8, 4) and _times_kernels(evidence)
    if not (
        is_old_release
        and evidence.os == "windows"
        and evidence.precision == "fp16"
        and (evidence.build_s or 0) > 5 * _SLOW_BUILD_S
    ):
        return None
    return Finding(
        "fp16 builds on Windows are reported to be slow with this TensorRT",
        f"It took {evidence.build_s:.0f} s on TensorRT {evidence.tensorrt}. fp16 adds many tactics, and each is timed.",
        "Upgrade TensorRT, or use TensorRT-RTX, which times nothing while it builds.",
    )


def library_mismatch(evidence: Evidence) -> Finding | None:
    """Reports a cuDNN or cuBLAS whose version is not the one that TensorRT was linked against."""
    matches = [
        match
        for text in evidence.examples.get("library", ())
        if (match := re.search(r"against (\w+).*? (\d+(?:\.\d+)+) but loaded .*? (\d+(?:\.\d+)+)", text))
    ]
    if not matches:
        return None
    pairs = [[tuple(map(int, text.split("."))) for text in match.groups()[1:]] for match in matches]
    numbers = (
        "; ".join(f"{match[1]} {match[3]} was loaded, where TensorRT expects {match[2]}" for match in matches) + "."
    )
    if any(linked[0] != loaded[0] for linked, loaded in pairs):
        return Finding(
            "A library has the wrong major version",
            numbers,
            "Install the version that TensorRT expects.",
            level="serious",
        )
    if any(loaded < linked for linked, loaded in pairs):
        action = "This usually works. Update them, or use TensorRT 10, which needs neither."
        return Finding("cuDNN or cuBLAS is older than TensorRT expects", numbers, action)
    return Finding("cuDNN or cuBLAS is newer than TensorRT expects", numbers, "Nothing to do.", level="harmless")


def int64_weights(evidence: Evidence) -> Finding | None:
    """Explains that the parser's warning about INT64 weights is harmless."""
    if not evidence.messages["int64"] and not evidence.messages["clamped"]:
        return None
    clamped = evidence.messages["clamped"]
    return Finding(
        "INT64 constants were narrowed to INT32",
        "Some were clamped, which nearly always means a Slice's 'to the end'." if clamped else "All of them fit.",
        "Nothing to do, if the engine verifies.",
        level="harmless",
    )
