"""Declares what each setting can change. Engine keys, `status` and saved experiments all follow from this."""

from __future__ import annotations

import enum


class Effect(enum.Enum):
    """Says what a change of a setting can affect."""

    ENGINE = "may change the engine, so the store and `status` both notice it"
    EXPORT = "changes how the engine is checked or packaged, so only `status` notices it"
    RUN = "changes how a run goes, or what it measures"
    HOST = "belongs to one host or one invocation, so it is not saved in an experiment either"


# A name stands for a setting or for a whole group, and the longest name that fits decides. Whatever is not listed
# counts as reaching the engine, so a new setting can at worst cause a needless build.
_EFFECTS = {
    "baseline": Effect.HOST,
    "benchmark": Effect.RUN,
    "benchmark.cuda_graph": Effect.EXPORT,  # an export passes this and `streams` on to whoever runs it
    "benchmark.streams": Effect.EXPORT,
    "builder.device": Effect.HOST,
    "builder.timeout_s": Effect.RUN,
    "builder.verbose": Effect.RUN,
    "cache": Effect.RUN,
    "engines_dir": Effect.HOST,
    "export.format": Effect.EXPORT,
    "export.to": Effect.RUN,
    "gate": Effect.RUN,
    "job_timeout_s": Effect.RUN,
    "model.name": Effect.EXPORT,
    "model.precision": Effect.RUN,  # a model's defaults count through the settings that inherit them
    "model.sha256": Effect.RUN,  # it only confirms which model this is
    "model.timing_cache": Effect.HOST,
    "model.workspace": Effect.RUN,
    "require_gpu": Effect.HOST,
    "stages": Effect.HOST,
    "timing_cache": Effect.HOST,
    "tuning.workers": Effect.RUN,
    "verify": Effect.EXPORT,
    "verify.batches": Effect.ENGINE,  # these four choose the samples on which fp16's ranges are measured
    "verify.data": Effect.ENGINE,
    "verify.labels": Effect.ENGINE,
    "verify.seed": Effect.ENGINE,
}


def effect_of(key: str) -> Effect:
    """Returns the effect of the setting with this dotted key."""
    while key and key not in _EFFECTS:
        key = key.rpartition(".")[0]
    return _EFFECTS.get(key, Effect.ENGINE)
