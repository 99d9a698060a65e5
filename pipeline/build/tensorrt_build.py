"""Runs one TensorRT build in the child process, with the timing caches that suit it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from pipeline.cache.timing_caches import Merge, TimingCacheOffer, TimingCaches
from pipeline.core import files, time_limits
from pipeline.core.errors import BuildError
from pipeline.core.process import ChildProcess, ChildTimeoutError
from pipeline.core.record.build import OfferedCache, TimingCacheUse
from pipeline.job_context import JobContext
from pipeline.trt import builder, timing_cache
from pipeline.trt.library import LibrarySpec

BUILD_LIMIT_S = 6 * time_limits.HOUR_S


def build(request: builder.BuildRequest, context: JobContext) -> tuple[builder.BuildReport, TimingCacheUse]:
    """Builds an engine, and returns TensorRT's report with what the timing cache did."""
    can = context.host.can
    if not can.uses_timing_cache:
        unused = TimingCacheUse(f"no effect on {can.title}", context.caches is not None)
        return _build(dataclasses.replace(request, strict=False), context), unused
    if request.options.optimization_level == 0:
        unused = TimingCacheUse("none: optimization level 0 does not use one", context.caches is not None)
        return _build(dataclasses.replace(request, strict=False), context), unused
    if context.caches is None:
        return _build(request, context), TimingCacheUse("none: timing_cache is null", False)
    caches = TimingCaches(context.caches, context.host.origin)
    offers = caches.offers()

    def attempt() -> builder.BuildReport:
        return _build(dataclasses.replace(request, caches=tuple(offer.data for offer in offers)), context)

    try:
        report = attempt()
    except BuildError as error:
        if request.strict or isinstance(error, ChildTimeoutError) or not any(offer.borrowed for offer in offers):
            raise
        context.warn(f"the build failed with a borrowed timing cache, so it was tried again without: {error.message}")
        offers = [offer for offer in offers if not offer.borrowed]
        report = attempt()
    # The same build on the other OS has another key, so cold times go by what is common to both.
    build_id = files.fingerprint([files.sha256_of(request.graph), request.profiles, request.options.optimization_level])
    return report, _keep_timings(caches, offers, report, build_id, context)


def _build(request: builder.BuildRequest, context: JobContext) -> builder.BuildReport:
    limit_s = request.options.timeout_s or time_limits.in_force(BUILD_LIMIT_S)
    target = context.target(gpu="current" in request.options.compute_capabilities)
    context.progress("building", 0, None)
    try:
        with contextlib.nullcontext() if target.device is None else context.gpu_alone():
            return context.child.call(
                builder.build,
                target,
                request,
                on_event=lambda event: context.progress(f"building: {event.phase}", event.step, event.steps),
                timeout_s=limit_s,
            )
    except ChildTimeoutError:
        raise ChildTimeoutError(
            f"the build passed its time limit of {limit_s:g} s and was stopped.",
            "raise builder.timeout_s, or lower builder.optimization_level.",
        ) from None


def timing_cache_merger(child: ChildProcess, target: LibrarySpec) -> Merge:
    """Returns a function that merges timing caches in the child process."""

    def merge(blobs: Sequence[bytes]) -> tuple[bytes, list[bool]]:
        merged, answers = child.call(timing_cache.merge, target, blobs)
        return merged, [answer.taken for answer in answers]

    return merge


def _keep_timings(
    caches: TimingCaches,
    offers: list[TimingCacheOffer],
    report: builder.BuildReport,
    build_id: str,
    context: JobContext,
) -> TimingCacheUse:
    answered = list(zip(offers, report.cache_loads, strict=True))
    taken = [offer for offer, answer in answered if answer.taken]
    cold_s = next((offer.cold_s[build_id] for offer in taken if build_id in offer.cold_s), None)
    saved = None
    if report.cache is not None and (report.cache_grew or len(taken) != 1 or taken[0].borrowed):
        merge, times = timing_cache_merger(context.child, context.target(gpu=True)), {build_id: report.seconds}
        try:
            saved = str(caches.save(report.cache, report.cache_entries, {} if cold_s else times, taken, merge))
        except OSError as error:  # the engine took long to build, and is good
            context.warn(f"the timing cache could not be saved: {error}.")
    for note in caches.notes:
        context.warn(note)
    if taken:
        against = f", against {cold_s:.1f} s cold" if cold_s else ""
        summary = f"taken from {taken[0].origin}; built in {report.seconds:.1f} s{against}"
    else:
        summary = f"refused by TensorRT: {answered[0][1].reason}" if offers else "none suits this GPU and TensorRT yet"
    offered = tuple(
        OfferedCache(
            path=str(offer.path),
            origin=files.plain(offer.origin),
            borrowed=offer.borrowed,
            taken=answer.taken,
            entries=answer.entries,
            reason=answer.reason,
        )
        for offer, answer in answered
    )
    return TimingCacheUse(
        summary, enabled=True, offered=offered, entries=report.cache_entries, cold_s=cold_s, saved=saved
    )
