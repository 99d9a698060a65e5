"""Chooses a metric for each output by its task, and has one file for each task.

To add one, write its file and list it in MEASURES.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from pipeline.checks.measures.base import Context, Measure, Output
from pipeline.checks.measures.classes import Classes
from pipeline.checks.measures.detections import Detections
from pipeline.checks.measures.embeddings import Embeddings
from pipeline.checks.measures.images import Images
from pipeline.checks.measures.masks import Masks
from pipeline.checks.measures.tensors import Tensors
from pipeline.checks.measures.tokens import Tokens
from pipeline.core.errors import InputError, choices
from pipeline.core.units import format_shape
from pipeline.graph.synthetic import Arrays

# The first to recognise an output takes it, and the last takes anything.
MEASURES: dict[str, type[Measure]] = {
    kind.task: kind for kind in (Detections, Embeddings, Tokens, Classes, Masks, Images, Tensors)
}
_STATE_NAMES = r"(^|[\W_])(present|past|cache)"  # a decoder's state answers nothing, whatever its shape


def choose(outputs: Sequence[Output], feeds: Arrays, task: str | Mapping[str, str] | None = None) -> list[Measure]:
    """Gives every output a measure: by `verify.task`, then by the file's metadata, then by what it looks like.

    One task for the whole model goes to the outputs that look like it; if none does, to all that can be read that way.
    """
    unassigned, chosen = {output.name: output for output in outputs}, list[Measure]()
    named = task if isinstance(task, Mapping) else {}

    def take(kind: type[Measure], names: Sequence[str], *, any_form: bool = False, declared: bool = True) -> bool:
        before = len(chosen)
        for name in names:
            others = [
                output
                for output in unassigned.values()
                if output.name != name and named.get(output.name) in (None, kind.task)
            ]
            if name in unassigned and (measure := kind.find(unassigned[name], Context(others, feeds, any_form))):
                chosen.append(dataclasses.replace(measure, guessed=False) if declared else measure)
                for taken in measure.outputs:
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
            take(MEASURES[declaration.task], [output.name], any_form=True)
    for kind in MEASURES.values():
        take(
            kind,
            [name for name, output in unassigned.items() if kind is Tensors or not output.named(_STATE_NAMES)],
            declared=False,
        )
    positions = {output.name: index for index, output in enumerate(outputs)}
    return sorted(chosen, key=lambda measure: positions[measure.outputs[0]])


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


def _kind(task: str) -> type[Measure]:
    if task not in MEASURES:
        raise InputError(f"verify.task={task} is not a task.", choices(task, MEASURES))
    return MEASURES[task]


def _unreadable(task: str, outputs: Sequence[Output]) -> InputError:
    listed = ", ".join(
        f"'{output.name}' ({output.values[0].dtype} {format_shape(output.shape)})" for output in outputs[:6]
    )
    return InputError(
        f"verify.task={task} cannot apply: {listed} cannot be read as {task}.",
        "leave verify.task out to have it inferred; docs/verification.md lists the forms that each task takes.",
    )
