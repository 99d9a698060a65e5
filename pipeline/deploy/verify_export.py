"""Verifies the export that `engine=` names on the host that it is for, and writes the outcome to its export.json."""

from __future__ import annotations

from pathlib import Path

from pipeline.cache import plans
from pipeline.config import options
from pipeline.config.precision import PRECISIONS, QUANTIZED
from pipeline.config.resolved import Config
from pipeline.config.settings import Settings
from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.record import export_manifest
from pipeline.core.record.export_manifest import MANIFEST, ExportManifest, TargetHostCheck, is_carried, read_manifest
from pipeline.core.record.parse import ParseFacts
from pipeline.core.record.run import RunRecord
from pipeline.core.signature.processing import LIMITED
from pipeline.sources.model_storage import combined_sha256


def export_of(engine: Path | None) -> Path | None:
    """Returns `engine` if it is the folder of an export, and otherwise None."""
    return engine if engine and (engine / MANIFEST).is_file() else None


def precision_of(manifest: ExportManifest) -> str:
    """Returns the `precision` of a run that verifies an export. Each of several engines is held to its own."""
    if (precision := manifest.settings["precision"]) in PRECISIONS:
        return str(precision)
    # Engines that differ are checked on as many samples as a quantized one among them needs.
    of_parts = (part.settings.get("precision") for part in manifest.parts.values())
    return next((str(name) for name in of_parts if name in QUANTIZED), "native")


def with_export_settings(config: Config) -> Config:
    """Returns the config with the export's precision, shapes and limits in each setting that is at its default."""
    if (folder := export_of(config.settings.engine)) is None:
        return config
    manifest = read_manifest(folder)
    if altered := export_manifest.altered_files(folder, manifest):
        raise InputError(
            f"'{folder / altered[0]}' was altered or removed since the export.", "copy or export it again."
        )
    stored = {
        key: manifest.config[key]
        for key, field in options.walk(Settings)
        if key in manifest.config and is_carried(key, field) and not key.startswith("lowering.")
    } | {
        "precision": precision_of(manifest),
        "backend": manifest.runtime.backend,
        "builder.plugins": [str(folder / name) for name in manifest.runtime.plugins],
    }
    if manifest.config.get("model.postprocess.nms"):
        stored["model.postprocess.report_limits"] = any(output.name == LIMITED for output in manifest.outputs)
    if manifest.processor and not config.settings.model.needs_converting:
        stored["model.processor"] = str(folder / manifest.processor)
    current = dict(options.flatten(Settings, config.values))
    defaults = {key: files.plain(field.default) for key, field in options.walk(Settings)}
    return config.changed(
        {
            key: stored[key]
            for key, default in defaults.items()
            if key in stored and files.plain(current.get(key, default)) == default
        }
    )


def check_source(settings: Settings, parsed: ParseFacts) -> None:
    """Refuses an export that was made from another model than the one that was parsed."""
    if folder := export_of(settings.engine):
        recorded = read_manifest(folder).source_sha256  # of the graph file alone, in an earlier release's export
        if recorded not in (parsed.sha256, combined_sha256(parsed.sha256, parsed.weights_sha256)):
            raise InputError(
                f"'{folder}' was made from another model than '{parsed.source}', or from other weights.",
                f"give the model whose sha256 is {recorded}.",
            )


def record_verdict(settings: Settings, record: RunRecord) -> str | None:
    """Writes this run's verdict into the export's manifest, and returns what to tell the user.

    A pass under looser limits than the export's does not count, nor does a failure under stricter ones.
    """
    folder, facts, host = export_of(settings.engine), record.verify.facts, record.environment
    if not (folder and facts and host.gpu and facts.engine.status != "skipped"):
        return None
    passed, run_limits = facts.engine.status == "passed", files.plain(facts.tolerance or {})
    export_limits = files.plain(read_manifest(folder).verified.tolerance or {})
    # The target need not have the labels that a drop is measured on.
    if not (
        plans.implies(run_limits, export_limits | {"max_drop": None})
        if passed
        else plans.implies(export_limits, run_limits)
    ):
        return (
            f"'{folder}' was left as it is, since these limits are {'looser' if passed else 'stricter'} than its own."
        )
    check = TargetHostCheck(
        created=files.now(),
        gpu=host.gpu.name,
        os=host.os,
        tensorrt=host.tensorrt,
        inputs=facts.inputs,
        tolerance=facts.tolerance,
    )
    data = files.read_json(folder / MANIFEST)  # as plain values, so that a later release's fields survive
    data["verified"] |= files.plain({"status": facts.engine.status, "engine": facts.engine, "later": check})
    try:
        export_manifest.write_manifest(folder, data)
    except OSError as error:
        return f"the outcome could not be written to '{folder / MANIFEST}': {error.strerror}."
    subject = "model" if record.layout else "engine"
    return f"'{folder / MANIFEST}' now says that the {subject} {facts.engine.status} on the {host.gpu.name}."
