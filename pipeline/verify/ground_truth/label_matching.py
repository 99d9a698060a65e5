"""Matches the user's labels to the samples that are verified, with the help of the source model's answers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.data.input_cases import Case
from pipeline.graph.execution.synthetic import Arrays
from pipeline.sources import pixel_inputs
from pipeline.verify.ground_truth import labels
from pipeline.verify.ground_truth.scorers import Scorer
from pipeline.verify.metrics.base import Metric
from pipeline.verify.metrics.tensor_errors import widen_floats
from pipeline.verify.reference import Reference


def ground_truth(path: Path, reference: Reference, metrics: Sequence[Metric]) -> tuple[labels.Truth, Scorer | None]:
    """Returns the labels of each case, and a scorer for the first output that they suit."""
    samples = reference.spec.samples
    assert samples.data

    def source_results() -> Iterator[tuple[Case, Arrays]]:
        for number, case in enumerate(reference.cases):
            if case.origins and not case.picked:
                outputs = widen_floats(reference.expected(number))
                yield (
                    case,
                    {
                        name: array[: case.fresh] if array.shape[:1] == (case.samples,) else array
                        for name, array in outputs.items()
                    },
                )

    dataset = labels.Dataset(
        files=samples.data.listing.files,
        inputs=pixel_inputs.with_frame_inputs(samples.source).info.inputs,
        image=lambda: pixel_inputs.boxes_image(samples.source),
        source_results=source_results,
        class_names=dict(reference.findings.class_names),
    )
    return labels.read(path, dataset, metrics, reference.expected(0))
