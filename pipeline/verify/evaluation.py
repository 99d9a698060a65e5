"""Runs the stages with one config for a parsed model, on behalf of the runner and the searches."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from pipeline.build import build_stage
from pipeline.build.build_stage import BuildResult
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core import system
from pipeline.core.overrides import Overrides
from pipeline.core.record.build import Repair, Workaround
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Facts
from pipeline.core.trials import TrialLimit
from pipeline.job_context import JobContext
from pipeline.sources import parse_stage
from pipeline.sources.samples import Samples

if TYPE_CHECKING:
    from pipeline.verify import verify_stage


@dataclass(frozen=True)
class Proposal(StageResult[Facts]):
    """Holds a step as a search leaves it. With overrides the runner tries again; without, the step ends so."""

    overrides: Overrides = field(default_factory=dict)
    reason: Workaround | Repair | None = None


@dataclass(frozen=True)
class Experiment:
    """Holds a config as files, and the command that runs it."""

    files: dict[str, bytes]  # for the run's folder
    command: str


@dataclass(frozen=True)
class Attempt:
    """Runs the stages with one config."""

    config: Config
    samples: Samples
    context: JobContext
    folder: Path  # of the run
    # Why its config is not the user's
    workarounds: tuple[Workaround, ...] = ()
    repairs: tuple[Repair, ...] = ()

    @property
    def settings(self) -> Settings:
        return self.config.settings

    def repair_limit(self) -> TrialLimit:
        """Starts the count for one search for a repair, a workaround or a node that does not build."""
        options = self.settings.verify
        return TrialLimit(
            options.repair_trials,
            options.repair_budget_s,
            trials_key="verify.repair_trials",
            seconds_key="verify.repair_budget_s",
        )

    def trial(self, overrides: Overrides) -> Attempt:
        return dataclasses.replace(self, config=self.config.changed(overrides), context=self.context.quiet())

    def parsed_again(self) -> Attempt:
        """Parses the model again, for a trial whose overrides change what is parsed."""
        parsed = parse_stage.run_parse(parse_stage.ParseSpec.of(self.settings), self.context)
        samples = Samples.of(self.settings, parsed.source, parsed.peak_bytes, self.context)
        return dataclasses.replace(self, samples=samples)

    def adopt(self, proposal: Proposal[Facts]) -> Attempt:
        reason = proposal.reason
        workarounds = (*self.workarounds, reason) if isinstance(reason, Workaround) else self.workarounds
        repairs = (*self.repairs, reason) if isinstance(reason, Repair) else self.repairs
        config = self.config.changed(proposal.overrides)
        return dataclasses.replace(self, config=config, workarounds=workarounds, repairs=repairs)

    def experiment(self, name: str) -> Experiment:
        """Returns this config as a file, and the command that runs it."""
        command = f"python -m pipeline --config-dir {system.shell_quote(str(self.folder / 'conf'))} +experiment={name}"
        return Experiment({f"conf/experiment/{name}.yaml": self.config.as_experiment().encode()}, command)

    @property
    def build_spec(self) -> build_stage.BuildSpec:
        return build_stage.BuildSpec.of(self.settings, self.samples)

    def build(self) -> BuildResult:
        built = build_stage.run(self.build_spec, self.context)
        facts = built.step.facts and replace(
            built.step.facts, workarounds=self.workarounds or None, repairs=self.repairs or None
        )
        return dataclasses.replace(built, step=replace(built.step, facts=facts))

    def verify_spec(self, built: BuildResult) -> verify_stage.VerifySpec:
        from pipeline.verify import verify_stage

        return verify_stage.VerifySpec.of(self.settings, self.samples, built.graph, built.plan, built.cannot_run)

    def verify(self, built: BuildResult) -> verify_stage.VerifyResult:
        from pipeline.verify import verify_stage

        return verify_stage.run_verify(self.verify_spec(built), self.context)

    def problem(self, built: BuildResult) -> str | None:
        """Says why a trial did not build or does not match the source model; None if it passes."""
        if built.error:
            return built.error.message
        facts = self.verify(built).step.facts
        assert facts
        return next((check.reason for check in (facts.engine, facts.graph) if check.status == "failed"), None)
