"""Tries settings on a parsed model: builds the engine, verifies it, and stores the verdicts.

The runner and every search go through `evaluate`, so a candidate is built and checked just as the user's settings are.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from pipeline.build import build_stage
from pipeline.build.build_stage import BuildResult
from pipeline.build.component import Component
from pipeline.build.graph_spec import effective_precision
from pipeline.config.resolved import Config, overrides_between
from pipeline.config.settings import Settings
from pipeline.core import system
from pipeline.core.errors import PipelineError
from pipeline.core.record.build import Repair, Workaround
from pipeline.core.record.stage_result import StageResult
from pipeline.core.record.step import Facts
from pipeline.core.trials import TrialLimit
from pipeline.job_context import JobContext
from pipeline.sources import parse_stage
from pipeline.sources.samples import Samples
from pipeline.sources.source_model import RewrittenModel
from pipeline.verify import verdict_store

if TYPE_CHECKING:
    from pipeline.verify.verify_stage import VerifyResult

# Takes a stage's name, its function and that function's arguments, and returns the function's result.
RunStage = Callable[..., Any]


@dataclass(frozen=True)
class Proposal(StageResult[Facts]):
    """Holds a step as a search leaves it. With settings the runner tries again; without, the step ends so."""

    settings: Settings | None = None
    reason: Workaround | Repair | None = None


@dataclass(frozen=True)
class Experiment:
    """Holds a config as files, and the command that runs it."""

    files: dict[str, bytes]  # for the run's folder
    command: str


@dataclass(frozen=True)
class Attempt:
    """Holds the settings that are being tried, and the model as it was parsed for them."""

    settings: Settings
    samples: Samples
    context: JobContext
    user_config: Config
    folder: Path  # of the run
    reasons: tuple[Workaround | Repair, ...] = ()  # why the settings are not the user's

    @property
    def component(self) -> Component:
        """Returns what the engine is built from. Its ranges are measured on the samples that will verify it."""
        return Component(self.samples.source, self.samples)

    @property
    def rewritten_model(self) -> RewrittenModel:
        """Returns the model with the settings' rewrites and forms, before any change of precision."""
        return RewrittenModel(self.samples.source, self.settings.tuning.rewrites, self.settings.tuning.forms)

    @property
    def effective_precision(self) -> str:
        """Names the lossiest arithmetic in the engine, which sets the limits."""
        return effective_precision(self.samples.source, self.settings.precision, self.settings.casting)

    @property
    def repairs(self) -> tuple[Repair, ...]:
        """Returns the repairs that the run has made so far."""
        return tuple(reason for reason in self.reasons if isinstance(reason, Repair))

    def with_reason(self, reason: Workaround | Repair | None) -> Attempt:
        """Returns this attempt with one more reason for a change of settings."""
        return dataclasses.replace(self, reasons=(*self.reasons, reason)) if reason else self

    def quiet(self) -> Attempt:
        """Returns this attempt for a trial, whose notes are not the run's."""
        return dataclasses.replace(self, context=self.context.quiet())

    def repair_limit(self) -> TrialLimit:
        """Starts the count for one search for a repair, a workaround or a node that does not build."""
        options = self.settings.verify
        return TrialLimit(
            options.repair_trials,
            options.repair_budget_s,
            trials_key="verify.repair_trials",
            seconds_key="verify.repair_budget_s",
        )

    def experiment(self, name: str, settings: Settings) -> Experiment:
        """Returns a config file that gives these settings, and the command that runs it."""
        config = self.user_config.changed(overrides_between(self.user_config.settings, settings))
        command = f"python -m pipeline --config-dir {system.shell_quote(str(self.folder / 'conf'))} +experiment={name}"
        return Experiment({f"conf/experiment/{name}.yaml": config.as_experiment().encode()}, command)


@dataclass(frozen=True)
class Evaluation:
    """Holds what came of trying one set of settings."""

    attempt: Attempt  # with those settings
    built: BuildResult
    verified: VerifyResult | None  # None if the build failed, or if verification was not asked for

    @property
    def problem(self) -> str | None:
        """Says why the engine did not build or does not match the source model; None if it passes."""
        if self.built.error:
            return self.built.error.message
        assert self.verified and self.verified.step.facts
        facts = self.verified.step.facts
        return next((check.reason for check in (facts.engine, facts.graph) if check.status == "failed"), None)


def _unrecorded(name: str, stage: Callable[..., Any], *arguments: object) -> Any:
    return stage(*arguments)


def parse(settings: Settings, context: JobContext, run_stage: RunStage) -> Samples:
    """Parses the model, and returns it with the samples that the settings ask to verify it on."""
    parsed = run_stage("parse", parse_stage.run_parse, parse_stage.ParseSpec.of(settings), context)
    return Samples.of(settings, parsed.source, parsed.peak_bytes, context)


def evaluate(
    attempt: Attempt,
    settings: Settings,
    *,
    verify_if: Callable[[Attempt, BuildResult], bool] = lambda attempt, built: True,
    run_stage: RunStage = _unrecorded,
) -> Evaluation:
    """Builds and verifies the attempt's model with these settings, after parsing it again if they need that.

    The runner passes a `run_stage` that puts each stage in the run's record.
    """
    parsed_alike = parse_stage.ParseSpec.of(settings) == parse_stage.ParseSpec.of(attempt.settings)
    samples = attempt.samples if parsed_alike else parse(settings, attempt.context, run_stage)
    attempt = dataclasses.replace(attempt, settings=settings, samples=samples)
    built: BuildResult = run_stage("build", _build, attempt)
    if built.error or not verify_if(attempt, built):
        return Evaluation(attempt, built, None)
    verified: VerifyResult = run_stage("verify", _verify, attempt, built)
    verdict_store.store_verdicts(built, verified, attempt.context)
    return Evaluation(attempt, built, verified)


def problem_with(attempt: Attempt, settings: Settings) -> str | None:
    """Evaluates settings as a trial, and says why they are refused or fail; None if they pass."""
    try:
        return evaluate(attempt.quiet(), settings).problem
    except PipelineError as error:
        return error.message


def _build(attempt: Attempt) -> BuildResult:
    built = build_stage.build_engine(attempt.component, attempt.settings, attempt.context)
    workarounds = tuple(reason for reason in attempt.reasons if isinstance(reason, Workaround))
    facts = built.step.facts and replace(
        built.step.facts, workarounds=workarounds or None, repairs=attempt.repairs or None
    )
    return dataclasses.replace(built, step=replace(built.step, facts=facts))


def _verify(attempt: Attempt, built: BuildResult) -> VerifyResult:
    from pipeline.verify.verify_stage import VerifySpec, run_verify  # loads numpy

    return run_verify(VerifySpec.of(attempt.settings, attempt.samples, built), attempt.context)
