"""Draws pictures of a check's worst samples.

They are stored beside its verdict, so a repeated run draws nothing.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from pipeline.cache import keys
from pipeline.core import files
from pipeline.core.record.pictures import FILE, DrawnSample, Gallery
from pipeline.core.record.verify import Check
from pipeline.core.units import MIB
from pipeline.data.input_cases import Case
from pipeline.graph.execution.synthetic import Arrays
from pipeline.job_context import JobContext
from pipeline.verify.metrics.tensor_errors import widen_floats
from pipeline.verify.reference import Reference
from pipeline.verify.verdict_rules import ByProfile, VerdictRules

if TYPE_CHECKING:
    from pipeline.verify.drawing import Pair

log = logging.getLogger(__name__)

_DRAWN_TASKS = ("detections", "masks", "images")
_MOST_SAMPLES = 3
_MOST_COMPARED = 32  # samples of one batch
_MOST_REMEMBERED_BYTES = 256 * MIB


class Judging(Protocol):
    """Describes what drawing needs of the comparator that made a check."""

    @property
    def reference(self) -> Reference:
        """Returns the source model's outputs."""

    @property
    def rules(self) -> VerdictRules:
        """Returns the rules of the verdict."""


class RememberedOutputs:
    """Runs each case in turn, and keeps as many results as fit, since the worst is known only at the end."""

    def __init__(self, execute: Callable[[Arrays], ByProfile], feeds: Sequence[Arrays]) -> None:
        self._execute, self._feeds = execute, feeds
        self._kept: dict[int, ByProfile] = {}

    def __iter__(self) -> Iterator[ByProfile]:
        total_bytes = 0
        for index, feeds in enumerate(self._feeds):
            outputs = self._execute(feeds)
            total_bytes += sum(array.nbytes for arrays in outputs.values() for array in arrays.values())
            if total_bytes <= _MOST_REMEMBERED_BYTES:
                self._kept[index] = outputs
            yield outputs

    def of_case(self, index: int) -> ByProfile:
        """Returns one case's outputs, and runs it again if they were not kept."""
        return self._kept.get(index) or self._execute(self._feeds[index])


@dataclass(frozen=True)
class GallerySpec:
    """Holds what decides the pictures of a check, and so their key in the store."""

    reference: Reference
    subject: str  # the digest of the graph or of the plan
    outcome: str  # a digest of the check, which differs if the same plan gives other results on another GPU


def draw(
    comparator: Judging, subject: str, check: Check, outputs: Callable[[int], ByProfile], context: JobContext
) -> None:
    """Stores pictures of the check's worst samples, unless the store has them. `outputs` gives one case's."""

    def make(folder: Path) -> Gallery:
        files.write_json(folder / FILE, Gallery(tuple(_worst_samples(comparator, check, outputs))), compact=True)
        return Gallery(())  # the manifest stays small

    if any(row.task in _DRAWN_TASKS for row in check.outputs):
        keys.get_or_create(context.store, "checks", _spec(comparator, subject, check), Gallery, make)


def run_files(comparator: Judging, subject: str, check: Check, context: JobContext) -> dict[str, bytes]:
    """Returns the file for the run's folder, if pictures were drawn for this check."""
    if not any(row.task in _DRAWN_TASKS for row in check.outputs):
        return {}
    entry = context.store.get("checks", keys.key_of(_spec(comparator, subject, check)))
    return {FILE: (entry.folder / FILE).read_bytes() if entry else files.as_json(Gallery(()))}


def _spec(comparator: Judging, subject: str, check: Check) -> GallerySpec:
    return GallerySpec(comparator.reference, subject, files.fingerprint([check.outputs, _worst_cases(check)]))


def _worst_cases(check: Check) -> list[int]:
    cases = dict.fromkeys((check.failing_case, *check.worst_cases))
    return [index for index in cases if index is not None][:_MOST_SAMPLES]


def _worst_samples(comparator: Judging, check: Check, outputs: Callable[[int], ByProfile]) -> Iterator[DrawnSample]:
    from pipeline.verify import drawing

    reference, failed = comparator.reference, {row.name for row in check.outputs if row.status == "failed"}
    drawable = [metric for metric in comparator.rules.metrics if metric.task in _DRAWN_TASKS]
    metric = min(drawable, key=lambda metric: failed.isdisjoint(metric.outputs))
    worst: dict[tuple[int, int], Pair] = {}  # by case and sample, over an engine's profiles
    for index in _worst_cases(check):
        case, expected = reference.cases[index], widen_floats(reference.expected(index))
        for actual in outputs(index).values():
            pairs = drawing.pairs(metric, expected, widen_floats(actual), comparator.rules.tolerance)
            try:
                for sample, pair in enumerate(itertools.islice(pairs, min(case.fresh or case.samples, _MOST_COMPARED))):
                    worst[index, sample] = max(pair, worst.get((index, sample), pair), key=lambda side: side.damage)
            except (ValueError, IndexError, KeyError) as error:  # the check has failed, and says why
                log.info("An output that is missing or of the wrong shape is not drawn: %s", error)
    steps = reference.spec.samples.source.preprocess
    for index, sample in sorted(worst, key=lambda place: -worst[place].damage)[:_MOST_SAMPLES]:
        case, pair = reference.cases[index], worst[index, sample]
        # Only finished boxes are in the pixels of a frame. The model's own outputs are in those of its input.
        in_frame = bool(case.frames and reference.spec.samples.source.framing.detector)
        channels = (steps.frame_channels or steps.channels) if in_frame else steps.channels
        scene = drawing.scene_of(case.frames if in_frame else case.feeds, sample, bgr=channels == "bgr")
        source, checked, difference = pair.draw(scene)
        yield DrawnSample(
            title=_title(case, sample),
            output=metric.outputs[0],
            result=pair.result,
            source=source,
            checked=checked,
            difference=difference,
        )


def _title(case: Case, sample: int) -> str:
    if sample < len(case.origins):
        origin = case.origins[sample]
        has_rows = origin.row or origin.file.suffix.lower() in (".npy", ".npz")
        return f"{origin.file.name}, row {origin.row}" if has_rows else origin.file.name
    kind = "sample" if case.real else "synthetic sample"
    return f"{kind} {sample} of {case.label}"
