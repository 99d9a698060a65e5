"""Applies what a GPU host has learned to a build that cannot be timed here."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from pipeline.build.build_stage import BuildResult
from pipeline.cache import winners
from pipeline.cache.selection import is_gpu
from pipeline.cache.winners import TimedOn, WinnerStore
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.core.record.step import Skip
from pipeline.trt.environment import version_tuple
from pipeline.tuning import sites, subjects, tuning_options
from pipeline.tuning.combinations import Combiner, Saving
from pipeline.tuning.sites import FormChoice
from pipeline.tuning.tuning_options import SettingChanges, TuningOption
from pipeline.verify.evaluation import Attempt, problem_with


@dataclass(frozen=True)
class UntimedResult:
    """Says why nothing was timed, and holds the settings with another host's winners, if it has any that fit."""

    skip: Skip
    settings: Settings | None = None
    timed_on: str | None = None


def apply_winners(attempt: Attempt, built: BuildResult) -> UntimedResult:
    """Looks up the changes that were kept on a GPU for this architecture or for its layers, and checks the graph."""
    assert built.cannot_run
    reason, wants_gpu = built.cannot_run.reason, built.cannot_run.wants_gpu
    hosts = _hosts(attempt, built) if built.plan else []
    if not hosts:
        return UntimedResult(built.cannot_run)
    if len(gpus := sorted({host.gpu_description for host in hosts})) > 1:
        advice = f"set tuning.gpu to use the winners that the store has for one of {', '.join(gpus)}"
        return UntimedResult(Skip(f"{reason}; {advice}", wants_gpu))
    refusal = f"nothing that won on {gpus[0]} fits this model"
    for host in hosts:
        timed_on = f"{host.gpu_description} with {attempt.context.host.can.title} {host.tensorrt}"
        for changes in _candidates(attempt, built, WinnerStore(attempt.context.store, host)):
            settings = changes.applied_to(attempt.settings)
            if not (problem := problem_with(attempt, settings)):
                skip = Skip(f"nothing was timed here ({reason}), so this is what won on {timed_on}", wants_gpu)
                return UntimedResult(skip, settings, timed_on)
            refusal = f"what won on {gpus[0]} was left out, because {problem}"
    return UntimedResult(Skip(f"{reason}; {refusal}", wants_gpu))


def _hosts(attempt: Attempt, built: BuildResult) -> list[TimedOn]:
    """Lists the hosts whose results may serve: this TensorRT's release first, and then the newest."""
    backend, wanted = attempt.context.host.backend, attempt.settings.tuning.gpu
    hosts = [host for host in winners.hosts(attempt.context.store) if host.backend == backend.name]
    if wanted and not any(is_gpu([wanted], host.gpu_description) for host in hosts):
        known = ", ".join(sorted({host.gpu_description for host in hosts}))
        raise InputError(
            f"tuning.gpu: the store has no winners for '{wanted}' with {attempt.context.host.can.title}.",
            f"name one of {known}." if known else "tune on that GPU, and bring its results with `cache import`.",
        )
    targets = built.engine_spec.options.compute_capabilities if built.engine_spec else ()
    if wanted:
        hosts = [host for host in hosts if is_gpu([wanted], host.gpu_description)]
        hosts = [host for host in hosts if host.gpu.lower() == wanted.lower()] or hosts  # one name may begin another
    elif targets:
        hosts = [host for host in hosts if host.compute_capability in targets]
    return sorted(hosts, key=lambda host: (host.tensorrt == backend.version, version_tuple(host.tensorrt)))[::-1]


def _candidates(attempt: Attempt, built: BuildResult, store: WinnerStore) -> Iterator[SettingChanges]:
    """Yields the result of this architecture's own search, and then what was kept for its layers in any model."""
    whole = subjects.stored_changes(store, subjects.of_architecture(attempt))
    if whole == SettingChanges():  # its search found that nothing helps
        return
    if whole:
        yield whole
    savings = []
    for match in tuning_options.rewrite_matches(attempt):
        option = TuningOption(SettingChanges(rewrites=match.matched), match)
        measured, name = store.read(subjects.of_rewrite(attempt, option)), subjects.rewrite_name(option)
        if name in measured.kept:
            savings.append(Saving(option, measured.saved_ms.get(name) or 0.0))
    changes = Combiner(attempt).alternatives(savings, _kept_forms(attempt, built, store))[0].changes
    if changes.count and changes != whole:
        yield changes


def _kept_forms(attempt: Attempt, built: BuildResult, store: WinnerStore) -> list[FormChoice]:
    """Gives each site the best of the forms that were kept for its signature in a whole model."""
    if not (built.graph and (catalog := sites.catalog_or_note(attempt))):
        return []
    forms = []
    for group in sites.groups_of(catalog, attempt, built.graph):
        measured = store.read(group.subject)
        offered = catalog.forms(group.sites[0]) if measured.kept else []
        if gains := [(measured.saved_ms.get(form) or 0.0, form) for form in measured.kept if form in offered]:
            saved_ms, form = max(gains)
            forms += sites.choices_for(group, form, saved_ms)
    return sites.without_overlaps(forms)
