"""Makes a chain of the files that `model.parts` names."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pipeline.cache import keys
from pipeline.config.settings import Settings
from pipeline.core.errors import InputError
from pipeline.core.record.parts import ChainLayout
from pipeline.core.signature import shapes
from pipeline.core.signature.shapes import Profile
from pipeline.job_context import JobContext
from pipeline.parts import chain_model, connections
from pipeline.parts.chain_model import ChainModel
from pipeline.parts.multipart_model import Part
from pipeline.parts.part_files import PartFile
from pipeline.sources import model_file
from pipeline.sources.model_storage import MODEL_FILE
from pipeline.sources.source_model import OnnxFile

_FOR_ONE_FILE = ("sha256", "constants", "free_batch", "inputs")


@dataclass(frozen=True)
class _JoinSpec:
    names: tuple[str, ...]
    files: tuple[OnnxFile, ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class _Joined:
    pass


def parse(named: Mapping[str, PartFile], settings: Settings, context: JobContext) -> ChainModel:
    """Checks that the files make one model, and parses that."""
    for key in _FOR_ONE_FILE:
        if getattr(settings.model, key, None):
            fix = "set model.parts.NAME.sha256." if key == "sha256" else "leave it out, and export the part that way."
            raise InputError(f"model.{key} is for a model in one file, and cannot apply to model.parts.", fix)
    layout = connections.chain_of(named, settings.model.outputs)
    in_order = {step.part: named[step.part] for step in layout.steps}
    parts = [
        Part(name, part.file.path, part.settings.runtime, _own_profiles(name, part, settings))
        for name, part in in_order.items()
    ]
    spec = _JoinSpec(tuple(in_order), tuple(part.file for part in in_order.values()), layout.outputs)
    as_one_file = dataclasses.replace(
        settings.model,
        name=model_file.model_name(settings.model),
        onnx=str(_joined(spec, context)),
        parts={name: dataclasses.replace(part, onnx=None) for name, part in (settings.model.parts or {}).items()},
        outputs=(),
        profiles=settings.model.profiles or _profiles_of_the_whole(parts, layout),
    )
    whole = chain_model.parse_whole(dataclasses.replace(settings, model=as_one_file), context, spec.files)
    return ChainModel(settings, whole, layout, parts)


def _own_profiles(name: str, part: PartFile, settings: Settings) -> tuple[Profile, ...]:
    """Spells out the profiles that the user gave a part, with `batch=` applied. They may leave out some inputs."""
    inputs, profiles = part.info.inputs, []
    try:
        for asked in part.settings.profiles:
            spans = shapes.by_input(inputs, asked)
            if unknown := spans.keys() - {tensor.name for tensor in inputs}:
                shapes.resolve(inputs, [{name: spans[name] for name in unknown}], None)  # words the error
            sized = [tensor for tensor in inputs if tensor.name in spans and tensor.dynamic]
            batch = settings.batch if shapes.batch_axes(sized) else None
            profiles.append(
                spans | shapes.resolve(sized, [{tensor.name: spans[tensor.name] for tensor in sized}], batch)[0][0]
            )
    except InputError as error:
        raise InputError(f"model.parts.{name}.profiles: {error.message}", error.fix) from error
    return tuple(profiles)


def _profiles_of_the_whole(parts: list[Part], layout: ChainLayout) -> tuple[Profile, ...]:
    """Takes the shapes of the model's inputs from its parts' profiles. A part's last profile serves for any further."""
    by_part = [[profile for profile in part.profiles if isinstance(profile, dict)] for part in parts]
    taking_inputs = [
        profiles for profiles in by_part if any(name in layout.inputs for profile in profiles for name in profile)
    ]
    return tuple(
        {
            name: span
            for profiles in reversed(taking_inputs)  # so that the first part to take an input decides
            for name, span in profiles[min(index, len(profiles) - 1)].items()
            if name in layout.inputs
        }
        for index in range(max(map(len, taking_inputs), default=0))
    )


def _joined(spec: _JoinSpec, context: JobContext) -> Path:
    """Returns the stored graph of the whole chain. It is only analysed: the reference runs the user's own files."""

    def make(folder: Path) -> _Joined:
        from pipeline.graph.files import load
        from pipeline.graph.interface import joining

        context.progress("joining the parts", 0, None)
        model = joining.join(
            {name: file.copy() for name, file in zip(spec.names, spec.files, strict=True)}, spec.outputs
        )
        model.doc_string = " ".join(file.digest for file in spec.files)  # so that its own digest covers theirs
        load.save(model, folder / MODEL_FILE)
        return _Joined()

    return keys.get_or_create(context.store, "chains", spec, _Joined, make).entry.folder / MODEL_FILE
