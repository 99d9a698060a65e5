"""Chooses a metric for each output by its task, and has one file for each task.

To add one, write its file and list it in METRICS.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from pipeline.core.errors import InputError, choices
from pipeline.core.units import format_shape
from pipeline.graph.execution.synthetic import Arrays
from pipeline.verify.metrics.base import Metric, OutputContext, OutputSamples
from pipeline.verify.metrics.classes import ClassificationMetric
from pipeline.verify.metrics.depth import DepthMetric
from pipeline.verify.metrics.detections import DetectionMetric
from pipeline.verify.metrics.embeddings import EmbeddingMetric
from pipeline.verify.metrics.entities import EntityMetric
from pipeline.verify.metrics.images import ImageMetric
from pipeline.verify.metrics.masks import MaskMetric
from pipeline.verify.metrics.rankings import RankingMetric
from pipeline.verify.metrics.spans import SpanMetric
from pipeline.verify.metrics.tensors import TensorMetric
from pipeline.verify.metrics.tokens import TokenMetric
from pipeline.verify.metrics.transcripts import TranscriptMetric
from pipeline.verify.metrics.waveforms import WaveformMetric

# The first to recognise an output takes it, and the last takes anything.
METRICS: dict[str, type[Metric]] = {
    kind.task: kind
    for kind in (
        DetectionMetric,
        EmbeddingMetric,
        TokenMetric,
        ClassificationMetric,
        MaskMetric,
        ImageMetric,
        SpanMetric,
        EntityMetric,
        TranscriptMetric,
        RankingMetric,
        DepthMetric,
        WaveformMetric,
        TensorMetric,
    )
}
_STATE_NAMES = r"(^|[\W_])(present|past|cache)"  # a decoder's state answers nothing, whatever its shape


def assign_metrics(
    outputs: Sequence[OutputSamples],
    feeds: Arrays,
    task: str | Mapping[str, str] | None = None,
    processor_folder: Path | None = None,
) -> list[Metric]:
    """Gives every output a metric: by `verify.task`, then by the file's metadata, then by what it looks like.

    One task for the whole model goes to the outputs that look like it; if none does, to all that can be read that way.
    """
    unassigned, chosen = {output.name: output for output in outputs}, list[Metric]()
    named = task if isinstance(task, Mapping) else {}

    def take(kind: type[Metric], names: Sequence[str], *, any_form: bool = False, declared: bool = True) -> bool:
        before = len(chosen)
        for name in names:
            others = [
                output
                for output in unassigned.values()
                if output.name != name and named.get(output.name) in (None, kind.task)
            ]
            context = OutputContext(others, feeds, any_form, processor_folder)
            if name in unassigned and (metric := kind.find(unassigned[name], context)):
                chosen.append(dataclasses.replace(metric, guessed=False) if declared else metric)
                for taken in metric.outputs:
                    del unassigned[taken]
        return len(chosen) > before

    for name, named_task in named.items():
        if name not in (known := [output.name for output in outputs]):
            raise InputError(f"verify.task names '{name}', which is not an output.", choices(name, known))
        if name in unassigned and not take(_kind(named_task), [name], any_form=True):
            raise _unreadable(named_task, [unassigned[name]])
    if isinstance(task, str) and not any(take(_kind(task), list(unassigned), any_form=flag) for flag in (False, True)):
        raise _unreadable(task, outputs)
    for output in outputs:
        if declaration := output.ending.declared:
            take(METRICS[declaration.task], [output.name], any_form=True)
    for kind in (kind for kind in METRICS.values() if kind.inferred):
        take(
            kind,
            [name for name, output in unassigned.items() if kind is TensorMetric or not output.named(_STATE_NAMES)],
            declared=False,
        )
    positions = {output.name: index for index, output in enumerate(outputs)}
    return sorted(chosen, key=lambda metric: positions[metric.outputs[0]])


def describe(outputs: Iterable[tuple[str, str]]) -> str:
    """Lists outputs by task, as in "classes ('logits') and tensors ('a', 'b')"."""
    by_task: dict[str, list[str]] = {}
    for task, name in outputs:
        by_task.setdefault(task, []).append(f"'{name}'")
    phrases = []
    for task, names in by_task.items():
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        phrases.append(f"{task} ({', '.join(names[:4])}{more})")
    return " and ".join(phrases)


def _kind(task: str) -> type[Metric]:
    if task not in METRICS:
        raise InputError(f"verify.task={task} is not a task.", choices(task, METRICS))
    return METRICS[task]


def _unreadable(task: str, outputs: Sequence[OutputSamples]) -> InputError:
    listed = ", ".join(
        f"'{output.name}' ({output.values[0].dtype} {format_shape(output.shape)})" for output in outputs[:6]
    )
    return InputError(
        f"verify.task={task} cannot apply: {listed} cannot be read as {task}.",
        "leave verify.task out to have it inferred; docs/verification.md lists the forms that each task takes.",
    )
