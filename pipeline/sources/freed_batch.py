"""Tests that `model.free_batch` left each sample's result as the file gives it.

The freed graph itself is run, before any change of precision and on samples made for the purpose. The limits of int8,
or data of one sample, would hide samples that mix.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import keys
from pipeline.core.errors import InputError, VerificationError
from pipeline.data.user_data import UserData
from pipeline.job_context import JobContext
from pipeline.sources.source_model import SourceModel


@dataclass(frozen=True)
class _FreedBatchSpec:
    source: SourceModel
    data: UserData | None  # None stands for synthetic samples


@dataclass(frozen=True)
class _Finding:
    problem: str | None
    untested: str | None = None  # why the file itself could not be run on different samples


def check(source: SourceModel, context: JobContext, data: Path | None = None) -> None:
    """Raises unless the freed graph is seen to compute each sample as the file does.

    The user's data serves where the file cannot run on synthetic samples.
    """
    if not source.interface.free_batch:
        return
    spec = _FreedBatchSpec(dataclasses.replace(source, lowered=None), None)
    finding = _stored_finding(spec, context)
    if finding.untested and data:
        finding = _stored_finding(dataclasses.replace(spec, data=context.data_at(data, None)), context)
    if finding.untested:
        raise InputError(
            f"model.free_batch cannot be tested, so samples might affect each other: {finding.untested.rstrip('.')}.",
            "if the model needs real inputs, give two or more different samples with verify.data=. Otherwise leave "
            "out model.free_batch, or export the model with a dynamic batch.",
        )
    if finding.problem:
        raise VerificationError(
            f"with model.free_batch, the graph does not match the source model: {finding.problem}.",
            "leave out model.free_batch, or export the model with a dynamic batch.",
        )


def _stored_finding(spec: _FreedBatchSpec, context: JobContext) -> _Finding:
    return keys.get_or_create(context.store, "batch_checks", spec, _Finding, lambda folder: _test(spec, context)).value


def _test(spec: _FreedBatchSpec, context: JobContext) -> _Finding:
    from pipeline.data.batching import DataLoader
    from pipeline.graph.execution import cpu
    from pipeline.graph.interface import adapting
    from pipeline.sources import sample_mixing
    from pipeline.sources.source_runner import open_source

    context.progress("testing the freed batch", 0, None)
    source, info = spec.source, spec.source.info
    if spec.data:
        point = sample_mixing.single_sample_point(info, source.profiles)
        loader = DataLoader(
            spec.data.listing,
            info.inputs,
            point,
            source.preprocess,
            context.warn,
            processor=source.processor,
            profiles=source.profiles,
            images_at_point=True,
        )
        samples = sample_mixing.distinct_samples(info, (batch.feeds for batch in loader.batches()))
    else:
        samples = sample_mixing.synthetic_samples(info, source.profiles)
    if len(samples) < 2:
        return _Finding(None, "the data has no two different samples of one shape")
    freed = adapting.adapt(source.file.copy(), source.interface)
    try:
        with open_source(source, context) as run_file, cpu.open_model(freed) as run_freed:
            return _Finding(sample_mixing.first_problem(info, source.profiles, samples, run_file, run_freed))
    except cpu.CannotRunError as error:  # as with a plugin, or with inputs that only real data gets right
        return _Finding(None, error.message)
