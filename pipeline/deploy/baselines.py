"""Finds the baseline that a job is gated against: a run, an export, or its match among the jobs of a sweep."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.config import options
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.record.export_manifest import MANIFEST, read_manifest
from pipeline.core.record.figures import figures_of
from pipeline.core.record.gate import GateFigures
from pipeline.core.record.step import Skip
from pipeline.core.record.stored import read_run
from pipeline.core.record.sweep import is_sweep, jobs_of
from pipeline.deploy.gate import Baseline
from pipeline.sources.model_file import model_name_from_values


def read(folder: Path, config: Values, swept: Sequence[str]) -> Baseline | Skip:
    """Reads the baseline in a folder.

    `swept` are the keys that this job's own sweep varies. Only a job of a sweep may go without a match.
    """
    if not is_sweep(folder):
        if baseline := _usable(folder):
            return baseline
        raise InputError(f"the baseline '{folder}' built no engine, or failed verification.", "use a run that passed.")
    match = _match(folder, config, swept)
    if match and (baseline := _usable(match)):
        return baseline
    reason = (
        f"its match '{match}' built no engine, or failed verification"
        if match
        else f"the baseline '{folder}' has no match for it"
    )
    if swept:
        return Skip(reason)
    raise InputError(f"this run cannot be gated: {reason}.", "give the folder of one of that sweep's jobs.")


def _usable(folder: Path) -> Baseline | None:
    figures: GateFigures | None
    if (folder / MANIFEST).is_file():
        manifest = read_manifest(folder)
        if manifest.figures is None:
            raise InputError(f"the export '{folder}' has no figures to compare.", "use the folder of its run.")
        figures, status = manifest.figures, str(manifest.verified.status)
    else:
        record = read_run(folder)
        figures, status = figures_of(record), record.verify.status
    return Baseline(folder, figures) if figures and status != "failed" else None


def _value(config: Values, key: str) -> Any:
    """Returns the value of a dotted key, by which jobs are matched.

    A model is known by its name, so that its file may move, or change.
    """
    if key in ("model", "model.onnx"):
        return model_name_from_values(config.get("model") or {})
    value: Any = config
    for name in key.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _match(folder: Path, config: Values, swept: Sequence[str]) -> Path | None:
    """Returns the job that agrees with this one on every key that either sweep varies; of several, the most alike."""
    jobs = jobs_of(folder)
    job_overrides = [dict(override.lstrip("+~").partition("=")[::2] for override in job.overrides) for job in jobs]
    keys = {
        *swept,
        *(key for overrides in job_overrides for key, value in overrides.items() if value != job_overrides[0].get(key)),
    }
    configs = {folder / job.folder: read_run(folder / job.folder).config for job in jobs}
    if len({_value(job_config, "model") for job_config in configs.values()}) > 1:
        keys.add("model")
    alike = [
        path
        for path, job_config in configs.items()
        if all(_value(job_config, key) == _value(config, key) for key in keys)
    ]
    flat_config = dict(options.flatten(Settings, config))

    def differences(path: Path) -> int:
        return sum(flat_config.get(key) != value for key, value in options.flatten(Settings, configs[path]))

    return min(alike, key=differences, default=None)
