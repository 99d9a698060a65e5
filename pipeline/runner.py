"""One job, top to bottom. Stages and searches do the work; only this loops over attempts."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.artifacts.cases import Samples
from pipeline.artifacts.context import Context
from pipeline.artifacts.model_file import Progress
from pipeline.config import unused
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError, expected
from pipeline.core.overrides import Values
from pipeline.core.process import Child
from pipeline.journal import PENDING, Journal
from pipeline.record.folder import RunFolder
from pipeline.record.run import Record, Runtime
from pipeline.record.step import NOT_SELECTED, Skip
from pipeline.release import later
from pipeline.release.job import Release
from pipeline.search import workarounds
from pipeline.search.attempt import Attempt, Proposal
from pipeline.stages import parse
from pipeline.stages.build import Built
from pipeline.stages.result import Result

log = logging.getLogger(__name__)


def run(
    values: Values,
    path: Path,
    progress: Progress = lambda *update: None,
    *,
    watched: bool = False,
    swept: Sequence[str] = (),
) -> Record:
    """Run the resolved config into a folder. Failures are in the record, not raised."""
    if isinstance(baseline := values.get("baseline"), str) and path.resolve() == _folder_of(baseline):
        raise InputError("the baseline is this run's own folder, and would be overwritten.", "change hydra.run.dir.")
    folder, child, failure = RunFolder(path), Child("TensorRT"), None
    folder.clear(values)
    journal = Journal(folder, values, watched=watched)
    with journal.logging():
        try:
            folder.write("config.yaml", files.as_yaml(values).encode())
            config = later.adopt(Config(values))
            release = Release(config.settings, journal, swept)
            if release.is_current:
                release.keep_current()
            else:
                with release.building():
                    context = Context.start(config.settings, child, progress)
                    journal.follow(context)
                    _run_stages(config, context, journal, release)
                    release.gate_and_export()
        except (Exception, KeyboardInterrupt) as error:
            failure = error
            log.info("The run stopped: %s", error, exc_info=expected(error) is None)
        finally:
            child.retire()
        return journal.finish(failure)


def _run_stages(config: Config, context: Context, journal: Journal, release: Release) -> None:
    settings = config.settings
    _check_gpu(settings, context)
    for note in unused.notes(settings):
        context.note(note)
    journal.update(tuning=PENDING if settings.tune else None)
    attempt = Attempt(config, _parse(settings, context, journal), context, journal.folder.path)
    release.check_parsed()
    while True:
        journal.update(runtime=_runtime(attempt.settings))
        built = journal.step("build", attempt.build)
        proposal = _examine(attempt, built, journal)
        if not proposal.overrides:
            break
        journal.next_attempt()
        before, attempt = attempt, attempt.adopt(proposal)
        if parse.Spec.of(attempt.settings) != parse.Spec.of(before.settings):
            attempt = dataclasses.replace(attempt, samples=_parse(attempt.settings, context, journal))
    _stop_if_failed(proposal, settings)
    timed = journal.step("benchmark", attempt.benchmark, built)
    _stop_if_failed(timed, settings)
    journal.update(objective=timed.step.facts and timed.step.facts.objective_ms(settings.tuning))


def _parse(settings: Settings, context: Context, journal: Journal) -> Samples:
    parsed = journal.step("parse", parse.run, parse.Spec.of(settings), context)
    return Samples.of(settings, parsed.source, parsed.peak_bytes, context)


def _examine(attempt: Attempt, built: Built, journal: Journal) -> Proposal[Any]:
    """Verify what was built, and ask the search that fits for something better. Searches load onnx, so only then."""
    if built.error:
        from pipeline.search import unbuildable

        return journal.amend("build", unbuildable.search, attempt, built)
    if known := workarounds.recorded(attempt, built):
        return workarounds.propose(attempt, built.step, known)
    _stop_if_failed(built, attempt.settings)
    if "verify" not in attempt.settings.stages:
        journal.step("verify", Result, Skip(NOT_SELECTED).step())
    elif (verified := journal.step("verify", attempt.verify, built)).error:
        from pipeline.search import repair

        return journal.amend("verify", repair.search, attempt, built, verified)
    else:
        _stop_if_failed(verified, attempt.settings)
    if attempt.settings.tune:
        from pipeline.search import tuning

        return journal.amend("tuning", tuning.search, attempt, built)
    return Proposal(built.step)


def _stop_if_failed(result: Result[Any], settings: Settings) -> None:
    if result.error:
        raise result.error
    if settings.require_gpu and result.step.wants_gpu:
        raise _gpu_required(result.step.reason)


def _check_gpu(settings: Settings, context: Context) -> None:
    host = context.host
    needs_gpu = {"verify", "benchmark"} | (set() if host.can.builds_without_gpu and not settings.tune else {"build"})
    if settings.require_gpu and host.no_gpu and needs_gpu & set(settings.stages):
        raise _gpu_required(host.no_gpu)


def _gpu_required(reason: str) -> InputError:
    fix = "run on a host with a suitable GPU, or set require_gpu=false."
    return InputError(f"require_gpu=true, but {reason}.", fix)


def _runtime(settings: Settings) -> Runtime:
    cache, plugins = files.plain(settings.timing_cache), tuple(map(str, settings.builder.plugins))
    return Runtime(cache, plugins, settings.benchmark.cuda_graph, settings.benchmark.streams)


def _folder_of(baseline: str) -> Path | None:
    try:
        path = files.match_case(files.user_path(baseline.strip())).resolve()
    except (InputError, ValueError):  # reading the settings reports it
        return None
    return path.parent if path.is_file() else path
