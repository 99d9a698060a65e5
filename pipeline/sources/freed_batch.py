"""Tests that `model.free_batch` left each sample's result as the file gives it.

The freed graph itself is run, before any change of precision and on samples made for the purpose. The limits of int8,
or data of one sample, would hide samples that mix.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import keys
from pipeline.core.errors import VerificationError
from pipeline.job_context import JobContext
from pipeline.sources.source_model import SourceModel


@dataclass(frozen=True)
class _FreedBatchSpec:
    source: SourceModel


@dataclass(frozen=True)
class _Finding:
    problem: str | None
    untested: str | None = None  # why onnxruntime could not run the file itself


def check(source: SourceModel, context: JobContext) -> None:
    """Raises VerificationError if the freed graph does not compute each sample as the file does."""
    if not source.interface.free_batch:
        return

    def make(folder: Path) -> _Finding:
        from pipeline.graph.execution import cpu
        from pipeline.graph.interface import adapting
        from pipeline.sources.sample_mixing import first_problem
        from pipeline.sources.source_runner import open_source

        context.progress("testing the freed batch", 0, None)
        freed = adapting.adapt(source.file.copy(), source.interface)
        try:
            with open_source(source, context) as run_file, cpu.open_model(freed) as run_freed:
                return _Finding(first_problem(source.info, source.profiles, run_file, run_freed))
        except cpu.CannotRunError as error:  # as with a plugin, or with inputs that only real data gets right
            return _Finding(None, error.message)

    spec = _FreedBatchSpec(dataclasses.replace(source, lowered=None))
    finding = keys.get_or_create(context.store, "batch_checks", spec, _Finding, make).value
    if finding.untested:
        context.warn(f"model.free_batch could not be tested on synthetic samples: {finding.untested}")
    if finding.problem:
        raise VerificationError(
            f"with model.free_batch, the graph does not match the source model: {finding.problem}.",
            "leave out model.free_batch, or export the model with a dynamic batch.",
        )
