"""Matches the user's labels to the samples that are verified, with the help of the source model's answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.artifacts import pixels
from pipeline.artifacts.reference import Reference
from pipeline.checks import labels
from pipeline.checks.cases import Case
from pipeline.checks.compare import widened
from pipeline.checks.measures.base import Measure
from pipeline.checks.scores import Scorer
from pipeline.graph.synthetic import Arrays


def ground_truth(path: Path, reference: Reference, measures: Sequence[Measure]) -> tuple[labels.Truth, Scorer | None]:
    """Returns the labels of each case, and a scorer for the first output that they suit."""
    samples = reference.spec.samples
    assert samples.data

    def source_results() -> Iterator[tuple[Case, Arrays]]:
        for number, case in enumerate(reference.cases):
            if case.origins and not case.picked:
                outputs = widened(reference.expected(number))
                yield (
                    case,
                    {
                        name: array[: case.fresh] if array.shape[:1] == (case.samples,) else array
                        for name, array in outputs.items()
                    },
                )

    dataset = labels.Dataset(
        files=samples.data.listing.files,
        inputs=pixels.as_fed(samples.source).info.inputs,
        image=lambda: pixels.boxes_image(samples.source),
        source_results=source_results,
        class_names=dict(reference.findings.class_names),
    )
    return labels.read(path, dataset, measures, reference.expected(0))
