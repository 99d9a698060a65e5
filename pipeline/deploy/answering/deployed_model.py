"""Reads what `infer` needs to know about an engine, from an export or from a run's folder."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from pipeline.config import options
from pipeline.config.preprocess import PreprocessSettings
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.record.export_manifest import MANIFEST, altered_files, read_manifest
from pipeline.core.record.stored import RECORD, check_built, engine_of, read_run
from pipeline.core.signature.info import TensorInfo
from pipeline.core.signature.processing import PrePostProcessing
from pipeline.core.signature.shapes import Profile
from pipeline.data.processor import Processor
from pipeline.deploy import task_facts
from pipeline.deploy.describe_export import carried_settings
from pipeline.deploy.task_facts import TaskFacts

_PREPROCESS = "model.preprocess."
_ADDED_TO_THE_MODEL = ("model.preprocess.frame", "model.postprocess.nms", "model.postprocess.top_k")


@dataclass(frozen=True)
class DeployedModel:
    """Describes an engine's inputs and outputs, and how they relate to a user's files and questions."""

    name: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    profiles: tuple[Profile, ...]
    processing: PrePostProcessing
    settings: Values  # those that differ from their defaults, by dotted key
    facts: TaskFacts
    failed_verification: bool
    generates: bool

    @property
    def preprocess(self) -> PreprocessSettings:
        """Returns the settings under `model.preprocess`."""
        keys = (key for key in self.settings if key.startswith(_PREPROCESS))
        return options.read(PreprocessSettings, {key.removeprefix(_PREPROCESS): self.settings[key] for key in keys})

    @property
    def pixel_inputs(self) -> tuple[str, ...]:
        """Returns the inputs that the engine takes as uint8 pixels, and normalizes itself."""
        return tuple(options.many(options.text)(self.settings.get("casting.uint8_inputs", ())))

    def class_name(self, index: int) -> str:
        """Returns the name of a class, or its number if the model names none."""
        names = self.facts.class_names
        return names[index] if 0 <= index < len(names) else f"class {index}"

    def has_task(self, task: str) -> bool:
        """Tells whether any output is of this task, or the settings declare it for the whole model."""
        return task in (*self.facts.tasks.values(), self.settings.get("verify.task"))


def load(location: Path) -> DeployedModel:
    """Reads the export or the run in a folder."""
    if (location / RECORD).is_file():
        return _of_run(location)
    if (location / MANIFEST).is_file():
        return _of_export(location)
    raise InputError(
        f"'{location}' is neither an export nor a run: it holds no {MANIFEST} and no {RECORD}.",
        "give the folder that export.to= named, or one run's folder from under outputs/.",
    )


def _of_run(folder: Path) -> DeployedModel:
    record = read_run(folder)
    check_built(folder, record) if record.layout else engine_of(folder, record)
    parsed, built = record.parse.facts, record.build.facts
    assert parsed and built
    return DeployedModel(
        name=parsed.model,
        inputs=built.inputs or parsed.inputs,
        outputs=built.outputs or parsed.outputs,
        profiles=built.profiles or parsed.profiles,
        processing=parsed.framing or PrePostProcessing(),
        settings=carried_settings(record.config),
        facts=task_facts.collect(record, folder),
        failed_verification=record.verify.status == "failed",
        generates=bool(record.layout and record.layout.generation),
    )


def _of_export(folder: Path) -> DeployedModel:
    manifest = read_manifest(folder)
    if manifest.layout != "plain":
        raise InputError(
            f"'{folder}' is an export in the {manifest.layout} format, which only that program loads.",
            "give the folder of the run that made it, or a plain export.",
        )
    if altered := altered_files(folder, manifest):
        raise InputError(
            f"'{folder / altered[0]}' was altered or removed since the export.", "copy or export it again."
        )
    if not manifest.processing and any(manifest.config.get(key) for key in _ADDED_TO_THE_MODEL):
        raise InputError(
            f"'{folder}' is from an earlier release, and does not say what its engine does around the model.",
            "export it again.",
        )
    processor = Processor.load(folder / manifest.processor) if manifest.processor else None
    checked = (*manifest.verified.graph.outputs, *manifest.verified.engine.outputs)
    tasks = manifest.tasks or {row.name: row.task for row in checked if row.task}
    return DeployedModel(
        name=manifest.model,
        inputs=manifest.inputs,
        outputs=manifest.outputs,
        profiles=manifest.profiles,
        processing=manifest.processing or PrePostProcessing(),
        settings=manifest.config,
        facts=TaskFacts(tasks, manifest.class_names, manifest.output_origins, processor),
        failed_verification=manifest.verified.status == "failed",
        generates=bool(manifest.parts_layout and manifest.parts_layout.generation),
    )
