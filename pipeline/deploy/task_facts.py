"""Collects what turns an engine's outputs into answers: each output's task, the class names and the processor."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.core import files
from pipeline.core.errors import InputError
from pipeline.core.overrides import Values
from pipeline.core.record.run import RunRecord
from pipeline.deploy.moved_files import find_moved_file

if TYPE_CHECKING:
    from pipeline.data.processor import Processor


@dataclass(frozen=True)
class TaskFacts:
    """Holds what a run knows about the meaning of its engine's outputs."""

    tasks: dict[str, str]
    class_names: tuple[str, ...] = ()
    output_origins: dict[str, Values] = field(default_factory=dict)
    processor: Processor | None = None


def output_tasks(record: RunRecord) -> dict[str, str]:
    """Returns the task of each output, as verification read it or else as the settings declare it."""
    parsed, built, verified = record.parse.facts, record.build.facts, record.verify.facts
    assert parsed and built
    if parsed.framing and parsed.framing.outputs:
        task = "detections" if parsed.framing.detector else "classes" if parsed.framing.ranking else "embeddings"
        return dict.fromkeys(parsed.framing.outputs, task)
    names = [tensor.name for tensor in built.outputs or parsed.outputs]
    declared = (record.config.get("verify") or {}).get("task")
    tasks = dict(declared) if isinstance(declared, Mapping) else {}
    if isinstance(declared, str) and declared != "auto":
        tasks = dict.fromkeys(_outputs_of(declared.lower(), names), declared.lower())
    if verified and (rows := (*verified.graph.outputs, *verified.engine.outputs)):
        tasks = {row.name: row.task for row in rows if row.task}
    return {name: tasks[name] for name in names if name in tasks}


def _outputs_of(task: str, names: Sequence[str]) -> Sequence[str]:
    """Returns the outputs that a task for the whole model is about, where their number or their names show that."""
    if len(names) == 1 or (len(names) == 2 and task in ("spans", "detections")):
        return names
    return ["logits"] if "logits" in names and task not in ("spans", "detections", "embeddings") else []


def collect(record: RunRecord, run_folder: Path) -> TaskFacts:
    """Reads the facts from a run's record, its processor and its ONNX file.

    The file is opened only for a model that takes images, text or audio.
    """
    parsed = record.parse.facts
    assert parsed
    tasks, processor = output_tasks(record), _processor(record, run_folder)
    names = _in_order(processor.class_names) if processor else ()
    if record.layout and record.layout.generation:
        return TaskFacts({}, processor=processor)
    takes_images = any(len(tensor.shape) == 4 for tensor in parsed.inputs)
    if not (processor or takes_images) or (path := _onnx_file(record, run_folder)) is None:
        return TaskFacts(tasks, names, processor=processor)
    from pipeline.graph.files import load
    from pipeline.verify.metrics.output_origins import find_output_origins

    model = load.load(path)
    kept = {tensor.name for tensor in parsed.outputs}
    origins = {name: origin for name, origin in find_output_origins(model, kept).items() if name in kept}
    declared = {name: origin.declared.task for name, origin in origins.items() if origin.declared}
    is_postprocessed = parsed.framing and parsed.framing.outputs
    return TaskFacts(
        tasks if is_postprocessed else declared | tasks,
        names or _names_in_metadata(model.metadata_props),
        files.plain(origins),
        processor,
    )


def _onnx_file(record: RunRecord, run_folder: Path) -> Path | None:
    """Finds the source model, or else the graph that the engine was built from."""
    parsed, built = record.parse.facts, record.build.facts
    assert parsed and built
    source = find_moved_file(parsed.converted or parsed.source, run_folder, parsed.sha256)
    return source or (find_moved_file(built.onnx, run_folder) if built.onnx else None)


def _processor(record: RunRecord, run_folder: Path) -> Processor | None:
    if not (recorded := record.parse.facts and record.parse.facts.processor):
        return None
    from pipeline.data.processor import Processor

    folder = find_moved_file(recorded.folder, run_folder)
    if folder is None or (processor := Processor.load(folder)).digest != recorded.digest:
        raise InputError(
            f"the processor '{recorded.folder}' is gone, or has changed since the run.", "run the pipeline again."
        )
    return processor


def _names_in_metadata(metadata: Mapping[str, str]) -> tuple[str, ...]:
    """Reads `names`, which Ultralytics' exporters write as Python's repr() of a list or a mapping."""
    with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError):
        return _in_order(ast.literal_eval(metadata.get("names", "[]")))
    return ()


def _in_order(names: object) -> tuple[str, ...]:
    """Returns names by their class's index. A mapping must number its classes from 0."""
    if isinstance(names, Mapping):
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index.get(index, index) for index in range(len(by_index))]
    return tuple(map(str, names)) if isinstance(names, list | tuple) else ()
