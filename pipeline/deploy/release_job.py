"""Does a job's part of a release: leaves a current export alone, applies the gate, and exports what passed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from pipeline.cache import leases
from pipeline.config.settings import Settings
from pipeline.core.errors import GateError
from pipeline.core.record.export import ExportFacts
from pipeline.core.record.figures import figures_of, identity_of
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import STAGES, Skip, Step
from pipeline.deploy import (
    baselines,
    budget_checks,
    consumers,
    earlier_exports,
    export_folder,
    gate,
    part_sources,
    stored_ranges,
    verify_export,
)
from pipeline.deploy.staleness import ExportStatus, StalenessChecker, folder_of
from pipeline.report.run_recorder import RunRecorder
from pipeline.sources import supplied_engine


class ReleaseJob:
    """Wraps the stages of one job with the gate and the export that its settings ask for."""

    def __init__(self, settings: Settings, recorder: RunRecorder, swept: Sequence[str]) -> None:
        """Refuses a bad baseline, or an export folder that holds other files, before anything is built."""
        self._settings, self._recorder, self._is_in_sweep = settings, recorder, bool(swept)
        self._baseline = baselines.read(settings.baseline, recorder.record.config, swept) if settings.baseline else None
        self._target = _target(settings)

    @property
    def is_current(self) -> bool:
        """Tells whether the job's export is up to date, so that no stage has to run."""
        return self._target is not None and self._target.state == "current"

    @contextlib.contextmanager
    def building(self) -> Iterator[None]:
        """Wraps the stages, so that what they take from the store is not pruned until the export is written."""
        with leases.held(self._settings.engines_dir):
            try:
                yield
            finally:
                if outcome := verify_export.record_verdict(self._settings, self._recorder.record):
                    self._recorder.note(outcome)

    def gate_and_export(self) -> None:
        """Applies the gate, and then writes the export."""
        self._gate()
        if self._target:
            self._recorder.step("export", self._export, self._target)

    def check_parsed(self) -> None:
        """Refuses a parsed model that does not suit the supplied engine, the baseline or the export format."""
        record = self._recorder.record
        assert record.parse.facts
        verify_export.check_source(self._settings, record.parse.facts)
        if isinstance(self._baseline, gate.Baseline) and (model := identity_of(record)):
            gate.check_model(self._baseline, model)
        if self._target:
            consumers.check_before_build(self._settings, record)

    def skip_stages(self) -> None:
        """Records the stages as skipped, because the export is current.

        The gate still runs, on the figures of the run that made the export.
        """
        target, recorder = self._target, self._recorder
        assert target and target.manifest
        skipped = Skip(f"the export in '{target.folder}' is current")
        facts = ExportFacts(str(target.folder), target.manifest.layout, target.state, figures=target.manifest.figures)
        unverified = target.manifest.verified.status != "passed" and "verify" in self._settings.stages
        steps: dict[str, Step[object]] = {
            name: replace(skipped, wants_gpu=unverified and name == "verify").step() for name in STAGES
        }
        recorder.record = replace(recorder.record, **steps, export=Skip("it is current").step(facts))
        self._gate()

    def _gate(self) -> None:
        """Applies the baseline and the absolute limits. In a sweep that exports nothing, the latency cap only warns."""
        recorder, worse = self._recorder, None
        if isinstance(self._baseline, Skip):
            recorder.note(f"this job was not gated: {self._baseline.reason}.", "warning")
            recorder.record = replace(recorder.record, gate=self._baseline.step())
        elif self._baseline:
            spec = gate.GateSpec(figures_of(recorder.record), self._baseline, self._settings.gate)
            worse = recorder.step("gate", gate.run_gate, spec, recorder.note).error
        if self._settings.tuning.objective == "accuracy" and not (self._settings.tune or self._is_in_sweep):
            recorder.note("tuning.objective=accuracy has no effect without tune=true.")
        over = budget_checks.apply(self._settings, recorder, cap_only_warns=self._is_in_sweep and not self._target)
        if worse and over:
            raise GateError(f"{worse.message} Also, {over.message}", f"{worse.fix} For the limits, {over.fix}")
        if error := worse or over:
            raise error

    def _export(self, target: ExportStatus) -> StageResult[ExportFacts]:
        from pipeline.deploy import write_export

        recorder, layout = self._recorder, self._settings.export.format
        facts, build = ExportFacts(str(target.folder), layout, target.state, target.reasons), recorder.record.build
        if build.facts is None or build.facts.engine_bytes is None:
            recorder.note(f"nothing was exported to '{target.folder}', since there is no engine.", "warning")
            return StageResult(Skip(f"there is no engine: {build.reason}", build.wants_gpu).step(facts))
        supplied_engine.check_exportable(recorder.record)
        sources = (
            target.made_from | earlier_exports.STAMP | stored_ranges.describe(recorder.folder.path, recorder.record)
        )
        sources |= part_sources.after_build(self._settings)
        for warning in write_export.write(recorder.folder.path, recorder.record, target.folder, layout, sources):
            recorder.note(warning, "warning")
        return StageResult(Step("passed", facts))


def _target(settings: Settings) -> ExportStatus | None:
    folder = folder_of(settings)
    if folder is None or (settings.engine and settings.engine.resolve() == folder.resolve()):
        return None  # verifying an export updates it in place
    export_folder.recover(folder)
    target = StalenessChecker().target(settings)
    if target and target.state == "stale":
        export_folder.check_replaceable(folder)
    return target
