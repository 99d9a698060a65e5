"""Tests whether the caches in a bundle are really used on this host.

That TensorRT accepts one does not show it.
"""

from __future__ import annotations

from pathlib import Path

from pipeline.cache.cache_folder import CacheFolder
from pipeline.cli.selftest.commands import CommandRunner
from pipeline.cli.selftest.report import SelfTestOutcome
from pipeline.trt.capabilities import Capabilities

MODEL = ("model.onnx=conv.onnx", "precision=fp16", "batch=[1,2,4]")
_CHECKED = (*MODEL, "stages=[build,verify]")


def use(commands: CommandRunner, can: Capabilities, bundle: Path, store: str) -> SelfTestOutcome:
    """Imports a bundle into a new store, and tests its timing cache or its runtime cache."""
    commands.call("cache", "import", str(bundle), f"engines_dir={store}")
    kind = "timing" if can.uses_timing_cache else "runtime"
    origins = [cache.origin for cache in CacheFolder(commands.folder / store / "caches").find(kind)]
    hosts = sorted({f"{origin.gpu} on {origin.os} with TensorRT {origin.tensorrt}" for origin in origins})
    contents = f"its {kind} caches are from: {'; '.join(hosts)}" if hosts else f"it has no {kind} cache"
    return (_timing if can.uses_timing_cache else _runtime)(commands, store, contents)


def _timing(commands: CommandRunner, store: str, contents: str) -> SelfTestOutcome:
    """Builds into an empty store, and fails if TensorRT has to time anything."""
    fresh = (*_CHECKED, f"engines_dir={store}-empty", f"timing_cache={store}/caches")
    run = commands.run(*fresh, "cache.strict=true")
    if not (timed_nothing := run.build.status != "failed"):
        run = commands.run(*fresh)
    cache = run.build.facts and run.build.facts.timing_cache
    if run.error or not cache:
        return SelfTestOutcome("failed", run.error.message if run.error else run.build.reason)
    if not cache.offered:
        return SelfTestOutcome("failed", f"not used: no cache in the bundle suits this GPU and TensorRT; {contents}")
    if not any(offer.taken for offer in cache.offered):
        return SelfTestOutcome("failed", f"not used: TensorRT refused it ({cache.offered[0].reason}); {contents}")
    if timed_nothing:
        return SelfTestOutcome("passed", f"used: TensorRT built a right engine and timed nothing; {contents}")
    return SelfTestOutcome(
        "failed",
        f"TensorRT read the cache, but still had to time layers; {contents}. Only a bundle from --save-bundle is sure "
        "to hold this model's timings",
    )


def _runtime(commands: CommandRunner, store: str, contents: str) -> SelfTestOutcome:
    """Tests that the bundle's runtime cache is taken.

    A runtime cache belongs to one engine, so that must come from the bundle too.
    """
    run = commands.run(*_CHECKED, f"engines_dir={store}")
    built, checked = run.build.facts, run.verify.facts
    if run.error or not built or not checked:
        return SelfTestOutcome("failed", run.error.message if run.error else run.build.reason)
    if not built.reused:
        return SelfTestOutcome(
            "failed", f"not used: the bundle lacks this model's engine ({built.miss}); see --save-bundle"
        )
    if not (cache := checked.engine.runtime_cache):
        return SelfTestOutcome(
            "incomplete", f"the bundle's engine was reused; its cache was not tried: {checked.engine.reason}"
        )
    if cache.taken:
        against = f", against {cache.cold_s:.2f} s cold" if cache.cold_s else ""
        return SelfTestOutcome(
            "passed", f"used: a right engine, ready in {cache.context_s or 0:.2f} s{against}; {contents}"
        )
    why = "TensorRT refused its cache" if cache.offered else "it has no cache for this GPU, OS and TensorRT"
    return SelfTestOutcome("failed", f"the bundle's engine was reused and is right, but {why}; {contents}")
